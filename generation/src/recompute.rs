//! What computing a transcript again can show.

use joulemux_protocol::DecodeOutput;

/// How a transcript differs from what was computed. It holds nothing of the prompt or the answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages describe them")]
pub enum Divergence {
    #[error("generated token {0} (counting from 0) is not the one that the model gives")]
    Token(usize),
    #[error("every token is the same, but the digest of the logits is not")]
    Digest,
    #[error("the tokens and the logits are the same, but the log-probabilities are not")]
    Logprobs,
    #[error("the generation does not end where, or for the reason that, its settings say")]
    Ending,
    #[error("the text is not what the tokens spell")]
    Text,
}

/// What a recomputed generation is held against.
pub(crate) struct ClaimedOutput {
    pub(crate) output: DecodeOutput,
    /// The index, among the generated tokens, of the first that the sampler did not draw.
    pub(crate) first_difference: Option<usize>,
}
