//! Attention for a few query heads that share a cache, as two integer products per page.

use super::kv_cache::{HeadCache, PAGE_POSITIONS};
use super::pair_dot::{TILE_ROWS, multiply};
use super::simd::{Int16Pairs, LANES, Simd};
use super::stages::{LOOKUP_RUN, between, look_up, round_shift_32};
use crate::fixed::{WEIGHT_BITS, bit_length, reciprocal, round_shift};
use crate::tables::tables;

/// Each head's weights are two rows of a tile: their high and their low bits.
pub(super) const MAX_HEADS: usize = TILE_ROWS / 2;
const PLANE_BITS: i32 = WEIGHT_BITS / 2;

/// Query heads of one row.
pub(super) struct Queries<'a> {
    pub(super) values: &'a [i16],
    pub(super) exponents: &'a [i32],
    /// How many positions the row sees.
    pub(super) visible: usize,
}

/// What is known of one head's weights.
#[derive(Clone, Copy, Default)]
struct Totals {
    top: i32,
    value_top: i32,
    denominator: u64,
    weight_sum: u64,
}

/// Writes each head's result to `out`. `scratch` is reused between calls.
#[inline(always)]
pub(super) fn attend<S: Simd>(
    simd: S,
    queries: &Queries<'_>,
    cache: &HeadCache,
    scratch: &mut Vec<i32>,
    out: &mut [i64],
) {
    let (heads, visible) = (queries.exponents.len(), queries.visible);
    let head_dim = out.len() / heads;
    let pages = &cache.pages[..visible.div_ceil(PAGE_POSITIONS)];
    let padded = pages.len() * PAGE_POSITIONS;
    scratch.resize(heads * padded, 0);
    let mut sums = [[0; LANES]; TILE_ROWS * 256 / LANES];

    for (first, page) in (0..).step_by(PAGE_POSITIONS).zip(pages) {
        multiply_page(simd, queries.values, &page.keys, head_dim / 2, &mut sums);
        for (dots, sums) in scratch.chunks_exact_mut(padded).zip(sums.as_flattened().as_chunks::<PAGE_POSITIONS>().0) {
            dots[first..first + PAGE_POSITIONS].copy_from_slice(sums);
        }
    }

    let mut totals = [Totals::default(); MAX_HEADS];
    for ((totals, dots), &exponent) in totals.iter_mut().zip(scratch.chunks_exact_mut(padded)).zip(queries.exponents) {
        let (dots, unseen) = dots.split_at_mut(visible);
        *totals = dots_to_weights(dots, exponent, cache);
        unseen.fill(0);
    }

    out.fill(0);
    let mut planes = [[[0; PAGE_POSITIONS]; 2]; MAX_HEADS];
    for (first, page) in (0..).step_by(PAGE_POSITIONS).zip(pages) {
        for ([high, low], weights) in planes.iter_mut().zip(scratch.chunks_exact(padded)) {
            for ((high, low), &weight) in high.iter_mut().zip(low).zip(&weights[first..first + PAGE_POSITIONS]) {
                (*high, *low) = ((weight >> PLANE_BITS) as i16, (weight & ((1 << PLANE_BITS) - 1)) as i16);
            }
        }
        multiply_page(simd, planes[..heads].as_flattened().as_flattened(), &page.values, PAGE_POSITIONS / 2, &mut sums);
        for (out, sums) in out.chunks_exact_mut(head_dim).zip(sums.as_flattened().chunks_exact(2 * head_dim)) {
            let (high, low) = sums.split_at(head_dim);
            for ((out, &high), &low) in out.iter_mut().zip(high).zip(low) {
                *out = out.wrapping_add((i64::from(high) << PLANE_BITS).wrapping_add(low.into()));
            }
        }
    }

    for (out, totals) in out.chunks_exact_mut(head_dim).zip(totals) {
        let dropped = bit_length(totals.weight_sum) - 20;
        let (inverse, inverse_shift) = reciprocal(totals.denominator);
        let shift = inverse_shift - dropped - (totals.value_top - totals.top) - 8;
        for value in out {
            *value = round_shift(round_shift(*value, dropped).wrapping_mul(inverse), shift);
        }
    }
}

#[inline(never)]
fn multiply_page<S: Simd>(simd: S, rows: &[i16], panels: &[Int16Pairs], depth: usize, sums: &mut [[i32; LANES]]) {
    simd.enable(
        #[inline(always)]
        || multiply(simd, rows.as_chunks().0, panels, depth, sums),
    );
}

/// Replaces each dot product by its value's weight.
#[inline(always)]
fn dots_to_weights(dots: &mut [i32], query_exponent: i32, cache: &HeadCache) -> Totals {
    let (mut top, mut value_top) = (i32::MIN, i32::MIN);
    for ((dot, &key_exponent), &value_exponent) in dots.iter_mut().zip(&cache.key_exponents).zip(&cache.value_exponents)
    {
        // The shift to Q16 may go either way. Clamping before a left shift saturates in 32 bits.
        let shift = (16 - query_exponent).wrapping_sub(key_exponent.into());
        let left = shift.wrapping_neg().max(0) as u32;
        let limit = (1i32 << 30).wrapping_shr(left);
        *dot = round_shift_32(*dot, shift.max(0)).min(limit).max(limit.wrapping_neg()).wrapping_shl(left);
        top = top.max(*dot >> 16);
        value_top = value_top.max((*dot >> 16).wrapping_add(value_exponent.into()));
    }

    let (table, mut denominator, mut weight_sum) = (&tables().exp2, 0u64, 0u64);
    let mut ends = [[0; 2]; LOOKUP_RUN];
    for (scores, value_exponents) in dots.chunks_mut(LOOKUP_RUN).zip(cache.value_exponents.chunks(LOOKUP_RUN)) {
        look_up(table, scores.iter().map(|&score| score as u32 >> 6), &mut ends);
        for ((score, &value_exponent), &ends) in scores.iter_mut().zip(value_exponents).zip(&ends) {
            let (mantissa, whole) = (between(ends, *score as u32, 6), *score >> 16);
            let weight = |gap: i32| round_shift_32(mantissa << (WEIGHT_BITS - 23), gap.min(30));
            *score = weight(value_top.wrapping_sub(whole).wrapping_sub(value_exponent.into()));
            weight_sum = weight_sum.wrapping_add(u64::from(*score as u32));
            denominator = denominator.wrapping_add(u64::from(weight(top.wrapping_sub(whole)) as u32));
        }
    }
    Totals { top, value_top, denominator, weight_sum }
}
