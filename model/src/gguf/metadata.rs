//! A GGUF file's keys and values. A key that is absent is `None`, and one of another type is an error.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gguf_rs_lib::format::MetadataValue;

use crate::Error;

pub(crate) struct Metadata {
    path: PathBuf,
    values: BTreeMap<String, MetadataValue>,
}

impl Metadata {
    pub(super) fn new(path: &Path, values: BTreeMap<String, MetadataValue>) -> Self {
        Self { path: path.into(), values }
    }

    pub(crate) fn text(&self, key: &str) -> Result<Option<&str>, Error> {
        self.get(key, "a text", MetadataValue::as_str)
    }

    pub(crate) fn flag(&self, key: &str) -> Result<Option<bool>, Error> {
        self.get(key, "true or false", MetadataValue::as_bool)
    }

    pub(crate) fn count(&self, key: &str) -> Result<Option<usize>, Error> {
        self.get(key, "one whole number that is not negative", as_count)
    }

    /// The shortest decimal that stands for a number. That is how its maker wrote it, before it became a float32.
    pub(crate) fn decimal(&self, key: &str) -> Result<Option<String>, Error> {
        self.get(key, "a number", |value| match value {
            MetadataValue::F32(number) => Some(number.to_string()),
            MetadataValue::F64(number) => Some(number.to_string()),
            _ => as_integer(value).map(|number| number.to_string()),
        })
    }

    pub(crate) fn texts(&self, key: &str) -> Result<Option<Vec<&str>>, Error> {
        self.list(key, "a list of texts", MetadataValue::as_str)
    }

    pub(crate) fn counts(&self, key: &str) -> Result<Option<Vec<usize>>, Error> {
        self.list(key, "a list of whole numbers", as_count)
    }

    pub(crate) fn numbers(&self, key: &str) -> Result<Option<Vec<f64>>, Error> {
        self.list(key, "a list of numbers", |value| value.as_f64().or_else(|| Some(as_integer(value)? as f64)))
    }

    /// What `read` gives for a key that the file must have.
    pub(crate) fn require<'a, T>(
        &'a self,
        key: &str,
        read: impl Fn(&'a Self, &str) -> Result<Option<T>, Error>,
    ) -> Result<T, Error> {
        read(self, key)?.ok_or_else(|| self.malformed(format!("it has no {key}")))
    }

    pub(crate) fn malformed(&self, detail: impl ToString) -> Error {
        Error::malformed(&self.path, detail)
    }

    fn get<'a, T>(
        &'a self,
        key: &str,
        expected: &str,
        read: impl Fn(&'a MetadataValue) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        let read = |value| read(value).ok_or_else(|| self.malformed(format!("its {key} is not {expected}")));
        self.values.get(key).map(read).transpose()
    }

    fn list<'a, T>(
        &'a self,
        key: &str,
        expected: &str,
        read: impl Fn(&'a MetadataValue) -> Option<T>,
    ) -> Result<Option<Vec<T>>, Error> {
        self.get(key, expected, |value| match value {
            MetadataValue::Array(items) => items.iter().map(&read).collect(),
            _ => None,
        })
    }
}

fn as_integer(value: &MetadataValue) -> Option<i128> {
    value.as_u64().map(i128::from).or(value.as_i64().map(i128::from))
}

fn as_count(value: &MetadataValue) -> Option<usize> {
    as_integer(value)?.try_into().ok()
}
