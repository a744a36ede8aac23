//! A tensor inside a job.

use std::fmt;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use joulemux_kernels::{Dtype, MAX_TENSOR_BYTES, Tensor};
use serde::de::{self, DeserializeSeed, IntoDeserializer, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::element::Element;
use super::{Operand, OutputForm, OutputValues, TensorInfo, TensorOutput, TensorRef, npy};
use crate::{ErrorCode, JobError};

/// Far more than a tensor may have. Reading stops here, so that a long list takes no memory.
const MAX_LISTED_AXES: usize = 64;

/// An operand: `{dtype, shape, data}`, `{dtype, shape, base64}` or `{ref}`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(examples(json!({"dtype": "int8", "shape": [2, 2], "data": [1, 2, 3, 4]})))]
pub struct TensorJson {
    /// A NumPy integer type, float16, float32 or float64.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(pattern = "^(u?int(8|16|32|64)|float(16|32|64))$")]
    dtype: Option<String>,
    /// The size of each axis.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<usize>>, max_items = 8)]
    shape: Option<Axes>,
    /// The values, flat or nested. A softmax takes "-inf" as a mask.
    // They stay text until they are read into one flat list.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<serde_json::Value>>)]
    data: Option<Box<RawValue>>,
    /// The values as little-endian, row-major bytes.
    #[serde(skip_serializing_if = "Option::is_none")]
    base64: Option<String>,
    /// The name of a stored tensor.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<TensorRef>)]
    r#ref: Option<String>,
    /// An output can be passed on as an input, so its digest is accepted, and checked.
    #[serde(skip_serializing_if = "Option::is_none")]
    digest: Option<String>,
}

impl TensorJson {
    pub(crate) const FORMS: &str = "{dtype, shape, data}, {dtype, shape, base64} or {ref}";

    /// The contents of a `.npy` file, in its own dtype.
    pub fn from_npy(file: &[u8]) -> Result<Self, JobError> {
        let array = npy::parse(file)?;
        Ok(Self {
            dtype: Some(array.element.name.into()),
            shape: Some(Axes(array.shape)),
            base64: Some(BASE64_STANDARD.encode(array.bytes)),
            ..Self::default()
        })
    }

    /// A stored tensor.
    pub fn from_ref(name: TensorRef) -> Self {
        Self { r#ref: Some(name.to_string()), ..Self::default() }
    }

    /// The stored tensor that it names, unless it holds its values.
    pub fn stored_ref(&self) -> Result<Option<TensorRef>, JobError> {
        match &self.r#ref {
            Some(name) if self.data.is_none() && self.base64.is_none() => name.parse().map(Some),
            _ => Ok(None),
        }
    }

    /// The shape that the values claim to have, if a tensor may be that large.
    pub fn inline_shape(&self, limit_bytes: u64) -> Result<Vec<usize>, JobError> {
        Ok(self.inline_type(limit_bytes)?.1.into())
    }

    /// The length of its values as they are written.
    pub fn text_bytes(&self) -> u64 {
        (self.data.as_ref().map_or(0, |data| data.get().len()) + self.base64.as_ref().map_or(0, String::len)) as u64
    }

    /// Reads it as a response's output, which must match its digest.
    pub fn to_output(&self) -> Result<TensorOutput, JobError> {
        let Some(digest) = self.stored_ref()? else {
            let operand = self.inline(&mut Vec::new())?;
            let form = if self.data.is_some() { OutputForm::Data } else { OutputForm::Base64 };
            return Ok(TensorOutput::new(operand.tensor.clone(), operand.digest(), form));
        };
        let (Some(dtype), Some(Axes(shape))) = (&self.dtype, &self.shape) else { return Err(incomplete()) };
        let dtype = Dtype::deserialize(dtype.as_str().into_deserializer())
            .map_err(|error: de::value::Error| JobError::invalid(error.to_string()))?;
        Ok(TensorOutput { info: TensorInfo { dtype, shape: shape.clone(), digest }, values: OutputValues::Ref })
    }

    /// The memory of the text and of its values. A shape counts only as far as the text can fill it.
    pub fn inline_bytes(&self, shape: &[usize]) -> u64 {
        let values = shape.iter().fold(1, |count: u64, &size| count.saturating_mul(size as u64));
        let bytes = |text: &str, value_bytes: u64| text.len() as u64 + values.min(text.len() as u64) * value_bytes;
        // `data` passes through a list of float64.
        self.data.as_ref().map_or(0, |data| bytes(data.get(), 12))
            + self.base64.as_ref().map_or(0, |text| bytes(text, 4))
    }

    fn inline_type(&self, limit_bytes: u64) -> Result<(Element, &[usize]), JobError> {
        let (Some(dtype), Some(Axes(shape)), None) = (&self.dtype, &self.shape, &self.r#ref) else {
            return Err(incomplete());
        };
        let element = Element::named(dtype)?;
        element.check_size(shape, limit_bytes)?;
        Ok((element, shape))
    }

    /// The tensor, from the request itself or from `find`.
    pub(super) fn resolve(
        &self,
        find: &dyn Fn(TensorRef) -> Result<Arc<Operand>, JobError>,
        warnings: &mut Vec<String>,
    ) -> Result<Arc<Operand>, JobError> {
        let Some(name) = self.stored_ref()? else { return self.inline(warnings) };
        let operand = find(name)?;
        let dtype = operand.tensor.dtype();
        let shape = operand.tensor.shape();
        if self.shape.as_ref().is_some_and(|Axes(claimed)| claimed != shape) {
            return Err(JobError::new(
                ErrorCode::ShapeMismatch,
                format!("{name} has shape {shape:?}; leave out the shape"),
            ));
        }
        if self.dtype.as_ref().is_some_and(|claimed| *claimed != dtype.to_string()) {
            return Err(JobError::invalid(format!("{name} is {dtype}; leave out the dtype")));
        }
        self.check_digest(operand)
    }

    /// Reads the values that it holds itself, which must match its digest if it has one.
    pub fn inline(&self, warnings: &mut Vec<String>) -> Result<Arc<Operand>, JobError> {
        let (element, shape) = self.inline_type(MAX_TENSOR_BYTES as u64)?;
        let tensor = match (&self.data, &self.base64) {
            (Some(data), None) => element.convert(shape.into(), flatten(data, shape)?.iter().copied(), warnings)?,
            (None, Some(text)) => element.decode(shape.into(), &decode_base64(text)?, warnings)?,
            _ => return Err(incomplete()),
        };
        self.check_digest(Operand::new(tensor, None))
    }

    fn check_digest(&self, operand: Arc<Operand>) -> Result<Arc<Operand>, JobError> {
        match self.digest.as_ref().map(|claimed| (claimed, operand.digest().to_string())) {
            Some((claimed, actual)) if *claimed != actual => {
                Err(JobError::invalid(format!("the digest is {claimed}, but the values give {actual}")))
            }
            _ => Ok(operand),
        }
    }
}

fn incomplete() -> JobError {
    JobError::invalid(format!("a tensor is {}", TensorJson::FORMS))
}

/// The `base64` command and Python's `encodebytes` break their lines.
fn decode_base64(text: &str) -> Result<Vec<u8>, JobError> {
    let bytes = BASE64_STANDARD.decode(text).or_else(|_| BASE64_STANDARD.decode(text.replace(['\r', '\n'], "")));
    bytes.map_err(|error| JobError::invalid(format!("base64 is not padded standard base64: {error}")))
}

#[derive(Clone, Debug, Serialize)]
struct Axes(Vec<usize>);

impl<'de> Deserialize<'de> for Axes {
    fn deserialize<D: de::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Axes {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of sizes")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        while let Some(size) = list.next_element::<serde_json::Number>()? {
            if self.0.len() == MAX_LISTED_AXES {
                return Err(de::Error::custom(format_args!("the shape has over {MAX_LISTED_AXES} axes")));
            }
            // Some writers spell every number with a point.
            let whole = size.as_f64().filter(|size| *size >= 0.0 && size.fract() == 0.0);
            let whole = whole.ok_or_else(|| de::Error::custom(format_args!("{size} is not a size")))?;
            self.0.push(whole as usize);
        }
        Ok(self)
    }
}

/// Reads flat or nested numbers. Nested lists must follow the shape.
fn flatten(data: &RawValue, shape: &[usize]) -> Result<Vec<f64>, JobError> {
    let is_flat = data.get().strip_prefix('[').is_some_and(|rest| !rest.trim_start().starts_with('['));
    let mut flat =
        Flat { numbers: Vec::new(), needed: Tensor::element_count(shape)?, given: 0, code: ErrorCode::Invalid };
    // A flat list of the wrong length is reported below, with both lengths.
    let sizes = if is_flat { vec![None] } else { shape.iter().copied().map(Some).collect() };
    let read = NestingLevel { sizes: &sizes, flat: &mut flat }.deserialize(data);
    let Flat { numbers, needed, given, code } = flat;
    read.map_err(|error| {
        let error = error.to_string();
        let cause = error.split(" at line ").next().unwrap_or_default();
        let code = if cause == "number out of range" { ErrorCode::NonFinite } else { code };
        JobError::new(code, format!("data of shape {shape:?}, after {given} values: {cause}"))
    })?;
    if given != needed {
        let detail = format!("shape {shape:?} needs {needed} values, but {given} were given");
        return Err(JobError::new(ErrorCode::ShapeMismatch, detail));
    }
    Ok(numbers)
}

struct Flat {
    /// Those beyond what the shape needs are only counted.
    numbers: Vec<f64>,
    needed: usize,
    given: usize,
    /// The code of the error, if reading fails.
    code: ErrorCode,
}

/// Expects lists of these sizes around each number.
struct NestingLevel<'a> {
    sizes: &'a [Option<usize>],
    flat: &'a mut Flat,
}

impl NestingLevel<'_> {
    fn misshapen<E: de::Error>(self, cause: impl fmt::Display) -> Result<(), E> {
        self.flat.code = ErrorCode::ShapeMismatch;
        Err(E::custom(cause))
    }
}

impl<'de> DeserializeSeed<'de> for NestingLevel<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for NestingLevel<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a number, \"-inf\" or a list of them")
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<(), E> {
        if !self.sizes.is_empty() {
            return self.misshapen("a number stands where the shape needs a list");
        }
        if self.flat.given < self.flat.needed {
            self.flat.numbers.push(number);
        }
        self.flat.given += 1;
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
        while list.next_element_seed(NestingLevel { sizes, flat: self.flat })?.is_some() {
            length += 1;
        }
        match size {
            Some(size) if size != length => self.misshapen(format_args!("a list has {length} entries, not {size}")),
            _ => Ok(()),
        }
    }
}
