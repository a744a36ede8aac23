//! Between text and token ids, and the strings that stop a generation.

use tokenizers::Decoder;

use crate::tokenizer::{Masks, Tokenizer};
use crate::{Error, Model};

impl Model {
    /// The ids of a plain text, with whatever start token the tokenizer adds.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Error> {
        self.tokenizer.encode(text, true)
    }

    /// As [`Self::encode`], but the name of a special token stays text.
    pub fn encode_text(&self, text: &str) -> Result<Vec<u32>, Error> {
        let Tokenizer::Trained(tokenizer) = &self.tokenizer else { return self.encode(text) };
        let mut masks = Masks::new(tokenizer, &self.control_tokens, text);
        let masked = masks.mask(text)?;
        masks.encode(text, &masked, true)
    }

    /// Whether a text that starts with a token lacks the space that starts the token's spelling, as in
    /// SentencePiece. So it is with a chat's answer, but not with the rest of a raw prompt.
    pub fn drops_leading_space(&self) -> bool {
        let Tokenizer::Trained(tokenizer) = &self.tokenizer else { return false };
        let Some(decoder) = tokenizer.get_decoder() else { return true };
        let decode =
            |names: &[&str]| decoder.decode(names.iter().map(|&name| name.into()).collect()).unwrap_or_default();
        ["▁b", "Ġb", " b", "b"].into_iter().any(|name| decode(&["a", name]) == "a b" && decode(&[name]) == "b")
    }

    /// The text that some ids add to what came before them.
    pub fn decode(&self, tokens: &[u32]) -> String {
        let bytes: Vec<u8> = tokens.iter().flat_map(|&token| self.spelling(token)).collect();
        String::from_utf8_lossy(&bytes).into()
    }

    /// The bytes that a token adds to a text, which may be part of a character. A special token adds
    /// none, and nor does an id that only pads the vocabulary.
    pub fn spelling(&self, token: u32) -> Vec<u8> {
        let Tokenizer::Trained(tokenizer) = &self.tokenizer else { return vec![token as u8] };
        let is_special = |name: &String| tokenizer.get_added_vocabulary().is_special_token(name);
        let Some(name) = tokenizer.id_to_token(token).filter(|name| !is_special(name)) else { return Vec::new() };
        let Some(decoder) = tokenizer.get_decoder() else { return format!(" {name}").into() };
        // Some decoders drop the space that starts a text, so the token is given a predecessor.
        let text = decoder.decode(vec!["a".into(), name.clone()]).unwrap_or_default();
        let text = text.strip_prefix('a').unwrap_or(&text);
        let raw = text.contains(char::REPLACEMENT_CHARACTER).then(|| raw_bytes(&name));
        raw.flatten().unwrap_or_else(|| text.into())
    }

    /// The name of a token that adds nothing to a text, such as `<|im_end|>`.
    pub fn token_name(&self, token: u32) -> Option<String> {
        let Tokenizer::Trained(tokenizer) = &self.tokenizer else { return None };
        tokenizer.id_to_token(token)
    }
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

/// Builds a generation's text from its tokens' bytes, and says how much of it is final. The work for
/// a token does not grow with the text.
#[derive(Clone, Debug, Default)]
pub struct Detokenizer {
    stops: Vec<String>,
    text: String,
    /// The rest of `text` may yet turn out to start a stop string.
    released_bytes: usize,
    /// The start of a character whose end has not come.
    partial: Vec<u8>,
    stopped: bool,
}

impl Detokenizer {
    /// `stops` end the text, and never appear in it.
    pub fn new(stops: Vec<String>) -> Self {
        Self { stops, ..Self::default() }
    }

    /// Adds one token's bytes, and returns the text that has become final. With `is_last`, nothing is
    /// held back.
    pub fn push(&mut self, bytes: &[u8], is_last: bool) -> &str {
        let start = self.released_bytes;
        if !self.stopped {
            self.append(bytes, is_last);
            if let Some(offset) = self.stops.iter().filter_map(|stop| self.text[start..].find(stop)).min() {
                self.text.truncate(start + offset);
                self.stopped = true;
            }
            let may_start_a_stop = |&at: &usize| {
                self.text.get(at..).is_some_and(|tail| self.stops.iter().any(|stop| stop.starts_with(tail)))
            };
            let held_from = (start..self.text.len()).find(may_start_a_stop).filter(|_| !is_last && !self.stopped);
            self.released_bytes = held_from.unwrap_or(self.text.len());
        }
        &self.text[start..self.released_bytes]
    }

    /// Whether a stop string has been met.
    pub fn has_stopped(&self) -> bool {
        self.stopped
    }

    /// The whole text, if no more tokens come.
    pub fn finish(mut self) -> String {
        self.push(&[], true);
        self.text
    }

    /// Replaces what is not UTF-8 exactly as [`String::from_utf8_lossy`] would in the whole text.
    fn append(&mut self, bytes: &[u8], is_last: bool) {
        self.partial.extend(bytes);
        let tail = self.partial.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let is_cut_short = !is_last && str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let whole_bytes = self.partial.len() - if is_cut_short { tail.len() } else { 0 };
        self.text += &String::from_utf8_lossy(&self.partial[..whole_bytes]);
        self.partial.drain(..whole_bytes);
    }
}
