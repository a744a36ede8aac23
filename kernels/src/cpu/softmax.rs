//! Softmax in branch-free 32-bit operations, which the compiler vectorises.

use rayon::prelude::*;

use super::simd::{Isa, LANES, Simd, with_simd};
use crate::reference::softmax::{CUTOFF, EXP_POLYNOMIAL, LOG2_E, MINUS_LN_2, ROUNDER, row_scale};

/// The halves of this many terms can be summed in 32 bits.
const SUM_RUN: usize = 256;
/// Fetching further ahead would push this row out of the cache.
const MAX_PREFETCH_VALUES: usize = 2048;
const MIN_VALUES_PER_TASK: usize = 1 << 14;

/// Softmax of each row of `cols` values.
pub fn softmax(isa: Isa, x: &[f32], cols: usize, out: &mut [f32]) {
    let task_len = MIN_VALUES_PER_TASK.next_multiple_of(cols);
    x.par_chunks(task_len).zip(out.par_chunks_mut(task_len)).for_each(|(x, out)| {
        with_simd!(isa, |simd| for (x, out) in x.chunks_exact(cols).zip(out.chunks_exact_mut(cols)) {
            softmax_row(simd, x, out);
        })
    });
}

#[inline(always)]
fn softmax_row(simd: impl Simd, x: &[f32], out: &mut [f32]) {
    let max = row_max(x);
    let mut sum_q44 = 0i64;
    let ahead = x.len().min(MAX_PREFETCH_VALUES);
    for (run, out) in x.chunks(SUM_RUN).zip(out.chunks_mut(SUM_RUN)) {
        // Memory is idle while exponentials are computed, so fetch what comes next meanwhile.
        for offset in (ahead..ahead + run.len()).step_by(LANES) {
            simd.prefetch(run.as_ptr().wrapping_add(offset).cast());
            simd.prefetch(out.as_ptr().wrapping_add(offset).cast());
        }
        let mut high_sum = 0i32;
        let mut low_sum = 0i32;
        for (&x, y) in run.iter().zip(out) {
            *y = exp(x - max);
            let (high, low) = split_q44(*y);
            high_sum = high_sum.wrapping_add(high);
            low_sum = low_sum.wrapping_add(low);
        }
        sum_q44 += (i64::from(high_sum) << 22) + i64::from(low_sum);
    }
    let scale = row_scale(sum_q44 as u64);
    for y in out {
        *y *= scale;
    }
}

/// No input is a NaN, and either zero gives the same exponentials, so the order does not matter.
#[inline(always)]
fn row_max(x: &[f32]) -> f32 {
    let larger = |a: f32, b: f32| if a > b { a } else { b };
    let mut maxima = [f32::NEG_INFINITY; 2 * LANES];
    let (runs, rest) = x.as_chunks::<{ 2 * LANES }>();
    for run in runs {
        for (max, &value) in maxima.iter_mut().zip(run) {
            *max = larger(*max, value);
        }
    }
    let maxima = if runs.is_empty() { &[][..] } else { &maxima };
    maxima.iter().chain(rest).copied().fold(f32::NEG_INFINITY, larger)
}

#[inline(always)]
fn exp(d: f32) -> f32 {
    let rounded = d.mul_add(LOG2_E, ROUNDER);
    let remainder = (rounded - ROUNDER).mul_add(MINUS_LN_2, d);
    let mut mantissa = f32::from_bits(EXP_POLYNOMIAL[0]);
    for &coefficient in &EXP_POLYNOMIAL[1..] {
        mantissa = mantissa.mul_add(remainder, f32::from_bits(coefficient));
    }
    let bits = mantissa.to_bits().wrapping_add(rounded.to_bits() << 23);
    f32::from_bits(if d >= CUTOFF { bits } else { 0 })
}

/// `(high, low)` with `high * 2^22 + low = round_ties_even(e * 2^44)`, for `e` in `0..=1`.
/// Adding a constant leaves the wanted multiples of 2^-22, then of 2^-44, in the mantissa.
#[inline(always)]
fn split_q44(e: f32) -> (i32, i32) {
    const HIGH: f32 = 2.0;
    const LOW: f32 = 1.5 / (1 << 21) as f32;
    let high = e + HIGH;
    let low = (e - (high - HIGH)) + LOW;
    (high.to_bits().wrapping_sub(HIGH.to_bits()) as i32, low.to_bits().wrapping_sub(LOW.to_bits()) as i32)
}
