//! The state of one generation. Its tokens are the truth, and any fabric's KV is only a cache.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use joulemux_fabrics::{RunError, Sequences};
use joulemux_kernels::Refusal;
use joulemux_kernels::decode::{MAX_STEP_ROWS, Row, Slot};
use joulemux_model::{Model, Sampler, StopStrings};
use sha2::{Digest, Sha256};

use super::request::{DecodeTask, Prompt};
use super::transcript::{FinishReason, Sampling, Transcript};
use crate::JobError;

/// A run of steps ends after this long, so that other jobs on the fabric get their turn.
const LONGEST_RUN: Duration = Duration::from_millis(200);
/// No tokenizer makes one token of more text than this, so a longer prompt is refused unread.
const MOST_BYTES_PER_TOKEN: usize = 256;

pub(super) struct Generation {
    pub(super) slot: Slot,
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
}

impl Generation {
    /// Tokenizes and checks the prompt.
    pub(super) fn new(task: &DecodeTask, model: Arc<Model>, warnings: &mut Vec<String>) -> Result<Self, JobError> {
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
        })
    }

    /// Tokens so far, the prompt's included.
    pub(super) fn len(&self) -> u32 {
        self.tokens.len() as u32
    }

    pub(super) fn steps_done(&self) -> u32 {
        (self.tokens.len() - self.prompt_len) as u32
    }

    /// The most steps that may still follow.
    pub(super) fn steps_left(&self) -> u32 {
        if self.finish_reason.is_some() { 0 } else { self.max_tokens - self.steps_done() }
    }

    /// Feeds the next chunk of tokens that `sequences` lacks. If it lacks only the newest, runs up
    /// to `most_steps` steps instead.
    pub(super) fn advance(&mut self, sequences: &mut Sequences, most_steps: u32) -> Result<(), RunError> {
        let (started, last_step) = (Instant::now(), self.steps_done() + most_steps);
        loop {
            let first = sequences.held(self.slot);
            let row =
                |(position, &token)| Row { slot: self.slot, position, token, wants_logits: position + 1 == self.len() };
            let rows: Vec<Row> = (first..).zip(&self.tokens[first as usize..]).take(MAX_STEP_ROWS).map(row).collect();
            let logits = sequences.step(&rows)?;
            if !logits.is_empty() {
                self.push(&logits).map_err(|error| Refusal::Invalid(error.to_string()))?;
            }
            if rows.len() > 1
                || self.steps_left() == 0
                || self.steps_done() == last_step
                || started.elapsed() > LONGEST_RUN
            {
                return Ok(());
            }
        }
    }

    fn push(&mut self, logits: &[i32]) -> Result<(), joulemux_model::Error> {
        let token = self.sampler.sample(logits, self.len());
        // BLAKE3 is several times quicker than SHA-256 on the vocabulary-sized logits of each step.
        self.digest.update(blake3::hash(bytemuck::cast_slice(logits)).as_bytes());
        self.digest.update(token.to_le_bytes());
        self.tokens.push(token);
        if self.ends_with_end_token() || self.stop.reached(&self.model, &self.tokens[self.prompt_len..])? {
            self.finish_reason = Some(FinishReason::Stop);
        } else if self.steps_done() == self.max_tokens {
            self.finish_reason = Some(FinishReason::Length);
        }
        Ok(())
    }

    fn ends_with_end_token(&self) -> bool {
        !self.ignore_eos && self.tokens.last().is_some_and(|&token| self.model.is_end_token(token))
    }

    /// The record of a finished generation, under a fresh salt.
    pub(super) fn transcript(&self) -> Result<Transcript, JobError> {
        let (prompt, tokens) = self.tokens.split_at(self.prompt_len);
        let spoken = &tokens[..tokens.len() - usize::from(self.ends_with_end_token())];
        let Sampler { temperature_q16, top_k, top_p_q16, seed } = self.sampler;
        Ok(Transcript {
            salt: hex::encode(super::random_bytes::<32>()?),
            prompt: prompt.into(),
            sampling: Sampling { temperature_q16, top_k, top_p_q16, seed: seed.to_string() },
            max_tokens: self.max_tokens,
            stop: self.stop.0.clone(),
            ignore_eos: self.ignore_eos,
            output: super::transcript::DecodeOutput {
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
