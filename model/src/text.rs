//! Between text and token ids, and the strings that stop a generation.

use crate::{Error, Model};

pub(crate) enum Tokenizer {
    /// A byte is its own id, and an id stands for its low byte.
    Bytes,
    Trained(Box<tokenizers::Tokenizer>),
}

impl Tokenizer {
    pub(crate) fn from_json(json: &[u8]) -> tokenizers::Result<Self> {
        let mut tokenizer = tokenizers::Tokenizer::from_bytes(json)?;
        // Settings left over from training would cut or pad a prompt without a word.
        tokenizer.with_truncation(None)?.with_padding(None);
        Ok(Self::Trained(Box::new(tokenizer)))
    }

    pub(crate) fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>, Error> {
        match self {
            Self::Bytes => Ok(text.bytes().map(u32::from).collect()),
            Self::Trained(tokenizer) => match tokenizer.encode_fast(text, add_special_tokens) {
                Ok(encoding) => Ok(encoding.get_ids().to_vec()),
                Err(error) => Err(Error::Text(format!("the tokenizer rejected the text: {error}"))),
            },
        }
    }

    pub(crate) fn decode(&self, tokens: &[u32]) -> Result<String, Error> {
        match self {
            Self::Bytes => Ok(String::from_utf8_lossy(&tokens.iter().map(|&id| id as u8).collect::<Vec<_>>()).into()),
            Self::Trained(tokenizer) => {
                tokenizer.decode(tokens, true).map_err(|error| Error::Text(format!("the tokens have no text: {error}")))
            }
        }
    }
}

/// Strings that end a generation, and that never appear in its text.
#[derive(Clone, Debug, Default)]
pub struct StopStrings(pub Vec<String>);

impl StopStrings {
    /// Whether the last of `tokens` completes a stop string. It reads only the tail of the text.
    pub fn reached(&self, model: &Model, tokens: &[u32]) -> Result<bool, Error> {
        let Some(longest_bytes) = self.0.iter().map(String::len).max() else { return Ok(false) };
        // The margin covers special tokens, which have no text, and a character cut in two.
        let tail = &tokens[tokens.len().saturating_sub(longest_bytes + 16)..];
        Ok(self.first(&model.decode(tail)?).is_some() && self.first(&model.decode(tokens)?).is_some())
    }

    /// Cuts `text` before the first stop string in it.
    pub fn cut(&self, mut text: String) -> String {
        text.truncate(self.first(&text).unwrap_or(text.len()));
        text
    }

    fn first(&self, text: &str) -> Option<usize> {
        self.0.iter().filter_map(|stop| text.find(stop)).min()
    }
}
