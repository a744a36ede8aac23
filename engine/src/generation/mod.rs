//! The state of one generation. Its tokens are the truth, and any fabric's KV is only a cache.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use joulemux_fabrics::Sequences;

use joulemux_kernels::decode::{MAX_STEP_ROWS, Row, Slot};
use joulemux_model::{Model, Sampler, StopStrings};
use sha2::{Digest, Sha256};

use crate::jobs::{DecodeTask, Prompt};
use crate::transcript::{DecodeOutput, FinishReason, Sampling, Transcript};
use crate::{Cancel, JobError};

/// No tokenizer makes one token of more text than this, so a longer prompt is refused unread.
const MOST_BYTES_PER_TOKEN: usize = 256;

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

pub(crate) struct Generation {
    pub(crate) slot: Slot,
    model: Arc<Model>,
    /// The prompt, then what has been generated.
    tokens: Vec<u32>,
    prompt_len: usize,
    max_tokens: u32,
    sampler: Sampler,
    stop: StopStrings,
    ignore_eos: bool,
    digest: Sha256,
    finish_reason: Option<FinishReason>,
    cancel: Cancel,
}

impl Generation {
    /// Tokenizes and checks the prompt.
    pub(crate) fn new(task: &DecodeTask, model: Arc<Model>, warnings: &mut Vec<String>) -> Result<Self, JobError> {
        static SLOTS: AtomicU64 = AtomicU64::new(0);
        let tokens = prompt_tokens(task, &model, warnings)?;
        let shape = model.plan().shape();
        if tokens.is_empty() {
            return Err(JobError::invalid("prompt is empty; give at least one token"));
        }
        if let Some((index, id)) = tokens.iter().enumerate().find(|&(_, &id)| id as usize >= shape.vocabulary) {
            return Err(JobError::invalid(format!(
                "prompt[{index}] is {id}; the model's ids are below {}",
                shape.vocabulary
            )));
        }
        if tokens.len() + task.max_tokens as usize > shape.context {
            return Err(too_long(
                &format!("{} tokens and max_tokens is {}", tokens.len(), task.max_tokens),
                shape.context,
            ));
        }
        let digest =
            Sha256::new_with_prefix((tokens.len() as u32).to_le_bytes()).chain_update(bytemuck::cast_slice(&tokens));
        Ok(Self {
            slot: Slot(SLOTS.fetch_add(1, Ordering::Relaxed)),
            model,
            prompt_len: tokens.len(),
            tokens,
            max_tokens: task.max_tokens,
            sampler: task.sampler,
            stop: task.stop.clone(),
            ignore_eos: task.ignore_eos,
            digest,
            finish_reason: None,
            cancel: task.cancel.clone(),
        })
    }

    /// Tokens so far, the prompt's included.
    pub(crate) fn len(&self) -> u32 {
        self.tokens.len() as u32
    }

    pub(crate) fn steps_done(&self) -> u32 {
        (self.tokens.len() - self.prompt_len) as u32
    }

    /// The most steps that may still follow.
    pub(crate) fn steps_left(&self) -> u32 {
        if self.finish_reason.is_some() { 0 } else { self.max_tokens - self.steps_done() }
    }

    /// The tokens that a cache can hold: all but the newest, whose logits are still needed.
    pub(crate) fn cached_tokens(&self) -> &[u32] {
        &self.tokens[..self.tokens.len() - 1]
    }

    /// Up to one step's rows for the tokens that `sequences` lacks.
    pub(crate) fn next_rows(&self, sequences: &Sequences) -> Vec<Row> {
        let first = sequences.held(self.slot);
        let row =
            |(position, &token)| Row { slot: self.slot, position, token, wants_logits: position + 1 == self.len() };
        (first..).zip(&self.tokens[first as usize..]).take(MAX_STEP_ROWS).map(row).collect()
    }

    /// Takes the logits of those of `rows` that wanted them. `rows` is a start of [`Self::next_rows`].
    pub(crate) fn take(&mut self, rows: &[Row], logits: &[i32]) {
        if rows.iter().any(|row| row.wants_logits) {
            self.push(logits);
        }
        if self.cancel.is_cancelled() {
            self.finish_reason.get_or_insert(FinishReason::Cancelled);
        }
    }

    pub(crate) fn was_cancelled(&self) -> bool {
        matches!(self.finish_reason, Some(FinishReason::Cancelled))
    }

    /// The start of the prompt whose KV rows may come from an earlier job.
    pub(crate) fn reusable_tokens(&self) -> &[u32] {
        &self.tokens[..self.prompt_len - 1]
    }

    /// Draws the next token from the newest one's logits.
    fn push(&mut self, logits: &[i32]) {
        let token = self.sampler.sample(logits, self.len());
        // BLAKE3 is several times quicker than SHA-256 on the vocabulary-sized logits of each step.
        self.digest.update(blake3::hash(bytemuck::cast_slice(logits)).as_bytes());
        self.digest.update(token.to_le_bytes());
        self.tokens.push(token);
        // Tokens without a text end this generation alone, and its transcript reports the error.
        if self.ends_with_end_token() || self.stop.reached(&self.model, &self.tokens[self.prompt_len..]).unwrap_or(true)
        {
            self.finish_reason = Some(FinishReason::Stop);
        } else if self.steps_done() == self.max_tokens {
            self.finish_reason = Some(FinishReason::Length);
        }
    }

    fn ends_with_end_token(&self) -> bool {
        !self.ignore_eos && self.tokens.last().is_some_and(|&token| self.model.is_end_token(token))
    }

    /// The record of a finished generation, under a fresh salt.
    pub(crate) fn transcript(&self) -> Result<Transcript, JobError> {
        let (prompt, tokens) = self.tokens.split_at(self.prompt_len);
        let spoken = &tokens[..tokens.len() - usize::from(self.ends_with_end_token())];
        let Sampler { temperature_q16, top_k, top_p_q16, seed } = self.sampler;
        Ok(Transcript {
            salt: hex::encode(crate::jobs::random_bytes::<32>()?),
            prompt: prompt.into(),
            sampling: Sampling { temperature_q16, top_k, top_p_q16, seed: seed.to_string() },
            max_tokens: self.max_tokens,
            stop: self.stop.0.clone(),
            ignore_eos: self.ignore_eos,
            output: DecodeOutput {
                text: self.stop.cut(self.model.decode(spoken)?),
                tokens: tokens.into(),
                finish_reason: self.finish_reason.expect("the generation has finished"),
                digest: format!("sha256:{}", hex::encode(self.digest.clone().finalize())),
            },
        })
    }
}

fn prompt_tokens(task: &DecodeTask, model: &Model, warnings: &mut Vec<String>) -> Result<Vec<u32>, JobError> {
    let context = model.plan().shape().context;
    match &task.prompt {
        Prompt::Tokens(_) if task.chat => {
            Err(JobError::invalid("chat is true, so prompt must be a text, not token ids"))
        }
        Prompt::Tokens(tokens) => Ok(tokens.clone()),
        Prompt::Text(text) if text.len() > context * MOST_BYTES_PER_TOKEN => {
            Err(too_long(&format!("{} bytes", text.len()), context))
        }
        Prompt::Text(text) => {
            if task.chat {
                match model.encode_chat(text)? {
                    Some(tokens) => return Ok(tokens),
                    None => {
                        warnings.push(format!("{} has no chat template, so the prompt was used as it is", task.model))
                    }
                }
            }
            Ok(model.encode(text)?)
        }
    }
}

fn too_long(size: &str, context: usize) -> JobError {
    let detail = format!("prompt has {size}, but the model's context holds {context} tokens in all; ask for less");
    JobError::new("context_length_exceeded", detail)
}
