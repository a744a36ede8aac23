//! NEON, with or without `sdot` and `smmla`: sixteen lanes are four registers.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::cast;

use super::{ByteSimd, Quad};
use crate::cpu::simd::{Neon, Simd};

#[derive(Clone, Copy, Debug)]
pub(in crate::cpu) struct NeonBytes<const DOTPROD: bool, const I8MM: bool = false>(Neon);

impl Neon {
    pub(in crate::cpu) fn bytes(self) -> NeonBytes<false> {
        NeonBytes(self)
    }

    pub(in crate::cpu) fn detect_dotprod(self) -> Option<NeonBytes<true>> {
        is_aarch64_feature_detected!("dotprod").then_some(NeonBytes(self))
    }

    pub(in crate::cpu) fn detect_i8mm(self) -> Option<NeonBytes<true, true>> {
        (self.detect_dotprod().is_some() && is_aarch64_feature_detected!("i8mm")).then_some(NeonBytes(self))
    }
}

impl<const DOTPROD: bool, const I8MM: bool> ByteSimd for NeonBytes<DOTPROD, I8MM> {
    type Vector = [int8x16_t; 4];
    const ACCUMULATORS: usize = if DOTPROD { 6 } else { 4 };
    const MULTIPLIES_MATRICES: bool = I8MM;

    #[inline(always)]
    fn enable<T>(self, body: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "dotprod")]
        fn enabled_with_dotprod<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        #[target_feature(enable = "dotprod,i8mm")]
        fn enabled_with_i8mm<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        if I8MM {
            // SAFETY: `self` proves that the processor has both features.
            unsafe { enabled_with_i8mm(body) }
        } else if DOTPROD {
            // SAFETY: `self` proves that the processor has the feature.
            unsafe { enabled_with_dotprod(body) }
        } else {
            self.0.enable(body)
        }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        self.0.prefetch(address);
    }

    #[inline(always)]
    fn dot_bytes(self, weights: Self::Vector, quad: Self::Vector, sums: Self::Vector) -> Self::Vector {
        let mut sums: [int32x4_t; 4] = cast(sums);
        for (sums, weights) in sums.iter_mut().zip(weights) {
            // SAFETY: `self` proves NEON, and `sdot` where that is used.
            *sums = unsafe {
                if DOTPROD {
                    sdot(*sums, weights, quad[0])
                } else {
                    let low = vpaddlq_s16(vmull_s8(vget_low_s8(weights), vget_low_s8(quad[0])));
                    let high = vpaddlq_s16(vmull_high_s8(weights, quad[0]));
                    vaddq_s32(*sums, vpaddq_s32(low, high))
                }
            };
        }
        cast(sums)
    }

    /// Of each register's four columns, the first vector sums two for both rows, and the second the other two.
    #[inline(always)]
    fn dot_two_rows(
        self,
        steps: [Self::Vector; 2],
        rows: [[Quad; 2]; 2],
        sums: [Self::Vector; 2],
    ) -> [Self::Vector; 2] {
        assert!(I8MM);
        let [first, second]: [[int32x4_t; 4]; 2] = cast(steps);
        let [mut low, mut high]: [[int32x4_t; 4]; 2] = cast(sums);
        for index in 0..4 {
            // SAFETY: `self` proves NEON and, with the assertion, i8mm.
            unsafe {
                low[index] = smmla(low[index], cast(rows), cast(vzip1q_s32(first[index], second[index])));
                high[index] = smmla(high[index], cast(rows), cast(vzip2q_s32(first[index], second[index])));
            }
        }
        cast([low, high])
    }

    #[inline(always)]
    fn part_two_rows(self, sums: [Self::Vector; 2]) -> [Self::Vector; 2] {
        let [low, high]: [[int64x2_t; 4]; 2] = cast(sums);
        let mut rows = [low, high];
        for index in 0..4 {
            // SAFETY: `self` proves NEON.
            unsafe {
                rows[0][index] = vzip1q_s64(low[index], high[index]);
                rows[1][index] = vzip2q_s64(low[index], high[index]);
            }
        }
        cast(rows)
    }

    #[inline(always)]
    fn look_up(self, table: [u8; 16], codes: Self::Vector) -> Self::Vector {
        // SAFETY: `self` proves NEON.
        codes.map(|codes| unsafe { vqtbl1q_s8(cast(table), cast(codes)) })
    }
}

/// The intrinsic is unstable in Rust 1.94.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sums: int32x4_t, weights: int8x16_t, quad: int8x16_t) -> int32x4_t {
    // SAFETY: this function has the feature, and the instruction touches only its operands.
    unsafe {
        asm!(
            "sdot {sums:v}.4s, {weights:v}.16b, {quad:v}.16b",
            sums = inout(vreg) sums,
            weights = in(vreg) weights,
            quad = in(vreg) quad,
            options(nomem, nostack, preserves_flags),
        );
    }
    sums
}

/// Adds two rows of eight bytes times two such columns, row by row. This intrinsic is unstable too.
#[inline]
#[target_feature(enable = "i8mm")]
fn smmla(mut sums: int32x4_t, rows: int8x16_t, columns: int8x16_t) -> int32x4_t {
    // SAFETY: this function has the feature, and the instruction touches only its operands.
    unsafe {
        asm!(
            "smmla {sums:v}.4s, {rows:v}.16b, {columns:v}.16b",
            sums = inout(vreg) sums,
            rows = in(vreg) rows,
            columns = in(vreg) columns,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}
