//! A model by name: a Hugging Face id, a folder, or a synthetic one.

use std::path::Path;
use std::sync::Arc;

use joulemux_kernels::Arithmetic;
use joulemux_kernels::decode::Plan;
use serde_json::{Map, Value};

use crate::chat::ChatTemplate;
use crate::config::{GenerationConfig, ModelConfig};
use crate::digests::LoaderVersion;
use crate::files::SmallFile;
use crate::hub::HubSnapshot;
use crate::tokenizer::{ControlTokens, Tokenizer, TokenizerFiles};
use crate::{Digests, Error, Folders, Message, Progress, SamplingDefaults, SignedDigests, convert, synthetic};

/// A decode plan and the text handling around it.
pub struct Model {
    plan: Arc<Plan>,
    tokenizer: Tokenizer,
    chat_template: Option<ChatTemplate>,
    control_tokens: ControlTokens,
    end_tokens: Vec<u32>,
    sampling_defaults: SamplingDefaults,
    digests: Digests,
}

impl Model {
    /// Finds, downloads and converts as needed. A folder of that name wins over a Hugging Face id.
    pub fn load(name: &str, folders: &Folders, progress: &(dyn Fn(Progress<'_>) + Sync)) -> Result<Self, Error> {
        Self::read(name, folders, LoaderVersion::Current, progress)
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
        Self::read(name, folders, loader, progress)
    }

    /// Whatever the small files can refuse is refused before any weights are downloaded.
    fn read(
        name: &str,
        folders: &Folders,
        loader: LoaderVersion,
        progress: &(dyn Fn(Progress<'_>) + Sync),
    ) -> Result<Self, Error> {
        if let Some(size) = name.strip_prefix("synthetic:") {
            return Self::synthetic(size);
        }
        let snapshot = if Path::new(name).is_dir() { None } else { Some(HubSnapshot::open(name, folders, progress)?) };
        let folder = snapshot.as_ref().map_or(Path::new(name), HubSnapshot::folder);
        let config_file = SmallFile::read(folder, "config.json")?;
        let config = ModelConfig::parse(&config_file, loader)?;

        if let Some(snapshot) = &snapshot {
            snapshot.fetch_small_files()?;
            if loader == LoaderVersion::Current {
                snapshot.refuse_adapter()?;
                snapshot.check_small_files()?;
            }
        }
        let generation = GenerationConfig::read(folder, &config_file, loader)?;
        let files = TokenizerFiles::read(folder)?;
        let (tokenizer, named_tokens) = files.build(&config, loader)?;
        let chat_template = ChatTemplate::read(folder, &files.settings, &named_tokens, loader)?;
        let mut end_tokens = generation.end_tokens.unwrap_or_else(|| config.end_tokens.clone());
        let mut control_tokens = ControlTokens::default();
        if loader == LoaderVersion::Current {
            // Fine-tuned models often name the end of a turn in their tokenizer alone.
            if let Some(id) = named_tokens.get("eos_token").and_then(|name| tokenizer.id(name)) {
                end_tokens.push(id);
            }
            let turns = match &chat_template {
                Some(template) => template.sample_turns()?,
                None => String::new(),
            };
            control_tokens = ControlTokens::find(&tokenizer, &files.settings, &turns, &end_tokens);
        }

        if let Some(snapshot) = &snapshot {
            snapshot.fetch_weights()?;
        }
        let (plan, weights) = convert::convert(folder, &config, loader, &folders.converted, progress)?;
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
    pub fn with_arithmetic(self, arithmetic: Arithmetic) -> Result<Self, Error> {
        let plan = Arc::into_inner(self.plan).expect("no fabric has the plan");
        Ok(Self { plan: Arc::new(plan.with_arithmetic(arithmetic)?), ..self })
    }

    fn synthetic(size: &str) -> Result<Self, Error> {
        let (plan, digests) = synthetic::plan(size)?;
        Ok(Self {
            plan: Arc::new(plan),
            tokenizer: Tokenizer::Bytes,
            chat_template: None,
            control_tokens: ControlTokens::default(),
            end_tokens: Vec::new(),
            sampling_defaults: SamplingDefaults::default(),
            digests,
        })
    }

    /// What receipts call the form of its weights.
    pub fn weight_format(&self) -> &str {
        "int8"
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
        template.encode(tokenizer, &self.control_tokens, messages, switches).map(Some)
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
