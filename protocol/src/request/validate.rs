//! Every check of a job that needs no tensor or model.

use joulemux_kernels::Sampler;
use joulemux_scheduler::Policy;

use super::{DecodeTask, JobBody, JobRequest, Prompt, SamplingOptions, Seed, Stops, Strings, Task};
use crate::{JobError, Op, Scoring, TensorOperands, TensorTask, is_cluster_fabric_name};

const DEFAULT_MAX_TOKENS: u32 = 16;
const MAX_LIST_ENTRIES: usize = 1024;
const MAX_STOP_STRINGS: usize = 16;
const MAX_STRING_BYTES: usize = 1024;
const MAX_TOP_LOGPROBS: u32 = 20;

impl JobBody {
    /// Checks the fields. Each is taken by what uses it, so what is left does not belong.
    pub fn into_request(mut self, seed_if_absent: u64) -> Result<JobRequest, JobError> {
        check_length("nonce", self.nonce.as_deref())?;
        check_length("cache_salt", self.cache_salt.as_deref())?;
        let policy = self.policy()?;
        let task = match self.op {
            Op::Gemm => {
                let operands = Box::new([required("a", self.a.take())?, required("b", self.b.take())?]);
                Task::Tensor(TensorTask { operands: TensorOperands::Gemm(operands), output: self.output.take() })
            }
            Op::Softmax => {
                let x = Box::new(required("x", self.x.take())?);
                Task::Tensor(TensorTask { operands: TensorOperands::Softmax(x), output: self.output.take() })
            }
            Op::Decode => Task::Decode(Box::new(self.decode_task(seed_if_absent)?)),
        };
        if let Some(name) = self.leftover_field() {
            return Err(JobError::invalid_field(name, "is not a field of this op; leave it out"));
        }
        Ok(JobRequest {
            task,
            policy,
            nonce: self.nonce,
            cross_check: self.cross_check.unwrap_or(false),
            measure: self.measure.unwrap_or(false),
        })
    }

    fn policy(&mut self) -> Result<Policy, JobError> {
        let exclude = strings("exclude", self.exclude.take(), MAX_LIST_ENTRIES)?;
        // A misspelt name would exclude nothing, and the job would run where it must not.
        if let Some(name) = exclude.iter().find(|name| !is_cluster_fabric_name(name)) {
            let fix = "use a kind (cpu, cuda, webgpu), or an id such as cuda:0 or NODE/cpu";
            return Err(JobError::invalid_field("exclude", format_args!("names `{name}`; {fix}")));
        }
        let max_slowdown_percent = match self.max_slowdown {
            None => Policy::default().max_slowdown_percent,
            Some(times) if times == 0.0 || times >= 1.0 => (times * 100.0).round() as u32,
            Some(times) => {
                let fault = format_args!("is {times}; use 1 or more, or 0 for no cap");
                return Err(JobError::invalid_field("max_slowdown", fault));
            }
        };
        if self.fabric.is_some() && self.fabric_schedule.is_some() {
            return Err(JobError::invalid("fabric and fabric_schedule are both set; use one"));
        }
        Ok(Policy {
            objective: self.objective.unwrap_or_default(),
            pin: self.fabric.take(),
            exclude,
            deadline_ms: self.deadline_ms,
            max_slowdown_percent,
            node: None,
        })
    }

    fn decode_task(&mut self, seed_if_absent: u64) -> Result<DecodeTask, JobError> {
        let max_tokens = self.max_tokens.take().unwrap_or(DEFAULT_MAX_TOKENS);
        Ok(DecodeTask {
            model: required("model", self.model.take())?,
            prompt: Prompt::from_fields(
                self.prompt.take(),
                self.messages.take(),
                self.chat.take(),
                self.chat_template_kwargs.take(),
            )?,
            max_tokens,
            fit_context: self.fit_context.take().unwrap_or(false),
            scoring: self.scoring(max_tokens)?,
            sampling: self.sampling(seed_if_absent)?,
            stops: self.stops()?,
            prefix_cache: self.prefix_cache.take().unwrap_or(true),
            cache_salt: self.cache_salt.take(),
            store: self.store.take().unwrap_or(true),
            schedule: self.schedule()?,
        })
    }

    fn scoring(&mut self, max_tokens: u32) -> Result<Option<Scoring>, JobError> {
        let prompt = self.score_prompt.take().unwrap_or(false);
        if max_tokens == 0 && !prompt {
            let fault = "is 0; use 1 or more, or set score_prompt to generate nothing";
            return Err(JobError::invalid_field("max_tokens", fault));
        }
        match self.logprobs.take() {
            Some(top) if top > MAX_TOP_LOGPROBS => {
                Err(JobError::invalid_field("logprobs", format_args!("is {top}; use 0 to {MAX_TOP_LOGPROBS}")))
            }
            Some(top) => Ok(Some(Scoring { top: top as u8, prompt })),
            None if prompt => Ok(Some(Scoring { top: 0, prompt })),
            None => Ok(None),
        }
    }

    /// A model's defaults are within range, so the job's own values can be checked without it.
    fn sampling(&mut self, seed_if_absent: u64) -> Result<SamplingOptions, JobError> {
        let seed = match self.seed.take() {
            None => seed_if_absent,
            Some(Seed::Number(seed)) => seed,
            Some(Seed::Text(text)) => text
                .parse()
                .map_err(|_| JobError::invalid_field("seed", format_args!("is {text:?}; use 0 to 2^64 - 1")))?,
        };
        if let Some(temperature) = self.temperature {
            Sampler::new(temperature, 0, 1.0, 0).map_err(|fault| JobError::from(fault).with_param("temperature"))?;
        }
        if let Some(top_p) = self.top_p {
            Sampler::new(0.0, 0, top_p, 0).map_err(|fault| JobError::from(fault).with_param("top_p"))?;
        }
        Ok(SamplingOptions {
            temperature: self.temperature.take(),
            top_k: self.top_k.take(),
            top_p: self.top_p.take(),
            seed,
            model_defaults: self.model_defaults.take().unwrap_or(false),
        })
    }

    fn stops(&mut self) -> Result<Stops, JobError> {
        let token_ids = self.stop_token_ids.take().unwrap_or_default();
        check_entries("stop_token_ids", token_ids.len(), MAX_LIST_ENTRIES)?;
        let strings = strings("stop", self.stop.take(), MAX_STOP_STRINGS)?;
        Ok(Stops { strings, token_ids, ignore_eos: self.ignore_eos.take().unwrap_or(false) })
    }

    fn schedule(&mut self) -> Result<Vec<String>, JobError> {
        match self.fabric_schedule.take() {
            Some(ids) if ids.is_empty() => Err(JobError::invalid_field("fabric_schedule", "is empty; name a fabric")),
            ids => strings("fabric_schedule", ids.map(Strings::Many), MAX_LIST_ENTRIES),
        }
    }

    fn leftover_field(&self) -> Option<&'static str> {
        macro_rules! first_set {
            ($($field:ident)*) => { None$(.or(self.$field.as_ref().map(|_| stringify!($field))))* };
        }
        first_set!(
            a b x output model prompt messages chat chat_template_kwargs logprobs score_prompt max_tokens fit_context
            temperature top_k top_p model_defaults seed stop stop_token_ids ignore_eos prefix_cache cache_salt store
            fabric_schedule
        )
    }
}

fn required<T>(name: &str, field: Option<T>) -> Result<T, JobError> {
    field.ok_or_else(|| JobError::invalid_field(name, "is missing; this op needs it"))
}

fn check_length(name: &str, text: Option<&str>) -> Result<(), JobError> {
    let size_bytes = text.map_or(0, str::len);
    if size_bytes > MAX_STRING_BYTES {
        let fault = format_args!("has {size_bytes} bytes; use at most {MAX_STRING_BYTES}");
        return Err(JobError::invalid_field(name, fault));
    }
    Ok(())
}

fn check_entries(name: &str, entries: usize, max_entries: usize) -> Result<(), JobError> {
    if entries > max_entries {
        return Err(JobError::invalid_field(name, format_args!("has {entries} entries; use at most {max_entries}")));
    }
    Ok(())
}

fn strings(name: &str, field: Option<Strings>, max_entries: usize) -> Result<Vec<String>, JobError> {
    let list = match field {
        None => Vec::new(),
        Some(Strings::One(text)) => vec![text],
        Some(Strings::Many(list)) => list,
    };
    check_entries(name, list.len(), max_entries)?;
    if list.iter().any(String::is_empty) {
        return Err(JobError::invalid_field(name, "holds an empty string; leave it out"));
    }
    if let Some(long) = list.iter().find(|text| text.len() > MAX_STRING_BYTES) {
        let fault = format_args!("holds a string of {} bytes; use at most {MAX_STRING_BYTES}", long.len());
        return Err(JobError::invalid_field(name, fault));
    }
    Ok(list)
}
