//! What a front end needs of a model to show its tokens.

use std::sync::Arc;

use joulemux_model::Model;

/// The tokens of a served model.
#[derive(Clone)]
pub struct Vocabulary(Arc<Model>);

impl Vocabulary {
    /// The tokens of this model.
    pub fn new(model: Arc<Model>) -> Self {
        Self(model)
    }

    /// The bytes that a token adds to a text, which may be part of a character.
    pub fn spelling(&self, token: u32) -> Vec<u8> {
        self.0.spelling(token)
    }

    /// Its spelling, or the name of a special token.
    pub fn label(&self, token: u32) -> Vec<u8> {
        let spelling = self.spelling(token);
        if spelling.is_empty() { self.0.token_name(token).unwrap_or_default().into() } else { spelling }
    }

    /// The text that some tokens spell.
    pub fn text(&self, tokens: &[u32]) -> String {
        self.0.decode(tokens)
    }
}
