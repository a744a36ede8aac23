//! The fields of a request's body. Each is taken by the type that names it, so what is left is unsupported.

use joulemux_protocol::{ErrorCode, JobError, check_json_size};
use joulemux_util::text::strip_bom;
use serde::de::{DeserializeOwned, Visitor};
use serde::{Deserializer, forward_to_deserialize_any};
use serde_json::{Map, Value};

use super::lenient::{check_unused, normalize, without_lone_surrogates};

/// A million tokens of text take about a quarter of this.
const MAX_BODY_BYTES: usize = 16 << 20;

pub(super) struct Fields(Map<String, Value>);

impl Fields {
    pub(super) fn parse(body: &[u8]) -> Result<Self, JobError> {
        if body.len() > MAX_BODY_BYTES {
            let detail = format!("the body has {} bytes; a completion takes at most {MAX_BODY_BYTES}", body.len());
            return Err(JobError::new(ErrorCode::TooLarge, detail));
        }
        check_json_size(body, 1)?;
        let written = match serde_json::from_slice(&without_lone_surrogates(strip_bom(body))) {
            Ok(Value::Object(fields)) => fields,
            Ok(_) => return Err(JobError::invalid("the body is not a JSON object; send one with a `model`")),
            Err(error) => return Err(JobError::new(ErrorCode::Malformed, format!("the body is not JSON: {error}"))),
        };
        let mut fields = Map::new();
        for (name, value) in written {
            let value = normalize(&name, value);
            if !value.is_null() {
                fields.insert(name, value);
            }
        }
        Ok(Self(fields))
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub(super) fn require(&self, name: &str) -> Result<(), JobError> {
        if !self.has(name) {
            return Err(JobError::invalid("it is missing, and this route needs it").in_field(name));
        }
        Ok(())
    }

    /// Reads a struct from the fields that it names, and removes them.
    pub(super) fn take<T: DeserializeOwned>(&mut self) -> Result<T, JobError> {
        serde_path_to_error::deserialize(self)
            .map_err(|error| JobError::invalid(error.inner().to_string()).in_field(&error.path().to_string()))
    }

    /// Refuses any field that is left and could change the answer.
    pub(super) fn finish(self) -> Result<(), JobError> {
        for (name, value) in &self.0 {
            check_unused(name, value).map_err(|error| error.in_field(name))?;
        }
        Ok(())
    }
}

impl<'de> Deserializer<'de> for &mut Fields {
    type Error = serde_json::Error;

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        names: &'static [&'static str],
        visitor: V,
    ) -> serde_json::Result<V::Value> {
        let named: Map<_, _> = names.iter().filter_map(|&name| self.0.remove_entry(name)).collect();
        named.deserialize_any(visitor)
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> serde_json::Result<V::Value> {
        std::mem::take(&mut self.0).deserialize_any(visitor)
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit unit_struct
        newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}
