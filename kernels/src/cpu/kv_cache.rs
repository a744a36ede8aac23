//! One head's keys and values, in pages that are already packed for attention's two products.

use super::simd::{Int16Pairs, LANES};

/// As many positions as a plane of attention weights can be summed over in 32 bits.
pub(super) const PAGE_POSITIONS: usize = 64;
pub(super) const SPAN_POSITIONS: usize = 4 * PAGE_POSITIONS;

/// One that has been forgotten is empty.
#[derive(Default)]
pub(super) struct Page {
    /// Panels of 16 positions, summed along channels. Those of a fine plane follow.
    pub(super) keys: Box<[Int16Pairs]>,
    /// Panels of 16 channels, summed along positions.
    pub(super) values: Box<[Int16Pairs]>,
}

/// A packed head and its exponent.
pub(super) type Head<T> = (T, u8);

pub(super) struct HeadCache {
    kept_positions: usize,
    pub(super) pages: Vec<Page>,
    pub(super) key_exponents: Vec<u8>,
    pub(super) value_exponents: Vec<u8>,
}

impl HeadCache {
    /// One that keeps at least this many of its last positions.
    pub(super) fn new(kept_positions: usize) -> Self {
        Self { kept_positions, pages: Vec::new(), key_exponents: Vec::new(), value_exponents: Vec::new() }
    }

    /// Makes `position` the last one held.
    pub(super) fn write(&mut self, position: usize, key: Head<&[i16]>, value: Head<&[i16]>) {
        let head_dim = value.0.len();
        self.pages.resize_with(position / PAGE_POSITIONS + 1, Page::default);
        self.forget_before((position + 1).saturating_sub(self.kept_positions));
        let page = &mut self.pages[position / PAGE_POSITIONS];
        if page.values.is_empty() {
            let zeroed = |len: usize| vec![Int16Pairs::default(); PAGE_POSITIONS * len / (2 * LANES)].into();
            *page = Page { keys: zeroed(key.0.len()), values: zeroed(head_dim) };
        }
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

    /// Only whole spans go, because attention reads every page of a span that it sees into.
    fn forget_before(&mut self, position: usize) {
        let earlier = &mut self.pages[..(position - position % SPAN_POSITIONS) / PAGE_POSITIONS];
        for page in earlier.iter_mut().rev().take_while(|page| !page.values.is_empty()) {
            *page = Page::default();
        }
    }

    /// Fills `key` and `value`, and returns their exponents. For a forgotten position it does nothing.
    pub(super) fn read(&self, position: usize, key: &mut [i16], value: &mut [i16]) -> (u8, u8) {
        let page = &self.pages[position / PAGE_POSITIONS];
        let at = position % PAGE_POSITIONS;
        let head_dim = value.len();
        if page.values.is_empty() {
            return (0, 0);
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cache_keeps_its_last_positions_and_at_most_a_span_more() {
        let mut cache = HeadCache::new(300);
        for position in (0..2000).chain(0..700) {
            cache.write(position, (&[position as i16; 16], 1), (&[7; 16], 2));
            let oldest = (position + 1).saturating_sub(300);
            let mut key = [0; 16];
            assert_eq!((cache.read(oldest, &mut key, &mut [0; 16]), key[0]), ((1, 2), oldest as i16));
            let held_pages = cache.pages.iter().filter(|page| !page.values.is_empty()).count();
            assert!(held_pages <= (300 + SPAN_POSITIONS).div_ceil(PAGE_POSITIONS));
        }
    }
}
