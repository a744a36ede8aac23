//! The body of `POST /v1/jobs`, and every check that needs no tensor or model.

use std::fmt;
use std::marker::PhantomData;

use joulemux_model::SamplingDefaults;
use joulemux_scheduler::{Objective, Policy};
use serde::de::value::{MapAccessDeserializer, StringDeserializer};
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::census::Census;
use super::{DecodeTask, Request, Task};
use crate::config::is_cluster_fabric_name;
use crate::generation::{MessageJson, Prompt, PromptJson, SamplingOptions, Stops};
use crate::tensors::{Operands, OutputForm, TensorJson, TensorTask};
use crate::transcript::Scoring;
use crate::{Cancel, JobError};

/// A million tokens of text take about a quarter of this.
const MAX_BYTES_BESIDE_TENSORS: usize = 16 << 20;
const DEFAULT_MAX_TOKENS: u32 = 16;
const MAX_LIST_ENTRIES: usize = 1024;
const MAX_STOP_STRINGS: usize = 16;
const MAX_STRING_BYTES: usize = 1024;
const MAX_TOP_LOGPROBS: u32 = 20;

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a whole number from 0 to 2^64 - 1, or its decimal string")]
enum Seed {
    Number(u64),
    Text(String),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, or a list of strings")]
enum Strings {
    One(String),
    Many(Vec<String>),
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Op {
    Gemm,
    Softmax,
    Decode,
}

/// Every field of every operation. Each is taken by what uses it, so what is left does not belong.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Body {
    op: Choice<Op>,
    a: Option<Object<TensorJson>>,
    b: Option<Object<TensorJson>>,
    x: Option<Object<TensorJson>>,
    output: Option<Choice<OutputForm>>,

    model: Option<String>,
    prompt: Option<PromptJson>,
    messages: Option<Vec<Object<MessageJson>>>,
    chat: Option<bool>,
    chat_template_kwargs: Option<Map<String, Value>>,
    logprobs: Option<u32>,
    score_prompt: Option<bool>,
    max_tokens: Option<u32>,
    fit_context: Option<bool>,
    temperature: Option<f64>,
    top_k: Option<u32>,
    top_p: Option<f64>,
    model_defaults: Option<bool>,
    seed: Option<Seed>,
    stop: Option<Strings>,
    stop_token_ids: Option<Vec<u32>>,
    ignore_eos: Option<bool>,
    prefix_cache: Option<bool>,
    cache_salt: Option<String>,
    store: Option<bool>,
    fabric_schedule: Option<Vec<String>>,

    fabric: Option<String>,
    exclude: Option<Strings>,
    objective: Option<Choice<Objective>>,
    deadline_ms: Option<u32>,
    max_slowdown: Option<f64>,
    cross_check: Option<bool>,
    measure: Option<bool>,
    nonce: Option<String>,
}

/// One of an enum's words. Serde names the choices only to who sent a string, so anything else is read as its text.
struct Choice<T>(T);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Choice<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = Box::<RawValue>::deserialize(deserializer)?;
        let word: String = serde_json::from_str(json.get()).unwrap_or_else(|_| json.get().into());
        T::deserialize(StringDeserializer::new(format!("{word:.40}"))).map(Self)
    }
}

/// A struct that must be written as an object. Serde would also take its fields as a list.
struct Object<T>(T);

trait Form {
    const FORM: &str;
}

impl Form for Body {
    const FORM: &str = "a JSON object with an `op`";
}

impl Form for MessageJson {
    const FORM: &str = "a JSON object with a `role` and its `content`";
}

impl Form for TensorJson {
    const FORM: &str = TensorJson::FORMS;
}

impl<'de, T: Form + Deserialize<'de>> Deserialize<'de> for Object<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Fields<T>(PhantomData<T>);
        impl<'de, T: Form + Deserialize<'de>> Visitor<'de> for Fields<T> {
            type Value = T;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(T::FORM)
            }

            fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<T, A::Error> {
                T::deserialize(MapAccessDeserializer::new(fields))
            }
        }
        deserializer.deserialize_map(Fields(PhantomData)).map(Self)
    }
}

impl Body {
    pub(super) fn parse(json: &[u8]) -> Result<Self, JobError> {
        // The syntax is checked first, so that a body cut short is never blamed on one of its fields.
        serde_json::from_slice::<serde::de::IgnoredAny>(json).map_err(|error| {
            let has_bare_float =
                [&b"Infinity"[..], b"NaN"].iter().any(|word| json.windows(word.len()).any(|text| text == *word));
            let hint = if has_bare_float { "; JSON has no Infinity or NaN, so write a mask as \"-inf\"" } else { "" };
            JobError::new("malformed", format!("the body is not JSON: {error}{hint}"))
        })?;
        check_size(json)?;
        let body = serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(json));
        body.map(|Object(body)| body).map_err(|error| {
            let code = if error.inner().to_string().starts_with("invalid unicode") { "malformed" } else { "invalid" };
            JobError::new(code, error.to_string())
        })
    }

    pub(super) fn request(mut self, id: String, seed_if_absent: u64) -> Result<Request, JobError> {
        let cancel = Cancel::default();
        for (name, text) in [("nonce", &self.nonce), ("cache_salt", &self.cache_salt)] {
            if let Some(bytes) = text.as_ref().map(String::len).filter(|&bytes| bytes > MAX_STRING_BYTES) {
                return Err(JobError::invalid(format!("{name} has {bytes} bytes; use at most {MAX_STRING_BYTES}")));
            }
        }
        let policy = self.policy()?;
        let task = match self.op.0 {
            Op::Gemm => {
                let operands = Operands::Gemm(Box::new([required("a", &mut self.a)?.0, required("b", &mut self.b)?.0]));
                Task::Tensor(TensorTask { operands, output: self.output.take().map(|form| form.0) })
            }
            Op::Softmax => {
                let operands = Operands::Softmax(Box::new(required("x", &mut self.x)?.0));
                Task::Tensor(TensorTask { operands, output: self.output.take().map(|form| form.0) })
            }
            Op::Decode => Task::Decode(Box::new(self.decode_task(cancel.clone(), seed_if_absent)?)),
        };
        match self.leftover_field() {
            Some(name) => Err(JobError::invalid(format!("{name} is not a field of this op; leave it out"))),
            None => Ok(Request {
                remote_model: None,
                id,
                task,
                policy,
                nonce: self.nonce,
                caller: String::new(),
                cancel,
                cross_check: self.cross_check.unwrap_or(false),
                measure: self.measure.unwrap_or(false),
                seed: seed_if_absent,
                brief: None,
            }),
        }
    }

    fn policy(&mut self) -> Result<Policy, JobError> {
        let exclude = strings("exclude", self.exclude.take(), MAX_LIST_ENTRIES)?;
        // A misspelt name would exclude nothing, and the job would run where it must not.
        if let Some(name) = exclude.iter().find(|name| !is_cluster_fabric_name(name)) {
            let fix = "use a kind (cpu, cuda, webgpu), or an id such as cuda:0 or NODE/cpu";
            return Err(JobError::invalid(format!("exclude names `{name}`; {fix}")));
        }
        let max_slowdown_percent = match self.max_slowdown {
            None => Policy::default().max_slowdown_percent,
            Some(times) if times == 0.0 || times >= 1.0 => (times * 100.0).round() as u32,
            Some(times) => {
                return Err(JobError::invalid(format!("max_slowdown is {times}; use 1 or more, or 0 for no cap")));
            }
        };
        if self.fabric.is_some() && self.fabric_schedule.is_some() {
            return Err(JobError::invalid("fabric and fabric_schedule are both set; use one"));
        }
        let (objective, pin) =
            (self.objective.take().map(|objective| objective.0).unwrap_or_default(), self.fabric.take());
        Ok(Policy { objective, pin, exclude, deadline_ms: self.deadline_ms, max_slowdown_percent, node: None })
    }

    fn decode_task(&mut self, cancel: Cancel, seed_if_absent: u64) -> Result<DecodeTask, JobError> {
        let max_tokens = self.max_tokens.take().unwrap_or(DEFAULT_MAX_TOKENS);
        Ok(DecodeTask {
            cancel,
            listener: None,
            model: required("model", &mut self.model)?,
            prompt: self.prompt()?,
            max_tokens,
            fit_context: self.fit_context.take().unwrap_or(false),
            scoring: self.scoring(max_tokens)?,
            sampling: self.sampling(seed_if_absent)?,
            stops: self.stops()?,
            prefix_cache: self.prefix_cache.take().unwrap_or(true),
            cache_salt: self.cache_salt.take(),
            store: self.store.take().unwrap_or(true),
            schedule: match self.fabric_schedule.take() {
                Some(ids) if ids.is_empty() => {
                    return Err(JobError::invalid("fabric_schedule is empty; name a fabric"));
                }
                ids => strings("fabric_schedule", ids.map(Strings::Many), MAX_LIST_ENTRIES)?,
            },
        })
    }

    fn sampling(&mut self, seed_if_absent: u64) -> Result<SamplingOptions, JobError> {
        let seed = match self.seed.take() {
            None => seed_if_absent,
            Some(Seed::Number(seed)) => seed,
            Some(Seed::Text(text)) => {
                text.parse().map_err(|_| JobError::invalid(format!("seed is {text:?}; use 0 to 2^64 - 1")))?
            }
        };
        let options = SamplingOptions {
            temperature: self.temperature.take(),
            top_k: self.top_k.take(),
            top_p: self.top_p.take(),
            seed,
            model_defaults: self.model_defaults.take().unwrap_or(false),
        };
        // A model's defaults are within range, so the job's own values can be checked without it.
        options.sampler(&SamplingDefaults::default()).map(|_| options)
    }

    fn stops(&mut self) -> Result<Stops, JobError> {
        let token_ids = self.stop_token_ids.take().unwrap_or_default();
        if token_ids.len() > MAX_LIST_ENTRIES {
            let detail = format!("stop_token_ids has {} entries; use at most {MAX_LIST_ENTRIES}", token_ids.len());
            return Err(JobError::invalid(detail));
        }
        let strings = strings("stop", self.stop.take(), MAX_STOP_STRINGS)?;
        Ok(Stops { strings, token_ids, ignore_eos: self.ignore_eos.take().unwrap_or(false) })
    }

    fn prompt(&mut self) -> Result<Prompt, JobError> {
        let messages = self.messages.take().map(|list| list.into_iter().map(|Object(message)| message).collect());
        Prompt::new(self.prompt.take(), messages, self.chat.take(), self.chat_template_kwargs.take())
    }

    fn scoring(&mut self, max_tokens: u32) -> Result<Option<Scoring>, JobError> {
        let prompt = self.score_prompt.take().unwrap_or(false);
        if max_tokens == 0 && !prompt {
            return Err(JobError::invalid("max_tokens is 0; use 1 or more, or set score_prompt to generate nothing"));
        }
        match self.logprobs.take().or(prompt.then_some(0)) {
            Some(top) if top > MAX_TOP_LOGPROBS => {
                Err(JobError::invalid(format!("logprobs is {top}; use 0 to {MAX_TOP_LOGPROBS}")))
            }
            top => Ok(top.map(|top| Scoring { top: top as u8, prompt })),
        }
    }

    fn leftover_field(&self) -> Option<&'static str> {
        macro_rules! first_set {
            ($($field:ident),*) => { None$(.or(self.$field.as_ref().map(|_| stringify!($field))))* };
        }
        first_set!(
            a,
            b,
            x,
            output,
            model,
            prompt,
            messages,
            chat,
            chat_template_kwargs,
            logprobs,
            score_prompt,
            max_tokens,
            fit_context,
            temperature,
            top_k,
            top_p,
            model_defaults,
            seed,
            stop,
            stop_token_ids,
            ignore_eos,
            prefix_cache,
            cache_salt,
            store,
            fabric_schedule
        )
    }
}

/// Only tensors are read without a copy many times their size, so only they may make a body large.
fn check_size(json: &[u8]) -> Result<(), JobError> {
    #[derive(Default, Deserialize)]
    struct Tensors<'a> {
        #[serde(borrow)]
        a: Option<&'a RawValue>,
        b: Option<&'a RawValue>,
        x: Option<&'a RawValue>,
    }
    if json.len() <= MAX_BYTES_BESIDE_TENSORS && Census::of(json).check(1).is_ok() {
        return Ok(());
    }
    let Tensors { a, b, x } = serde_json::from_slice(json).unwrap_or_default();
    let offset = |tensor: &RawValue| tensor.get().as_ptr().addr() - json.as_ptr().addr();
    let mut spans: Vec<_> =
        [a, b, x].into_iter().flatten().map(|tensor| (offset(tensor), tensor.get().len())).collect();
    spans.sort_unstable();
    let (mut rest, mut census, mut from) = (0, Census::default(), 0);
    for (start, length) in spans.into_iter().chain([(json.len(), 0)]) {
        (rest, census, from) = (rest + start - from, census.plus(Census::of(&json[from..start])), start + length);
    }
    if rest > MAX_BYTES_BESIDE_TENSORS {
        let detail = format!("the body has {rest} bytes beside its tensors; use at most {MAX_BYTES_BESIDE_TENSORS}");
        return Err(JobError::new("too_large", detail));
    }
    census.check(1)
}

fn required<T>(name: &str, field: &mut Option<T>) -> Result<T, JobError> {
    field.take().ok_or_else(|| JobError::invalid(format!("{name} is missing; this op needs it")))
}

fn strings(name: &str, field: Option<Strings>, most: usize) -> Result<Vec<String>, JobError> {
    let list = match field {
        None => Vec::new(),
        Some(Strings::One(text)) => vec![text],
        Some(Strings::Many(list)) => list,
    };
    if list.len() > most {
        return Err(JobError::invalid(format!("{name} has {} entries; use at most {most}", list.len())));
    }
    if list.iter().any(String::is_empty) {
        return Err(JobError::invalid(format!("{name} holds an empty string; leave it out")));
    }
    if let Some(long) = list.iter().find(|text| text.len() > MAX_STRING_BYTES) {
        let detail = format!("{name} holds a string of {} bytes; use at most {MAX_STRING_BYTES}", long.len());
        return Err(JobError::invalid(detail));
    }
    Ok(list)
}
