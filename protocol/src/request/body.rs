//! The body of `POST /v1/jobs`.

use std::fmt;
use std::marker::PhantomData;

use joulemux_scheduler::Objective;
use joulemux_util::text::strip_bom;
use serde::de::value::{MapAccessDeserializer, StringDeserializer};
use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::size::check_body_size;
use super::{MessageJson, PromptJson};
use crate::{ErrorCode, JobError, Op, OutputForm, TensorJson};

/// A job. A field that does not belong to its `op` is refused.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(examples(
    json!({
        "op": "gemm",
        "a": {"dtype": "int8", "shape": [2, 2], "data": [1, 2, 3, 4]},
        "b": {"dtype": "int8", "shape": [2, 2], "data": [5, 6, 7, 8]}
    }),
    json!({"op": "softmax", "x": {"dtype": "float32", "shape": [3], "data": [1, 2, "-inf"]}}),
    json!({"op": "decode", "model": "synthetic:tiny", "prompt": "Hello", "max_tokens": 4})
))]
pub struct JobBody {
    /// What to compute.
    #[serde(deserialize_with = "word")]
    pub op: Op,

    /// gemm: the left operand, `[M, K]` or `[B, M, K]`.
    #[serde(default, deserialize_with = "optional_object", skip_serializing_if = "Option::is_none")]
    pub a: Option<TensorJson>,
    /// gemm: the right operand, `[K, N]` or `[B, K, N]`.
    #[serde(default, deserialize_with = "optional_object", skip_serializing_if = "Option::is_none")]
    pub b: Option<TensorJson>,
    /// softmax: the operand.
    #[serde(default, deserialize_with = "optional_object", skip_serializing_if = "Option::is_none")]
    pub x: Option<TensorJson>,
    /// gemm and softmax: the form of the result. The default is `data` up to 4,096 values, and `ref` beyond.
    #[serde(default, deserialize_with = "optional_word", skip_serializing_if = "Option::is_none")]
    pub output: Option<OutputForm>,

    /// decode: the name of a served model.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(examples("synthetic:tiny"))]
    pub model: Option<String>,
    /// decode: a text or token ids. Give this or `messages`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prompt: Option<PromptJson>,
    /// decode: a conversation, which is put into the model's chat template.
    #[serde(default, deserialize_with = "optional_messages", skip_serializing_if = "Option::is_none")]
    #[schema(min_items = 1)]
    pub messages: Option<Vec<MessageJson>>,
    /// decode: whether `prompt` is a user's message.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub chat: Option<bool>,
    /// decode: more variables for the chat template.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Object>)]
    pub chat_template_kwargs: Option<Map<String, Value>>,
    /// decode: reports each token's log-probability, with this many of the likeliest tokens.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(maximum = 20)]
    pub logprobs: Option<u32>,
    /// decode: reports the log-probabilities of the prompt too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub score_prompt: Option<bool>,
    /// decode: the most tokens to generate. The default is 16.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(default = 16)]
    pub max_tokens: Option<u32>,
    /// decode: whether `max_tokens` shrinks to what the context has room for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fit_context: Option<bool>,
    /// decode: 0, the default, is greedy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(minimum = 0, maximum = 256)]
    pub temperature: Option<f64>,
    /// decode: keeps this many of the likeliest tokens. 0 keeps all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub top_k: Option<u32>,
    /// decode: keeps the likeliest tokens that make up this share.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(exclusive_minimum = 0, maximum = 1)]
    pub top_p: Option<f64>,
    /// decode: whether absent sampling fields take the model's own values.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model_defaults: Option<bool>,
    /// decode: decides the draws. The default is random.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seed: Option<Seed>,
    /// decode: the text ends before the first of these, of which there may be 16.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stop: Option<Strings>,
    /// decode: tokens that end it, beside the model's own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(max_items = 1024)]
    pub stop_token_ids: Option<Vec<u32>>,
    /// decode: whether it goes on after the model's end tokens.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ignore_eos: Option<bool>,
    /// decode: whether it may use and leave KV rows of your prompts. The default is true.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(default = true)]
    pub prefix_cache: Option<bool>,
    /// decode: only jobs with the same salt share KV rows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(max_length = 1024)]
    pub cache_salt: Option<String>,
    /// decode: if false, nothing but the receipt is kept on disk.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(default = true)]
    pub store: Option<bool>,
    /// decode: the fabrics that its steps take in turn.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(min_items = 1, max_items = 1024)]
    pub fabric_schedule: Option<Vec<String>>,

    /// Only this fabric, or only fabrics of this kind.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(examples("cpu", "cuda:0", "gpu-1/cuda:0"))]
    pub fabric: Option<String>,
    /// None of these fabrics or kinds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exclude: Option<Strings>,
    /// What the router minimises. The default is `energy`.
    #[serde(default, deserialize_with = "optional_word", skip_serializing_if = "Option::is_none")]
    pub objective: Option<Objective>,
    /// Only fabrics that are expected to finish in this time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deadline_ms: Option<u32>,
    /// Only fabrics that are expected to be at most this many times slower than the fastest. The default is 10, and 0 is no cap.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(minimum = 0, default = 10)]
    pub max_slowdown: Option<f64>,
    /// Whether a second fabric checks the result before it is answered.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cross_check: Option<bool>,
    /// Whether the job is repeated alone until a counter resolves it. Only an operator may ask.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub measure: Option<bool>,
    /// Your own text, which the receipt repeats.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(max_length = 1024)]
    pub nonce: Option<String>,
}

/// A whole number from 0 to 2^64 - 1, or its decimal string.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a whole number from 0 to 2^64 - 1, or its decimal string")]
pub enum Seed {
    /// JavaScript rounds a large one.
    Number(u64),
    /// In decimal.
    Text(String),
}

/// A string, or a list of strings.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string, or a list of strings")]
pub enum Strings {
    /// As a list of one.
    One(String),
    /// Any number.
    Many(Vec<String>),
}

impl JobBody {
    /// Reads the fields, within the limits on their size.
    pub fn parse(json: &[u8]) -> Result<Self, JobError> {
        let json = strip_bom(json);
        // The syntax is checked first, so that a body cut short is never blamed on one of its fields.
        serde_json::from_slice::<IgnoredAny>(json).map_err(|error| syntax_error(json, &error))?;
        check_body_size(json)?;
        match serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(json)) {
            Ok(Object(body)) => Ok(body),
            Err(error) => Err(field_error(json, &error)),
        }
    }
}

fn syntax_error(json: &[u8], error: &serde_json::Error) -> JobError {
    let has_bare_float =
        [&b"Infinity"[..], b"NaN"].iter().any(|word| json.windows(word.len()).any(|text| text == *word));
    let hint = if has_bare_float { "; JSON has no Infinity or NaN, so write a mask as \"-inf\"" } else { "" };
    JobError::new(ErrorCode::Malformed, format!("the body is not JSON: {error}{hint}"))
}

fn field_error(json: &[u8], error: &serde_path_to_error::Error<serde_json::Error>) -> JobError {
    let is_bad_text = error.inner().is_syntax() && str::from_utf8(json).is_err();
    let code = if is_bad_text { ErrorCode::Malformed } else { ErrorCode::Invalid };
    let described = JobError::new(code, error.to_string());
    if error.path().iter().len() == 0 { described } else { described.with_param(&error.path().to_string()) }
}

/// One of an enum's words. Serde names the choices only to who sent a string, so anything else is read as its text.
struct Word<T>(T);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Word<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = Box::<RawValue>::deserialize(deserializer)?;
        let word: String = serde_json::from_str(json.get()).unwrap_or_else(|_| json.get().into());
        T::deserialize(StringDeserializer::new(format!("{word:.40}"))).map(Self)
    }
}

fn word<'de, D: Deserializer<'de>, T: Deserialize<'de>>(deserializer: D) -> Result<T, D::Error> {
    Ok(Word::deserialize(deserializer)?.0)
}

/// For `deserialize_with`: reads one of an enum's words, and names them all if it finds anything else.
pub fn optional_word<'de, D: Deserializer<'de>, T: Deserialize<'de>>(deserializer: D) -> Result<Option<T>, D::Error> {
    Ok(Option::<Word<T>>::deserialize(deserializer)?.map(|word| word.0))
}

/// A struct that must be written as an object. Serde would also take its fields as a list.
struct Object<T>(T);

/// What an error says was expected.
trait ExpectedForm {
    const EXPECTED: &str;
}

impl ExpectedForm for JobBody {
    const EXPECTED: &str = "a JSON object with an `op`";
}

impl ExpectedForm for MessageJson {
    const EXPECTED: &str = "a JSON object with a `role` and its `content`";
}

impl ExpectedForm for TensorJson {
    const EXPECTED: &str = TensorJson::FORMS;
}

impl<'de, T: ExpectedForm + Deserialize<'de>> Deserialize<'de> for Object<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct ObjectVisitor<T>(PhantomData<T>);
        impl<'de, T: ExpectedForm + Deserialize<'de>> Visitor<'de> for ObjectVisitor<T> {
            type Value = T;

            fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str(T::EXPECTED)
            }

            fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<T, A::Error> {
                T::deserialize(MapAccessDeserializer::new(fields))
            }
        }
        deserializer.deserialize_map(ObjectVisitor(PhantomData)).map(Self)
    }
}

fn optional_object<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<TensorJson>, D::Error> {
    Ok(Option::<Object<TensorJson>>::deserialize(deserializer)?.map(|object| object.0))
}

/// For `deserialize_with`: reads messages, each of which must be an object.
pub fn optional_messages<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Vec<MessageJson>>, D::Error> {
    let objects = Option::<Vec<Object<MessageJson>>>::deserialize(deserializer)?;
    Ok(objects.map(|objects| objects.into_iter().map(|object| object.0).collect()))
}
