//! The vector operations of products whose operands are bytes, for each instruction set.
//!
//! They have a trait of their own, so that an instruction set which differs only here does not compile every other
//! kernel once more. As with [`Simd`](super::simd::Simd), holding a value proves that the processor has its instructions.

#[cfg(target_arch = "x86_64")]
pub(super) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(super) mod avx512;
#[cfg(target_arch = "aarch64")]
pub(super) mod neon;
pub(super) mod portable;

use std::array::from_fn;

use bytemuck::{Pod, Zeroable, cast};

use super::simd::LANES;

/// A word of each of a panel's 16 columns.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C, align(64))]
pub(super) struct Words(pub(super) [u32; LANES]);

/// A 64-bit sum for each lane: the even lanes, and then the odd ones.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C, align(64))]
pub(super) struct Totals(pub(super) [[i64; LANES / 2]; 2]);

/// Four bytes that are neighbours along the summed axis.
pub(super) type Quad = [i8; 4];

/// A vector is 16 lanes of 32 bits, which may also be read as 4 bytes or 2 halves each. All sums wrap.
pub(super) trait ByteSimd: Copy + Sync {
    type Vector: Pod;
    /// How many vectors of sums fit in registers beside their operands.
    const ACCUMULATORS: usize;
    /// What is added to a weight's byte, for an instruction that wants it unsigned.
    const WEIGHT_BIAS: i32 = 0;
    /// Whether [`Self::dot_codes`] sums each half of a lane apart, in 16 bits.
    const SUMS_HALVES: bool = false;
    /// Whether it has [`Self::dot_two_rows`] and [`Self::part_two_rows`].
    const MULTIPLIES_MATRICES: bool = false;

    /// Runs `body` with this instruction set enabled for all code that is inlined into it.
    fn enable<T>(self, body: impl FnOnce() -> T) -> T;
    /// Hints that this address is about to be read. It may lie outside any allocation.
    fn prefetch(self, address: *const u8);
    /// Adds to each lane the dot product of its four weights, biased by [`Self::WEIGHT_BIAS`], with four signed bytes.
    /// With [`Self::SUMS_HALVES`], none of those may be -128.
    fn dot_bytes(self, weights: Self::Vector, quad: Self::Vector, sums: Self::Vector) -> Self::Vector;

    /// As [`Self::dot_bytes`], for two steps of two rows at once. Their sums are mixed in both vectors.
    #[inline(always)]
    fn dot_two_rows(
        self,
        _steps: [Self::Vector; 2],
        _rows: [[Quad; 2]; 2],
        _sums: [Self::Vector; 2],
    ) -> [Self::Vector; 2] {
        unreachable!("it multiplies no matrices")
    }

    /// Gives each of two rows its own vector of the sums of [`Self::dot_two_rows`].
    #[inline(always)]
    fn part_two_rows(self, _sums: [Self::Vector; 2]) -> [Self::Vector; 2] {
        unreachable!("it multiplies no matrices")
    }

    /// As [`Self::dot_bytes`], for codes of at most 6 bits, which need no bias.
    #[inline(always)]
    fn dot_codes(self, codes: Self::Vector, quad: Self::Vector, sums: Self::Vector) -> Self::Vector {
        self.dot_bytes(codes, quad, sums)
    }

    /// Adds the sums of [`Self::dot_codes`], times the low (0) or the high (1) half of each lane of `scales`.
    #[inline(always)]
    fn add_scaled_codes(
        self,
        dots: Self::Vector,
        scales: Self::Vector,
        half: usize,
        sums: Self::Vector,
    ) -> Self::Vector {
        self.mul_add(dots, self.widen_half(scales, half), sums)
    }

    #[inline(always)]
    fn splat(self, value: i32) -> Self::Vector {
        cast([value; LANES])
    }

    /// `(x >> right << left) & mask` in each lane.
    #[inline(always)]
    fn bits(self, x: Self::Vector, right: u32, left: u32, mask: u32) -> Self::Vector {
        cast(cast::<_, [u32; LANES]>(x).map(|lane| lane.wrapping_shr(right).wrapping_shl(left) & mask))
    }

    #[inline(always)]
    fn or(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        let [a, b]: [[u32; LANES]; 2] = [cast(a), cast(b)];
        cast::<[u32; LANES], _>(from_fn(|lane| a[lane] | b[lane]))
    }

    /// Replaces each byte, which is below 16, by that entry of the table.
    #[inline(always)]
    fn look_up(self, table: [u8; 16], codes: Self::Vector) -> Self::Vector {
        cast(cast::<_, [u8; 4 * LANES]>(codes).map(|code| table[usize::from(code & 15)]))
    }

    /// The low (0) or the high (1) half of each lane, with its sign.
    #[inline(always)]
    fn widen_half(self, x: Self::Vector, half: usize) -> Self::Vector {
        cast(cast::<_, [i32; LANES]>(x).map(|lane| if half == 0 { lane << 16 >> 16 } else { lane >> 16 }))
    }

    /// `a * b + sums`.
    #[inline(always)]
    fn mul_add(self, a: Self::Vector, b: Self::Vector, sums: Self::Vector) -> Self::Vector {
        let [a, b, sums]: [[i32; LANES]; 3] = [cast(a), cast(b), cast(sums)];
        cast::<[i32; LANES], _>(from_fn(|lane| a[lane].wrapping_mul(b[lane]).wrapping_add(sums[lane])))
    }

    /// The dot product of each lane's halves with `pair`.
    #[inline(always)]
    fn dot_halves(self, x: Self::Vector, pair: [i16; 2]) -> Self::Vector {
        let low = self.mul_add(self.widen_half(x, 0), self.splat(pair[0].into()), self.splat(0));
        self.mul_add(self.widen_half(x, 1), self.splat(pair[1].into()), low)
    }

    /// Adds each lane times `multiplier`.
    #[inline(always)]
    fn add_to_totals(self, sums: Self::Vector, multiplier: i32, totals: &mut Totals) {
        let sums: [i32; LANES] = cast(sums);
        for (lane, sum) in sums.into_iter().enumerate() {
            let total = &mut totals.0[lane % 2][lane / 2];
            *total = total.wrapping_add(i64::from(sum).wrapping_mul(multiplier.into()));
        }
    }
}

/// Compiles an expression once for each kind of byte product, and runs the one for `$isa`.
macro_rules! with_bytes {
    (@enable $simd:ident = $value:expr, $body:expr) => {{
        let $simd = $value;
        $crate::cpu::bytes::ByteSimd::enable($simd, #[inline(always)] || $body)
    }};
    ($isa:expr, |$simd:ident| $body:expr) => {{
        use $crate::cpu::simd::Detected;
        match $isa.0 {
            #[cfg(target_arch = "x86_64")]
            Detected::Avx512Vnni(simd) => with_bytes!(@enable $simd = simd, $body),
            #[cfg(target_arch = "x86_64")]
            Detected::Avx512(simd) => with_bytes!(@enable $simd = simd, $body),
            #[cfg(target_arch = "x86_64")]
            Detected::Avx2(_, Some(vnni)) => with_bytes!(@enable $simd = vnni, $body),
            #[cfg(target_arch = "x86_64")]
            Detected::Avx2(simd, None) => with_bytes!(@enable $simd = simd.bytes(), $body),
            #[cfg(target_arch = "aarch64")]
            Detected::NeonI8mm(_, i8mm) => with_bytes!(@enable $simd = i8mm, $body),
            #[cfg(target_arch = "aarch64")]
            Detected::Neon(_, Some(dotprod)) => with_bytes!(@enable $simd = dotprod, $body),
            #[cfg(target_arch = "aarch64")]
            Detected::Neon(simd, None) => with_bytes!(@enable $simd = simd.bytes(), $body),
            Detected::Portable(simd) => with_bytes!(@enable $simd = simd, $body),
        }
    }};
}
pub(super) use with_bytes;
