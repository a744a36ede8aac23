//! AVX2, with or without AVX-VNNI: sixteen lanes are two registers.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::{cast, cast_mut};

use super::{ByteSimd, Totals};
use crate::cpu::simd::{Avx2, Simd};

#[derive(Clone, Copy, Debug)]
pub(in crate::cpu) struct Avx2Bytes<const VNNI: bool>(Avx2);

impl Avx2 {
    pub(in crate::cpu) fn bytes(self) -> Avx2Bytes<false> {
        Avx2Bytes(self)
    }

    pub(in crate::cpu) fn detect_vnni(self) -> Option<Avx2Bytes<true>> {
        is_x86_feature_detected!("avxvnni").then_some(Avx2Bytes(self))
    }
}

/// Applies intrinsics to both registers of some vectors.
macro_rules! both {
    (|$($name:ident),+| $body:expr) => {
        // SAFETY: the caller's `self` proves AVX2, and AVX-VNNI where that is used.
        unsafe { [{ $(let $name = $name[0];)+ $body }, { $(let $name = $name[1];)+ $body }] }
    };
}

impl<const VNNI: bool> ByteSimd for Avx2Bytes<VNNI> {
    type Vector = [__m256i; 2];
    const ACCUMULATORS: usize = if VNNI { 6 } else { 4 };
    const WEIGHT_BIAS: i32 = if VNNI { 128 } else { 0 };
    const SUMS_HALVES: bool = !VNNI;

    #[inline(always)]
    fn enable<T>(self, body: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx2,fma,avxvnni")]
        fn enabled_with_vnni<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        // SAFETY: `self` proves that the processor has these features.
        if VNNI { unsafe { enabled_with_vnni(body) } } else { self.0.enable(body) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        self.0.prefetch(address);
    }

    #[inline(always)]
    fn dot_bytes(self, weights: Self::Vector, quad: Self::Vector, sums: Self::Vector) -> Self::Vector {
        if VNNI {
            return both!(|weights, quad, sums| vpdpbusd(sums, weights, quad));
        }
        // A magnitude is at most 128, so two products cannot saturate.
        let halves =
            both!(|weights, quad| _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(quad, weights)));
        both!(|halves, sums| in_order(_mm256_add_epi32(sums, _mm256_madd_epi16(halves, _mm256_set1_epi16(1)))))
    }

    #[inline(always)]
    fn dot_codes(self, codes: Self::Vector, quad: Self::Vector, sums: Self::Vector) -> Self::Vector {
        if VNNI {
            return self.dot_bytes(codes, quad, sums);
        }
        both!(|codes, quad, sums| in_order(_mm256_add_epi16(sums, _mm256_maddubs_epi16(codes, quad))))
    }

    #[inline(always)]
    fn add_scaled_codes(
        self,
        dots: Self::Vector,
        scales: Self::Vector,
        half: usize,
        sums: Self::Vector,
    ) -> Self::Vector {
        if VNNI {
            return self.mul_add(dots, self.widen_half(scales, half), sums);
        }
        let order: [i32; 8] = std::array::from_fn(|lane| 0x0100_0100 + 0x0202_0202 * (2 * (lane % 4) + half) as i32);
        both!(|dots, scales, sums| _mm256_add_epi32(
            sums,
            _mm256_madd_epi16(dots, _mm256_shuffle_epi8(scales, cast(order)))
        ))
    }

    #[inline(always)]
    fn splat(self, value: i32) -> Self::Vector {
        self.0.splat_pair(cast(value))
    }

    #[inline(always)]
    fn bits(self, x: Self::Vector, right: u32, left: u32, mask: u32) -> Self::Vector {
        let [right, left, mask] = [self.splat(right as i32), self.splat(left as i32), self.splat(mask as i32)];
        both!(|x, right, left, mask| _mm256_and_si256(_mm256_sllv_epi32(_mm256_srlv_epi32(x, right), left), mask))
    }

    #[inline(always)]
    fn or(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        both!(|a, b| _mm256_or_si256(a, b))
    }

    #[inline(always)]
    fn look_up(self, table: [u8; 16], codes: Self::Vector) -> Self::Vector {
        both!(|codes| _mm256_shuffle_epi8(cast([table; 2]), codes))
    }

    #[inline(always)]
    fn widen_half(self, x: Self::Vector, half: usize) -> Self::Vector {
        both!(|x| _mm256_srai_epi32::<16>(if half == 0 { _mm256_slli_epi32::<16>(x) } else { x }))
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Vector, b: Self::Vector, sums: Self::Vector) -> Self::Vector {
        both!(|a, b, sums| _mm256_add_epi32(sums, _mm256_mullo_epi32(a, b)))
    }

    #[inline(always)]
    fn dot_halves(self, x: Self::Vector, pair: [i16; 2]) -> Self::Vector {
        let pair = self.0.splat_pair(pair);
        both!(|x, pair| _mm256_madd_epi16(x, pair))
    }

    #[inline(always)]
    fn add_to_totals(self, sums: Self::Vector, multiplier: i32, totals: &mut Totals) {
        let multiplier = self.splat(multiplier);
        let totals: &mut [Self::Vector; 2] = cast_mut(totals);
        let [even, odd] = *totals;
        totals[0] = both!(|even, sums, multiplier| _mm256_add_epi64(even, _mm256_mul_epi32(sums, multiplier)));
        totals[1] = both!(|odd, sums, multiplier| {
            _mm256_add_epi64(odd, _mm256_mul_epi32(_mm256_srli_epi64::<32>(sums), multiplier))
        });
    }
}

/// Keeps an unrolled tile in its order. The compiler would sum one row after another, with the weights spilled.
#[inline]
#[target_feature(enable = "avx2")]
fn in_order(mut sums: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(ymm_reg) sums, options(nomem, nostack, preserves_flags)) };
    sums
}

/// Unlike the intrinsic, it stays in its place, as [`in_order`] does.
#[inline]
#[target_feature(enable = "avx2,avxvnni")]
fn vpdpbusd(mut sums: __m256i, unsigned: __m256i, signed: __m256i) -> __m256i {
    // SAFETY: this function has the feature, and the instruction touches only its operands.
    unsafe {
        asm!(
            "{{vex}} vpdpbusd {sums}, {unsigned}, {signed}",
            sums = inout(ymm_reg) sums,
            unsigned = in(ymm_reg) unsigned,
            signed = in(ymm_reg) signed,
            options(nomem, nostack, preserves_flags),
        );
    }
    sums
}
