//! A model by name: a Hugging Face id, a folder, or a synthetic one.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

use joulemux_kernels::Arithmetic;
use joulemux_kernels::decode::Plan;
use sha2::{Digest, Sha256};

use crate::chat::ChatTemplate;
use crate::config::{Config, GenerationConfig};
use crate::files::{SIDE_FILES, SmallFile};
use crate::hub::Snapshot;
use crate::tokenizer::{ControlTokens, Tokenizer, TokenizerFiles};
use crate::{Digests, Error, Folders, SamplingDefaults, SignedDigests, convert, synthetic};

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

/// How a model's files are understood.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reading {
    /// As transformers 5 does.
    Current,
    /// As the first release did, which only the replay of its responses needs.
    FirstRelease,
}

/// A decode plan and the text handling around it.
pub struct Model {
    pub(crate) plan: Arc<Plan>,
    pub(crate) tokenizer: Tokenizer,
    pub(crate) chat_template: Option<ChatTemplate>,
    pub(crate) control_tokens: ControlTokens,
    pub(crate) end_tokens: Vec<u32>,
    pub(crate) sampling_defaults: SamplingDefaults,
    pub(crate) digests: Digests,
}

impl Model {
    /// Finds, downloads and converts as needed. A folder of that name wins over a Hugging Face id.
    pub fn load(name: &str, folders: &Folders, progress: &(dyn Fn(Progress<'_>) + Sync)) -> Result<Self, Error> {
        Self::read(name, folders, Reading::Current, progress)
    }

    /// Loads a model as the service did that signed these [`Digests`], to replay its response.
    pub fn load_as_signed(
        name: &str,
        folders: &Folders,
        signed: &SignedDigests,
        progress: &(dyn Fn(Progress<'_>) + Sync),
    ) -> Result<Self, Error> {
        let reading = if Digests::is_first_release(signed) { Reading::FirstRelease } else { Reading::Current };
        Self::read(name, folders, reading, progress)
    }

    /// Whatever the small files can refuse is refused before any weights are downloaded.
    fn read(
        name: &str,
        folders: &Folders,
        reading: Reading,
        progress: &(dyn Fn(Progress<'_>) + Sync),
    ) -> Result<Self, Error> {
        if let Some(size) = name.strip_prefix("synthetic:") {
            return synthetic::model(size);
        }
        let snapshot = (!Path::new(name).is_dir()).then(|| Snapshot::open(name, folders, progress)).transpose()?;
        let folder = snapshot.as_ref().map_or(Path::new(name), Snapshot::folder);
        let config = Config::read(folder, reading)?;

        if let Some(snapshot) = &snapshot {
            snapshot.fetch_small_files(&SIDE_FILES)?;
        }
        let generation = GenerationConfig::read(folder)?;
        let files = TokenizerFiles::read(folder)?;
        let (tokenizer, named_tokens) = files.build(&config, reading)?;
        let chat_template = ChatTemplate::read(folder, &files.settings, &named_tokens, reading)?;
        let mut end_tokens = generation.end_tokens.unwrap_or_else(|| config.end_tokens.clone());
        let mut control_tokens = ControlTokens::default();
        if reading == Reading::Current {
            // Fine-tuned models often name the end of a turn in their tokenizer alone.
            end_tokens.extend(named_tokens.get("eos_token").and_then(|name| tokenizer.id(name)));
            let turns = chat_template.as_ref().map(ChatTemplate::sample_turns).transpose()?.unwrap_or_default();
            control_tokens = ControlTokens::find(&tokenizer, &files.settings, &turns, &end_tokens);
        }

        if let Some(snapshot) = &snapshot {
            snapshot.fetch_weights()?;
        }
        let (plan, weights) = convert::convert(folder, &config, reading, &folders.converted, progress)?;
        let digests = Digests {
            weights,
            config: config.digest,
            generation_config: generation.digest,
            tokenizer: Some(files.tokenizer.digest()),
            chat_template: chat_template.as_ref().map(ChatTemplate::digest),
            tokenizer_config: files.tokenizer_config.as_ref().map(SmallFile::digest),
            special_tokens_map: files.special_tokens_map.as_ref().map(SmallFile::digest),
            added_tokens: files.added_tokens.as_ref().map(SmallFile::digest),
            commit: snapshot.as_ref().map(|snapshot| snapshot.commit().into()),
        };
        let sampling_defaults = generation.sampling_defaults;
        Ok(Self {
            plan: Arc::new(plan),
            tokenizer,
            chat_template,
            control_tokens,
            end_tokens,
            sampling_defaults,
            digests,
        })
    }

    /// The same model in the arithmetic that a receipt names.
    ///
    /// # Panics
    ///
    /// If a fabric already has its plan.
    #[must_use]
    pub fn with_arithmetic(self, arithmetic: Arithmetic) -> Self {
        let plan = Arc::into_inner(self.plan).expect("no fabric has the plan");
        Self { plan: Arc::new(plan.with_arithmetic(arithmetic)), ..self }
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

    /// How the model's makers would have it sampled.
    pub fn sampling_defaults(&self) -> &SamplingDefaults {
        &self.sampling_defaults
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

/// A text file that may be absent, without a byte-order mark and with CRLF as LF.
pub(crate) fn read_optional(path: &Path) -> Result<Option<String>, Error> {
    match fs::read_to_string(path) {
        Ok(text) => Ok(Some(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Error::file(path)(error)),
    }
}
