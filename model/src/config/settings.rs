//! One object of `config.json`. Its numbers stay as they were written, and a setting that is `null` is not set.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::decimal::scaled;
use crate::Error;
use crate::files::SmallFile;

/// Here `null` is a choice, and does not ask for the default.
const NULLABLE: [&str; 2] = ["sliding_window", "num_key_value_heads"];

#[derive(Clone)]
pub(super) struct Settings<'a> {
    file: &'a SmallFile,
    /// What errors put before a name, as in `rope_scaling.`.
    path: String,
    fields: BTreeMap<String, &'a RawValue>,
}

impl<'a> Settings<'a> {
    pub(super) fn read(file: &'a SmallFile) -> Result<Self, Error> {
        // This refuses the numbers that no float holds, so that every setting is a `Value`.
        file.json::<Value>()?;
        Ok(Self { file, path: String::new(), fields: file.json()? })
    }

    /// An object within this one, which is empty if it is not set.
    pub(super) fn object(&self, name: &str) -> Result<Self, Error> {
        Ok(Self { file: self.file, path: self.name(name) + ".", fields: self.get(name)?.unwrap_or_default() })
    }

    /// Fills what is not set from a JSON object.
    pub(super) fn with_defaults(mut self, defaults: &'static str) -> Self {
        let defaults: BTreeMap<String, &RawValue> = serde_json::from_str(defaults).expect("the defaults are an object");
        for (name, value) in defaults {
            let is_chosen = if NULLABLE.contains(&&*name) { self.has_key(&name) } else { self.is_set(&name) };
            if !is_chosen {
                self.fields.insert(name, value);
            }
        }
        self
    }

    /// The other's settings win, and errors name it if it has any.
    pub(super) fn overridden_by(mut self, other: Self) -> Self {
        if !other.fields.is_empty() {
            self.path = other.path;
        }
        self.fields.extend(other.fields);
        self
    }

    pub(super) fn without(mut self, name: &str) -> Self {
        self.fields.remove(name);
        self
    }

    /// This object if it sets `name`, or else the other.
    pub(super) fn or<'b>(&'b self, other: &'b Self, name: &str) -> &'b Self {
        if self.is_set(name) { self } else { other }
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &str> {
        self.fields.keys().map(String::as_str)
    }

    /// Even if it is `null`.
    pub(super) fn has_key(&self, name: &str) -> bool {
        self.fields.contains_key(name)
    }

    pub(super) fn is_set(&self, name: &str) -> bool {
        self.raw(name).is_some()
    }

    pub(super) fn value(&self, name: &str) -> Value {
        self.get(name).ok().flatten().unwrap_or_default()
    }

    pub(super) fn get<T: Deserialize<'a>>(&self, name: &str) -> Result<Option<T>, Error> {
        let parse = |raw: &'a RawValue| {
            serde_json::from_str(raw.get()).map_err(|error| {
                // The line and the column would count from the start of the value.
                let place = format!(" at line {} column {}", error.line(), error.column());
                self.file.malformed(format!("{}: {}", self.name(name), error.to_string().trim_end_matches(&place)))
            })
        };
        self.raw(name).map(parse).transpose()
    }

    pub(super) fn require<T: Deserialize<'a>>(&self, name: &str) -> Result<T, Error> {
        self.get(name)?.ok_or_else(|| self.missing(name))
    }

    /// The setting times `scale`, rounded down, which must lie in `range`.
    pub(super) fn scaled(&self, name: &str, scale: i128, range: RangeInclusive<i128>) -> Result<Option<i128>, Error> {
        self.raw(name).map(|number| scaled(&self.name(name), number, scale, range)).transpose()
    }

    pub(super) fn require_scaled(&self, name: &str, scale: i128, range: RangeInclusive<i128>) -> Result<i128, Error> {
        self.scaled(name, scale, range)?.ok_or_else(|| self.missing(name))
    }

    pub(super) fn unsupported(&self, name: &str, supported: &str) -> Error {
        unsupported(&self.name(name), &self.value(name), supported)
    }

    /// As errors spell it.
    pub(super) fn name(&self, name: &str) -> String {
        format!("{}{name}", self.path)
    }

    fn raw(&self, name: &str) -> Option<&'a RawValue> {
        self.fields.get(name).copied().filter(|raw| raw.get() != "null")
    }

    fn missing(&self, name: &str) -> Error {
        let object = self.path.strip_suffix('.').unwrap_or("it");
        self.file.malformed(format!("{object} has no {name}"))
    }
}

pub(super) fn unsupported(name: &str, value: &Value, supported: &str) -> Error {
    Error::Unsupported(format!("the model's {name} is {value}, and only {supported} is supported"))
}
