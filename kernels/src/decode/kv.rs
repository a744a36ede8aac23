//! The form in which a KV cache travels between fabrics.

use std::ops::Range;

use super::{Plan, Shape};

/// Consecutive positions of one slot's cache, the same bytes whichever fabric made them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KvRows {
    /// The positions held.
    pub positions: Range<u32>,
    /// Indexed `[layer][position][kv head][channel]`, with [`Shape::key_len`] channels.
    pub keys: Vec<i16>,
    /// Likewise, with [`Shape::head_dim`].
    pub values: Vec<i16>,
    /// Indexed `[layer][position][kv head]`.
    pub key_exponents: Vec<u8>,
    /// Indexed as `key_exponents`.
    pub value_exponents: Vec<u8>,
    /// Whether they were computed with [`super::Row::long_rope`].
    pub long_rope: bool,
    /// See [`super::Plan::earliest_resume`]. The rows that only an earlier position would see are zeros.
    pub earliest_resume: u32,
}

impl KvRows {
    /// Rows of zeros for a fabric to fill.
    pub fn zeroed(shape: &Shape, positions: Range<u32>) -> Self {
        let heads = shape.layers * positions.len() * shape.kv_heads;
        Self {
            positions,
            keys: vec![0; heads * shape.key_len()],
            values: vec![0; heads * shape.head_dim],
            key_exponents: vec![0; heads],
            value_exponents: vec![0; heads],
            long_rope: false,
            earliest_resume: 0,
        }
    }

    /// Where one head lies in the exponents.
    pub fn head_index(&self, shape: &Shape, layer: usize, position: u32, kv_head: usize) -> usize {
        (layer * self.positions.len() + (position - self.positions.start) as usize) * shape.kv_heads + kv_head
    }

    /// The key and the value at a [`Self::head_index`].
    pub fn head(&self, shape: &Shape, index: usize) -> (&[i16], &[i16]) {
        let key = &self.keys[index * shape.key_len()..][..shape.key_len()];
        (key, &self.values[index * shape.head_dim..][..shape.head_dim])
    }

    /// As [`Self::head`], to fill them.
    pub fn head_mut(&mut self, shape: &Shape, index: usize) -> (&mut [i16], &mut [i16]) {
        let key = &mut self.keys[index * shape.key_len()..][..shape.key_len()];
        (key, &mut self.values[index * shape.head_dim..][..shape.head_dim])
    }

    /// Zeroes the rows that a fabric may have forgotten, so that all fabrics give the same bytes.
    pub fn clear_forgotten(&mut self, plan: &Plan) {
        let shape = plan.shape();
        for (layer, attention) in plan.attentions().iter().enumerate() {
            let first_kept = self.earliest_resume.saturating_sub(attention.window - 1);
            let first = self.head_index(shape, layer, self.positions.start, 0);
            let end = first + (self.positions.start..first_kept.min(self.positions.end)).len() * shape.kv_heads;
            self.keys[first * shape.key_len()..end * shape.key_len()].fill(0);
            self.values[first * shape.head_dim..end * shape.head_dim].fill(0);
            self.key_exponents[first..end].fill(0);
            self.value_exponents[first..end].fill(0);
        }
    }

    /// Whether the rows have the size and the ranges that a model of this shape gives them.
    pub fn fits(&self, shape: &Shape) -> bool {
        use crate::fixed::{KEY_BITS, VALUE_BITS};
        let heads = shape.layers * self.positions.len() * shape.kv_heads;
        let packed = |values: &[i16], exponents: &[u8], len: usize, bits: i32| {
            values.len() == heads * len
                && exponents.len() == heads
                && values.iter().map(|value| value.unsigned_abs()).max() <= Some(1 << bits)
                && exponents.iter().all(|&exponent| i32::from(exponent) <= 31 - bits)
        };
        packed(&self.keys, &self.key_exponents, shape.key_len(), KEY_BITS)
            && packed(&self.values, &self.value_exponents, shape.head_dim, VALUE_BITS)
    }
}
