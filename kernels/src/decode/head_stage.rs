//! What a family of models does to its heads between the projection and RoPE.

use super::{Norm, Shape};

/// The first part of a layer's [`super::Op::Rope`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum HeadStage {
    /// Nothing, as in Llama and Mistral.
    #[default]
    Plain,
    /// Adds a Q16 bias to each channel of `qkv`, as in Qwen2.
    Biases(Vec<i32>),
    /// An RMSNorm of each query and key, as in Qwen3.
    Norms {
        /// Shared by all query heads. Its gain includes `log2(e) / sqrt(head_dim)`.
        query: Norm,
        /// Shared by all key heads.
        key: Norm,
    },
}

impl HeadStage {
    pub(super) fn fits(&self, shape: &Shape) -> bool {
        match self {
            Self::Plain => true,
            Self::Biases(biases) => biases.len() == shape.qkv_width(),
            Self::Norms { query, key } => {
                [query, key].iter().all(|norm| norm.fits(shape.head_dim) && norm.exponent <= Norm::MAX_HEAD_EXPONENT)
            }
        }
    }

    /// The biases of one head of `qkv`, if it has any.
    pub(crate) fn biases(&self, shape: &Shape, head: usize) -> Option<&[i32]> {
        let Self::Biases(biases) = self else { return None };
        Some(&biases[head * shape.head_dim..][..shape.head_dim])
    }

    /// The norm of one head of `qkv`, if it has one.
    pub(crate) fn norm(&self, shape: &Shape, head: usize) -> Option<&Norm> {
        let Self::Norms { query, key } = self else { return None };
        if head < shape.heads {
            Some(query)
        } else if head < shape.heads + shape.kv_heads {
            Some(key)
        } else {
            None
        }
    }
}

#[cfg(any(feature = "cuda", feature = "wgsl"))]
impl HeadStage {
    /// What `attention.cu` and `head_stage.wgsl` call this kind of stage.
    pub(crate) fn number(&self) -> usize {
        match self {
            Self::Plain => 0,
            Self::Biases(_) => 1,
            Self::Norms { .. } => 2,
        }
    }

    /// The constants as a GPU reads them. A norm is its exponent, its epsilon's low and high word, and its gain.
    pub(crate) fn words(&self) -> Vec<i32> {
        let words =
            |norm: &Norm| [&[norm.exponent, norm.epsilon as i32, (norm.epsilon >> 32) as i32], &norm.gain[..]].concat();
        match self {
            Self::Plain => Vec::new(),
            Self::Biases(biases) => biases.clone(),
            Self::Norms { query, key } => [words(query), words(key)].concat(),
        }
    }
}
