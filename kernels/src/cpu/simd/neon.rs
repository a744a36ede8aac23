//! NEON: sixteen lanes are four registers.
//!
//! No instruction adds neighbouring int16 products, so pairs are taken apart as they are loaded:
//! two registers hold their first values and two their second, ready for `smlal`.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::cast;

use super::{Int8Pairs, Int16Pairs, LANES, Simd};

#[derive(Clone, Copy, Debug)]
pub(in crate::cpu) struct Neon(());

impl Neon {
    pub(super) fn detect() -> Option<Self> {
        if is_aarch64_feature_detected!("neon") { Some(Self(())) } else { None }
    }
}

impl Simd for Neon {
    type Ints = [int32x4_t; 4];
    type Floats = [float32x4_t; 4];
    const ACCUMULATORS: usize = 4;

    #[inline(never)]
    fn enable<T>(self, body: impl FnOnce() -> T) -> T {
        body()
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: every aarch64 processor has the instruction, and it never faults.
        unsafe { asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags)) }
    }

    #[inline(always)]
    fn splat_pair(self, [first, second]: [i16; 2]) -> Self::Ints {
        // SAFETY: `self` proves NEON.
        let (first, second) = unsafe { (vdupq_n_s16(first), vdupq_n_s16(second)) };
        cast([first, first, second, second])
    }

    #[inline(always)]
    fn load_int8_pairs(self, pairs: &Int8Pairs) -> Self::Ints {
        // SAFETY: `self` proves NEON, and the load reads the 32 bytes of `pairs`.
        unsafe {
            let int8x16x2_t(first, second) = vld2q_s8(pairs.0.as_ptr().cast());
            cast([
                vmovl_s8(vget_low_s8(first)),
                vmovl_high_s8(first),
                vmovl_s8(vget_low_s8(second)),
                vmovl_high_s8(second),
            ])
        }
    }

    #[inline(always)]
    fn load_int16_pairs(self, pairs: &Int16Pairs) -> Self::Ints {
        let [a, b, c, d]: [int16x8_t; 4] = cast(pairs.0);
        // SAFETY: `self` proves NEON.
        cast(unsafe { [vuzp1q_s16(a, b), vuzp1q_s16(c, d), vuzp2q_s16(a, b), vuzp2q_s16(c, d)] })
    }

    #[inline(always)]
    fn dot_pairs(self, a: Self::Ints, b: Self::Ints, mut sums: Self::Ints) -> Self::Ints {
        let a: [int16x8_t; 4] = cast(a);
        let b: [int16x8_t; 4] = cast(b);
        for i in 0..4 {
            let low = i % 2 * 2;
            let high = i % 2 * 2 + 1;
            // SAFETY: `self` proves NEON.
            unsafe {
                sums[low] = vmlal_s16(sums[low], vget_low_s16(a[i]), vget_low_s16(b[i]));
                sums[high] = vmlal_high_s16(sums[high], a[i], b[i]);
            }
        }
        sums
    }

    #[inline(always)]
    fn ints(self, vector: Self::Ints) -> [i32; LANES] {
        cast(vector)
    }

    #[inline(always)]
    fn splat_float(self, value: f32) -> Self::Floats {
        // SAFETY: `self` proves NEON.
        [unsafe { vdupq_n_f32(value) }; 4]
    }

    #[inline(always)]
    fn load_floats(self, values: &[f32; LANES]) -> Self::Floats {
        cast(*values)
    }

    #[inline(always)]
    fn fma(self, a: Self::Floats, b: Self::Floats, mut sums: Self::Floats) -> Self::Floats {
        for i in 0..4 {
            // SAFETY: `self` proves NEON.
            sums[i] = unsafe { vfmaq_f32(sums[i], a[i], b[i]) };
        }
        sums
    }

    #[inline(always)]
    fn floats(self, vector: Self::Floats) -> [f32; LANES] {
        cast(vector)
    }
}
