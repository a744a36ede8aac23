//! All that decides a generation, once its request has met its model.

use joulemux_kernels::Sampler;
use joulemux_model::{Model, SamplingDefaults};
use joulemux_protocol::{
    DecodeTask, JobError, Prompt, SamplingOptions, Scoring, Stops, TRANSCRIPT_VERSION, Transcript,
};

use crate::prompt::{self, check_context, check_ids};

/// The settings of a transcript. Any number of generations can start from one, and all give the same.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "named as in `Transcript`")]
pub struct GenerationSpec {
    pub version: u32,
    pub prompt: Vec<u32>,
    pub is_chat: bool,
    pub date: Option<String>,
    pub sampler: Sampler,
    /// It fits the model's context. It may be lowered afterwards.
    pub max_tokens: u32,
    pub stops: Stops,
    pub scoring: Option<Scoring>,
}

impl GenerationSpec {
    /// Tokenizes and checks the prompt.
    pub fn new(task: &DecodeTask, model: &Model, warnings: &mut Vec<String>) -> Result<Self, JobError> {
        let tokens = prompt::tokenize(&task.prompt, model, warnings)?;
        let room = model.plan().shape().context.saturating_sub(tokens.len()).max(1) as u32;
        let max_tokens = if task.fit_context { task.max_tokens.min(room) } else { task.max_tokens };
        check_context(tokens.len(), max_tokens as usize, model)?;
        check_ids("stop_token_ids", &task.stops.token_ids, model)?;

        let defaults = model.sampling_defaults();
        if task.sampling.model_defaults && !defaults.unapplied.is_empty() {
            warnings.push(format!("these defaults of the model are not applied: {}", defaults.unapplied.join(", ")));
        }
        let SamplingOptions { temperature, top_k, top_p, seed, .. } = with_defaults(task.sampling, defaults);
        Ok(Self {
            version: TRANSCRIPT_VERSION,
            prompt: tokens,
            is_chat: matches!(task.prompt, Prompt::Chat { .. }),
            date: prompt::date(&task.prompt).map(String::from),
            sampler: Sampler::new(temperature.unwrap_or(0.0), top_k.unwrap_or(0), top_p.unwrap_or(1.0), seed)?,
            max_tokens,
            stops: task.stops.clone(),
            scoring: task.scoring,
        })
    }

    /// The settings of a transcript that may come from anywhere, if a job of this model could have had them.
    pub(crate) fn of_transcript(transcript: &Transcript, model: &Model) -> Result<Self, JobError> {
        let impossible = |field| JobError::invalid(format!("the transcript's {field} cannot come from any job"));
        let sampler = transcript.sampling.sampler().ok_or_else(|| impossible("sampling"))?;
        if transcript.prompt.is_empty() {
            return Err(impossible("prompt"));
        }
        check_ids("prompt", &transcript.prompt, model)?;
        check_ids("output.tokens", &transcript.output.tokens, model)?;
        check_context(transcript.prompt.len(), transcript.output.tokens.len(), model)?;
        Ok(Self {
            version: transcript.version,
            prompt: transcript.prompt.clone(),
            is_chat: transcript.chat,
            date: transcript.date.clone(),
            sampler,
            max_tokens: transcript.max_tokens,
            stops: Stops {
                strings: transcript.stop.clone(),
                token_ids: transcript.stop_token_ids.clone(),
                ignore_eos: transcript.ignore_eos,
            },
            scoring: transcript.scoring,
        })
    }

    /// The start of the prompt whose KV rows may come from an earlier job.
    pub fn reusable_tokens(&self) -> &[u32] {
        if self.scores_prompt() { &[] } else { &self.prompt[..self.prompt.len() - 1] }
    }

    pub(crate) fn scores_prompt(&self) -> bool {
        self.scoring.is_some_and(|scoring| scoring.prompt)
    }
}

/// The same sampling, with no need of the model's defaults any more.
pub fn with_defaults(options: SamplingOptions, defaults: &SamplingDefaults) -> SamplingOptions {
    if !options.model_defaults {
        return options;
    }
    SamplingOptions {
        temperature: options.temperature.or(defaults.temperature).or(Some(1.0)),
        top_k: options.top_k.or(defaults.top_k),
        top_p: options.top_p.or(defaults.top_p),
        seed: options.seed,
        model_defaults: false,
    }
}
