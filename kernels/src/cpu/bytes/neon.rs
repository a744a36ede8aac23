//! NEON, with or without `sdot`: sixteen lanes are four registers.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::cast;

use super::ByteSimd;
use crate::cpu::simd::{Neon, Simd};

#[derive(Clone, Copy, Debug)]
pub(in crate::cpu) struct NeonBytes<const DOTPROD: bool>(Neon);

impl Neon {
    pub(in crate::cpu) fn bytes(self) -> NeonBytes<false> {
        NeonBytes(self)
    }

    pub(in crate::cpu) fn detect_dotprod(self) -> Option<NeonBytes<true>> {
        is_aarch64_feature_detected!("dotprod").then_some(NeonBytes(self))
    }
}

impl<const DOTPROD: bool> ByteSimd for NeonBytes<DOTPROD> {
    type Vector = [int8x16_t; 4];
    const ACCUMULATORS: usize = if DOTPROD { 6 } else { 4 };

    #[inline(always)]
    fn enable<T>(self, body: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "dotprod")]
        fn enabled_with_dotprod<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        // SAFETY: `self` proves that the processor has the feature.
        if DOTPROD { unsafe { enabled_with_dotprod(body) } } else { self.0.enable(body) }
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
