//! The tokenizer of a GGUF file, which gives a text the ids that llama.cpp gives it.

mod byte_level;
mod sentence_piece;
mod vocabulary;

use tokenizers::processors::template::TemplateProcessing;

use self::vocabulary::GgufVocabulary;
use super::{NamedTokens, Tokenizer};
use crate::Error;
use crate::gguf::Metadata;

/// What a chat template calls each special token, and what the file's key for its id does.
const NAMED_TOKENS: [(&str, &str); 4] =
    [("bos_token", "bos"), ("eos_token", "eos"), ("unk_token", "unknown"), ("pad_token", "padding")];

pub(crate) struct GgufTokenizer {
    pub(crate) tokenizer: Tokenizer,
    pub(crate) named_tokens: NamedTokens,
    /// What every prompt starts with, if anything.
    pub(crate) start_token: Option<u32>,
    pub(crate) end_tokens: Vec<u32>,
}

/// A tokenizer that knows no special token yet.
struct TextTokenizer {
    tokenizer: tokenizers::Tokenizer,
    /// Whether a prompt gets a start token, if the file does not say.
    adds_start: bool,
}

impl GgufTokenizer {
    pub(crate) fn build(metadata: &Metadata) -> Result<Self, Error> {
        let model = metadata.require("tokenizer.ggml.model", Metadata::text)?;
        let (build, usual_ids): (fn(&Metadata, &GgufVocabulary<'_>) -> _, &[_]) = match model {
            "gpt2" => (byte_level::build, &[]),
            "llama" => (sentence_piece::build, &sentence_piece::USUAL_IDS),
            other => {
                return Err(Error::Unsupported(format!(
                    "the model's tokenizer.ggml.model is {other:?}, and only these are supported: gpt2, llama"
                )));
            }
        };
        let vocabulary = GgufVocabulary::read(metadata, usual_ids)?;
        let TextTokenizer { mut tokenizer, adds_start } = build(metadata, &vocabulary)?;
        let added = |role: &str, by_default: bool| {
            let key = format!("tokenizer.ggml.add_{role}_token");
            if !metadata.flag(&key)?.unwrap_or(by_default) {
                return Ok(None);
            }
            let missing = || metadata.malformed(format!("it adds a token to each prompt, but has no {role}_token_id"));
            vocabulary.id_of_role(role).map(Some).ok_or_else(missing)
        };
        let start_token = added("bos", adds_start)?;
        let last_token = added("eos", false)?;
        let malformed = |error| metadata.malformed(error);
        tokenizer.add_tokens(vocabulary.added_tokens()).map_err(malformed)?;
        tokenizer.with_post_processor(Some(framing(start_token, last_token).map_err(malformed)?));
        let named = |(name, role): (&str, _)| Some((name.into(), vocabulary.name(vocabulary.id_of_role(role)?).into()));
        Ok(Self {
            tokenizer: Tokenizer::Trained(Box::new(tokenizer)),
            named_tokens: NAMED_TOKENS.into_iter().filter_map(named).collect(),
            start_token,
            end_tokens: vocabulary.end_tokens(),
        })
    }
}

/// Puts these tokens around a plain text.
fn framing(start_token: Option<u32>, last_token: Option<u32>) -> tokenizers::Result<TemplateProcessing> {
    let start = start_token.map(|id| ("start", id));
    let last = last_token.map(|id| ("last", id));
    let pieces = [start.map(|(name, _)| name), Some("$A"), last.map(|(name, _)| name)];
    let pieces: Vec<&str> = pieces.into_iter().flatten().collect();
    let tokens: Vec<_> = start.into_iter().chain(last).collect();
    Ok(TemplateProcessing::builder().try_single(pieces)?.special_tokens(tokens).build()?)
}
