//! One head's keys and values, in pages that are already packed for attention's two products.

use super::simd::{Int16Pairs, LANES};

/// As many positions as a plane of attention weights can be summed over in 32 bits.
pub(super) const PAGE_POSITIONS: usize = 64;

pub(super) struct Page {
    /// Panels of 16 positions, summed along channels. Those of a fine plane follow.
    pub(super) keys: Box<[Int16Pairs]>,
    /// Panels of 16 channels, summed along positions.
    pub(super) values: Box<[Int16Pairs]>,
}

/// A packed head and its exponent.
pub(super) type Head<T> = (T, u8);

#[derive(Default)]
pub(super) struct HeadCache {
    pub(super) pages: Vec<Page>,
    pub(super) key_exponents: Vec<u8>,
    pub(super) value_exponents: Vec<u8>,
}

impl HeadCache {
    /// Makes `position` the last one held.
    pub(super) fn write(&mut self, position: usize, key: Head<&[i16]>, value: Head<&[i16]>) {
        let head_dim = value.0.len();
        self.pages.resize_with(position / PAGE_POSITIONS + 1, || {
            let zeroed = |len: usize| vec![Int16Pairs::default(); PAGE_POSITIONS * len / (2 * LANES)].into();
            Page { keys: zeroed(key.0.len()), values: zeroed(head_dim) }
        });
        let page = &mut self.pages[position / PAGE_POSITIONS];
        let at = position % PAGE_POSITIONS;
        for (panels, plane) in page.keys.chunks_exact_mut(page.values.len()).zip(key.0.chunks_exact(head_dim)) {
            for (step, pair) in panels[at / LANES * head_dim / 2..].iter_mut().zip(plane.as_chunks().0) {
                step.0[at % LANES] = *pair;
            }
        }
        for (panel, channels) in page.values.chunks_exact_mut(PAGE_POSITIONS / 2).zip(value.0.chunks_exact(LANES)) {
            for (pair, &channel) in panel[at / 2].0.iter_mut().zip(channels) {
                pair[at % 2] = channel;
            }
        }
        for (exponents, exponent) in [(&mut self.key_exponents, key.1), (&mut self.value_exponents, value.1)] {
            exponents.truncate(position);
            exponents.push(exponent);
        }
    }

    /// Fills `key` and `value`, and returns their exponents.
    pub(super) fn read(&self, position: usize, key: &mut [i16], value: &mut [i16]) -> (u8, u8) {
        let page = &self.pages[position / PAGE_POSITIONS];
        let at = position % PAGE_POSITIONS;
        let head_dim = value.len();
        for (panels, plane) in page.keys.chunks_exact(page.values.len()).zip(key.chunks_exact_mut(head_dim)) {
            for (step, pair) in panels[at / LANES * head_dim / 2..].iter().zip(plane.as_chunks_mut().0) {
                *pair = step.0[at % LANES];
            }
        }
        for (panel, channels) in page.values.chunks_exact(PAGE_POSITIONS / 2).zip(value.chunks_exact_mut(LANES)) {
            for (pair, channel) in panel[at / 2].0.iter().zip(channels) {
                *channel = pair[at % 2];
            }
        }
        (self.key_exponents[position], self.value_exponents[position])
    }
}
