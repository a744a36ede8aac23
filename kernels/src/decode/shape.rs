//! The dimensions of a model, and the bounds that keep every accumulator from overflowing.

use serde::{Deserialize, Serialize};

use crate::Refusal;
use crate::fixed::{KEY_BITS, ROTATION, bit_length};

/// The dimensions of a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Shape {
    /// Transformer blocks.
    pub layers: usize,
    /// The width of the residual stream: a multiple of 64, at most 2^14.
    pub hidden: usize,
    /// The width inside the feed-forward block: a multiple of 64, at most 2^16.
    pub intermediate: usize,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads. Query head h reads head `h / (heads / kv_heads)`.
    pub kv_heads: usize,
    /// Channels of one head: a multiple of 16, at most 256.
    pub head_dim: usize,
    /// Token ids, at most 2^19.
    pub vocabulary: usize,
    /// The most positions in one sequence, at most 2^19.
    pub context: usize,
    /// Whether queries and keys have a second plane of finer bits. A bias in the hundreds would otherwise leave a head's
    /// other channels few bits, and swamp the differences between its scores.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub wide_keys: bool,
}

impl Shape {
    /// Refuses dimensions for which the arithmetic is not defined.
    pub fn check(&self) -> Result<(), Refusal> {
        let bounded = |name: &str, size: usize, multiple: usize, max: usize| {
            if size > 0 && size <= max && size.is_multiple_of(multiple) {
                return Ok(());
            }
            let multiple = if multiple > 1 { format!("a multiple of {multiple} and ") } else { String::new() };
            Err(Refusal::Invalid(format!("the model's {name} is {size}; it must be {multiple}from 1 to {max}")))
        };
        bounded("layer count", self.layers, 1, 256)?;
        bounded("hidden size", self.hidden, ROTATION, 1 << 14)?;
        bounded("intermediate size", self.intermediate, ROTATION, 1 << 16)?;
        bounded("key-value head count", self.kv_heads, 1, 256)?;
        bounded("head count", self.heads, self.kv_heads, 256)?;
        bounded("head size", self.head_dim, 16, 256)?;
        bounded("head count times head size", self.query_width(), ROTATION, 1 << 16)?;
        bounded("vocabulary size", self.vocabulary, 1, 1 << 19)?;
        bounded("context length", self.context, 1, 1 << 19)
    }

    /// Channels of all query heads.
    pub fn query_width(&self) -> usize {
        self.heads * self.head_dim
    }

    /// Channels of all key heads, or of all value heads.
    pub fn kv_width(&self) -> usize {
        self.kv_heads * self.head_dim
    }

    /// Outputs of the fused projection: queries, then keys, then values.
    pub fn qkv_width(&self) -> usize {
        self.query_width() + 2 * self.kv_width()
    }

    /// The int16 values of a packed query or key: its channels, and then those of its fine plane if it has one.
    pub fn key_len(&self) -> usize {
        if self.wide_keys { 2 * self.head_dim } else { self.head_dim }
    }

    /// A query is packed to this many bits, so that its dot product with a key is at most 2^30.
    pub fn query_bits(&self) -> i32 {
        30 - KEY_BITS - bit_length(self.head_dim as u64 - 1)
    }

    /// Multiply-adds that every row costs in the layers' linear maps.
    pub fn layer_weights(&self) -> u64 {
        (self.layers * self.hidden) as u64 * (self.qkv_width() + self.query_width() + 3 * self.intermediate) as u64
    }

    /// Multiply-adds that one row of logits costs.
    pub fn head_weights(&self) -> u64 {
        self.vocabulary as u64 * self.hidden as u64
    }

    /// The size of one position in [`super::KvRows`].
    pub fn kv_bytes_per_position(&self) -> u64 {
        (self.layers * self.kv_heads * 2 * (self.key_len() + self.head_dim + 1)) as u64
    }
}
