//! What a front end needs of a model to show its tokens.

use std::sync::Arc;

use joulemux_model::Model;

use crate::{Engine, JobError};

/// The tokens of a served model.
#[derive(Clone)]
pub struct Vocabulary(Arc<Model>);

impl Engine {
    /// Fails if this machine does not serve the model, or has not loaded it yet.
    pub fn vocabulary(&self, model: &str) -> Result<Vocabulary, JobError> {
        match self.model(model) {
            Ok(served) => Ok(Vocabulary(Arc::clone(&served.model))),
            Err(error) => {
                self.model_elsewhere(model, error)?;
                let cause = format!("logprobs and echo need the tokenizer of {model}, which only other nodes serve");
                Err(JobError::invalid(format!("{cause}; ask one of those, or start this node with that --model")))
            }
        }
    }
}

impl Vocabulary {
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
