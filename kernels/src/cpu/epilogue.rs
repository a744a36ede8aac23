//! Turns the sums of a linear map into its outputs. Like the other stages, this is inlined for one instruction set.

use super::simd::Simd;
use super::stages::{between, look_up, magnitude_bits, widening_mul};
#[cfg(target_arch = "x86_64")]
use super::stages_avx2;
use crate::decode::{OUT_OF_RANGE, Q16_LIMIT_BITS, Scale};
use crate::fixed::{RESIDUAL_MAX, round_shift, saturate, shift_either_way};
use crate::tables::Table;

const LOOKUP_RUN: usize = 128;

/// Some of the sums of a linear map.
#[derive(Clone, Copy)]
pub(super) enum Sums<'a> {
    /// Of int8 weights.
    Narrow(&'a [i32]),
    /// Of grouped weights, whose scales are powers of two.
    Wide(&'a [i64]),
}

/// Those sums, and what they stand for.
#[derive(Clone, Copy)]
pub(super) struct Outputs<'a> {
    pub(super) sums: Sums<'a>,
    pub(super) scales: &'a [Scale],
    /// The least of the scales' shifts, or less.
    pub(super) min_shift: i32,
    /// The activation's.
    pub(super) exponent: i32,
}

impl Outputs<'_> {
    #[inline(always)]
    fn skip(self, count: usize) -> Self {
        let sums = match self.sums {
            Sums::Narrow(sums) => Sums::Narrow(&sums[count..]),
            Sums::Wide(sums) => Sums::Wide(&sums[count..]),
        };
        Self { sums, scales: &self.scales[count..], ..self }
    }

    /// Calls `store` with each place of `out` and its output, which has `fraction_bits` bits after the point.
    #[inline(always)]
    fn store_each<T>(self, fraction_bits: i32, out: &mut [T], store: impl Fn(&mut T, i64)) {
        let exponent = self.exponent + fraction_bits;
        let places = out.iter_mut().zip(self.scales);
        match self.sums {
            Sums::Narrow(sums) if exponent <= self.min_shift => {
                for ((out, scale), &sum) in places.zip(sums) {
                    store(out, round_shift(widening_mul(sum, scale.multiplier), scale.shift.wrapping_sub(exponent)));
                }
            }
            Sums::Wide(sums) if exponent <= self.min_shift => {
                for ((out, scale), &sum) in places.zip(sums) {
                    store(out, round_shift(sum, scale.shift.wrapping_sub(exponent)));
                }
            }
            _ => {
                for (index, (out, _)) in places.enumerate() {
                    store(out, self.shifted_either_way(index, exponent));
                }
            }
        }
    }

    #[cold]
    fn shifted_either_way(self, index: usize, exponent: i32) -> i64 {
        let scale = self.scales[index];
        let product = match self.sums {
            Sums::Narrow(sums) => widening_mul(sums[index], scale.multiplier),
            Sums::Wide(sums) => sums[index],
        };
        shift_either_way(product, scale.shift - exponent)
    }

    /// The sums, if the stages that are written by hand for AVX2 can take `len` of them.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn for_avx2<S: Simd>(&self, fraction_bits: i32, len: usize) -> Option<&[[i32; stages_avx2::RUN]]> {
        let Sums::Narrow(sums) = self.sums else { return None };
        let fits =
            S::IS_AVX2 && len.is_multiple_of(stages_avx2::RUN) && self.exponent + fraction_bits <= self.min_shift;
        fits.then_some(sums.as_chunks().0)
    }

    #[inline(always)]
    pub(super) fn store_q16<S: Simd>(self, _simd: S, out: &mut [i32]) {
        #[cfg(target_arch = "x86_64")]
        if let Some(sums) = self.for_avx2::<S>(16, out.len()) {
            for ((out, sums), scales) in out.as_chunks_mut().0.iter_mut().zip(sums).zip(self.scales.as_chunks().0) {
                // SAFETY: `_simd` proves AVX2.
                unsafe { stages_avx2::store_saturated(sums, scales, self.exponent + 16, out) };
            }
            return;
        }
        self.store_each(16, out, |out, value| *out = saturate(value));
    }

    #[inline(always)]
    pub(super) fn add_to_residual<S: Simd>(self, _simd: S, residual: &mut [i64]) {
        #[cfg(target_arch = "x86_64")]
        if let Some(sums) = self.for_avx2::<S>(24, residual.len()) {
            for ((out, sums), scales) in residual.as_chunks_mut().0.iter_mut().zip(sums).zip(self.scales.as_chunks().0)
            {
                // SAFETY: `_simd` proves AVX2.
                unsafe { stages_avx2::add_to_residual(sums, scales, self.exponent + 24, out) };
            }
            return;
        }
        self.store_each(24, residual, |out, value| *out = out.wrapping_add(value).clamp(-RESIDUAL_MAX, RESIDUAL_MAX));
    }

    #[inline(always)]
    pub(super) fn glu(self, simd: impl Simd, table: &Table, wide: &mut [i64]) {
        let mut outputs = [[0; 2]; LOOKUP_RUN];
        let mut ends = [[0; 2]; LOOKUP_RUN];
        let magnitude = |gate: i32| gate.unsigned_abs().min((1 << 21) - 1);
        for (run, wide) in wide.chunks_mut(LOOKUP_RUN).enumerate() {
            let outputs = &mut outputs[..wide.len()];
            self.skip(2 * LOOKUP_RUN * run).store_q16(simd, outputs.as_flattened_mut());
            look_up(table, outputs.iter().map(|&[gate, _]| magnitude(gate) >> 11), &mut ends);
            for ((wide, &[gate, up]), &ends) in wide.iter_mut().zip(&*outputs).zip(&ends) {
                let of_magnitude = between(ends, magnitude(gate), 11);
                let share = if gate < 0 { (1i32 << 22).wrapping_sub(of_magnitude) } else { of_magnitude };
                *wide = widening_mul(round_shift(widening_mul(gate, share), 22) as i32, up);
            }
            if magnitude_bits(outputs.as_flattened()) > Q16_LIMIT_BITS {
                let out_of_range =
                    wide.iter_mut().zip(&*outputs).filter(|(_, pair)| magnitude_bits(*pair) > Q16_LIMIT_BITS);
                out_of_range.for_each(|(wide, _)| *wide = OUT_OF_RANGE);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::simd::{Isa, with_simd};
    use crate::random::random64;

    #[test]
    fn every_instruction_set_rescales_extreme_sums_at_every_shift_as_defined() {
        let sums = [i32::MIN, i32::MAX, -1, 1, 0, -3, 1 << 20, random64(1, 0) as i32];
        let start = [RESIDUAL_MAX, -RESIDUAL_MAX, 0, -1, 5, RESIDUAL_MAX, 1 << 40, -7];
        let cases = (-256..=256).flat_map(|shift| [0, 1, 1 << 30, i32::MAX].map(|multiplier| (shift, multiplier)));
        for (shift, multiplier) in cases {
            let scales: [_; 8] = std::array::from_fn(|i| Scale { multiplier, shift: shift + i as i32 % 2 });
            let outputs = Outputs { sums: Sums::Narrow(&sums), scales: &scales, min_shift: shift, exponent: -9 };
            let exact =
                |i: usize, bits| shift_either_way(widening_mul(sums[i], multiplier), scales[i].shift + 9 - bits);
            for isa in Isa::available() {
                let mut q16 = [0; 8];
                let mut residual = start;
                with_simd!(isa, |simd| outputs.store_q16(simd, &mut q16));
                with_simd!(isa, |simd| outputs.add_to_residual(simd, &mut residual));
                let added = std::array::from_fn(|i| (start[i] + exact(i, 24)).clamp(-RESIDUAL_MAX, RESIDUAL_MAX));
                assert_eq!((q16, residual), (std::array::from_fn(|i| saturate(exact(i, 16))), added), "{isa} {shift}");
            }
        }
    }
}
