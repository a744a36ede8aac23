//! A model's tokenizer, built from its files as transformers' `AutoTokenizer` builds it.

mod added;
mod class;
mod control;

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Map, Value};
use tokenizers::models::ModelWrapper;

use self::class::Class;
pub(crate) use self::control::{ControlTokens, Masks, STAND_INS};
use crate::Error;
use crate::config::{Config, Family};
use crate::files::SmallFile;
use crate::model::Reading;

pub(crate) enum Tokenizer {
    /// A byte is its own id, and an id stands for its low byte.
    Bytes,
    Trained(Box<tokenizers::Tokenizer>),
}

impl Tokenizer {
    pub(crate) fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>, Error> {
        match self {
            Self::Bytes => Ok(text.bytes().map(u32::from).collect()),
            Self::Trained(tokenizer) => {
                Ok(tokenizer.encode_fast(text, add_special_tokens).map_err(rejected)?.get_ids().to_vec())
            }
        }
    }

    pub(crate) fn id(&self, name: &str) -> Option<u32> {
        let Self::Trained(tokenizer) = self else { return None };
        tokenizer.token_to_id(name)
    }
}

fn rejected(error: tokenizers::Error) -> Error {
    Error::Text(format!("the tokenizer rejected the text: {error}"))
}

/// The texts of `bos_token` and its like, by those names.
pub(crate) type NamedTokens = BTreeMap<String, String>;

pub(crate) struct TokenizerFiles {
    pub(crate) tokenizer: SmallFile,
    pub(crate) tokenizer_config: Option<SmallFile>,
    pub(crate) special_tokens_map: Option<SmallFile>,
    pub(crate) added_tokens: Option<SmallFile>,
    /// What `tokenizer_config` holds.
    pub(crate) settings: Value,
}

impl TokenizerFiles {
    pub(crate) fn read(folder: &Path) -> Result<Self, Error> {
        let tokenizer_config = SmallFile::read_optional(folder, "tokenizer_config.json")?;
        let settings: Option<Map<_, _>> = tokenizer_config.as_ref().map(SmallFile::json).transpose()?;
        Ok(Self {
            tokenizer: SmallFile::read(folder, "tokenizer.json")?,
            tokenizer_config,
            special_tokens_map: SmallFile::read_optional(folder, "special_tokens_map.json")?,
            added_tokens: SmallFile::read_optional(folder, "added_tokens.json")?,
            settings: settings.unwrap_or_default().into(),
        })
    }

    pub(crate) fn build(&self, config: &Config, reading: Reading) -> Result<(Tokenizer, NamedTokens), Error> {
        let (mut tokenizer, named_tokens) = match reading {
            Reading::Current => self.build_as_transformers(config)?,
            Reading::FirstRelease => {
                (self.parse(self.tokenizer.text()?)?, added::named_in_first_release(&self.settings))
            }
        };
        // Settings left over from training would cut or pad a prompt without a word.
        tokenizer.with_truncation(None).map_err(|error| self.tokenizer.malformed(error))?.with_padding(None);
        Ok((Tokenizer::Trained(Box::new(tokenizer)), named_tokens))
    }

    fn build_as_transformers(&self, config: &Config) -> Result<(tokenizers::Tokenizer, NamedTokens), Error> {
        let class = Class::of(self, config)?;
        let tokens = added::Tokens::read(self, class)?;
        let named_tokens = tokens.named();
        let mut tokenizer = match class.rebuild(self, &named_tokens)? {
            Some(json) => self.parse(&json)?,
            None => self.parse(self.tokenizer.text()?)?,
        };
        let malformed = |error| self.tokenizer.malformed(error);
        tokens.add_to(&mut tokenizer, class).map_err(malformed)?;
        class.set_post_processor(&mut tokenizer, &named_tokens).map_err(malformed)?;
        tokenizer.set_encode_special_tokens(self.settings["split_special_tokens"] == true);
        self.refuse_unsupported(&tokenizer, config)?;
        Ok((tokenizer, named_tokens))
    }

    fn parse(&self, json: &str) -> Result<tokenizers::Tokenizer, Error> {
        json.parse().map_err(|error| self.tokenizer.malformed(error))
    }

    /// The settings with which transformers would give other ids or another text.
    fn refuse_unsupported(&self, tokenizer: &tokenizers::Tokenizer, config: &Config) -> Result<(), Error> {
        let is_on = |name: &str| self.settings[name] == true;
        let is_bpe = matches!(tokenizer.get_model(), ModelWrapper::BPE(_));
        let cleans_up = !is_bpe || is_on("clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output");
        // Mistral's corrected pattern tells upper case from lower.
        let has_older_pattern = || !serde_json::json!(tokenizer.get_pre_tokenizer()).to_string().contains("p{Lu}");
        let is_tekken = config.family == Family::Mistral && tokenizer.get_vocab_size(false) > 100_000;
        let unsupported = [
            ("clean_up_tokenization_spaces", is_on("clean_up_tokenization_spaces") && cleans_up),
            // Other vocabularies find special tokens by themselves, and could not tell a template's from a caller's.
            ("split_special_tokens", is_on("split_special_tokens") && !is_bpe),
            ("fix_mistral_regex", is_on("fix_mistral_regex") && is_tekken && has_older_pattern()),
            ("fast_tokenizer_files", !self.settings["fast_tokenizer_files"].is_null()),
        ];
        match unsupported.into_iter().find(|&(_, applies)| applies) {
            Some((name, _)) => Err(Error::Unsupported(format!(
                "the model's tokenizer_config.json sets {name}, which is not supported; \
                 remove it there to use tokenizer.json as it is"
            ))),
            None => Ok(()),
        }
    }
}
