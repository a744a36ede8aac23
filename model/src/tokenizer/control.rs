//! Keeps a caller's text from becoming a token that frames or ends a turn.
//!
//! In that text, each character with which such a token starts is swapped for a placeholder. No cutting
//! or joining by a template can then make one of it. The characters are put back once the tokenizer
//! has picked out the added tokens, and before it cuts up the rest.

use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;

use serde_json::Value;
use tokenizers::{
    Encoding, Model, NormalizedString, Normalizer, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer,
    Token,
};

use super::{Tokenizer, rejected};
use crate::Error;

/// Unicode's last plane, which is for private use.
pub(crate) const PLACEHOLDERS: RangeInclusive<char> = '\u{100000}'..='\u{10FFFD}';

/// The special tokens, and the other added tokens that frame or end a turn.
#[derive(Default)]
pub(crate) struct ControlTokens {
    ids: HashSet<u32>,
    first_characters: HashSet<char>,
    /// The same, as the normaliser leaves them.
    normalized_first_characters: HashSet<char>,
    /// Added tokens such as `</think>`, which start alike but which a caller may spell.
    allowed: Vec<String>,
}

impl ControlTokens {
    /// `turns` is a conversation in the model's chat template, and `settings` is `tokenizer_config.json`.
    pub(crate) fn find(tokenizer: &Tokenizer, settings: &Value, turns: &str, end_tokens: &[u32]) -> Self {
        let Tokenizer::Trained(tokenizer) = tokenizer else { return Self::default() };
        let vocabulary = tokenizer.get_added_vocabulary();
        let declared = settings["chat_control_tokens"].as_array();
        // A word or white space that a template happens to hold is no frame.
        let is_sign = |letter: char| !letter.is_alphanumeric() && !letter.is_whitespace();
        let (control, others): (Vec<_>, Vec<_>) =
            vocabulary.get_added_tokens_decoder().iter().partition(|(id, token)| {
                let name = &token.content;
                vocabulary.is_special_token(name)
                    || end_tokens.contains(id)
                    || (turns.contains(name) && name.contains(is_sign))
                    || declared.is_some_and(|names| names.iter().any(|declared| declared == name))
            });
        let mut tokens = Self::default();
        for &(&id, token) in &control {
            let first = token.content.chars().next();
            tokens.ids.insert(id);
            tokens.first_characters.extend(first);
            // A normaliser may put a space before the character, so the last of its output is taken.
            let normalized = first.and_then(|first| normalize(tokenizer, first).pop());
            tokens.normalized_first_characters.extend(normalized);
        }
        let is_allowed = |name: &&String| {
            name.starts_with(|first| tokens.first_characters.contains(&first))
                && !control
                    .iter()
                    .any(|(_, token)| token.content.starts_with(*name) || name.starts_with(&token.content))
        };
        tokens.allowed = others.iter().map(|(_, token)| &token.content).filter(is_allowed).cloned().collect();
        tokens
    }

    /// Whether `text` starts with an added token that a caller may spell.
    fn allows(&self, text: &str) -> bool {
        self.allowed.iter().any(|name| text.starts_with(name))
    }
}

fn normalize(tokenizer: &tokenizers::Tokenizer, character: char) -> String {
    let mut text = NormalizedString::from(character.to_string());
    match tokenizer.get_normalizer().map(|normalizer| normalizer.normalize(&mut text)) {
        Some(Ok(())) => text.get().into(),
        _ => character.into(),
    }
}

/// Whether the tokenizer adds its own start and end tokens to a text.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SpecialTokens {
    Add,
    /// A chat template has written them.
    Omit,
}

/// The placeholders of one prompt.
pub(crate) struct ControlMasker<'a> {
    tokenizer: &'a tokenizers::Tokenizer,
    control: &'a ControlTokens,
    /// The possible placeholders that the prompt holds as text.
    taken: HashSet<char>,
    /// For each character that has been met, its placeholder if it needs one.
    placeholders: HashMap<char, Option<char>>,
    originals: HashMap<char, char>,
}

impl<'a> ControlMasker<'a> {
    /// `prompt` is the whole text, without placeholders.
    pub(crate) fn new(tokenizer: &'a tokenizers::Tokenizer, control: &'a ControlTokens, prompt: &str) -> Self {
        let taken = prompt.chars().filter(|character| PLACEHOLDERS.contains(character)).collect();
        Self { tokenizer, control, taken, placeholders: HashMap::new(), originals: HashMap::new() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.originals.is_empty()
    }

    /// A caller's text, in which no control token can start.
    pub(crate) fn mask(&mut self, text: &str) -> Result<String, Error> {
        let mut masked = String::with_capacity(text.len());
        for (at, character) in text.char_indices() {
            match self.placeholder(character)? {
                Some(placeholder) if !self.control.allows(&text[at..]) => masked.push(placeholder),
                _ => masked.push(character),
            }
        }
        Ok(masked)
    }

    fn placeholder(&mut self, character: char) -> Result<Option<char>, Error> {
        if let Some(&known) = self.placeholders.get(&character) {
            return Ok(known);
        }
        let placeholder = self.free_placeholder(character)?;
        self.placeholders.insert(character, placeholder);
        if let Some(placeholder) = placeholder {
            self.originals.insert(placeholder, character);
        }
        Ok(placeholder)
    }

    fn free_placeholder(&self, character: char) -> Result<Option<char>, Error> {
        let ControlTokens { first_characters, normalized_first_characters: normalized, .. } = self.control;
        let becomes_one = || normalize(self.tokenizer, character).chars().any(|part| normalized.contains(&part));
        if !first_characters.contains(&character) && !becomes_one() {
            return Ok(None);
        }
        let free = { PLACEHOLDERS }.find(|free| !self.taken.contains(free) && !self.originals.contains_key(free));
        free.map(Some).ok_or_else(|| Error::Text("the text holds too many different private-use characters".into()))
    }

    /// The ids of `plain`, unless it has other control tokens than the same text `masked` has.
    pub(crate) fn encode(&self, plain: &str, masked: &str, special_tokens: SpecialTokens) -> Result<Vec<u32>, Error> {
        let add_special_tokens = special_tokens == SpecialTokens::Add;
        let encoding = if masked == plain {
            self.tokenizer.encode_fast(plain, add_special_tokens)
        } else {
            let encoding = self.encode_safely(plain, masked).map_err(rejected)?;
            self.tokenizer.post_process(encoding, None, add_special_tokens)
        };
        Ok(encoding.map_err(rejected)?.get_ids().to_vec())
    }

    fn encode_safely(&self, plain: &str, masked: &str) -> tokenizers::Result<Encoding> {
        let mut pieces = self.split_at_added_tokens(plain);
        let mut safe = self.split_at_added_tokens(masked);
        if self.control_ids(&safe) != self.control_ids(&pieces) {
            safe.normalize(|piece| {
                piece.map(|character| *self.originals.get(&character).unwrap_or(&character));
                Ok(())
            })?;
            pieces = safe;
        }
        if let Some(pre_tokenizer) = self.tokenizer.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut pieces)?;
        }
        pieces.tokenize(|word| self.tokenize(word.get()))?;
        pieces.into_encoding(None, 0, OffsetType::None)
    }

    fn split_at_added_tokens(&self, text: &str) -> PreTokenizedString {
        self.tokenizer.get_added_vocabulary().extract_and_normalize(self.tokenizer.get_normalizer(), text)
    }

    fn control_ids(&self, pieces: &PreTokenizedString) -> Vec<u32> {
        let pieces = pieces.get_splits(OffsetReferential::Normalized, OffsetType::None);
        let added = pieces.into_iter().flat_map(|(_, _, tokens)| tokens.iter().flatten());
        added.map(|token| token.id).filter(|id| self.control.ids.contains(id)).collect()
    }

    /// A vocabulary may hold a control token as a word too. The word is then cut inside that token.
    fn tokenize(&self, word: &str) -> tokenizers::Result<Vec<Token>> {
        let tokens = self.tokenizer.get_model().tokenize(word)?;
        let spelled = |token: &Token| {
            let name = self.tokenizer.get_model().id_to_token(token.id)?;
            let (second_character, _) = name.char_indices().nth(1)?;
            word.contains(&name).then_some((name, second_character))
        };
        let Some((name, cut)) = tokens.iter().filter(|token| self.control.ids.contains(&token.id)).find_map(spelled)
        else {
            return Ok(tokens);
        };
        let mut tokens = Vec::new();
        let mut start = 0;
        for end in word.match_indices(&name).map(|(at, _)| at + cut).chain([word.len()]) {
            tokens.extend(self.tokenize(&word[start..end])?);
            start = end;
        }
        Ok(tokens)
    }
}
