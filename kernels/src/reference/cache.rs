//! One sequence's keys and values.

use std::ops::Range;

use super::attention::PackedHead;
use crate::decode::{KvRows, Shape};

/// The key and value at each position, for one head of one layer.
pub(super) type HeadCache = Vec<(PackedHead, PackedHead)>;

/// Indexed `[layer][kv head]`.
pub(super) struct SlotCache(pub(super) Vec<Vec<HeadCache>>);

impl SlotCache {
    pub(super) fn new(shape: &Shape) -> Self {
        Self(vec![vec![Vec::new(); shape.kv_heads]; shape.layers])
    }

    pub(super) fn read(&self, shape: &Shape, positions: Range<u32>) -> KvRows {
        let mut rows = KvRows::zeroed(shape, positions.start..positions.start);
        for layer in &self.0 {
            for position in positions.clone() {
                for (key, value) in layer.iter().map(|head| &head[position as usize]) {
                    rows.keys.extend(key.values.iter().chain(&key.fine));
                    rows.values.extend(&value.values);
                    rows.key_exponents.push(key.exponent as u8);
                    rows.value_exponents.push(value.exponent as u8);
                }
            }
        }
        KvRows { positions, ..rows }
    }

    /// Makes `rows` the last positions.
    pub(super) fn write(&mut self, shape: &Shape, rows: &KvRows) {
        let packed = |planes: &[i16], exponent: u8| {
            let (values, fine) = planes.split_at(shape.head_dim);
            PackedHead { values: values.to_vec(), fine: fine.to_vec(), exponent: exponent.into() }
        };
        for (layer, caches) in self.0.iter_mut().enumerate() {
            for (kv_head, cache) in caches.iter_mut().enumerate() {
                cache.truncate(rows.positions.start as usize);
                for position in rows.positions.clone() {
                    let index = rows.head_index(shape, layer, position, kv_head);
                    let (key, value) = rows.head(shape, index);
                    cache.push((packed(key, rows.key_exponents[index]), packed(value, rows.value_exponents[index])));
                }
            }
        }
    }
}
