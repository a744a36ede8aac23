//! The stages that the compiler vectorises poorly for AVX2, which has no two-source shuffle across a whole
//! register, and no signed shift, minimum or maximum of 64-bit lanes.

use std::arch::x86_64::*;

use bytemuck::cast;

use crate::decode::Scale;
use crate::fixed::{RESIDUAL_MAX, ROTATION};

pub(super) const RUN: usize = 8;

/// Three passes within registers, and three between them.
#[target_feature(enable = "avx2")]
#[inline]
pub(super) fn hadamard(run: &mut [i32; ROTATION]) {
    let pass = |x, swapped, signs: [i32; 8]| _mm256_add_epi32(swapped, _mm256_sign_epi32(x, cast(signs)));
    let mut vectors: [__m256i; 8] = cast(*run);
    for x in &mut vectors {
        *x = pass(*x, _mm256_shuffle_epi32::<0b10_11_00_01>(*x), [1, -1, 1, -1, 1, -1, 1, -1]);
        *x = pass(*x, _mm256_shuffle_epi32::<0b01_00_11_10>(*x), [1, 1, -1, -1, 1, 1, -1, -1]);
        *x = pass(*x, _mm256_permute4x64_epi64::<0b01_00_11_10>(*x), [1, 1, 1, 1, -1, -1, -1, -1]);
    }
    for stride in [1, 2, 4] {
        for pair in 0..4 {
            let low = pair / stride * 2 * stride + pair % stride;
            let a = vectors[low];
            let b = vectors[low + stride];
            vectors[low] = _mm256_add_epi32(a, b);
            vectors[low + stride] = _mm256_sub_epi32(a, b);
        }
    }
    *run = cast(vectors);
}

/// Each sum times its multiplier, through `round_shift`.
#[target_feature(enable = "avx2")]
#[inline]
fn rescale(sums: [i32; 4], scales: &[Scale; 4], exponent: i32) -> __m256i {
    let scales: __m256i = cast(*scales);
    let products = _mm256_mul_epi32(_mm256_cvtepi32_epi64(cast(sums)), scales);
    let shifts = _mm256_max_epi32(_mm256_sub_epi32(scales, _mm256_set1_epi32(exponent)), _mm256_setzero_si256());
    let shifts = _mm256_srli_epi64::<32>(_mm256_min_epi32(shifts, _mm256_set1_epi32(62)));
    // A product is below 2^62, so adding that makes it positive. Doubled, it keeps its rounding bit through the shift.
    let bias = _mm256_set1_epi64x(1 << 62);
    let one = _mm256_set1_epi64x(1);
    let biased = _mm256_add_epi64(products, bias);
    let doubled = _mm256_srlv_epi64(_mm256_add_epi64(biased, biased), shifts);
    _mm256_sub_epi64(_mm256_srli_epi64::<1>(_mm256_add_epi64(doubled, one)), _mm256_srlv_epi64(bias, shifts))
}

/// To `-limit..=limit`. A model's values seldom leave that, so the blends are skipped.
#[target_feature(enable = "avx2")]
#[inline]
fn clamp(values: [__m256i; 2], limit: i64) -> [__m256i; 2] {
    let max = _mm256_set1_epi64x(limit);
    let min = _mm256_set1_epi64x(-limit);
    let margins = |x| _mm256_or_si256(_mm256_sub_epi64(max, x), _mm256_sub_epi64(x, min));
    if _mm256_movemask_pd(cast(_mm256_or_si256(margins(values[0]), margins(values[1])))) == 0 {
        return values;
    }
    cast(cast::<_, [i64; RUN]>(values).map(|value| value.clamp(-limit, limit)))
}

#[target_feature(enable = "avx2")]
#[inline]
fn rescale_run(sums: &[i32; RUN], scales: &[Scale; RUN], exponent: i32) -> [__m256i; 2] {
    let sums = sums.as_chunks().0;
    let scales = scales.as_chunks().0;
    [rescale(sums[0], &scales[0], exponent), rescale(sums[1], &scales[1], exponent)]
}

#[target_feature(enable = "avx2")]
#[inline]
pub(super) fn store_saturated(sums: &[i32; RUN], scales: &[Scale; RUN], exponent: i32, out: &mut [i32; RUN]) {
    let [low, high] = clamp(rescale_run(sums, scales, exponent), i32::MAX.into());
    let narrowed = _mm256_shuffle_ps::<0b10_00_10_00>(cast(low), cast(high));
    *out = cast(_mm256_permute4x64_epi64::<0b11_01_10_00>(cast(narrowed)));
}

#[target_feature(enable = "avx2")]
#[inline]
pub(super) fn add_to_residual(sums: &[i32; RUN], scales: &[Scale; RUN], exponent: i32, residual: &mut [i64; RUN]) {
    let old: [__m256i; 2] = cast(*residual);
    let added = rescale_run(sums, scales, exponent);
    *residual = cast(clamp([_mm256_add_epi64(old[0], added[0]), _mm256_add_epi64(old[1], added[1])], RESIDUAL_MAX));
}
