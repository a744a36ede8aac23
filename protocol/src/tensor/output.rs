//! A tensor inside a response.

use base64::display::Base64Display;
use base64::prelude::BASE64_STANDARD;
use joulemux_kernels::{Dtype, Tensor, Values};
use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};

use super::{Hold, Ref, Store};
use crate::JobError;

/// By default, a larger result is stored and named instead of being spelled out.
const DEFAULT_DATA_VALUES: u64 = 4096;
const MAX_DATA_VALUES: u64 = 1 << 22;

/// How a response carries a tensor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum OutputForm {
    #[default]
    Data,
    Base64,
    Ref,
}

impl OutputForm {
    pub(super) fn is_large(values: u64) -> bool {
        values > DEFAULT_DATA_VALUES
    }

    /// The form for a result of this many values.
    pub(super) fn choose(asked: Option<Self>, values: u64) -> Result<Self, JobError> {
        match asked {
            Some(Self::Data) if values > MAX_DATA_VALUES => Err(JobError::new(
                "too_large",
                format!("output is data, which holds up to {MAX_DATA_VALUES} values, not {values}; use base64 or ref"),
            )),
            Some(form) => Ok(form),
            None => Ok(if Self::is_large(values) { Self::Ref } else { Self::Data }),
        }
    }

    /// The most memory that a result takes, with its JSON.
    pub(super) fn memory_bytes(self, values: u64) -> u64 {
        let json_bytes_per_value = match self {
            Self::Data => 25,
            Self::Base64 => 6,
            Self::Ref => 0,
        };
        values * (4 + json_bytes_per_value)
    }
}

/// The `output` of a GEMM or a softmax.
#[derive(Debug)]
pub(crate) struct TensorOutput {
    pub(crate) tensor: Tensor,
    pub(crate) digest: Ref,
    pub(crate) form: OutputForm,
}

impl TensorOutput {
    /// A result that was stored, to be sent in `form`, and the memory for that, unless it is `held` already.
    pub(crate) fn load(
        store: &Store,
        caller: &str,
        digest: Ref,
        form: OutputForm,
        held: Option<Hold>,
    ) -> Result<(Self, Hold), JobError> {
        let (shape, _) = store.outline(caller, digest)?;
        let memory_bytes = form.memory_bytes(shape.iter().product::<usize>() as u64);
        let hold = held.map_or_else(|| store.hold_memory(memory_bytes), Ok)?;
        Ok((Self { tensor: store.tensor(caller, digest)?, digest, form }, hold))
    }
}

impl Serialize for TensorOutput {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry::<_, Dtype>("dtype", &self.tensor.dtype())?;
        map.serialize_entry("shape", self.tensor.shape())?;
        match self.form {
            OutputForm::Data => map.serialize_entry("data", &Data(self.tensor.values()))?,
            OutputForm::Base64 => {
                let text = Base64Display::new(self.tensor.bytes(), &BASE64_STANDARD);
                map.serialize_entry("base64", &format_args!("{text}"))?;
            }
            OutputForm::Ref => map.serialize_entry("ref", &self.digest)?,
        }
        map.serialize_entry("digest", &self.digest)?;
        map.end()
    }
}

struct Data<'a>(&'a Values);

impl Serialize for Data<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Values::Int8(values) => values.serialize(serializer),
            Values::Int32(values) => values.serialize(serializer),
            // Readers parse float64 first, and rounding a shorter spelling twice can change a bit.
            Values::Float32(values) => serializer.collect_seq(values.iter().copied().map(f64::from)),
        }
    }
}
