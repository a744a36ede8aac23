//! One generation, from its prompt to its transcript. The engine and an auditor's replay step the same state.
//!
//! [`GenerationSpec::new`] tokenizes and checks a prompt, once. A [`Generation`] then says which rows to compute next, and
//! takes their logits. Its tokens are the truth, and any fabric's KV is only a cache. This crate knows no device.

mod prompt;
mod recompute;
mod spec;
mod state;
#[cfg(test)]
mod tests;
mod text;
mod vocabulary;

pub use joulemux_model::Detokenizer;
pub use prompt::{guess_token_count, set_date_if_absent};
pub use recompute::Divergence;
pub use spec::{GenerationSpec, with_defaults};
pub use state::{GeneratedToken, Generation};
pub use vocabulary::Vocabulary;
