//! A model by name: a Hugging Face id, a folder, or a synthetic one.

use std::env;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use joulemux_kernels::decode::Plan;
use serde::Serialize;
use sha2::{Digest, Sha256};

use crate::chat::ChatTemplate;
use crate::config::{Config, GenerationConfig};
use crate::text::Tokenizer;
use crate::{Error, convert, hub, synthetic};

/// Where models are kept and fetched from.
#[derive(Clone)]
pub struct Folders {
    /// The Hugging Face cache, shared with other tools.
    pub hub_cache: PathBuf,
    /// The hub's address, or `None` to stay offline.
    pub hub_url: Option<String>,
    /// Opens private and gated models. It is sent to `hub_url` alone.
    pub hub_token: Option<String>,
    /// Converted weights. They can be deleted at any time that no service runs.
    pub converted: PathBuf,
}

impl Folders {
    /// The places that the Hugging Face variables and `JOULEMUX_CACHE` name, or their defaults.
    pub fn from_env() -> Self {
        let path = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let trimmed = |text: String| Some(text.trim().to_owned()).filter(|text| !text.is_empty());
        let text = |name| env::var(name).ok().and_then(trimmed);
        let cache = dirs::cache_dir().unwrap_or_else(env::temp_dir);
        let hub_home = path("HF_HOME").unwrap_or_else(|| cache.join("huggingface"));
        let offline =
            text("HF_HUB_OFFLINE").is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()));
        // This is where `hf auth login` leaves the token.
        let token_file = path("HF_TOKEN_PATH").unwrap_or_else(|| hub_home.join("token"));
        Self {
            hub_cache: path("HF_HUB_CACHE").unwrap_or_else(|| hub_home.join("hub")),
            hub_url: (!offline).then(|| text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into())),
            hub_token: text("HF_TOKEN").or_else(|| fs::read_to_string(token_file).ok().and_then(trimmed)),
            converted: path("JOULEMUX_CACHE").unwrap_or_else(|| cache.join("joulemux")).join("models"),
        }
    }
}

/// How far a download or a conversion has come.
#[derive(Clone, Copy, Debug)]
pub struct Progress<'a> {
    /// Such as "downloading model.safetensors".
    pub task: &'a str,
    /// Equal to `total_bytes` in the task's last report.
    pub done_bytes: u64,
    /// The task's size.
    pub total_bytes: u64,
}

/// The SHA-256, in hex, of everything that decides a model's answers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Digests {
    /// Of `model.safetensors`, or of what `sha256sum` prints for the shards in the order of their
    /// names. For a synthetic model, of its seed.
    pub weights: String,
    /// Of `config.json`; for a synthetic model, of its shape.
    pub config: String,
    /// Of `generation_config.json`, whose end tokens decide where an answer stops.
    pub generation_config: Option<String>,
    /// Of `tokenizer.json`. The byte tokenizer has none.
    pub tokenizer: Option<String>,
    /// Of the chat template's text.
    pub chat_template: Option<String>,
}

/// A decode plan and the text handling around it.
pub struct Model {
    pub(crate) plan: Arc<Plan>,
    pub(crate) tokenizer: Tokenizer,
    pub(crate) chat_template: Option<ChatTemplate>,
    pub(crate) end_tokens: Vec<u32>,
    pub(crate) digests: Digests,
}

impl Model {
    /// Finds, downloads and converts as needed. A folder of that name wins over a Hugging Face id.
    pub fn load(name: &str, folders: &Folders, progress: &(dyn Fn(Progress<'_>) + Sync)) -> Result<Self, Error> {
        if let Some(size) = name.strip_prefix("synthetic:") {
            return synthetic::model(size);
        }
        let folder = if Path::new(name).is_dir() { name.into() } else { hub::snapshot(name, folders, progress)? };
        let config = Config::read(&folder)?;
        let tokenizer_path = folder.join("tokenizer.json");
        let tokenizer_json = fs::read(&tokenizer_path).map_err(Error::file(&tokenizer_path))?;
        let tokenizer = Tokenizer::from_json(without_byte_order_mark(&tokenizer_json))
            .map_err(|error| Error::malformed(&tokenizer_path, error))?;
        let chat_template = ChatTemplate::read(&folder)?;
        let generation = GenerationConfig::read(&folder)?;
        let end_tokens = generation.end_tokens.unwrap_or_else(|| config.end_tokens.clone());
        let (plan, weights) = convert::convert(&folder, &config, &folders.converted, progress)?;
        let digests = Digests {
            weights,
            config: config.digest,
            generation_config: generation.digest,
            tokenizer: Some(sha256_hex(&tokenizer_json)),
            chat_template: chat_template.as_ref().map(ChatTemplate::digest),
        };
        Ok(Self { plan: Arc::new(plan), tokenizer, chat_template, end_tokens, digests })
    }

    /// The decode step.
    pub fn plan(&self) -> &Arc<Plan> {
        &self.plan
    }

    /// What identifies the model in a receipt.
    pub fn digests(&self) -> &Digests {
        &self.digests
    }

    /// Whether this token ends a generation.
    pub fn is_end_token(&self, token: u32) -> bool {
        self.end_tokens.contains(&token)
    }
}

pub(crate) fn sha256_hex(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// Whether a name from the user, the hub or a model's files is safe as one part of a path or an address.
pub(crate) fn is_plain(name: &str) -> bool {
    !name.is_empty()
        && !name.starts_with('.')
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

pub(crate) fn without_byte_order_mark(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

/// A text file that a model may leave out, without a byte-order mark and with CRLF as LF.
pub(crate) fn read_optional(path: &Path) -> Result<Option<String>, Error> {
    match fs::read_to_string(path) {
        Ok(text) => Ok(Some(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Error::file(path)(error)),
    }
}
