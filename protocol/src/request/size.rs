//! A bound on what JSON grows to in memory, found before it is parsed.

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::{ErrorCode, JobError};

/// A million tokens of text take about a quarter of this.
const MAX_BYTES_BESIDE_TENSORS: usize = 16 << 20;
/// Once parsed, an object takes hundreds of bytes, however short its text.
const MAX_PARTS: u64 = 1 << 16;
/// Enough for a million token ids.
const MAX_VALUES: u64 = 1 << 20;

/// Refuses JSON without tensors if this many parsed `copies` of it would take too much memory.
pub fn check_json_size(json: &[u8], copies: usize) -> Result<(), JobError> {
    let mut counts = JsonCounts::default();
    counts.add(json);
    counts.check(copies as u64)
}

/// Whether lists and objects are nested more than `max_depth` deep.
pub fn is_json_deeper(json: &[u8], max_depth: u64) -> bool {
    let mut depth = 0;
    for byte in outside_strings(json) {
        match byte {
            b'[' | b'{' if depth == max_depth => return true,
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    false
}

/// Only tensors are read without a copy many times their size, so only they may make a job's body large.
pub(super) fn check_body_size(json: &[u8]) -> Result<(), JobError> {
    #[derive(Default, Deserialize)]
    struct Tensors<'a> {
        #[serde(borrow)]
        a: Option<&'a RawValue>,
        b: Option<&'a RawValue>,
        x: Option<&'a RawValue>,
    }
    if json.len() <= MAX_BYTES_BESIDE_TENSORS && check_json_size(json, 1).is_ok() {
        return Ok(());
    }
    let Tensors { a, b, x } = serde_json::from_slice(json).unwrap_or_default();
    let mut tensors: Vec<&str> = [a, b, x].into_iter().flatten().map(RawValue::get).collect();
    tensors.sort_unstable_by_key(|text| text.as_ptr());

    let other_bytes = json.len() - tensors.iter().map(|text| text.len()).sum::<usize>();
    if other_bytes > MAX_BYTES_BESIDE_TENSORS {
        let cause = format!("the body has {other_bytes} bytes beside its tensors");
        return Err(JobError::new(ErrorCode::TooLarge, format!("{cause}; use at most {MAX_BYTES_BESIDE_TENSORS}")));
    }
    let mut counts = JsonCounts::default();
    let mut from = 0;
    for text in tensors {
        let start = text.as_ptr().addr() - json.as_ptr().addr();
        counts.add(&json[from..start]);
        from = start + text.len();
    }
    counts.add(&json[from..]);
    counts.check(1)
}

#[derive(Default)]
struct JsonCounts {
    /// Objects, lists and fields.
    parts: u64,
    /// Those that follow a comma.
    values: u64,
}

impl JsonCounts {
    /// `json` begins outside any string.
    fn add(&mut self, json: &[u8]) {
        for byte in outside_strings(json) {
            match byte {
                b'[' | b'{' | b':' => self.parts += 1,
                b',' => self.values += 1,
                _ => {}
            }
        }
    }

    fn check(&self, copies: u64) -> Result<(), JobError> {
        let limits = [(self.parts, MAX_PARTS, "objects, lists and fields"), (self.values, MAX_VALUES, "values")];
        for (count, limit, what) in limits {
            let count = count.saturating_mul(copies);
            if count > limit {
                let detail = format!("the request comes to {count} {what} beside its tensors; use at most {limit}");
                return Err(JobError::new(ErrorCode::TooLarge, detail));
            }
        }
        Ok(())
    }
}

/// The bytes of `json`, with only the opening quote of each string.
fn outside_strings(json: &[u8]) -> impl Iterator<Item = u8> {
    let mut bytes = json.iter().copied();
    std::iter::from_fn(move || {
        let byte = bytes.next()?;
        if byte == b'"' {
            while bytes.find(|&byte| byte == b'"' || byte == b'\\')? != b'"' {
                bytes.next();
            }
        }
        Some(byte)
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::Value;

    use super::is_json_deeper;

    fn depth(value: &Value) -> u64 {
        match value {
            Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
            Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
            _ => 0,
        }
    }

    fn values() -> impl Strategy<Value = Value> {
        const TEXT: &str = r#"[\[\]{}"\\é]{0,6}"#;
        TEXT.prop_map(Value::from).prop_recursive(8, 64, 4, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
                prop::collection::vec((TEXT, inner), 0..4).prop_map(Value::from_iter),
            ]
        })
    }

    proptest! {
        #![proptest_config(joulemux_testing::proptest_config(256))]

        #[test]
        fn depth_is_that_of_the_parsed_value(value in values(), max_depth in 0..6u64) {
            prop_assert_eq!(is_json_deeper(value.to_string().as_bytes(), max_depth), depth(&value) > max_depth);
        }
    }
}
