//! The name of a tensor.

use std::fmt;
use std::str::FromStr;

use joulemux_kernels::Tensor;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use sha2::{Digest, Sha256};
use utoipa::ToSchema;

use super::npy;
use crate::JobError;

/// The SHA-256 of a tensor's canonical `.npy` file, written `sha256:<hex>`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, ToSchema)]
#[schema(value_type = String, pattern = "^sha256:[0-9a-f]{64}$")]
pub struct TensorRef(pub [u8; 32]);

impl TensorRef {
    /// Hashes a tensor.
    pub fn of(tensor: &Tensor) -> Self {
        Self(Sha256::new_with_prefix(npy::canonical_header(tensor)).chain_update(tensor.bytes()).finalize().into())
    }

    /// A name for one caller's copy, which tells nothing of what another caller has.
    #[must_use]
    pub fn private_to(self, caller: &str) -> Self {
        Self(Sha256::new_with_prefix(Sha256::digest(caller)).chain_update(self.0).finalize().into())
    }
}

impl fmt::Display for TensorRef {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "sha256:{}", hex::encode(self.0))
    }
}

impl FromStr for TensorRef {
    type Err = JobError;

    fn from_str(text: &str) -> Result<Self, JobError> {
        match text.strip_prefix("sha256:").map(hex::FromHex::from_hex) {
            Some(Ok(digest)) => Ok(Self(digest)),
            _ => Err(JobError::invalid(format!("the ref is {text:?}; it must be sha256: and 64 hex digits"))),
        }
    }
}

impl Serialize for TensorRef {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for TensorRef {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}
