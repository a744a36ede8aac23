//! A tensor inside a response or a receipt.

use base64::display::Base64Display;
use base64::prelude::BASE64_STANDARD;
use joulemux_kernels::{Dtype, Tensor, Values};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use utoipa::openapi::{RefOr, Schema};
use utoipa::{PartialSchema, ToSchema};

use super::{TensorJson, TensorRef};
use crate::{ErrorCode, JobError};

/// By default, a larger result is stored and named instead of being spelled out.
const DEFAULT_DATA_VALUES: u64 = 4096;
const MAX_DATA_VALUES: u64 = 1 << 22;

/// How a response carries a tensor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum OutputForm {
    /// As a flat list of numbers.
    #[default]
    Data,
    /// As little-endian bytes.
    Base64,
    /// Stored, and named by its digest.
    Ref,
}

impl OutputForm {
    /// Whether a result of this many values is stored by default.
    pub fn is_large(values: u64) -> bool {
        values > DEFAULT_DATA_VALUES
    }

    /// The form for a result of this many values.
    pub fn choose(asked: Option<Self>, values: u64) -> Result<Self, JobError> {
        match asked {
            Some(Self::Data) if values > MAX_DATA_VALUES => {
                let cause = format!("output is data, which holds up to {MAX_DATA_VALUES} values, not {values}");
                Err(JobError::new(ErrorCode::TooLarge, format!("{cause}; use base64 or ref")).with_param("output"))
            }
            Some(form) => Ok(form),
            None if Self::is_large(values) => Ok(Self::Ref),
            None => Ok(Self::Data),
        }
    }
}

/// A tensor without its values.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct TensorInfo {
    /// The element type.
    pub dtype: Dtype,
    /// The size of each axis.
    pub shape: Vec<usize>,
    /// Of the canonical `.npy` file.
    pub digest: TensorRef,
}

impl TensorInfo {
    /// Of a tensor whose digest is known.
    pub fn of(tensor: &Tensor, digest: TensorRef) -> Self {
        Self { dtype: tensor.dtype(), shape: tensor.shape().into(), digest }
    }
}

/// The `output` of a GEMM or a softmax.
#[derive(Clone, Debug, PartialEq)]
pub struct TensorOutput {
    /// What the receipt says of it.
    pub info: TensorInfo,
    /// Its values, in the form that was asked for.
    pub values: OutputValues,
}

/// The values of an output, by their [`OutputForm`].
#[derive(Clone, Debug, PartialEq)]
pub enum OutputValues {
    /// To be written as numbers.
    Data(Tensor),
    /// To be written as bytes.
    Base64(Tensor),
    /// They are in the caller's store, under the digest.
    Ref,
}

impl TensorOutput {
    /// A tensor whose digest is known, to be written in `form`.
    pub fn new(tensor: Tensor, digest: TensorRef, form: OutputForm) -> Self {
        let info = TensorInfo::of(&tensor, digest);
        let values = match form {
            OutputForm::Data => OutputValues::Data(tensor),
            OutputForm::Base64 => OutputValues::Base64(tensor),
            OutputForm::Ref => OutputValues::Ref,
        };
        Self { info, values }
    }

    /// The values, unless they are only named.
    pub fn tensor(&self) -> Option<&Tensor> {
        match &self.values {
            OutputValues::Data(tensor) | OutputValues::Base64(tensor) => Some(tensor),
            OutputValues::Ref => None,
        }
    }
}

/// A result. It has one of `data`, `base64` and `ref`, and can be sent as an operand of the next job.
#[derive(Serialize, ToSchema)]
struct OutputFields<'a> {
    /// The element type.
    dtype: Dtype,
    /// The size of each axis.
    shape: &'a [usize],
    /// The values, flat and row-major.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<f64>>, nullable = false)]
    data: Option<AsNumbers<'a>>,
    /// The same, as little-endian bytes.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>, nullable = false)]
    base64: Option<AsBase64<'a>>,
    /// Its name among the caller's stored tensors.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    r#ref: Option<TensorRef>,
    /// Of the canonical `.npy` file.
    digest: TensorRef,
}

impl Serialize for TensorOutput {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let TensorInfo { dtype, ref shape, digest } = self.info;
        let mut fields = OutputFields { dtype, shape, data: None, base64: None, r#ref: None, digest };
        match &self.values {
            OutputValues::Data(tensor) => fields.data = Some(AsNumbers(tensor.values())),
            OutputValues::Base64(tensor) => fields.base64 = Some(AsBase64(tensor.bytes())),
            OutputValues::Ref => fields.r#ref = Some(digest),
        }
        fields.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for TensorOutput {
    /// Values that do not match the digest are refused.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        TensorJson::deserialize(deserializer)?.to_output().map_err(de::Error::custom)
    }
}

impl PartialSchema for TensorOutput {
    fn schema() -> RefOr<Schema> {
        OutputFields::schema()
    }
}

impl ToSchema for TensorOutput {
    fn schemas(schemas: &mut Vec<(String, RefOr<Schema>)>) {
        OutputFields::schemas(schemas);
    }
}

struct AsNumbers<'a>(&'a Values);

impl Serialize for AsNumbers<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Values::Int8(values) => values.serialize(serializer),
            Values::Int32(values) => values.serialize(serializer),
            // Readers parse float64 first, and rounding a shorter spelling twice can change a bit.
            Values::Float32(values) => serializer.collect_seq(values.iter().copied().map(f64::from)),
        }
    }
}

struct AsBase64<'a>(&'a [u8]);

impl Serialize for AsBase64<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&Base64Display::new(self.0, &BASE64_STANDARD))
    }
}
