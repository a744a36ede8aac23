//! AVX2 and FMA: sixteen lanes are two registers.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{Int8Pairs, Int16Pairs, LANES, QuadSimd, Simd};

#[derive(Clone, Copy, Debug)]
pub(in crate::cpu) struct Avx2(());

impl Avx2 {
    pub(super) fn detect() -> Option<Self> {
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") { Some(Self(())) } else { None }
    }
}

impl Simd for Avx2 {
    type Ints = [__m256i; 2];
    type Floats = [__m256; 2];
    const ACCUMULATORS: usize = 6;
    const IS_AVX2: bool = true;

    #[inline(always)]
    fn enable<T>(self, body: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx2,fma")]
        fn enabled<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        // SAFETY: `self` proves that the processor has these features.
        unsafe { enabled(body) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: every x86-64 processor has the instruction, and it never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }

    #[inline(always)]
    fn splat_pair(self, pair: [i16; 2]) -> Self::Ints {
        // SAFETY: `self` proves AVX2.
        [unsafe { _mm256_set1_epi32(cast(pair)) }; 2]
    }

    #[inline(always)]
    fn load_int8_pairs(self, pairs: &Int8Pairs) -> Self::Ints {
        let [low, high]: [__m128i; 2] = cast(pairs.0);
        // SAFETY: `self` proves AVX2.
        unsafe { [_mm256_cvtepi8_epi16(low), _mm256_cvtepi8_epi16(high)] }
    }

    #[inline(always)]
    fn load_int16_pairs(self, pairs: &Int16Pairs) -> Self::Ints {
        cast(pairs.0)
    }

    #[inline(always)]
    fn dot_pairs(self, a: Self::Ints, b: Self::Ints, sums: Self::Ints) -> Self::Ints {
        // SAFETY: `self` proves AVX2.
        unsafe {
            [
                _mm256_add_epi32(sums[0], _mm256_madd_epi16(a[0], b[0])),
                _mm256_add_epi32(sums[1], _mm256_madd_epi16(a[1], b[1])),
            ]
        }
    }

    #[inline(always)]
    fn ints(self, vector: Self::Ints) -> [i32; LANES] {
        cast(vector)
    }

    #[inline(always)]
    fn splat_float(self, value: f32) -> Self::Floats {
        // SAFETY: `self` proves AVX2.
        [unsafe { _mm256_set1_ps(value) }; 2]
    }

    #[inline(always)]
    fn load_floats(self, values: &[f32; LANES]) -> Self::Floats {
        cast(*values)
    }

    #[inline(always)]
    fn fma(self, a: Self::Floats, b: Self::Floats, sums: Self::Floats) -> Self::Floats {
        // SAFETY: `self` proves FMA.
        unsafe { [_mm256_fmadd_ps(a[0], b[0], sums[0]), _mm256_fmadd_ps(a[1], b[1], sums[1])] }
    }

    #[inline(always)]
    fn floats(self, vector: Self::Floats) -> [f32; LANES] {
        cast(vector)
    }
}

impl QuadSimd for Avx2 {
    const MAX_BAND_ROWS: usize = 128;
    const NARROW_BELOW_ROWS: usize = 48;

    #[inline(always)]
    fn load_quads(self, steps: &[Int8Pairs; 2]) -> Self::Ints {
        let [first, second]: [__m256i; 2] = cast(*steps);
        // SAFETY: `self` proves AVX2.
        unsafe {
            let low = _mm256_unpacklo_epi16(first, second);
            let high = _mm256_unpackhi_epi16(first, second);
            [_mm256_permute2x128_si256::<0x20>(low, high), _mm256_permute2x128_si256::<0x31>(low, high)]
        }
    }

    #[inline(always)]
    fn xor(self, a: Self::Ints, b: Self::Ints) -> Self::Ints {
        // SAFETY: `self` proves AVX2.
        unsafe { [_mm256_xor_si256(a[0], b[0]), _mm256_xor_si256(a[1], b[1])] }
    }

    #[inline(always)]
    fn dot_quads(self, magnitudes: Self::Ints, quads: Self::Ints, signs: Self::Ints, sums: Self::Ints) -> Self::Ints {
        // SAFETY: `self` proves AVX2.
        let pairs =
            unsafe { [_mm256_maddubs_epi16(magnitudes[0], quads[0]), _mm256_maddubs_epi16(magnitudes[1], quads[1])] };
        self.dot_pairs(pairs, signs, sums)
    }
}
