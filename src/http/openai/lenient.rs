//! What clients of OpenAI and its imitators write where a job would be stricter.

use std::borrow::Cow;

use serde_json::{Value, json};

/// The sampler's least temperature. Clients send less when they mean greedy.
const MIN_TEMPERATURE: f64 = 1.0 / 256.0;
/// Beyond this, a float may not be the whole number that was written.
const MAX_EXACT_FLOAT: f64 = ((1u64 << f64::MANTISSA_DIGITS) - 1) as f64;
const ESCAPE_BYTES: usize = r"\ufffd".len();

/// What a job calls a value that is beyond its ranges.
pub(super) fn within_range(name: &str, value: Value) -> Value {
    match (name, value.as_f64(), value) {
        ("temperature", Some(0.0..MIN_TEMPERATURE), _) | ("top_k", Some(-1.0), _) => json!(0),
        ("top_p", Some(0.0), _) => json!(f64::MIN_POSITIVE),
        // As in vLLM and llama.cpp, this asks for a random one.
        ("seed", Some(-1.0), _) => Value::Null,
        ("seed", _, seed) => seed.as_i64().map_or(seed, |signed| json!(signed.cast_unsigned())),
        ("stop", _, Value::Array(stops)) => stops.into_iter().filter(|stop| stop != "").collect(),
        ("stop", _, stop) if stop == "" => Value::Null,
        ("stop_token_ids", _, Value::Array(ids)) => ids.into_iter().map(whole_number).collect(),
        (.., value) => value,
    }
}

/// Some languages and settings files write 4 as `4.0`.
pub(super) fn whole_number(value: Value) -> Value {
    let whole = value.as_f64().filter(|number| number.fract() == 0.0 && number.abs() <= MAX_EXACT_FLOAT);
    whole.map_or(value, |number| json!(number as i64))
}

/// A client that cuts a text in the middle of an emoji sends half of a UTF-16 pair. It becomes U+FFFD.
pub(super) fn without_lone_surrogates(json: &[u8]) -> Cow<'_, [u8]> {
    let code_unit = |at: usize| {
        let digits = json.get(at..at + ESCAPE_BYTES)?.strip_prefix(br"\u")?;
        hex::FromHex::from_hex(digits).ok().map(u16::from_be_bytes)
    };
    let (mut mended, mut at) = (Cow::Borrowed(json), 0);
    while let Some(offset) = json.iter().skip(at).position(|&byte| byte == b'\\') {
        at += offset;
        at += match (code_unit(at), code_unit(at + ESCAPE_BYTES)) {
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    proptest! {
        #![proptest_config(crate::http::seeded())]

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
