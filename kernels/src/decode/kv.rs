//! The form in which a KV cache travels between fabrics.

use std::ops::Range;

use super::Shape;

/// Consecutive positions of one slot's cache, the same bytes whichever fabric made them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KvRows {
    /// The positions held.
    pub positions: Range<u32>,
    /// Indexed `[layer][position][kv head][channel]`.
    pub keys: Vec<i16>,
    /// Indexed as `keys`.
    pub values: Vec<i16>,
    /// Indexed `[layer][position][kv head]`.
    pub key_exponents: Vec<u8>,
    /// Indexed as `key_exponents`.
    pub value_exponents: Vec<u8>,
}

impl KvRows {
    /// Rows of zeros for a fabric to fill.
    pub fn zeroed(shape: &Shape, positions: Range<u32>) -> Self {
        let heads = shape.layers * positions.len() * shape.kv_heads;
        Self {
            positions,
            keys: vec![0; heads * shape.head_dim],
            values: vec![0; heads * shape.head_dim],
            key_exponents: vec![0; heads],
            value_exponents: vec![0; heads],
        }
    }

    /// Where one head lies in the exponents. Its channels start at `head_dim` times that.
    pub fn head_index(&self, shape: &Shape, layer: usize, position: u32, kv_head: usize) -> usize {
        (layer * self.positions.len() + (position - self.positions.start) as usize) * shape.kv_heads + kv_head
    }

    /// Whether the rows have the size and the ranges that a model of this shape gives them.
    pub fn fits(&self, shape: &Shape) -> bool {
        use crate::fixed::{KEY_BITS, VALUE_BITS};
        let heads = shape.layers * self.positions.len() * shape.kv_heads;
        let packed = |values: &[i16], exponents: &[u8], bits: i32| {
            values.len() == heads * shape.head_dim
                && exponents.len() == heads
                && values.iter().map(|value| value.unsigned_abs()).max() <= Some(1 << bits)
                && exponents.iter().all(|&exponent| i32::from(exponent) <= 31 - bits)
        };
        packed(&self.keys, &self.key_exponents, KEY_BITS) && packed(&self.values, &self.value_exponents, VALUE_BITS)
    }
}
