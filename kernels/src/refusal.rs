//! Why an input has no result. No refusal depends on the fabric.

use crate::saturation::Saturation;

/// An input that the arithmetic does not define a result for.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// Shapes disagree with each other or with the data.
    #[error("{0}")]
    ShapeMismatch(String),
    /// The operation is not defined for this element type.
    #[error("{0}")]
    UnsupportedDtype(String),
    /// A NaN or an infinity in an input.
    #[error("{element} {fault}")]
    NonFiniteInput {
        /// Such as `x[1]`.
        element: String,
        /// The rest of the sentence.
        fault: String,
    },
    /// The result overflows.
    #[error("{0}")]
    NonFinite(String),
    /// A sum could overflow its accumulator.
    #[error("{0}")]
    AccumulatorBound(String),
    /// A value of the decode step left the range of its fixed-point number.
    #[error("the model leaves the range of joulemux's arithmetic at position {position}: {cause}")]
    Saturated {
        /// Of the first row that did.
        position: u32,
        /// Which value.
        cause: Saturation,
    },
    /// A position lies beyond the model's context.
    #[error("{0}")]
    ContextLengthExceeded(String),
    /// A tensor is larger than any fabric is asked to hold.
    #[error("{0}")]
    TooLarge(String),
    /// Anything else outside the definition.
    #[error("{0}")]
    Invalid(String),
}

impl Refusal {
    /// The stable name of this kind of refusal.
    pub fn code(&self) -> &'static str {
        match self {
            Self::ShapeMismatch(_) => "shape_mismatch",
            Self::UnsupportedDtype(_) => "unsupported_dtype",
            Self::NonFiniteInput { .. } | Self::NonFinite(_) => "non_finite",
            Self::AccumulatorBound(_) => "accumulator_bound",
            Self::Saturated { .. } => "saturated",
            Self::ContextLengthExceeded(_) => "context_length_exceeded",
            Self::TooLarge(_) => "too_large",
            Self::Invalid(_) => "invalid",
        }
    }
}
