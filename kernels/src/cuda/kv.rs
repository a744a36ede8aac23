//! The KV cache on a device: pages of positions, found through a table for each slot.
//!
//! The layers that slide have pages of their own, which their table names over and over, as a ring.
//!
//! A position has one record for each layer of its page. A record is the key and the value of each head in
//! turn, then their exponents in the same order. Consecutive positions of a page are one range of
//! bytes, so moving them needs no kernel.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use crate::decode::{KvRows, Plan, Shape};

/// Positions in one page.
pub const PAGE_POSITIONS: u32 = 64;
/// Keeps every key and value on whole sectors of the device's cache.
const RECORD_ALIGNMENT_BYTES: usize = 32;

/// Where the cache of some layers lies in their pages.
#[derive(Clone, Debug)]
pub struct KvLayout {
    shape: Shape,
    layers: Vec<usize>,
    max_pages: usize,
}

impl KvLayout {
    pub(super) const MAX_KINDS: usize = 2;

    /// That of the layers that keep every position, and that of the others, if the plan has any of each.
    pub fn of(plan: &Plan) -> Vec<Self> {
        let shape = *plan.shape();
        let kept = |&layer: &usize| plan.attentions()[layer].kept_positions();
        let (whole, sliding) = (0..shape.layers).partition(|layer| kept(layer) >= shape.context);
        let layout = |layers: Vec<usize>| {
            let max_pages = layers.iter().map(kept).max()?.div_ceil(PAGE_POSITIONS as usize);
            Some(Self { shape, layers, max_pages })
        };
        [whole, sliding].into_iter().filter_map(layout).collect()
    }

    /// The size of one position. A page is [`PAGE_POSITIONS`] of them.
    pub fn position_bytes(&self) -> usize {
        self.layers.len() * self.record_bytes()
    }

    /// Which of a slot's pages this entry of its table names.
    pub fn page_of(&self, entry: usize) -> usize {
        entry % self.max_pages
    }

    /// Where a layer's record lies in a position, if these pages hold it.
    pub(super) fn layer_offset(&self, layer: usize) -> Option<usize> {
        Some(self.layers.iter().position(|&held| held == layer)? * self.record_bytes())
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
            let (key, value) = rows.head(&self.shape, head);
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
            let (key, value) = rows.head_mut(&self.shape, head);
            let (key_bytes, value_bytes) = bytes[channels..][..self.head_bytes()].split_at(size_of_val(key));
            cast_slice_mut(key).copy_from_slice(key_bytes);
            cast_slice_mut(value).copy_from_slice(value_bytes);
            rows.key_exponents[head] = bytes[exponents];
            rows.value_exponents[head] = bytes[exponents + 1];
        }
    }

    fn record_bytes(&self) -> usize {
        (self.shape.kv_heads * (self.head_bytes() + 2)).next_multiple_of(RECORD_ALIGNMENT_BYTES)
    }

    /// The size of a key and its value.
    fn head_bytes(&self) -> usize {
        (self.shape.key_len() + self.shape.head_dim) * size_of::<i16>()
    }

    fn places(&self, rows: &KvRows, positions: Range<u32>) -> Vec<Place> {
        let kv_heads = self.shape.kv_heads;
        let records = positions.flat_map(|position| self.layers.iter().map(move |&layer| (position, layer)));
        let heads = |(record, (position, layer)): (usize, (u32, usize))| {
            let start = record * self.record_bytes();
            (0..kv_heads).map(move |kv_head| Place {
                head: rows.head_index(&self.shape, layer, position, kv_head),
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
    use crate::decode::{SeededLayers, seeded_plan_with};

    #[test]
    fn rows_survive_being_split_over_pages() {
        let shape = Shape {
            layers: 3,
            hidden: 64,
            intermediate: 64,
            heads: 12,
            kv_heads: 3,
            head_dim: 16,
            vocabulary: 1,
            context: 1024,
            wide_keys: true,
        };
        let mut rows = KvRows::zeroed(&shape, 60..130);
        rows.keys.iter_mut().chain(&mut rows.values).zip(1..).for_each(|(value, i)| *value = i);
        let exponents = rows.key_exponents.iter_mut().chain(&mut rows.value_exponents);
        exponents.zip((1..=19).cycle()).for_each(|(exponent, i)| *exponent = i);

        let parts: Vec<_> = KvLayout::split(60..130).collect();
        assert_eq!(parts, [60..64, 64..128, 128..130]);
        let layers = SeededLayers { window: Some(64), ..SeededLayers::default() };
        let layouts = KvLayout::of(&seeded_plan_with(&layers, shape, 1, 0, true).unwrap());
        assert_eq!([&layouts[0], &layouts[1]].map(|layout| [layout.page_of(5), layout.page_of(15)]), [[5, 15], [0, 0]]);
        let mut copy = KvRows::zeroed(&shape, 60..130);
        for layout in layouts {
            for part in parts.clone() {
                layout.unpack(&layout.pack(&rows, part.clone()), part, &mut copy);
            }
        }
        assert_eq!(copy, rows);
    }
}
