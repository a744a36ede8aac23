//! The few vector operations that a compiler does not find by itself, for each instruction set.
//!
//! Holding a value of a [`Simd`] type proves that the processor has its instructions, because only
//! detection makes one.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use std::fmt;
use std::str::FromStr;

use bytemuck::{Pod, Zeroable};

#[cfg(target_arch = "aarch64")]
pub(super) use self::neon::Neon;
pub(super) use self::portable::Portable;
#[cfg(target_arch = "x86_64")]
pub(super) use self::{avx2::Avx2, avx512::Avx512};
#[cfg(target_arch = "x86_64")]
use super::bytes::avx2::Avx2Bytes;
#[cfg(target_arch = "aarch64")]
use super::bytes::neon::NeonBytes;

/// Every instruction set works on this many 32-bit lanes at once, so all share one packed layout.
pub(super) const LANES: usize = 16;

/// For each lane, two int8 values that are neighbours along the summed axis.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C, align(32))]
pub(super) struct Int8Pairs(pub(super) [[i8; 2]; LANES]);

/// For each lane, two int16 values that are neighbours along the summed axis.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub(super) struct Int16Pairs(pub(super) [[i16; 2]; LANES]);

pub(super) trait Simd: Copy {
    /// Sixteen i32 values, or sixteen pairs of i16 in an order of the instruction set's choosing.
    type Ints: Copy;
    type Floats: Copy;
    /// How many vectors of sums fit in registers beside their operands.
    const ACCUMULATORS: usize;
    /// Whether this is AVX2, for which some stages are written by hand. No other type may say so.
    #[cfg(target_arch = "x86_64")]
    const IS_AVX2: bool = false;

    /// Runs `body` with this instruction set enabled for all code that is inlined into it.
    fn enable<T>(self, body: impl FnOnce() -> T) -> T;
    /// Hints that this address is about to be read. It may lie outside any allocation.
    fn prefetch(self, address: *const u8);

    fn splat_pair(self, pair: [i16; 2]) -> Self::Ints;
    fn load_int8_pairs(self, pairs: &Int8Pairs) -> Self::Ints;
    fn load_int16_pairs(self, pairs: &Int16Pairs) -> Self::Ints;
    /// Adds the dot product of each lane's pairs to its sum, wrapping.
    fn dot_pairs(self, a: Self::Ints, b: Self::Ints, sums: Self::Ints) -> Self::Ints;
    fn ints(self, vector: Self::Ints) -> [i32; LANES];

    fn splat_float(self, value: f32) -> Self::Floats;
    fn load_floats(self, values: &[f32; LANES]) -> Self::Floats;
    /// `a * b + sums`, rounded once.
    fn fma(self, a: Self::Floats, b: Self::Floats, sums: Self::Floats) -> Self::Floats;
    fn floats(self, vector: Self::Floats) -> [f32; LANES];
}

/// What [`quad_dot`](super::quad_dot) needs besides. Here a lane of `Ints` may also be four bytes.
#[cfg(target_arch = "x86_64")]
pub(super) trait QuadSimd: Simd + Sync {
    /// How many rows share the filling of a table.
    const MAX_BAND_ROWS: usize;
    /// Fewer rows fill the next table while they multiply, which pays only where that loop has instructions to spare.
    const NARROW_BELOW_ROWS: usize;

    /// Joins each lane's pair from the first step with its pair from the second.
    fn load_quads(self, steps: &[Int8Pairs; 2]) -> Self::Ints;
    fn xor(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// Adds to each lane's sum the dot products of its two pairs of bytes, each times its int16 of `signs`, wrapping.
    /// `magnitudes` are unsigned, and must be at most 128.
    fn dot_quads(self, magnitudes: Self::Ints, quads: Self::Ints, signs: Self::Ints, sums: Self::Ints) -> Self::Ints;
}

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub struct Isa(pub(super) Detected);

/// AVX-VNNI, `sdot` and i8mm serve only the products of bytes, so all other kernels are compiled once with and without.
#[derive(Clone, Copy, Debug)]
pub(super) enum Detected {
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(Avx512<true>),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512<false>),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2, Option<Avx2Bytes<true>>),
    #[cfg(target_arch = "aarch64")]
    NeonI8mm(Neon, NeonBytes<true, true>),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon, Option<NeonBytes<true>>),
    Portable(Portable),
}

impl Isa {
    /// The instruction sets here, best first. The last is the portable one.
    pub fn available() -> Vec<Self> {
        let detected = [
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Detected::Avx512Vnni),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().and_then(|avx2| Some(Detected::Avx2(avx2, Some(avx2.detect_vnni()?)))),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Detected::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(|avx2| Detected::Avx2(avx2, None)),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().and_then(|neon| Some(Detected::NeonI8mm(neon, neon.detect_i8mm()?))),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().and_then(|neon| Some(Detected::Neon(neon, Some(neon.detect_dotprod()?)))),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().map(|neon| Detected::Neon(neon, None)),
            Some(Detected::Portable(Portable)),
        ];
        detected.into_iter().flatten().map(Self).collect()
    }

    /// Whether int8 products are quicker on quads of bytes than on pairs of int16.
    pub(super) fn has_byte_dot(self) -> bool {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Detected::Avx512Vnni(_) => true,
            #[cfg(target_arch = "x86_64")]
            Detected::Avx512(_) => false,
            #[cfg(target_arch = "x86_64")]
            Detected::Avx2(_, vnni) => vnni.is_some(),
            #[cfg(target_arch = "aarch64")]
            Detected::NeonI8mm(..) => true,
            #[cfg(target_arch = "aarch64")]
            Detected::Neon(_, dotprod) => dotprod.is_some(),
            Detected::Portable(_) => true,
        }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.0 {
            #[cfg(target_arch = "x86_64")]
            Detected::Avx512Vnni(_) => "avx512-vnni",
            #[cfg(target_arch = "x86_64")]
            Detected::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Detected::Avx2(_, Some(_)) => "avx-vnni",
            #[cfg(target_arch = "x86_64")]
            Detected::Avx2(_, None) => "avx2",
            #[cfg(target_arch = "aarch64")]
            Detected::NeonI8mm(..) => "neon-i8mm",
            #[cfg(target_arch = "aarch64")]
            Detected::Neon(_, Some(_)) => "neon-dotprod",
            #[cfg(target_arch = "aarch64")]
            Detected::Neon(_, None) => "neon",
            Detected::Portable(_) => "portable",
        })
    }
}

impl FromStr for Isa {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let available = Self::available();
        available.iter().copied().find(|isa| isa.to_string() == name).ok_or_else(|| {
            let names: Vec<String> = available.iter().map(Self::to_string).collect();
            format!("this processor has no instruction set `{name}`; it has {}", names.join(", "))
        })
    }
}

/// Compiles an expression once for each instruction set, and runs the one for `$isa`.
macro_rules! with_simd {
    (@enable $simd:ident, $body:expr) => {
        $crate::cpu::simd::Simd::enable($simd, #[inline(always)] || $body)
    };
    ($isa:expr, |$simd:ident| $body:expr) => {
        match $isa.0 {
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Detected::Avx512Vnni($simd) => with_simd!(@enable $simd, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Detected::Avx512($simd) => with_simd!(@enable $simd, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Detected::Avx2($simd, _) => with_simd!(@enable $simd, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::cpu::simd::Detected::NeonI8mm($simd, _) | $crate::cpu::simd::Detected::Neon($simd, _) => {
                with_simd!(@enable $simd, $body)
            }
            $crate::cpu::simd::Detected::Portable($simd) => with_simd!(@enable $simd, $body),
        }
    };
    ($isa:expr, $body:expr) => {
        with_simd!($isa, |simd| $body)
    };
}
pub(super) use with_simd;
