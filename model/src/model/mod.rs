//! A model by name: a Hugging Face id, a folder, a GGUF file, or a synthetic one.

mod float;
mod gguf;
mod request;
mod safetensors;

use std::path::Path;
use std::sync::Arc;

use joulemux_kernels::Arithmetic;
use joulemux_kernels::decode::Plan;
use serde_json::{Map, Value};

use self::request::LoadRequest;
use crate::catalog::Entry;
use crate::chat::ChatTemplate;
use crate::config::ModelConfig;
use crate::digests::LoaderVersion;
use crate::tokenizer::{ControlTokens, Tokenizer};
use crate::{Digests, Error, Folders, Message, Progress, SamplingDefaults, SignedDigests, convert, hub, synthetic};

/// A decode plan and the text handling around it.
pub struct Model {
    plan: Arc<Plan>,
    weight_format: String,
    tokenizer: Tokenizer,
    chat_template: Option<ChatTemplate>,
    /// What a chat starts with, whether or not its template writes it.
    chat_start_token: Option<u32>,
    control_tokens: ControlTokens,
    end_tokens: Vec<u32>,
    sampling_defaults: SamplingDefaults,
    digests: Digests,
}

impl Model {
    /// Finds, downloads and converts as needed. A file or a folder of that name wins over a Hugging Face id.
    pub fn load(name: &str, folders: &Folders, progress: &(dyn Fn(Progress<'_>) + Sync)) -> Result<Self, Error> {
        Self::load_within(name, folders, u64::MAX, progress)
    }

    /// The same, but refuses a model whose weights would take more memory than this, as early as its files show it.
    pub fn load_within(
        name: &str,
        folders: &Folders,
        max_weight_bytes: u64,
        progress: &(dyn Fn(Progress<'_>) + Sync),
    ) -> Result<Self, Error> {
        let request = LoadRequest { name, folders, loader: LoaderVersion::Current, max_weight_bytes, progress };
        let model = Self::read(request)?;
        request.check_fit(model.plan.weight_bytes())?;
        Ok(model)
    }

    /// Loads a model as the service did that signed these [`Digests`], to replay its response.
    pub fn load_as_signed(
        name: &str,
        folders: &Folders,
        signed: &SignedDigests,
        progress: &(dyn Fn(Progress<'_>) + Sync),
    ) -> Result<Self, Error> {
        let loader =
            if Digests::is_first_release(signed) { LoaderVersion::FirstRelease } else { LoaderVersion::Current };
        Self::read(LoadRequest { name, folders, loader, max_weight_bytes: u64::MAX, progress })
    }

    fn read(request: LoadRequest<'_>) -> Result<Self, Error> {
        let name = request.name;
        if let Some(size) = name.strip_prefix("synthetic:") {
            return Self::synthetic(size);
        }
        let is_unpinned = |commit: &String| hub::is_unpinned(name, commit, request.folders);
        let stands_in =
            |entry: &Entry| entry.lacks_originals() && !entry.record.commit.as_ref().is_some_and(is_unpinned);
        let Some(kept) = Entry::find(name, request.folders).filter(stands_in) else {
            return Self::read_originals(request);
        };
        match Self::read_kept(request, &kept) {
            outcome @ (Ok(_) | Err(Error::TooLarge { .. })) => outcome,
            // The hub still has them.
            Err(_) if kept.record.commit.is_some() => Self::read_originals(request),
            Err(error) => Err(Error::NotFound(format!(
                "the weights of {name} are gone, and what was converted cannot stand in for them ({error}); put them back"
            ))),
        }
    }

    fn read_kept(request: LoadRequest<'_>, kept: &Entry) -> Result<Self, Error> {
        kept.check()?;
        let mut model = if kept.record.outline.is_gguf {
            gguf::load_kept(request, kept)?
        } else {
            safetensors::load(request, Some(kept))?
        };
        model.digests.commit = kept.record.commit.clone();
        tracing::info!("the weights of {} are gone, so it runs on those that were converted", request.name);
        Ok(model)
    }

    fn read_originals(request: LoadRequest<'_>) -> Result<Self, Error> {
        let LoadRequest { name, folders, .. } = request;
        let path = Path::new(name);
        if path.is_file() {
            return gguf::load(request, path, None);
        }
        if path.is_dir() {
            gguf::refuse_folder(path)?;
            return safetensors::load(request, None);
        }
        if hub::names_a_gguf_file(name) {
            return gguf::download(request);
        }
        if name.ends_with(".gguf") {
            return Err(Error::NotFound(format!("there is no file {name}; one on the hub is named OWNER/NAME:QUANT")));
        }
        // A repository of GGUF files may have some of the small files too.
        safetensors::load(request, None).map_err(|error| match error {
            Error::NotFound(_) | Error::Malformed { .. } => hub::suggest_tags(name, folders).unwrap_or(error),
            _ => error,
        })
    }

    /// The same model in the arithmetic that a receipt names.
    ///
    /// # Panics
    ///
    /// If a fabric already has its plan.
    pub fn with_arithmetic(self, arithmetic: Arithmetic) -> Result<Self, Error> {
        let plan = Arc::into_inner(self.plan).expect("no fabric has the plan");
        Ok(Self { plan: Arc::new(plan.with_arithmetic(arithmetic)?), ..self })
    }

    fn synthetic(size: &str) -> Result<Self, Error> {
        let (plan, digests) = synthetic::plan(size)?;
        Ok(Self {
            plan: Arc::new(plan),
            weight_format: convert::INT8.into(),
            tokenizer: Tokenizer::Bytes,
            chat_template: None,
            chat_start_token: None,
            control_tokens: ControlTokens::default(),
            end_tokens: Vec::new(),
            sampling_defaults: SamplingDefaults::default(),
            digests,
        })
    }

    /// What receipts call the form of its weights: `int8` for any that are converted, and the types of the others.
    pub fn weight_format(&self) -> &str {
        &self.weight_format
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

    /// The ids of a plain text, with whatever start token the tokenizer adds.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Error> {
        self.tokenizer.encode(text)
    }

    /// As [`Self::encode`], but the name of a special token stays text.
    pub fn encode_text(&self, text: &str) -> Result<Vec<u32>, Error> {
        self.tokenizer.encode_masked(text, &self.control_tokens)
    }

    /// A conversation in the chat template, ready for the assistant's answer, or `None` if the model has
    /// no template. `switches` are the template's own, such as `enable_thinking`.
    pub fn render_chat(&self, messages: &[Message], switches: &Map<String, Value>) -> Result<Option<String>, Error> {
        let Some(template) = &self.chat_template else { return Ok(None) };
        template.text(messages, switches).map(Some)
    }

    /// The ids of [`Self::render_chat`]. Only the template can frame a turn: where a message or a switch
    /// spells a special token, that stays text.
    pub fn encode_chat(&self, messages: &[Message], switches: &Map<String, Value>) -> Result<Option<Vec<u32>>, Error> {
        let Some(template) = &self.chat_template else { return Ok(None) };
        let Tokenizer::Trained(tokenizer) = &self.tokenizer else { return Ok(None) };
        let mut tokens = template.encode(tokenizer, &self.control_tokens, messages, switches)?;
        if let Some(start_token) = self.chat_start_token.filter(|start_token| tokens.first() != Some(start_token)) {
            tokens.insert(0, start_token);
        }
        Ok(Some(tokens))
    }

    /// The text that some ids add to what came before them.
    pub fn decode(&self, tokens: &[u32]) -> String {
        let bytes: Vec<u8> = tokens.iter().flat_map(|&token| self.tokenizer.token_bytes(token)).collect();
        String::from_utf8_lossy(&bytes).into()
    }

    /// The bytes that a token adds to a text, which may be part of a character. A special token adds
    /// none, and nor does an id that only pads the vocabulary.
    pub fn spelling(&self, token: u32) -> Vec<u8> {
        self.tokenizer.token_bytes(token)
    }

    /// The name of a token that adds nothing to a text, such as `<|im_end|>`.
    pub fn token_name(&self, token: u32) -> Option<String> {
        self.tokenizer.name(token)
    }

    /// Whether a text that starts with a token lacks the space that starts the token's bytes, as in
    /// SentencePiece. So it is with a chat's answer, but not with the rest of a raw prompt.
    pub fn drops_leading_space(&self) -> bool {
        self.tokenizer.drops_leading_space()
    }
}

/// How many weights a model's matrices have.
fn weight_count(config: &ModelConfig) -> u64 {
    config.shape.layer_weights() + config.shape.head_weights() * if config.tied_head { 1 } else { 2 }
}
