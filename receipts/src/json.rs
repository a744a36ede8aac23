//! JSON with one reading, so that no two parsers can disagree on what a bundle says.

use std::fmt;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::de::{self, DeserializeOwned, MapAccess, SeqAccess};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value};

/// Parses JSON, and refuses an object that repeats a key.
pub fn parse_unambiguous(json: &[u8]) -> serde_json::Result<Value> {
    serde_json::from_slice(json).map(|Unambiguous(value)| value)
}

/// Reads a `T` only from the value that `T` itself would write. Serde alone would also take an
/// array in place of an object.
pub(crate) fn exactly<T: DeserializeOwned + Serialize>(value: &Value) -> Result<T, String> {
    let typed: T = serde_path_to_error::deserialize(value).map_err(|error| error.to_string())?;
    if serde_json::to_value(&typed).is_ok_and(|written| written == *value) {
        Ok(typed)
    } else {
        Err("an array stands where an object belongs".into())
    }
}

/// [`parse_unambiguous`], and then [`exactly`].
pub(crate) fn parse_exactly<T: DeserializeOwned + Serialize>(json: &[u8]) -> Result<T, String> {
    exactly(&parse_unambiguous(json).map_err(|error| format!("not valid JSON: {error}"))?)
}

/// For [`read_key`](crate::files::read_key).
pub(crate) fn parse_key_file<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    serde_json::from_str(text).map_err(|error| error.to_string())
}

/// Compact JSON, with a struct's fields in the order of their declaration.
pub(crate) fn compact(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("our types have only string keys")
}

/// JSON for a file that people read.
pub(crate) fn pretty(value: &impl Serialize) -> String {
    serde_json::to_string_pretty(value).expect("our types have only string keys") + "\n"
}

/// A number in its only spelling: no sign and no leading zero.
pub(crate) fn parse_decimal(text: &str) -> Option<u64> {
    text.parse().ok().filter(|number: &u64| number.to_string() == text)
}

/// An integer written as a string, as protobuf's JSON does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Decimal(pub(crate) u64);

impl Serialize for Decimal {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}

impl<'de> Deserialize<'de> for Decimal {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let number = parse_decimal(&text).map(Self);
        number.ok_or_else(|| de::Error::custom(format!("{text:?} is not a plain decimal number")))
    }
}

/// Bytes written as padded standard base64.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Base64<T>(pub(crate) T);

impl<T: AsRef<[u8]>> Serialize for Base64<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(&self.0))
    }
}

impl<'de, T: TryFrom<Vec<u8>>> Deserialize<'de> for Base64<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = BASE64_STANDARD
            .decode(String::deserialize(deserializer)?)
            .map_err(|error| de::Error::custom(format!("not padded standard base64: {error}")))?;
        let length = bytes.len();
        T::try_from(bytes).map(Self).map_err(|_| de::Error::invalid_length(length, &"a hash"))
    }
}

struct Unambiguous(Value);

impl<'de> Deserialize<'de> for Unambiguous {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(UnambiguousVisitor).map(Self)
    }
}

struct UnambiguousVisitor;

impl<'de> de::Visitor<'de> for UnambiguousVisitor {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let mut array = Vec::new();
        while let Some(Unambiguous(item)) = items.next_element()? {
            array.push(item);
        }
        Ok(array.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut object = Map::new();
        while let Some((key, Unambiguous(value))) = entries.next_entry::<String, _>()? {
            if object.contains_key(&key) {
                return Err(de::Error::custom(format!("duplicate key {key:?}")));
            }
            object.insert(key, value);
        }
        Ok(object.into())
    }
}
