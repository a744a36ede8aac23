//! The KV cache on a device: pages of positions, found through a table for each slot.
//!
//! A position has one record for each layer. A record is the key and the value of each head in
//! turn, then their exponents in the same order. Consecutive positions of a page are one range of
//! bytes, so moving them needs no kernel.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use crate::decode::{KvRows, Shape};

/// Positions in one page.
pub const PAGE_POSITIONS: u32 = 64;
/// Keeps every key and value on whole sectors of the device's cache.
const RECORD_ALIGNMENT_BYTES: usize = 32;

/// Where the cache of a model lies in its pages.
#[derive(Clone, Copy, Debug)]
pub struct KvLayout(Shape);

impl KvLayout {
    /// The layout for a model of this shape.
    pub fn new(shape: &Shape) -> Self {
        Self(*shape)
    }

    /// The size of one position. A page is [`PAGE_POSITIONS`] of them.
    pub fn position_bytes(&self) -> usize {
        self.0.layers * self.record_bytes()
    }

    /// The parts of `positions` that lie in one page each.
    pub fn split(positions: Range<u32>) -> impl Iterator<Item = Range<u32>> {
        let pages = positions.start / PAGE_POSITIONS..positions.end.div_ceil(PAGE_POSITIONS);
        pages
            .map(move |page| positions.start.max(page * PAGE_POSITIONS)..positions.end.min((page + 1) * PAGE_POSITIONS))
    }

    /// Some of the positions of `rows`, as a page holds them.
    pub fn pack(&self, rows: &KvRows, positions: Range<u32>) -> Vec<u8> {
        let mut bytes = vec![0; positions.len() * self.position_bytes()];
        for Place { head, channels, exponents } in self.places(rows, positions) {
            let (key, value) = rows.head(&self.0, head);
            let (key_bytes, value_bytes) = bytes[channels..][..self.head_bytes()].split_at_mut(size_of_val(key));
            key_bytes.copy_from_slice(cast_slice(key));
            value_bytes.copy_from_slice(cast_slice(value));
            bytes[exponents] = rows.key_exponents[head];
            bytes[exponents + 1] = rows.value_exponents[head];
        }
        bytes
    }

    /// The inverse of [`Self::pack`].
    pub fn unpack(&self, bytes: &[u8], positions: Range<u32>, rows: &mut KvRows) {
        for Place { head, channels, exponents } in self.places(rows, positions) {
            let (key, value) = rows.head_mut(&self.0, head);
            let (key_bytes, value_bytes) = bytes[channels..][..self.head_bytes()].split_at(size_of_val(key));
            cast_slice_mut(key).copy_from_slice(key_bytes);
            cast_slice_mut(value).copy_from_slice(value_bytes);
            rows.key_exponents[head] = bytes[exponents];
            rows.value_exponents[head] = bytes[exponents + 1];
        }
    }

    pub(super) fn record_bytes(&self) -> usize {
        (self.0.kv_heads * (self.head_bytes() + 2)).next_multiple_of(RECORD_ALIGNMENT_BYTES)
    }

    /// The size of a key and its value.
    fn head_bytes(&self) -> usize {
        (self.0.key_len() + self.0.head_dim) * size_of::<i16>()
    }

    fn places(&self, rows: &KvRows, positions: Range<u32>) -> Vec<Place> {
        let Shape { layers, kv_heads, .. } = self.0;
        let records = positions.flat_map(|position| (0..layers).map(move |layer| (position, layer)));
        let heads = |(record, (position, layer)): (usize, (u32, usize))| {
            let start = record * self.record_bytes();
            (0..kv_heads).map(move |kv_head| Place {
                head: rows.head_index(&self.0, layer, position, kv_head),
                channels: start + kv_head * self.head_bytes(),
                exponents: start + kv_heads * self.head_bytes() + 2 * kv_head,
            })
        };
        records.enumerate().flat_map(heads).collect()
    }
}

/// One head's index in [`KvRows`], and the offsets of its key and of that key's exponent.
struct Place {
    head: usize,
    channels: usize,
    exponents: usize,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_survive_being_split_over_pages() {
        let shape = Shape {
            layers: 2,
            hidden: 64,
            intermediate: 64,
            heads: 12,
            kv_heads: 3,
            head_dim: 16,
            vocabulary: 1,
            context: 256,
            wide_keys: true,
        };
        let mut rows = KvRows::zeroed(&shape, 60..130);
        rows.keys.iter_mut().chain(&mut rows.values).zip(1..).for_each(|(value, i)| *value = i);
        let exponents = rows.key_exponents.iter_mut().chain(&mut rows.value_exponents);
        exponents.zip((1..=19).cycle()).for_each(|(exponent, i)| *exponent = i);

        let parts: Vec<_> = KvLayout::split(60..130).collect();
        assert_eq!(parts, [60..64, 64..128, 128..130]);
        let layout = KvLayout::new(&shape);
        let mut copy = KvRows::zeroed(&shape, 60..130);
        for part in parts {
            layout.unpack(&layout.pack(&rows, part.clone()), part, &mut copy);
        }
        assert_eq!(copy, rows);
    }
}
