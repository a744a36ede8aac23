//! A tensor as a file stores it, and its numbers as integers.

mod blocks;
mod floats;

use std::fmt;
use std::ops::Range;

pub(crate) use self::blocks::{BlockType, Groups};
pub(crate) use self::floats::FloatType;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum TensorType {
    Float(FloatType),
    Blocks(BlockType),
    /// One that cannot be read, by its name.
    Other(String),
}

impl TensorType {
    /// Safetensors and GGUF have the same names for the types that they share.
    pub(crate) fn named(name: &str) -> Self {
        Self::readable().find(|known| known.to_string() == name).unwrap_or_else(|| Self::Other(name.into()))
    }

    pub(crate) fn readable() -> impl Iterator<Item = Self> {
        BlockType::ALL.map(Self::Blocks).into_iter().chain(FloatType::ALL.map(Self::Float))
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Float(float_type) => write!(formatter, "{float_type:?}"),
            Self::Blocks(block_type) => write!(formatter, "{block_type:?}"),
            Self::Other(name) => formatter.write_str(name),
        }
    }
}

#[derive(Clone)]
pub(crate) struct FileTensor {
    pub(crate) tensor_type: TensorType,
    /// The outermost dimension comes first.
    pub(crate) shape: Vec<usize>,
    /// Where its bytes lie in the file.
    pub(crate) span: Range<u64>,
}
