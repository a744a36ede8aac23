//! What ends a generation before its `max_tokens`.

use joulemux_model::Model;

#[derive(Clone, Debug, Default)]
pub(crate) struct Stops {
    pub(crate) strings: Vec<String>,
    /// These end it beside the model's end tokens, and under `ignore_eos` too.
    pub(crate) token_ids: Vec<u32>,
    pub(crate) ignore_eos: bool,
}

impl Stops {
    pub(super) fn is_end(&self, model: &Model, token: u32) -> bool {
        self.token_ids.contains(&token) || (!self.ignore_eos && model.is_end_token(token))
    }

    /// A token's name, if a stop string holds all of it. So `end` does not stop at `<|endoftext|>`.
    pub(super) fn name_in_a_string(&self, model: &Model, token: u32) -> Option<String> {
        model.token_name(token).filter(|name| self.strings.iter().any(|stop| stop.contains(name)))
    }
}
