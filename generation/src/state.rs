//! The state of one generation.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use joulemux_kernels::Logprob;
use joulemux_kernels::decode::{MAX_STEP_ROWS, Row, Slot};
use joulemux_model::Model;
use joulemux_protocol::{DecodeOutput, FinishReason, JobError, Transcript};
use sha2::{Digest, Sha256};

use crate::recompute::ClaimedOutput;
use crate::text::OutputText;
use crate::{Divergence, GenerationSpec};

/// A step is a pass over every token that has no KV row yet. The prefill is step 0.
pub struct Generation {
    slot: Slot,
    model: Arc<Model>,
    spec: GenerationSpec,
    /// The prompt, then what has been generated.
    tokens: Vec<u32>,
    /// The index of the next token whose preceding logits are needed.
    next_logits: usize,
    /// How many positions the last fabric holds.
    computed: usize,
    steps_done: u32,
    digest: Sha256,
    text: OutputText,
    logprobs: Vec<Logprob>,
    /// Why the generation ends by itself, and at what length.
    ending: Option<(FinishReason, usize)>,
    was_cancelled: bool,
    /// Present if the tokens are known, and are only being checked.
    claimed: Option<ClaimedOutput>,
}

/// A token that a step has added.
#[derive(Clone, Debug)]
pub struct GeneratedToken {
    /// Its id.
    pub token: u32,
    /// The whole characters that it has made final.
    pub text: String,
    /// Present if the generation reports them.
    pub logprob: Option<Logprob>,
}

impl Generation {
    /// A generation that has computed nothing yet.
    pub fn new(model: Arc<Model>, spec: GenerationSpec) -> Self {
        static SLOTS: AtomicU64 = AtomicU64::new(0);
        let prompt_len = spec.prompt.len();
        Self {
            slot: Slot(SLOTS.fetch_add(1, Ordering::Relaxed)),
            tokens: spec.prompt.clone(),
            next_logits: if spec.scores_prompt() { 1 } else { prompt_len },
            computed: 0,
            steps_done: 0,
            digest: Sha256::new_with_prefix((prompt_len as u32).to_le_bytes())
                .chain_update(bytemuck::cast_slice(&spec.prompt)),
            text: OutputText::new(&spec.stops.strings, spec.is_chat && model.drops_leading_space()),
            logprobs: Vec::new(),
            ending: None,
            was_cancelled: false,
            claimed: None,
            model,
            spec,
        }
    }

    /// A generation that draws each of the transcript's tokens again. They are known, so it takes one step.
    pub fn recomputing(model: Arc<Model>, transcript: &Transcript) -> Result<Self, JobError> {
        let spec = GenerationSpec::of_transcript(transcript, &model)?;
        let output = transcript.output.clone();
        let mut generation = Self::new(model, spec);
        generation.tokens.extend(&output.tokens);
        if output.tokens.is_empty() {
            // It was cancelled inside its prefill, or only scored its prompt.
            generation.tokens.truncate(1 + output.logprobs.len());
            generation.next_logits = generation.next_logits.min(generation.tokens.len());
        }
        generation.claimed = Some(ClaimedOutput { output, first_difference: None });
        Ok(generation)
    }

    /// Names its KV rows on any fabric.
    pub fn slot(&self) -> Slot {
        self.slot
    }

    /// Tokens so far, the prompt's included.
    pub fn token_count(&self) -> u32 {
        self.tokens.len() as u32
    }

    /// Steps so far, the prefill included.
    pub fn steps_done(&self) -> u32 {
        self.steps_done
    }

    /// The most steps that may still follow.
    pub fn steps_left(&self) -> u32 {
        if self.was_cancelled || (self.ending.is_some() && self.claimed.is_none()) {
            return 0;
        }
        if self.draws_tokens() { self.spec.max_tokens - self.steps_done } else { 1 - self.steps_done }
    }

    fn draws_tokens(&self) -> bool {
        self.spec.max_tokens > 0 && self.claimed.is_none()
    }

    /// The tokens that the last fabric's cache holds. Never the newest, whose row must still run.
    pub fn cached_tokens(&self) -> &[u32] {
        &self.tokens[..self.computed.min(self.tokens.len() - 1)]
    }

    /// Ends the generation here, unless it has ended by itself.
    pub fn cancel(&mut self) {
        self.was_cancelled |= self.steps_left() > 0;
    }

    /// Whether [`Self::cancel`] ended it.
    pub fn was_cancelled(&self) -> bool {
        self.was_cancelled
    }

    /// Up to one step's rows, for a fabric whose cache holds `held` of its positions.
    pub fn next_rows(&self, held: u32) -> Vec<Row> {
        let first = held.min(self.next_logits as u32 - 1);
        let wanted = self.next_logits..self.tokens.len() + usize::from(self.draws_tokens());
        let plan = self.model.plan();
        let long_rope = plan.takes_long_rope(self.next_logits);
        // The logits of a short sequence come first, since later ones need all its positions computed anew.
        let end = plan.short_context().filter(|_| !long_rope).unwrap_or(u32::MAX);
        let tokens = (first..end).zip(&self.tokens[first as usize..]).take(MAX_STEP_ROWS);
        let rows = tokens.map(|(position, &token)| {
            let wants_logits = wanted.contains(&(position as usize + 1));
            Row { slot: self.slot, position, token, wants_logits, long_rope }
        });
        rows.collect()
    }

    /// Takes the logits of those of `rows` that wanted them. `rows` is a start of [`Self::next_rows`].
    pub fn accept_logits(&mut self, rows: &[Row], logits: &[i32]) -> Vec<GeneratedToken> {
        if let Some(last) = rows.last() {
            self.computed = last.position as usize + 1;
        }
        let ends_step = self.computed == self.tokens.len();
        let vocabulary = self.model.plan().shape().vocabulary;
        let generated = logits.chunks_exact(vocabulary).filter_map(|logits| self.process_logits(logits)).collect();
        if ends_step {
            self.steps_done += 1;
            let prompt_len = self.spec.prompt.len();
            if self.spec.max_tokens == 0 && self.tokens.len() >= prompt_len {
                self.ending = Some((FinishReason::Length, prompt_len));
            }
        }
        generated
    }

    /// Scores, draws or checks the token that these logits precede.
    fn process_logits(&mut self, logits: &[i32]) -> Option<GeneratedToken> {
        let index = self.next_logits;
        let is_generated = index >= self.spec.prompt.len();
        if is_generated {
            let drawn = self.spec.sampler.sample(logits, index as u32);
            match &mut self.claimed {
                None => self.tokens.push(drawn),
                Some(claimed) if claimed.first_difference.is_none() && drawn != self.tokens[index] => {
                    claimed.first_difference = Some(index - self.spec.prompt.len());
                }
                Some(_) => {}
            }
        }
        let token = self.tokens[index];
        // BLAKE3 is several times quicker than SHA-256 on the vocabulary-sized logits of each step.
        self.digest.update(blake3::hash(bytemuck::cast_slice(logits)).as_bytes());
        self.digest.update(token.to_le_bytes());
        if let Some(scoring) = self.spec.scoring {
            self.logprobs.push(Logprob::new(logits, token, scoring.top.into()));
        }
        self.next_logits += 1;
        if !is_generated || self.ending.is_some() {
            return None;
        }
        let text = self.detokenize(token);
        Some(GeneratedToken { token, text, logprob: self.logprobs.last().cloned() })
    }

    /// Adds a generated token to the text, and sees whether it is the last. Returns the text that has become final.
    fn detokenize(&mut self, token: u32) -> String {
        let stops = &self.spec.stops;
        let is_end = stops.token_ids.contains(&token) || (!stops.ignore_eos && self.model.is_end_token(token));
        let is_full = self.next_logits - self.spec.prompt.len() >= self.spec.max_tokens as usize;
        let bytes = if is_end { Vec::new() } else { self.model.spelling(token) };
        let is_special = !is_end && bytes.is_empty() && self.spec.version > 1;
        let name = if is_special { self.name_in_a_stop_string(token) } else { None };
        let text = match name {
            Some(name) => self.text.push_name(&name, is_full),
            None => self.text.push(&bytes, is_end || is_full),
        };
        if is_end || self.text.has_stopped() {
            self.ending = Some((FinishReason::Stop, self.next_logits));
        } else if is_full {
            self.ending = Some((FinishReason::Length, self.next_logits));
        }
        text
    }

    /// A token's name, if a stop string holds all of it. So `end` does not stop at `<|endoftext|>`.
    fn name_in_a_stop_string(&self, token: u32) -> Option<String> {
        self.model.token_name(token).filter(|name| self.spec.stops.strings.iter().any(|stop| stop.contains(name)))
    }

    fn output(&self) -> DecodeOutput {
        DecodeOutput {
            text: self.text.whole(),
            tokens: self.tokens.get(self.spec.prompt.len()..).unwrap_or_default().into(),
            finish_reason: self.ending.map_or(FinishReason::Cancelled, |(reason, _)| reason),
            digest: format!("sha256:{}", hex::encode(self.digest.clone().finalize())),
            logprobs: self.logprobs.clone(),
        }
    }

    /// The record so far. A generation that has not ended counts as cancelled.
    pub fn transcript(&self, salt: [u8; 32]) -> Transcript {
        let GenerationSpec { version, prompt, is_chat, date, sampler, max_tokens, stops, scoring } = self.spec.clone();
        Transcript {
            version,
            salt: hex::encode(salt),
            prompt,
            chat: is_chat,
            date,
            sampling: sampler.into(),
            max_tokens,
            stop: stops.strings,
            stop_token_ids: stops.token_ids,
            ignore_eos: stops.ignore_eos,
            scoring,
            output: self.output(),
        }
    }

    /// The verdict of a generation from [`Self::recomputing`] that has run its step.
    pub fn compare(&self) -> Result<(), Divergence> {
        let ClaimedOutput { output: claimed, first_difference } = self.claimed.as_ref().expect("it has a transcript");
        let computed = self.output();
        let could_go_on = self.ending.is_none() || claimed.tokens.is_empty();
        let was_cut_short = claimed.finish_reason == FinishReason::Cancelled && could_go_on;
        if let Some(index) = first_difference {
            Err(Divergence::Token(*index))
        } else if computed.digest != claimed.digest {
            Err(Divergence::Digest)
        } else if computed.logprobs != claimed.logprobs {
            Err(Divergence::Logprobs)
        } else if !was_cut_short && self.ending != Some((claimed.finish_reason, self.tokens.len())) {
            Err(Divergence::Ending)
        } else if computed.text != claimed.text {
            Err(Divergence::Text)
        } else {
            Ok(())
        }
    }
}
