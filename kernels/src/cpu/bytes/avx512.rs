//! AVX-512, with or without VNNI: sixteen lanes are one register.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::{cast, cast_mut};

use super::{ByteSimd, Totals};
use crate::cpu::simd::{Avx512, Simd};

impl<const VNNI: bool> ByteSimd for Avx512<VNNI> {
    type Vector = __m512i;
    const ACCUMULATORS: usize = 24;
    const WEIGHT_BIAS: i32 = if VNNI { 128 } else { 0 };
    const SUMS_HALVES: bool = !VNNI;

    #[inline(always)]
    fn enable<T>(self, body: impl FnOnce() -> T) -> T {
        Simd::enable(self, body)
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        Simd::prefetch(self, address);
    }

    #[inline(always)]
    fn dot_bytes(self, weights: __m512i, quad: __m512i, sums: __m512i) -> __m512i {
        // SAFETY: `self` proves AVX-512BW, and VNNI where it is used.
        unsafe {
            if VNNI {
                return vpdpbusd(sums, weights, quad);
            }
            // A magnitude is at most 128, so two products cannot saturate.
            let signed = _mm512_mask_sub_epi8(quad, _mm512_movepi8_mask(weights), _mm512_setzero_si512(), quad);
            in_order(self.dot_pairs(_mm512_maddubs_epi16(_mm512_abs_epi8(weights), signed), _mm512_set1_epi16(1), sums))
        }
    }

    #[inline(always)]
    fn dot_codes(self, codes: __m512i, quad: __m512i, sums: __m512i) -> __m512i {
        if VNNI {
            return self.dot_bytes(codes, quad, sums);
        }
        // SAFETY: `self` proves AVX-512BW.
        unsafe { in_order(_mm512_add_epi16(sums, _mm512_maddubs_epi16(codes, quad))) }
    }

    #[inline(always)]
    fn add_scaled_codes(self, dots: __m512i, scales: __m512i, half: usize, sums: __m512i) -> __m512i {
        if VNNI {
            return self.mul_add(dots, self.widen_half(scales, half), sums);
        }
        let order: [i32; 16] = std::array::from_fn(|lane| 0x0100_0100 + 0x0202_0202 * (2 * (lane % 4) + half) as i32);
        // SAFETY: `self` proves AVX-512BW.
        self.dot_pairs(dots, unsafe { _mm512_shuffle_epi8(scales, cast(order)) }, sums)
    }

    #[inline(always)]
    fn splat(self, value: i32) -> __m512i {
        self.splat_pair(cast(value))
    }

    #[inline(always)]
    fn bits(self, x: __m512i, right: u32, left: u32, mask: u32) -> __m512i {
        let [right, left, mask] = [self.splat(right as i32), self.splat(left as i32), self.splat(mask as i32)];
        // SAFETY: `self` proves AVX-512F.
        unsafe { _mm512_and_si512(_mm512_sllv_epi32(_mm512_srlv_epi32(x, right), left), mask) }
    }

    #[inline(always)]
    fn or(self, a: __m512i, b: __m512i) -> __m512i {
        // SAFETY: `self` proves AVX-512F.
        unsafe { _mm512_or_si512(a, b) }
    }

    #[inline(always)]
    fn look_up(self, table: [u8; 16], codes: __m512i) -> __m512i {
        // SAFETY: `self` proves AVX-512BW.
        unsafe { _mm512_shuffle_epi8(cast([table; 4]), codes) }
    }

    #[inline(always)]
    fn widen_half(self, x: __m512i, half: usize) -> __m512i {
        // SAFETY: `self` proves AVX-512F.
        unsafe { _mm512_srai_epi32::<16>(if half == 0 { _mm512_slli_epi32::<16>(x) } else { x }) }
    }

    #[inline(always)]
    fn mul_add(self, a: __m512i, b: __m512i, sums: __m512i) -> __m512i {
        // SAFETY: `self` proves AVX-512F.
        unsafe { _mm512_add_epi32(sums, _mm512_mullo_epi32(a, b)) }
    }

    #[inline(always)]
    fn dot_halves(self, x: __m512i, pair: [i16; 2]) -> __m512i {
        // SAFETY: `self` proves AVX-512BW.
        unsafe { _mm512_madd_epi16(x, self.splat_pair(pair)) }
    }

    #[inline(always)]
    fn add_to_totals(self, sums: __m512i, multiplier: i32, totals: &mut Totals) {
        let multiplier = self.splat(multiplier);
        let [even, odd]: &mut [__m512i; 2] = cast_mut(totals);
        // SAFETY: `self` proves AVX-512F.
        unsafe {
            *even = _mm512_add_epi64(*even, _mm512_mul_epi32(sums, multiplier));
            *odd = _mm512_add_epi64(*odd, _mm512_mul_epi32(_mm512_srli_epi64::<32>(sums), multiplier));
        }
    }
}

/// Keeps an unrolled tile in its order. The compiler would sum one row after another, with the weights spilled.
#[inline]
#[target_feature(enable = "avx512f")]
fn in_order(mut sums: __m512i) -> __m512i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(zmm_reg) sums, options(nomem, nostack, preserves_flags)) };
    sums
}

/// Unlike the intrinsic, it stays in its place, as [`in_order`] does.
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn vpdpbusd(mut sums: __m512i, unsigned: __m512i, signed: __m512i) -> __m512i {
    // SAFETY: this function has the feature, and the instruction touches only its operands.
    unsafe {
        asm!(
            "vpdpbusd {sums}, {unsigned}, {signed}",
            sums = inout(zmm_reg) sums,
            unsigned = in(zmm_reg) unsigned,
            signed = in(zmm_reg) signed,
            options(nomem, nostack, preserves_flags),
        );
    }
    sums
}
