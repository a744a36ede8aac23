//! What can go wrong on a fabric.

use joulemux_kernels::Refusal;

/// A fault of the device or its driver. The same work may succeed on another fabric.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FabricError {
    /// The device is gone, with everything on it. Nothing that it returned since can be trusted.
    #[error("the device was lost: {0}")]
    Lost(String),
    /// The work does not fit the device. Smaller work still may.
    #[error("the device is out of memory: {0}")]
    OutOfMemory(String),
    /// The driver rejected a call.
    #[error("the driver failed: {0}")]
    Driver(String),
    /// A result was checked, and is not the one that the arithmetic defines.
    #[error("it gave a wrong result: {0}")]
    WrongResult(String),
    /// The weights could not be read from their source.
    #[error("cannot read the model's weights: {0}")]
    Weights(String),
}

impl From<std::io::Error> for FabricError {
    fn from(error: std::io::Error) -> Self {
        Self::Weights(error.to_string())
    }
}

/// Why work gave no result.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RunError {
    /// Every fabric would refuse this input.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// This fabric failed.
    #[error(transparent)]
    Fabric(#[from] FabricError),
}

/// Why a fabric cannot be opened.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{reason}")]
pub struct Unavailable {
    /// What is missing.
    pub reason: String,
    /// What the user can do about it.
    pub fix: String,
}
