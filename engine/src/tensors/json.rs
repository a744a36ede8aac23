//! Tensors inside a job and its response.

use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use joulemux_kernels::{Dtype, Tensor, Values};
use serde::de::{self, DeserializeSeed, SeqAccess, Visitor};
use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::value::RawValue;

use super::element::Element;
use super::npy::{self, Ref};
use super::store::Store;
use crate::JobError;

/// By default, a larger result is stored and named instead of being spelled out.
const DEFAULT_DATA_VALUES: usize = 4096;
/// A value can take 25 bytes as JSON.
const MAX_DATA_VALUES: usize = 1 << 22;

/// A tensor as a caller wrote it. The numbers stay text until they are read into one flat list.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct TensorJson {
    dtype: Option<String>,
    shape: Option<Vec<usize>>,
    data: Option<Box<RawValue>>,
    base64: Option<String>,
    r#ref: Option<String>,
    /// An output can be passed on as an input, so its digest is accepted, and checked.
    digest: Option<String>,
}

impl TensorJson {
    pub(crate) const FORMS: &str = "{dtype, shape, data}, {dtype, shape, base64} or {ref}";

    pub(super) fn stored_name(&self) -> Option<Ref> {
        self.r#ref.as_ref()?.parse().ok()
    }

    /// The tensor, from the request itself or from the store.
    pub(crate) fn resolve(&self, store: &Store, warnings: &mut Vec<String>) -> Result<Tensor, JobError> {
        let (Some(name), None, None) = (&self.r#ref, &self.data, &self.base64) else { return self.inline(warnings) };
        let tensor = store.get(name.parse()?)?;
        if self.shape.as_ref().is_some_and(|shape| shape != tensor.shape()) {
            return Err(JobError::new(
                "shape_mismatch",
                format!("{name} has shape {:?}; leave out the shape", tensor.shape()),
            ));
        }
        if self.dtype.as_ref().is_some_and(|dtype| *dtype != tensor.dtype().to_string()) {
            return Err(JobError::invalid(format!("{name} is {}; leave out the dtype", tensor.dtype())));
        }
        self.check_digest(tensor)
    }

    fn inline(&self, warnings: &mut Vec<String>) -> Result<Tensor, JobError> {
        let incomplete = || JobError::invalid(format!("a tensor is {}", Self::FORMS));
        let (Some(dtype), Some(shape), None) = (&self.dtype, &self.shape, &self.r#ref) else {
            return Err(incomplete());
        };
        let element = Element::named(dtype)?;
        self.check_digest(match (&self.data, &self.base64) {
            (Some(data), None) => element.convert(shape.clone(), &flatten(data, shape)?, warnings)?,
            (None, Some(text)) => {
                let bytes = BASE64_STANDARD.decode(text);
                let bytes = bytes
                    .map_err(|error| JobError::invalid(format!("base64 is not padded standard base64: {error}")))?;
                element.decode(shape.clone(), &bytes, warnings)?
            }
            _ => return Err(incomplete()),
        })
    }

    fn check_digest(&self, tensor: Tensor) -> Result<Tensor, JobError> {
        match self.digest.as_ref().map(|claimed| (claimed, Ref::of(&tensor).to_string())) {
            Some((claimed, actual)) if *claimed != actual => {
                Err(JobError::invalid(format!("the digest is {claimed}, but the values give {actual}")))
            }
            _ => Ok(tensor),
        }
    }
}

/// Reads flat or nested numbers. Nested lists must follow the shape.
fn flatten(data: &RawValue, shape: &[usize]) -> Result<Vec<f64>, JobError> {
    Tensor::element_count(shape)?;
    let is_flat = data.get().strip_prefix('[').is_some_and(|rest| !rest.trim_start().starts_with('['));
    let (mut numbers, mut code) = (Vec::new(), "invalid");
    // A flat list of the wrong length is reported later, with both lengths.
    let sizes = if is_flat { vec![None] } else { shape.iter().copied().map(Some).collect() };
    let read = Level { sizes: &sizes, numbers: &mut numbers, code: &mut code }.deserialize(data);
    read.map_err(|error| {
        let error = error.to_string();
        let cause = error.split(" at line ").next().unwrap_or_default();
        let code = if cause == "number out of range" { "non_finite" } else { code };
        JobError::new(code, format!("data of shape {shape:?}, after {} values: {cause}", numbers.len()))
    })?;
    Ok(numbers)
}

/// Expects lists of these sizes around each number.
struct Level<'a> {
    sizes: &'a [Option<usize>],
    numbers: &'a mut Vec<f64>,
    code: &'a mut &'static str,
}

impl Level<'_> {
    fn misshapen<E: de::Error>(self, cause: impl fmt::Display) -> Result<(), E> {
        *self.code = "shape_mismatch";
        Err(E::custom(cause))
    }
}

impl<'de> DeserializeSeed<'de> for Level<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Level<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a number, \"-inf\" or a list of them")
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<(), E> {
        if !self.sizes.is_empty() {
            return self.misshapen("a number stands where the shape needs a list");
        }
        self.numbers.push(number);
        Ok(())
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<(), E> {
        self.visit_f64(number as f64)
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<(), E> {
        self.visit_f64(number as f64)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        match text.parse::<f64>() {
            Ok(number) if !number.is_finite() => self.visit_f64(number),
            _ => Err(E::invalid_type(de::Unexpected::Str(text), &self)),
        }
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        let Some((&size, sizes)) = self.sizes.split_first() else {
            return self.misshapen("a list stands where the shape needs a number");
        };
        let mut length = 0;
        while list.next_element_seed(Level { sizes, numbers: self.numbers, code: self.code })?.is_some() {
            length += 1;
        }
        match size {
            Some(size) if size != length => self.misshapen(format_args!("a list has {length} entries, not {size}")),
            _ => Ok(()),
        }
    }
}

/// How a response carries a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum OutputForm {
    Data,
    Base64,
    Ref,
}

impl OutputForm {
    /// The form for a result of this many values.
    pub(crate) fn choose(asked: Option<Self>, values: usize) -> Result<Self, JobError> {
        match asked {
            Some(Self::Data) if values > MAX_DATA_VALUES => Err(JobError::new(
                "too_large",
                format!("output is data, which holds up to {MAX_DATA_VALUES} values, not {values}; use base64 or ref"),
            )),
            Some(form) => Ok(form),
            None => Ok(if values <= DEFAULT_DATA_VALUES { Self::Data } else { Self::Ref }),
        }
    }
}

/// The `output` of a GEMM or a softmax.
#[derive(Debug)]
pub(crate) struct TensorOutput {
    pub(crate) tensor: Tensor,
    pub(crate) digest: Ref,
    form: OutputForm,
}

impl TensorOutput {
    pub(crate) fn new(tensor: Tensor, form: OutputForm, store: &Store) -> Result<Self, JobError> {
        let digest = Ref::of(&tensor);
        if form == OutputForm::Ref {
            store.put(digest, &tensor)?;
        }
        Ok(Self { tensor, digest, form })
    }
}

impl Serialize for TensorOutput {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry::<_, Dtype>("dtype", &self.tensor.dtype())?;
        map.serialize_entry("shape", self.tensor.shape())?;
        match (self.form, self.tensor.values()) {
            (OutputForm::Data, Values::Int8(values)) => map.serialize_entry("data", values)?,
            (OutputForm::Data, Values::Int32(values)) => map.serialize_entry("data", values)?,
            // Readers parse float64 first, and rounding a shorter spelling twice can change a bit.
            (OutputForm::Data, Values::Float32(values)) => {
                map.serialize_entry("data", &values.iter().copied().map(f64::from).collect::<Vec<_>>())?;
            }
            (OutputForm::Base64, _) => map.serialize_entry("base64", &BASE64_STANDARD.encode(self.tensor.bytes()))?,
            (OutputForm::Ref, _) => map.serialize_entry("ref", &self.digest)?,
        }
        map.serialize_entry("digest", &self.digest)?;
        map.end()
    }
}

/// A `.npy` file as an operand of a job, in its own dtype.
pub fn npy_to_operand(file: &[u8]) -> Result<serde_json::Value, JobError> {
    let array = npy::parse(file)?;
    Ok(
        serde_json::json!({"dtype": array.element.name, "shape": array.shape, "base64": BASE64_STANDARD.encode(array.bytes)}),
    )
}

/// The canonical `.npy` file of a response's `output`, which must hold its values and match its digest.
pub fn output_to_npy(output_json: &str) -> Result<Vec<u8>, JobError> {
    let output: TensorJson = serde_json::from_str(output_json).map_err(|error| JobError::invalid(error.to_string()))?;
    let tensor = output.inline(&mut Vec::new())?;
    Ok([&npy::canonical_header(&tensor), tensor.bytes()].concat())
}
