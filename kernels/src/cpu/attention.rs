//! Attention for a tile of queries that share a cache, as two integer products per page.
//!
//! The positions are cut into spans, which any thread may take: first to score them, and then, once the largest
//! scores are known, to sum their values. All sums are exact, so the split cannot change a bit.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use rayon::prelude::*;

use super::kv_cache::{HeadCache, PAGE_POSITIONS, Page, SPAN_POSITIONS};
use super::pair_dot::{TILE_ROWS, multiply};
use super::simd::{Int16Pairs, Isa, LANES, with_simd};
use super::stages::{between, look_up, round_shift_32};
use crate::decode::{OUT_OF_RANGE, SCORE_LIMIT_BITS};
use crate::fixed::{FINE_BITS, SCORE_FRACTION_BITS, WEIGHT_BITS, bit_length, reciprocal, round_shift};
use crate::tables::tables;

/// This many queries share each fetch of a page. Their scores for a span nearly fill an L1 cache.
pub(super) const MAX_QUERIES: usize = 4 * TILE_ROWS;
/// A query's weights are two rows of a product: their high and their low bits.
const PLANE_BITS: i32 = WEIGHT_BITS / 2;
const MAX_HEAD_DIM: usize = 256;

/// One query head of one row.
pub(super) struct Query<'a> {
    /// Its channels, and then those of its fine plane if it has one.
    pub(super) values: &'a [i16],
    pub(super) exponent: i32,
    /// The positions that the row sees.
    pub(super) visible: Range<usize>,
    pub(super) out: &'a mut [i64],
}

/// A query's dot products with the keys of a span, then its scores, then its weights.
pub(super) type Scores = Aligned<[i32; SPAN_POSITIONS]>;

/// A cache line of numerators.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Channels([i64; 8]);

/// Vectors that straddle two cache lines take twice as long to load and to store.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub(super) struct Aligned<T>(T);

/// The whole part of a query's largest score, without and with its value's exponent.
#[derive(Clone, Copy)]
struct Tops {
    score: i32,
    with_value: i32,
}

/// What the queries have summed over some spans.
struct Sums {
    denominators: [u64; MAX_QUERIES],
    weights: [u64; MAX_QUERIES],
    /// Each query's channels, one after another.
    numerators: Vec<Channels>,
}

/// Writes the result of each of up to [`MAX_QUERIES`] queries. `scratch` is reused between calls.
pub(super) fn attend(isa: Isa, queries: &mut [Query<'_>], cache: &HeadCache, scratch: &mut Vec<Scores>) {
    let count = queries.len();
    let head_dim = queries[0].out.len();
    let start = queries.iter().map(|query| query.visible.start).min().expect("a tile has a query");
    let end = queries.iter().map(|query| query.visible.end).max().expect("as above");
    let span_numbers = start / SPAN_POSITIONS..end.div_ceil(SPAN_POSITIONS);
    let rows = queries.iter().map(|query| &query.values[..head_dim]).collect::<Vec<_>>().concat();
    let fine_rows = queries.iter().map(|query| &query.values[head_dim..]).collect::<Vec<_>>().concat();
    let pages = &cache.pages[..end.div_ceil(PAGE_POSITIONS)];
    let tile = Tile { isa, queries, rows, fine_rows, cache, pages, head_dim };
    scratch.resize(count * span_numbers.len(), Aligned([0; SPAN_POSITIONS]));

    let spans = span_numbers.clone().into_par_iter().zip(scratch.par_chunks_mut(count));
    let tops = spans
        .map(|(span, scores)| with_simd!(isa, tile.score(span, scores)))
        .reduce(|| [Tops::NONE; MAX_QUERIES], |a, b| std::array::from_fn(|query| a[query].max(b[query])));
    let spans = span_numbers.into_par_iter().zip(scratch.par_chunks_mut(count));
    let sums = spans.fold(
        || Sums {
            denominators: [0; MAX_QUERIES],
            weights: [0; MAX_QUERIES],
            numerators: vec![Channels::zeroed(); count * head_dim / 8],
        },
        |mut sums, (span, scores)| {
            with_simd!(isa, tile.add_values(span, scores, &tops, &mut sums));
            sums
        },
    );
    let sums = sums.reduce_with(Sums::plus).expect("a row sees its own key");

    for (index, (query, numerators)) in
        queries.iter_mut().zip(cast_slice(&sums.numerators).chunks_exact(head_dim)).enumerate()
    {
        if tops[index].score.abs() >= 1 << SCORE_LIMIT_BITS {
            query.out.fill(OUT_OF_RANGE);
            continue;
        }
        let dropped = bit_length(sums.weights[index]) - 20;
        let (inverse, inverse_shift) = reciprocal(sums.denominators[index]);
        let shift = inverse_shift - dropped - (tops[index].with_value - tops[index].score) - 8;
        with_simd!(
            isa,
            for (out, &numerator) in query.out.iter_mut().zip(numerators) {
                *out = round_shift(round_shift(numerator, dropped).wrapping_mul(inverse), shift);
            }
        );
    }
}

struct Tile<'a> {
    isa: Isa,
    queries: &'a [Query<'a>],
    /// The queries' values, one after another.
    rows: Vec<i16>,
    /// Their fine planes, if they have any.
    fine_rows: Vec<i16>,
    cache: &'a HeadCache,
    /// Up to the last that any query sees.
    pages: &'a [Page],
    head_dim: usize,
}

impl Tile<'_> {
    #[inline(always)]
    fn score(&self, span: usize, scores: &mut [Scores]) -> [Tops; MAX_QUERIES] {
        let mut dots = Aligned([[0; LANES]; TILE_ROWS * PAGE_POSITIONS / LANES]);
        for (index, (page, next)) in self.pages_of(span).enumerate() {
            for (first, scores) in (0..).step_by(TILE_ROWS).zip(scores.chunks_mut(TILE_ROWS)) {
                let channels = first * self.head_dim..(first + scores.len()) * self.head_dim;
                let keys = &page.keys[..page.values.len()];
                multiply_page(self.isa, &self.rows[channels.clone()], keys, &next.keys, self.head_dim / 2, &mut dots.0);
                if !self.fine_rows.is_empty() {
                    self.add_fine_planes(channels, page, next, dots.0.as_flattened_mut());
                }
                for (scores, dots) in scores.iter_mut().zip(dots.0.as_flattened().as_chunks::<PAGE_POSITIONS>().0) {
                    scores.0.as_chunks_mut().0[index] = *dots;
                }
            }
        }
        let mut tops = [Tops::NONE; MAX_QUERIES];
        for ((query, scores), tops) in self.queries.iter().zip(scores).zip(&mut tops) {
            let seen = query.seen_in(span);
            let keys = &self.cache.key_exponents[seen.clone()];
            let values = &self.cache.value_exponents[seen.clone()];
            *tops = dots_to_scores(&mut scores.0[seen.start % SPAN_POSITIONS..], query.exponent, keys, values);
        }
        tops
    }

    /// Adds each query's fine plane times the keys, and each query times the keys' fine planes.
    #[inline(always)]
    fn add_fine_planes(&self, channels: Range<usize>, page: &Page, next: &Page, dots: &mut [i32]) {
        let mut products = [Aligned([[0; LANES]; TILE_ROWS * PAGE_POSITIONS / LANES]); 2];
        let [first, second] = &mut products;
        let (keys, fine_keys) = page.keys.split_at(page.values.len());
        let depth = self.head_dim / 2;
        multiply_page(self.isa, &self.fine_rows[channels.clone()], keys, &next.keys, depth, &mut first.0);
        multiply_page(self.isa, &self.rows[channels], fine_keys, &next.keys[keys.len()..], depth, &mut second.0);
        for ((dot, &first), &second) in dots.iter_mut().zip(first.0.as_flattened()).zip(second.0.as_flattened()) {
            *dot = dot.wrapping_add(round_shift_32(first.wrapping_add(second), FINE_BITS)).clamp(-(1 << 30), 1 << 30);
        }
    }

    #[inline(always)]
    fn add_values(&self, span: usize, scores: &mut [Scores], tops: &[Tops], sums: &mut Sums) {
        let mut ends = Aligned([[0; 2]; SPAN_POSITIONS]);
        for (index, (query, scores)) in self.queries.iter().zip(&mut *scores).enumerate() {
            let positions = query.seen_in(span);
            let (before, rest) = scores.0.split_at_mut(positions.start % SPAN_POSITIONS);
            let (seen, after) = rest.split_at_mut(positions.len());
            let exponents = &self.cache.value_exponents[positions];
            let (denominator, weight_sum) = scores_to_weights(seen, exponents, tops[index], &mut ends.0);
            sums.denominators[index] += denominator;
            sums.weights[index] += weight_sum;
            before.fill(0);
            after.fill(0);
        }

        const QUERIES: usize = TILE_ROWS / 2;
        let mut planes = Aligned([[[0; PAGE_POSITIONS]; 2]; QUERIES]);
        let mut products = Aligned([[0; LANES]; TILE_ROWS * MAX_HEAD_DIM / LANES]);
        for (index, (page, next)) in self.pages_of(span).enumerate() {
            for (first, weights) in (0..).step_by(QUERIES).zip(scores.chunks(QUERIES)) {
                for (planes, weights) in planes.0.iter_mut().zip(weights) {
                    split(&weights.0.as_chunks().0[index], planes);
                }
                let rows = planes.0[..weights.len()].as_flattened().as_flattened();
                multiply_page(self.isa, rows, &page.values, &next.values, PAGE_POSITIONS / 2, &mut products.0);
                for query in 0..weights.len() {
                    let (high, low) = products.0.as_flattened()[2 * query * self.head_dim..].split_at(self.head_dim);
                    add_planes(high, low, &mut cast_slice_mut(&mut sums.numerators)[(first + query) * self.head_dim..]);
                }
            }
        }
    }

    /// Each page of a span, with the one to fetch meanwhile.
    #[inline(always)]
    fn pages_of(&self, span: usize) -> impl Iterator<Item = (&Page, &Page)> {
        const PAGES: usize = SPAN_POSITIONS / PAGE_POSITIONS;
        let pages = &self.pages[span * PAGES..];
        pages.iter().zip(pages[1..].iter().chain(pages.last())).take(PAGES)
    }
}

impl Query<'_> {
    fn seen_in(&self, span: usize) -> Range<usize> {
        let within = |position: usize| position.clamp(self.visible.start, self.visible.end);
        within(span * SPAN_POSITIONS)..within((span + 1) * SPAN_POSITIONS)
    }
}

impl Tops {
    const NONE: Self = Self { score: i32::MIN, with_value: i32::MIN };

    fn max(self, other: Self) -> Self {
        Self { score: self.score.max(other.score), with_value: self.with_value.max(other.with_value) }
    }
}

impl Sums {
    fn plus(mut self, other: Self) -> Self {
        for (sum, term) in self.denominators.iter_mut().zip(other.denominators) {
            *sum += term;
        }
        for (sum, term) in self.weights.iter_mut().zip(other.weights) {
            *sum += term;
        }
        let numerators: &mut [i64] = cast_slice_mut(&mut self.numerators);
        for (sum, term) in numerators.iter_mut().zip(cast_slice::<_, i64>(&other.numerators)) {
            *sum += term;
        }
        self
    }
}

/// Pages lie anywhere in memory, so the processor cannot guess the `next` one.
#[inline(never)]
fn multiply_page(
    isa: Isa,
    rows: &[i16],
    panels: &[Int16Pairs],
    next: &[Int16Pairs],
    depth: usize,
    sums: &mut [[i32; LANES]],
) {
    let ahead_bytes = next.as_ptr().addr().wrapping_sub(panels.as_ptr().addr());
    // With constant sizes, the usual tile spends no instructions on addresses.
    const DEPTH: usize = PAGE_POSITIONS / 2;
    match <&[[i16; 2]; TILE_ROWS * DEPTH]>::try_from(rows.as_chunks().0) {
        Ok(rows) if depth == DEPTH => with_simd!(isa, |simd| multiply(simd, rows, panels, DEPTH, ahead_bytes, sums)),
        _ => with_simd!(isa, |simd| multiply(simd, rows.as_chunks().0, panels, depth, ahead_bytes, sums)),
    }
}

/// Turns as many dot products as there are exponents into scores.
#[inline(always)]
fn dots_to_scores(dots: &mut [i32], query_exponent: i32, key_exponents: &[u8], value_exponents: &[u8]) -> Tops {
    #[inline(always)]
    fn convert(dots: &mut [i32], keys: &[u8], values: &[u8], score: impl Fn(i32, i32) -> i32) -> Tops {
        let mut top = i32::MIN;
        let mut top_with_value = i32::MIN;
        for ((dot, &key_exponent), &value_exponent) in dots.iter_mut().zip(keys).zip(values) {
            *dot = score(*dot, key_exponent.into());
            top = top.max(*dot);
            top_with_value = top_with_value.max(dot.wrapping_add(i32::from(value_exponent) << SCORE_FRACTION_BITS));
        }
        Tops { score: top >> SCORE_FRACTION_BITS, with_value: top_with_value >> SCORE_FRACTION_BITS }
    }

    let max_shift = 32 - SCORE_FRACTION_BITS - query_exponent;
    if i32::from(key_exponents.iter().fold(0, |max, &exponent| exponent.max(max))) <= max_shift {
        return convert(dots, key_exponents, value_exponents, |dot, key| {
            round_shift_32(dot, max_shift.wrapping_sub(key))
        });
    }
    convert(dots, key_exponents, value_exponents, |dot, key| {
        // Clamping before a left shift saturates in 32 bits.
        let shift = max_shift.wrapping_sub(key);
        let left = shift.wrapping_neg().max(0) as u32;
        let limit = (1i32 << 30).wrapping_shr(left);
        round_shift_32(dot, shift.max(0)).min(limit).max(limit.wrapping_neg()).wrapping_shl(left)
    })
}

/// Replaces each score by its value's weight. Returns the sum of the denominator's weights, and the sum of these.
#[inline(always)]
fn scores_to_weights(scores: &mut [i32], value_exponents: &[u8], tops: Tops, ends: &mut [[i32; 2]]) -> (u64, u64) {
    const LOW_BITS: u32 = SCORE_FRACTION_BITS as u32 - 10;
    look_up(&tables().exp2, scores.iter().map(|&score| score as u32 >> LOW_BITS), ends);
    let mut denominator = WeightSum::default();
    let mut weight_sum = WeightSum::default();
    for ((score, &value_exponent), &ends) in scores.iter_mut().zip(value_exponents).zip(&*ends) {
        // One more bit than a weight has lets it be rounded after the shift.
        let doubled = (between(ends, *score as u32, LOW_BITS) as u32) << (WEIGHT_BITS - 22);
        let whole = *score >> SCORE_FRACTION_BITS;
        let weight = |gap: i32| doubled.unbounded_shr(gap as u32).wrapping_add(1) >> 1;
        let value_weight = weight(tops.with_value.wrapping_sub(whole).wrapping_sub(value_exponent.into()));
        *score = value_weight as i32;
        weight_sum.add(value_weight);
        denominator.add(weight(tops.score.wrapping_sub(whole)));
    }
    (denominator.total(), weight_sum.total())
}

/// A span's sum of weights in two 32-bit parts, which need no widening in a vector.
#[derive(Default)]
struct WeightSum {
    wrapped: u32,
    high_planes: u32,
}

impl WeightSum {
    #[inline(always)]
    fn add(&mut self, weight: u32) {
        self.wrapped = self.wrapped.wrapping_add(weight);
        self.high_planes = self.high_planes.wrapping_add(weight >> PLANE_BITS);
    }

    #[inline(always)]
    fn total(self) -> u64 {
        let low_planes = self.wrapped.wrapping_sub(self.high_planes << PLANE_BITS);
        (u64::from(self.high_planes) << PLANE_BITS) + u64::from(low_planes)
    }
}

#[inline(always)]
fn split(weights: &[i32; PAGE_POSITIONS], [high, low]: &mut [[i16; PAGE_POSITIONS]; 2]) {
    for ((high, low), &weight) in high.iter_mut().zip(low).zip(weights) {
        *high = (weight >> PLANE_BITS) as i16;
        *low = (weight & ((1 << PLANE_BITS) - 1)) as i16;
    }
}

/// Adds the products of a query's two planes to its numerators.
#[inline(always)]
fn add_planes(high: &[i32], low: &[i32], numerators: &mut [i64]) {
    for ((sum, &high), &low) in numerators.iter_mut().zip(high).zip(low) {
        *sum = sum.wrapping_add((i64::from(high) << PLANE_BITS).wrapping_add(low.into()));
    }
}
