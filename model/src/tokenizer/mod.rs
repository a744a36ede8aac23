//! A model's tokenizer, built from its files as transformers' `AutoTokenizer` builds it, or from a GGUF file as
//! llama.cpp builds it.

mod added;
mod class;
mod control;
mod gguf;

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Map, Value};
use tokenizers::Decoder;
use tokenizers::models::ModelWrapper;
use tokenizers::pre_tokenizers::PreTokenizerWrapper;
use tokenizers::pre_tokenizers::split::SplitPattern;

use self::class::TokenizerClass;
pub(crate) use self::control::{ControlMasker, ControlTokens, PLACEHOLDERS, SpecialTokens};
pub(crate) use self::gguf::GgufTokenizer;
use crate::Error;
use crate::config::ModelConfig;
use crate::digests::LoaderVersion;
use crate::files::SmallFile;

pub(crate) enum Tokenizer {
    /// A byte is its own id, and an id stands for its low byte.
    Bytes,
    Trained(Box<tokenizers::Tokenizer>),
}

impl Tokenizer {
    pub(crate) fn encode(&self, text: &str) -> Result<Vec<u32>, Error> {
        match self {
            Self::Bytes => Ok(text.bytes().map(u32::from).collect()),
            Self::Trained(tokenizer) => Ok(tokenizer.encode_fast(text, true).map_err(rejected)?.get_ids().to_vec()),
        }
    }

    /// As [`Self::encode`], but the name of a control token stays text.
    pub(crate) fn encode_masked(&self, text: &str, control_tokens: &ControlTokens) -> Result<Vec<u32>, Error> {
        let Self::Trained(tokenizer) = self else { return self.encode(text) };
        let mut masker = ControlMasker::new(tokenizer, control_tokens, text);
        let masked = masker.mask(text)?;
        masker.encode(text, &masked, SpecialTokens::Add)
    }

    pub(crate) fn id(&self, name: &str) -> Option<u32> {
        let Self::Trained(tokenizer) = self else { return None };
        tokenizer.token_to_id(name)
    }

    pub(crate) fn name(&self, token: u32) -> Option<String> {
        let Self::Trained(tokenizer) = self else { return None };
        tokenizer.id_to_token(token)
    }

    pub(crate) fn token_bytes(&self, token: u32) -> Vec<u8> {
        let Self::Trained(tokenizer) = self else { return vec![token as u8] };
        let Some(name) = tokenizer.id_to_token(token) else { return Vec::new() };
        if tokenizer.get_added_vocabulary().is_special_token(&name) {
            return Vec::new();
        }
        let Some(decoder) = tokenizer.get_decoder() else { return format!(" {name}").into() };
        // Some decoders drop the space that starts a text, so the token is given a predecessor.
        let text = decode_names(decoder, &["a", &name]);
        let text = text.strip_prefix('a').unwrap_or(&text);
        if text.contains(char::REPLACEMENT_CHARACTER)
            && let Some(bytes) = raw_bytes(&name)
        {
            return bytes;
        }
        text.into()
    }

    pub(crate) fn drops_leading_space(&self) -> bool {
        let Self::Trained(tokenizer) = self else { return false };
        let Some(decoder) = tokenizer.get_decoder() else { return true };
        ["▁b", "Ġb", " b", "b"]
            .into_iter()
            .any(|name| decode_names(decoder, &["a", name]) == "a b" && decode_names(decoder, &[name]) == "b")
    }
}

fn decode_names(decoder: &impl Decoder, names: &[&str]) -> String {
    decoder.decode(names.iter().map(|&name| name.into()).collect()).unwrap_or_default()
}

/// Reads the name of a token that is not whole characters: SentencePiece's `<0xF0>`, or GPT-2's
/// alphabet, in which the bytes that do not print are numbered from U+0100.
fn raw_bytes(name: &str) -> Option<Vec<u8>> {
    if let Some(digits) = name.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>')) {
        return u8::from_str_radix(digits, 16).ok().map(|byte| vec![byte]);
    }
    let unprintable = || (0..=0x20).chain(0x7F..=0xA0).chain([0xAD]);
    name.chars()
        .map(|letter| u8::try_from(letter).ok().or_else(|| unprintable().nth(letter as usize - 0x100)))
        .collect()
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

    pub(crate) fn build(&self, config: &ModelConfig, loader: LoaderVersion) -> Result<(Tokenizer, NamedTokens), Error> {
        let (mut tokenizer, named_tokens) = match loader {
            LoaderVersion::Current => self.build_as_transformers(config)?,
            LoaderVersion::FirstRelease => {
                (self.parse(self.tokenizer.text()?)?, added::named_in_first_release(&self.settings))
            }
        };
        // Settings left over from training would cut or pad a prompt without a word.
        tokenizer.with_truncation(None).map_err(|error| self.tokenizer.malformed(error))?.with_padding(None);
        Ok((Tokenizer::Trained(Box::new(tokenizer)), named_tokens))
    }

    fn build_as_transformers(&self, config: &ModelConfig) -> Result<(tokenizers::Tokenizer, NamedTokens), Error> {
        let class = TokenizerClass::of(self, config)?;
        let tokens = added::AddedTokens::read(self, class)?;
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
    fn refuse_unsupported(&self, tokenizer: &tokenizers::Tokenizer, config: &ModelConfig) -> Result<(), Error> {
        let is_on = |name: &str| self.settings[name] == true;
        let is_bpe = matches!(tokenizer.get_model(), ModelWrapper::BPE(_));
        let cleans_up = !is_bpe || is_on("clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output");
        let has_older_pattern = || !tokenizer.get_pre_tokenizer().is_some_and(splits_by_case);
        let is_tekken = config.family.model_type == "mistral" && tokenizer.get_vocab_size(false) > 100_000;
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

/// Mistral's corrected pattern tells upper case from lower.
fn splits_by_case(pre_tokenizer: &PreTokenizerWrapper) -> bool {
    match pre_tokenizer {
        PreTokenizerWrapper::Sequence(steps) => steps.as_ref().iter().any(splits_by_case),
        PreTokenizerWrapper::Split(split) => {
            matches!(&split.pattern, SplitPattern::Regex(pattern) if pattern.contains("p{Lu}"))
        }
        _ => false,
    }
}
