//! The state of one generation. Its tokens are the truth, and any fabric's KV is only a cache.

mod follow;
mod prompt;
mod sampling;
mod stops;
mod stream;
#[cfg(test)]
mod tests;
mod text;
mod vocabulary;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use joulemux_fabrics::Sequences;
pub use joulemux_kernels::Logprob;
use joulemux_kernels::Sampler;
use joulemux_kernels::decode::{MAX_STEP_ROWS, Row, Slot};
pub use joulemux_model::Detokenizer;
use joulemux_model::Model;
use sha2::{Digest, Sha256};

use self::follow::Claim;
pub(crate) use self::follow::Divergence;
pub(crate) use self::prompt::{MessageJson, Prompt, PromptJson};
pub(crate) use self::sampling::SamplingOptions;
pub(crate) use self::stops::Stops;
pub(crate) use self::stream::Listener;
pub use self::stream::Piece;
use self::text::Text;
pub use self::vocabulary::Vocabulary;
use crate::jobs::DecodeTask;
use crate::transcript::{DecodeOutput, FinishReason, Sampling, Scoring, TRANSCRIPT_VERSION, Transcript};
use crate::{Cancel, JobError};

/// A generation as its job and the fabric that is stepping it both hold it. They take turns.
#[derive(Clone)]
pub(crate) struct SharedGeneration(Arc<Mutex<Generation>>);

impl SharedGeneration {
    pub(crate) fn new(generation: Generation) -> Self {
        Self(Arc::new(Mutex::new(generation)))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Generation> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A step is a pass over every token that has no KV row yet. The prefill is step 0.
pub(crate) struct Generation {
    pub(crate) slot: Slot,
    model: Arc<Model>,
    max_tokens: u32,
    sampler: Sampler,
    scoring: Option<Scoring>,
    stops: Stops,
    // These three are as in its transcript.
    version: u32,
    is_chat: bool,
    date: Option<String>,

    /// The prompt, then what has been generated.
    tokens: Vec<u32>,
    prompt_len: usize,
    /// The index of the next token whose preceding logits are needed.
    judged: usize,
    /// How many positions the last fabric holds.
    computed: usize,
    steps_done: u32,
    digest: Sha256,
    text: Text,
    logprobs: Vec<Logprob>,
    /// Why the generation ends by itself, and at what length.
    ending: Option<(FinishReason, usize)>,
    was_cancelled: bool,

    cancel: Cancel,
    listener: Option<Listener>,
    fabric: Arc<str>,
    /// Present if the tokens are known, and are only being checked.
    claim: Option<Claim>,
}

impl Generation {
    /// Tokenizes and checks the prompt.
    pub(crate) fn new(task: &DecodeTask, model: Arc<Model>, warnings: &mut Vec<String>) -> Result<Self, JobError> {
        let (tokens, context) = (task.prompt.tokens(&model, warnings)?, model.plan().shape().context);
        let room = context.saturating_sub(tokens.len()).max(1) as u32;
        let max_tokens = if task.fit_context { task.max_tokens.min(room) } else { task.max_tokens };
        if tokens.len() + max_tokens as usize > context {
            return Err(prompt::too_long(Some((tokens.len(), max_tokens as usize)), context));
        }
        prompt::check_ids("stop_token_ids", &task.stops.token_ids, &model)?;
        let sampler = task.sampling.sampler(model.sampling_defaults())?;
        let is_chat = matches!(task.prompt, Prompt::Chat { .. });
        warnings.extend(task.sampling.warning(model.sampling_defaults()));
        Ok(Self {
            date: task.prompt.date().map(String::from),
            cancel: task.cancel.clone(),
            listener: task.listener.clone(),
            ..Self::start(model, tokens, max_tokens, sampler, task.scoring, task.stops.clone(), is_chat)
        })
    }

    fn start(
        model: Arc<Model>,
        prompt: Vec<u32>,
        max_tokens: u32,
        sampler: Sampler,
        scoring: Option<Scoring>,
        stops: Stops,
        is_chat: bool,
    ) -> Self {
        static SLOTS: AtomicU64 = AtomicU64::new(0);
        let prompt_len = prompt.len();
        Self {
            slot: Slot(SLOTS.fetch_add(1, Ordering::Relaxed)),
            text: Text::new(&stops.strings, is_chat && model.drops_leading_space()),
            model,
            max_tokens,
            sampler,
            scoring,
            stops,
            version: TRANSCRIPT_VERSION,
            is_chat,
            date: None,
            digest: Sha256::new_with_prefix((prompt_len as u32).to_le_bytes())
                .chain_update(bytemuck::cast_slice(&prompt)),
            tokens: prompt,
            prompt_len,
            judged: if scoring.is_some_and(|scoring| scoring.prompt) { 1 } else { prompt_len },
            computed: 0,
            steps_done: 0,
            logprobs: Vec::new(),
            ending: None,
            was_cancelled: false,
            cancel: Cancel::default(),
            listener: None,
            fabric: "".into(),
            claim: None,
        }
    }

    /// Says where the next steps run, which the listener is told with each token.
    pub(crate) fn set_fabric(&mut self, id: &str) {
        self.fabric = id.into();
    }

    /// Tokens so far, the prompt's included.
    pub(crate) fn len(&self) -> u32 {
        self.tokens.len() as u32
    }

    pub(crate) fn steps_done(&self) -> u32 {
        self.steps_done
    }

    /// The most steps that may still follow.
    pub(crate) fn steps_left(&self) -> u32 {
        if self.was_cancelled || (self.ending.is_some() && self.claim.is_none()) {
            return 0;
        }
        if self.draws_tokens() { self.max_tokens - self.steps_done } else { 1 - self.steps_done }
    }

    fn draws_tokens(&self) -> bool {
        self.max_tokens > 0 && self.claim.is_none()
    }

    /// The tokens that the last fabric's cache holds. Never the newest, whose row must still run.
    pub(crate) fn cached_tokens(&self) -> &[u32] {
        &self.tokens[..self.computed.min(self.tokens.len() - 1)]
    }

    /// The start of the prompt whose KV rows may come from an earlier job.
    pub(crate) fn reusable_tokens(&self) -> &[u32] {
        let is_all_needed = self.claim.is_some() || self.scoring.is_some_and(|scoring| scoring.prompt);
        &self.tokens[..if is_all_needed { 0 } else { self.prompt_len - 1 }]
    }

    pub(crate) fn was_cancelled(&self) -> bool {
        self.was_cancelled
    }

    /// Up to one step's rows for the tokens that `sequences` lacks.
    pub(crate) fn next_rows(&self, sequences: &Sequences) -> Vec<Row> {
        let first = sequences.held(self.slot).min(self.judged as u32 - 1);
        let judging = self.judged..self.tokens.len() + usize::from(self.draws_tokens());
        let row = |(position, &token)| {
            let wants_logits = judging.contains(&(position as usize + 1));
            Row { slot: self.slot, position, token, wants_logits }
        };
        (first..).zip(&self.tokens[first as usize..]).take(MAX_STEP_ROWS).map(row).collect()
    }

    /// Takes the logits of those of `rows` that wanted them. `rows` is a start of [`Self::next_rows`].
    pub(crate) fn take(&mut self, rows: &[Row], logits: &[i32]) {
        self.computed = rows.last().map_or(self.computed, |row| row.position as usize + 1);
        let ends_step = self.computed == self.tokens.len();
        logits.chunks_exact(self.model.plan().shape().vocabulary).for_each(|logits| self.judge(logits));
        if ends_step {
            self.steps_done += 1;
            if self.max_tokens == 0 && self.tokens.len() >= self.prompt_len {
                self.ending = Some((FinishReason::Length, self.prompt_len));
            }
        }
        self.was_cancelled |= self.steps_left() > 0 && self.cancel.is_cancelled();
    }

    /// Scores, draws or checks the token that these logits precede.
    fn judge(&mut self, logits: &[i32]) {
        let (index, is_generated) = (self.judged, self.judged >= self.prompt_len);
        if is_generated {
            let drawn = self.sampler.sample(logits, index as u32);
            match &mut self.claim {
                None => self.tokens.push(drawn),
                Some(_) if drawn == self.tokens[index] => {}
                Some(claim) => _ = claim.first_difference.get_or_insert(index - self.prompt_len),
            }
        }
        let token = self.tokens[index];
        // BLAKE3 is several times quicker than SHA-256 on the vocabulary-sized logits of each step.
        self.digest.update(blake3::hash(bytemuck::cast_slice(logits)).as_bytes());
        self.digest.update(token.to_le_bytes());
        self.logprobs.extend(self.scoring.map(|scoring| Logprob::new(logits, token, scoring.top.into())));
        self.judged += 1;
        if is_generated && self.ending.is_none() {
            self.spell(token);
        }
    }

    /// Adds a generated token to the text, and sees whether it is the last.
    fn spell(&mut self, token: u32) {
        let is_end = self.stops.is_end(&self.model, token);
        let is_full = self.judged - self.prompt_len >= self.max_tokens as usize;
        let text = if is_end { self.text.push(&[], true) } else { self.add_to_text(token, is_full) };
        if let Some(listener) = &self.listener {
            let (fabric, logprob) = (Arc::clone(&self.fabric), self.logprobs.last().cloned());
            listener.tell(Piece { token, text, fabric, logprob });
        }
        if is_end || self.text.has_stopped() {
            self.ending = Some((FinishReason::Stop, self.judged));
        } else if is_full {
            self.ending = Some((FinishReason::Length, self.judged));
        }
    }

    /// Returns the text that has become final.
    fn add_to_text(&mut self, token: u32, is_last: bool) -> String {
        let bytes = self.model.spelling(token);
        let is_special = self.version > 1 && bytes.is_empty();
        match is_special.then(|| self.stops.name_in_a_string(&self.model, token)).flatten() {
            Some(name) => self.text.push_name(&name, is_last),
            None => self.text.push(&bytes, is_last),
        }
    }

    fn output(&self) -> DecodeOutput {
        DecodeOutput {
            text: self.text.whole(),
            tokens: self.tokens.get(self.prompt_len..).unwrap_or_default().into(),
            finish_reason: self.ending.map_or(FinishReason::Cancelled, |(reason, _)| reason),
            digest: format!("sha256:{}", hex::encode(self.digest.clone().finalize())),
            logprobs: self.logprobs.clone(),
        }
    }

    /// The record so far, under a fresh salt. A generation that has not ended counts as cancelled.
    pub(crate) fn transcript(&self) -> Result<Transcript, JobError> {
        Ok(Transcript {
            version: self.version,
            salt: hex::encode(crate::jobs::random_bytes::<32>()?),
            prompt: self.tokens.iter().copied().take(self.prompt_len).collect(),
            chat: self.is_chat,
            date: self.date.clone(),
            sampling: Sampling::of(self.sampler),
            max_tokens: self.max_tokens,
            stop: self.stops.strings.clone(),
            stop_token_ids: self.stops.token_ids.clone(),
            ignore_eos: self.stops.ignore_eos,
            scoring: self.scoring,
            output: self.output(),
        })
    }
}
