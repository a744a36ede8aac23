//! What clients of OpenAI and its imitators write where a job would be stricter.

use std::borrow::Cow;

use joulemux_protocol::JobError;
use serde_json::{Value, json};

/// The `max_tokens` of a job that runs until its context is full.
pub(super) const NO_TOKEN_LIMIT: u32 = u32::MAX;
/// Fields that cannot change an answer.
const IGNORED_FIELDS: [&str; 6] =
    ["metadata", "service_tier", "prompt_cache_retention", "prompt_cache_options", "keep_alive", "parallel_tool_calls"];
/// The sampler's least temperature. Clients send less when they mean greedy.
const MIN_TEMPERATURE: f64 = 1.0 / 256.0;
/// Beyond this, a float may not be the whole number that was written.
const MAX_EXACT_FLOAT: f64 = ((1u64 << f64::MANTISSA_DIGITS) - 1) as f64;
const ESCAPE_BYTES: usize = r"\ufffd".len();

/// A field's value as a job would have it. Null stands for leaving the field out.
pub(super) fn normalize(name: &str, value: Value) -> Value {
    let value = whole_number(value);
    match (name, value.as_f64(), value) {
        ("temperature", Some(0.0..MIN_TEMPERATURE), _) | ("top_k", Some(-1.0), _) => Value::from(0),
        ("top_p", Some(0.0), _) => Value::from(f64::MIN_POSITIVE),
        // llama.cpp and Ollama write "no limit" so.
        ("max_tokens" | "max_completion_tokens", Some(-1.0), _) => Value::from(NO_TOKEN_LIMIT),
        // As in vLLM and llama.cpp, this asks for a random one.
        ("seed", Some(-1.0), _) => Value::Null,
        ("seed", _, seed) => seed.as_i64().map_or(seed, |signed| Value::from(signed.cast_unsigned())),
        ("logprobs", _, Value::Bool(false)) => Value::Null,
        ("stop", _, Value::Array(stops)) => stops.into_iter().filter(|stop| stop != "").collect(),
        ("stop", _, stop) if stop == "" => Value::Null,
        ("stop_token_ids", _, Value::Array(ids)) => ids.into_iter().map(whole_number).collect(),
        (.., value) => value,
    }
}

/// Refuses a field that no job has, unless it changes nothing. Clients often spell out the value that turns a feature off.
pub(super) fn check_unused(name: &str, value: &Value) -> Result<(), JobError> {
    let neutral = match name {
        "n" | "best_of" | "repetition_penalty" => json!(1),
        "frequency_penalty" | "presence_penalty" | "min_p" => json!(0),
        "tool_choice" | "function_call" if value == "auto" => return Ok(()),
        "tool_choice" | "function_call" => json!("none"),
        "tools" | "functions" => json!([]),
        "logit_bias" => json!({}),
        "response_format" => json!({"type": "text"}),
        "modalities" => json!(["text"]),
        "suffix" => json!(""),
        "echo" => json!(false),
        _ if IGNORED_FIELDS.contains(&name) => return Ok(()),
        _ => {
            return Err(JobError::invalid(
                "this route does not support it, and it may change the answer; leave it out",
            ));
        }
    };
    if *value == neutral {
        return Ok(());
    }
    Err(JobError::invalid(format!("it would change the answer, and is not supported; leave it out, or use {neutral}")))
}

/// Some languages and settings files write 4 as `4.0`.
fn whole_number(value: Value) -> Value {
    let whole = value.as_f64().filter(|number| number.fract() == 0.0 && number.abs() <= MAX_EXACT_FLOAT);
    whole.map_or(value, |number| Value::from(number as i64))
}

/// A client that cuts a text in the middle of an emoji sends half of a UTF-16 pair. It becomes U+FFFD.
pub(super) fn without_lone_surrogates(json: &[u8]) -> Cow<'_, [u8]> {
    let mut mended = Cow::Borrowed(json);
    let mut at = 0;
    while let Some(offset) = json.iter().skip(at).position(|&byte| byte == b'\\') {
        at += offset;
        at += match (code_unit(json, at), code_unit(json, at + ESCAPE_BYTES)) {
            (Some(0xD800..=0xDBFF), Some(0xDC00..=0xDFFF)) => 2 * ESCAPE_BYTES,
            (Some(0xD800..=0xDFFF), _) => {
                mended.to_mut()[at..at + ESCAPE_BYTES].copy_from_slice(br"\ufffd");
                ESCAPE_BYTES
            }
            // The second byte may be an escaped backslash.
            _ => 2,
        };
    }
    mended
}

/// The UTF-16 unit of the escape that starts at `at`, if one does.
fn code_unit(json: &[u8], at: usize) -> Option<u16> {
    let digits = json.get(at..at + ESCAPE_BYTES)?.strip_prefix(br"\u")?;
    hex::FromHex::from_hex(digits).ok().map(u16::from_be_bytes)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    proptest! {
        #![proptest_config(joulemux_testing::proptest_config(256))]

        #[test]
        fn a_string_reads_as_its_utf16_does_with_replacement(
            parts in prop::collection::vec(select(vec![
                (r"\ud83d", vec![0xD83D]), (r"\uDE00", vec![0xDE00]), (r"\u00e9", vec![0xE9]), (r"\\", vec![0x5C]),
                ("ud83d", "ud83d".encode_utf16().collect()), (r"\n", vec![0x0A]), ("é", vec![0xE9]),
            ]), 0..8),
        ) {
            let (texts, units): (String, Vec<Vec<u16>>) = parts.into_iter().unzip();
            let read: String = serde_json::from_slice(&without_lone_surrogates(format!("\"{texts}\"").as_bytes())).unwrap();
            prop_assert_eq!(read, String::from_utf16_lossy(&units.concat()));
        }
    }
}
