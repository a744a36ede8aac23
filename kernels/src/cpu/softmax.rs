//! Softmax in branch-free 32-bit operations, which the compiler vectorises.

use bytemuck::cast;
use rayon::prelude::*;

use super::simd::{Isa, LANES, Simd, with_simd};
use crate::reference::softmax::{CUTOFF, EXP_POLYNOMIAL, LOG2_E, MINUS_LN_2, ROUNDER, row_scale};

/// The halves of this many terms can be summed in 32 bits.
const SUM_RUN: usize = 512;
/// An exponential is a long chain of dependent operations, so this many are computed side by side.
const GROUP: usize = 2 * LANES;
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
        let (groups, rest) = run.as_chunks::<GROUP>();
        let (out_groups, out_rest) = out.as_chunks_mut::<GROUP>();
        for (x, y) in groups.iter().zip(out_groups) {
            // Memory is idle while exponentials are computed, so fetch what comes next meanwhile.
            for offset in [ahead, ahead + LANES] {
                simd.prefetch(x.as_ptr().wrapping_add(offset).cast());
                simd.prefetch(y.as_ptr().wrapping_add(offset).cast());
            }
            let mut terms = [0.0; GROUP];
            for (term, &x) in terms.iter_mut().zip(x) {
                *term = exp(x - max);
            }
            *y = terms;
        }
        for (&x, y) in rest.iter().zip(out_rest) {
            *y = exp(x - max);
        }
        sum_q44 += sum_run_q44(out);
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
    let (groups, rest) = x.as_chunks::<GROUP>();
    let rest_max = rest.iter().copied().fold(f32::NEG_INFINITY, larger);
    if groups.is_empty() {
        return rest_max;
    }
    let mut maxima = [f32::NEG_INFINITY; GROUP];
    for group in groups {
        for (max, &value) in maxima.iter_mut().zip(group) {
            *max = larger(*max, value);
        }
    }
    let [a, b, c, d]: [[f32; GROUP / 4]; 4] = cast(maxima);
    let maxima: [f32; GROUP / 4] =
        std::array::from_fn(|lane| larger(larger(a[lane], b[lane]), larger(c[lane], d[lane])));
    maxima.into_iter().fold(rest_max, larger)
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

/// The sum of `round_ties_even(term * 2^44)`, for at most [`SUM_RUN`] terms in `0..=1`.
/// Adding a constant leaves a term's multiples of 2^-22 in one mantissa, and the remaining ones of 2^-44 in another.
#[inline(always)]
fn sum_run_q44(terms: &[f32]) -> i64 {
    const HIGH: f32 = 2.0;
    const LOW: f32 = 1.5 / (1 << 21) as f32;
    let mut high_bits = 0u32;
    let mut low_bits = 0u32;
    for &term in terms {
        let high = term + HIGH;
        // The difference is exact, since both are multiples of 2^-22.
        let low = term + (HIGH + LOW - high);
        high_bits = high_bits.wrapping_add(high.to_bits());
        low_bits = low_bits.wrapping_add(low.to_bits());
    }
    let count = terms.len() as u32;
    let high_sum = high_bits.wrapping_sub(HIGH.to_bits().wrapping_mul(count));
    let low_sum = low_bits.wrapping_sub(LOW.to_bits().wrapping_mul(count)) as i32;
    (i64::from(high_sum) << 22) + i64::from(low_sum)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_whole_run_of_the_largest_halves_is_summed_exactly() {
        let largest_low = 0.5 / (1 << 22) as f32;
        for term in [0.0, 1.0, largest_low, 3.0 * largest_low, 1.0 - f32::EPSILON] {
            let expected = (f64::from(term) * 2f64.powi(44)) as i64 * SUM_RUN as i64;
            assert_eq!(sum_run_q44(&[term; SUM_RUN]), expected, "{term}");
        }
    }
}
