//! Computing a transcript again. Its tokens are known, so all its steps fit in one prefill.

use std::sync::Arc;

use joulemux_model::Model;

use super::prompt::{check_ids, too_long};
use super::{Generation, Stops};
use crate::JobError;
use crate::transcript::{DecodeOutput, FinishReason, Transcript};

/// How a transcript differs from what was computed. It holds nothing of the prompt or the answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Divergence {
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

/// What a following generation is held against.
pub(super) struct Claim {
    output: DecodeOutput,
    /// The index, among the generated tokens, of the first that the sampler did not draw.
    pub(super) first_difference: Option<usize>,
}

impl Generation {
    /// A generation of one step that draws each of the transcript's tokens again.
    pub(crate) fn following(model: Arc<Model>, transcript: &Transcript) -> Result<Self, JobError> {
        let Transcript { prompt, output, .. } = transcript;
        let unsound = |field| JobError::invalid(format!("the transcript's {field} cannot come from any job"));
        let sampler = transcript.sampling.sampler().ok_or_else(|| unsound("sampling"))?;
        if prompt.is_empty() {
            return Err(unsound("prompt"));
        }
        check_ids("prompt", prompt, &model)?;
        check_ids("output.tokens", &output.tokens, &model)?;
        let context = model.plan().shape().context;
        if prompt.len() + output.tokens.len() > context {
            return Err(too_long(Some((prompt.len(), output.tokens.len())), context));
        }
        let stops = Stops {
            strings: transcript.stop.clone(),
            token_ids: transcript.stop_token_ids.clone(),
            ignore_eos: transcript.ignore_eos,
        };
        let mut generation = Self {
            version: transcript.version,
            ..Self::start(
                model,
                prompt.clone(),
                transcript.max_tokens,
                sampler,
                transcript.scoring,
                stops,
                transcript.chat,
            )
        };
        generation.tokens.extend(&output.tokens);
        if output.tokens.is_empty() {
            // It was cancelled inside its prefill, or only scored its prompt.
            generation.tokens.truncate(1 + output.logprobs.len());
            generation.judged = generation.judged.min(generation.tokens.len());
        }
        generation.claim = Some(Claim { output: output.clone(), first_difference: None });
        Ok(generation)
    }

    /// The verdict of a following generation that has run its step.
    pub(crate) fn agrees(&self) -> Result<(), Divergence> {
        let Claim { output: claimed, first_difference } = self.claim.as_ref().expect("it follows a transcript");
        let computed = self.output();
        let could_go_on = self.ending.is_none() || claimed.tokens.is_empty();
        let was_cut_short = claimed.finish_reason == FinishReason::Cancelled && could_go_on;
        let ends_alike = was_cut_short || self.ending == Some((claimed.finish_reason, self.tokens.len()));
        let faults = [
            first_difference.map(Divergence::Token),
            (computed.digest != claimed.digest).then_some(Divergence::Digest),
            (computed.logprobs != claimed.logprobs).then_some(Divergence::Logprobs),
            (!ends_alike).then_some(Divergence::Ending),
            (computed.text != claimed.text).then_some(Divergence::Text),
        ];
        faults.into_iter().flatten().next().map_or(Ok(()), Err)
    }
}
