//! Plain arrays, for any processor. Its weights are unsigned as VNNI's are, so every machine tests that layout.

use std::array::from_fn;

use bytemuck::cast;

use super::{ByteSimd, Quad};
use crate::cpu::simd::{LANES, Portable};

impl ByteSimd for Portable {
    type Vector = [i32; LANES];
    const ACCUMULATORS: usize = 4;
    const WEIGHT_BIAS: i32 = 128;

    #[inline(never)]
    fn enable<T>(self, body: impl FnOnce() -> T) -> T {
        body()
    }

    #[inline(always)]
    fn prefetch(self, _: *const u8) {}

    #[inline(always)]
    fn dot_bytes(self, weights: Self::Vector, quad: Self::Vector, sums: Self::Vector) -> Self::Vector {
        // Every lane holds the same quad. A product of an unsigned and a signed byte fits 16 bits.
        let quad: Quad = cast(quad[0]);
        let product =
            |word: i32, byte: usize| i32::from((((word >> (8 * byte)) & 255) as i16).wrapping_mul(quad[byte].into()));
        from_fn(|lane| (0..4).fold(sums[lane], |sum, byte| sum.wrapping_add(product(weights[lane], byte))))
    }
}
