//! AVX-512 (F, BW, DQ and VL), with or without VNNI: sixteen lanes are one register.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::cast;

use super::{Int8Pairs, Int16Pairs, LANES, QuadSimd, Simd};

#[derive(Clone, Copy, Debug)]
pub(in crate::cpu) struct Avx512<const VNNI: bool>(());

impl<const VNNI: bool> Avx512<VNNI> {
    pub(super) fn detect() -> Option<Self> {
        let detected = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && (!VNNI || is_x86_feature_detected!("avx512vnni"));
        if detected { Some(Self(())) } else { None }
    }
}

impl<const VNNI: bool> Simd for Avx512<VNNI> {
    type Ints = __m512i;
    type Floats = __m512;
    const ACCUMULATORS: usize = 24;

    #[inline(always)]
    fn enable<T>(self, body: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn enabled<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn enabled_with_vnni<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        // SAFETY: `self` proves that the processor has these features.
        unsafe { if VNNI { enabled_with_vnni(body) } else { enabled(body) } }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: every x86-64 processor has the instruction, and it never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }

    #[inline(always)]
    fn splat_pair(self, pair: [i16; 2]) -> Self::Ints {
        // SAFETY: `self` proves AVX-512F.
        unsafe { _mm512_set1_epi32(cast(pair)) }
    }

    #[inline(always)]
    fn load_int8_pairs(self, pairs: &Int8Pairs) -> Self::Ints {
        // SAFETY: `self` proves AVX-512BW.
        unsafe { _mm512_cvtepi8_epi16(cast(pairs.0)) }
    }

    #[inline(always)]
    fn load_int16_pairs(self, pairs: &Int16Pairs) -> Self::Ints {
        cast(pairs.0)
    }

    #[inline(always)]
    fn dot_pairs(self, a: Self::Ints, b: Self::Ints, sums: Self::Ints) -> Self::Ints {
        // SAFETY: `self` proves AVX-512BW, and VNNI where it is used.
        unsafe { if VNNI { vpdpwssd(sums, a, b) } else { _mm512_add_epi32(sums, _mm512_madd_epi16(a, b)) } }
    }

    #[inline(always)]
    fn ints(self, vector: Self::Ints) -> [i32; LANES] {
        cast(vector)
    }

    #[inline(always)]
    fn splat_float(self, value: f32) -> Self::Floats {
        // SAFETY: `self` proves AVX-512F.
        unsafe { _mm512_set1_ps(value) }
    }

    #[inline(always)]
    fn load_floats(self, values: &[f32; LANES]) -> Self::Floats {
        cast(*values)
    }

    #[inline(always)]
    fn fma(self, a: Self::Floats, b: Self::Floats, sums: Self::Floats) -> Self::Floats {
        // SAFETY: `self` proves AVX-512F.
        unsafe { _mm512_fmadd_ps(a, b, sums) }
    }

    #[inline(always)]
    fn floats(self, vector: Self::Floats) -> [f32; LANES] {
        cast(vector)
    }
}

impl QuadSimd for Avx512<false> {
    const MAX_BAND_ROWS: usize = 64;
    const NARROW_BELOW_ROWS: usize = 0;

    #[inline(always)]
    fn load_quads(self, steps: &[Int8Pairs; 2]) -> Self::Ints {
        let order: [[u16; 2]; LANES] = std::array::from_fn(|lane| [lane as u16, (LANES + lane) as u16]);
        // SAFETY: `self` proves AVX-512BW.
        unsafe { _mm512_permutexvar_epi16(cast(order), cast(*steps)) }
    }

    #[inline(always)]
    fn xor(self, a: Self::Ints, b: Self::Ints) -> Self::Ints {
        // SAFETY: `self` proves AVX-512F.
        unsafe { _mm512_xor_si512(a, b) }
    }

    #[inline(always)]
    fn dot_quads(self, magnitudes: Self::Ints, quads: Self::Ints, signs: Self::Ints, sums: Self::Ints) -> Self::Ints {
        // SAFETY: `self` proves AVX-512BW.
        self.dot_pairs(unsafe { _mm512_maddubs_epi16(magnitudes, quads) }, signs, sums)
    }
}

/// The compiler splits most uses of the intrinsic back into `vpmaddwd` and `vpaddd`, to shorten the chain through
/// `sums`. A tile hides that latency with a chain for each row and panel, so even one row has four.
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn vpdpwssd(mut sums: __m512i, a: __m512i, b: __m512i) -> __m512i {
    // SAFETY: this function has the feature, and the instruction touches only its operands.
    unsafe {
        asm!(
            "vpdpwssd {sums}, {a}, {b}",
            sums = inout(zmm_reg) sums,
            a = in(zmm_reg) a,
            b = in(zmm_reg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}
