//! The decode stages that work on one row, in the narrowest integers that hold their values.
//! Each is inlined into code for one instruction set, where the compiler vectorises it.

use super::simd::Simd;
#[cfg(target_arch = "x86_64")]
use super::stages_avx2;
use crate::decode::{Norm, Scale};
use crate::fixed::{ACTIVATION_BITS, RESIDUAL_MAX, ROTATION, bit_length, reciprocal, round_shift, saturate};
use crate::tables::{Table, Tables};

/// `round_shift` for `|x| <= 2^30` and a shift in `0..=30`.
#[inline(always)]
pub(super) fn round_shift_32(x: i32, shift: i32) -> i32 {
    x.wrapping_add((1i32.wrapping_shl(shift as u32)) >> 1).wrapping_shr(shift as u32)
}

#[inline(always)]
fn widening_mul(a: i32, b: i32) -> i64 {
    i64::from(a).wrapping_mul(b.into())
}

const LOOKUP_RUN: usize = 128;

/// Fetches both ends of a table's intervals. In a loop of its own, it lets the loops around it vectorise.
/// Inlined, it would become gather instructions, which some processors' microcode makes slower than plain loads.
#[inline(never)]
pub(super) fn look_up(table: &Table, indices: impl Iterator<Item = u32>, ends: &mut [[i32; 2]]) {
    for (ends, index) in ends.iter_mut().zip(indices) {
        ends.copy_from_slice(&table[index as usize & 1023..][..2]);
    }
}

/// Interpolates by the low bits of `x`.
#[inline(always)]
pub(super) fn between([low, high]: [i32; 2], x: u32, low_bits: u32) -> i32 {
    low.wrapping_add(high.wrapping_sub(low).wrapping_mul((x & ((1 << low_bits) - 1)) as i32) >> low_bits)
}

/// Packs to 24 bits and returns the shift. OR has the same bit length as the maximum, and is cheaper.
#[inline(always)]
fn pack_wide(x: &[i64], packed: &mut [i32]) -> i32 {
    let shift = (bit_length(x.iter().fold(0, |bits, value| bits | value.unsigned_abs())) - 24).max(0);
    for (packed, &value) in packed.iter_mut().zip(x) {
        *packed = round_shift(value, shift) as i32;
    }
    shift
}

/// Packs to `bits` bits with a shift of at least `min_shift`, and returns the shift.
#[inline(always)]
pub(super) fn pack_narrow(x: &[i32], bits: i32, min_shift: i32, packed: &mut [i16]) -> i32 {
    let magnitudes = x.iter().fold(0, |bits, value| bits | value.unsigned_abs());
    let shift = (bit_length(magnitudes.into()) - bits).max(min_shift);
    // Adding half first could overflow, so the rounding bit is added after the shift.
    let round_bit = (shift - 1).max(0) as u32;
    let round_mask = i32::from(shift > 0);
    for (packed, &value) in packed.iter_mut().zip(x) {
        *packed = value.wrapping_shr(shift as u32).wrapping_add(value.wrapping_shr(round_bit) & round_mask) as i16;
    }
    shift
}

/// Six passes of one fixed butterfly give the Walsh-Hadamard transform in natural order.
#[inline(always)]
fn hadamard<S: Simd>(_simd: S, x: &mut [i32]) {
    #[cfg(target_arch = "x86_64")]
    if S::IS_AVX2 {
        for run in x.as_chunks_mut().0 {
            // SAFETY: `_simd` proves AVX2.
            unsafe { stages_avx2::hadamard(run) };
        }
        return;
    }
    #[inline(always)]
    fn pass(from: &[i32; ROTATION], to: &mut [i32; ROTATION]) {
        for i in 0..ROTATION / 2 {
            to[i] = from[2 * i].wrapping_add(from[2 * i + 1]);
            to[i + ROTATION / 2] = from[2 * i].wrapping_sub(from[2 * i + 1]);
        }
    }
    let mut other = [0; ROTATION];
    for run in x.as_chunks_mut().0 {
        for _ in 0..3 {
            pass(run, &mut other);
            pass(&other, run);
        }
    }
}

#[inline(always)]
pub(super) fn embed(simd: impl Simd, weights: impl Iterator<Item = i8>, scale: Scale, residual: &mut [i64]) {
    let mut values: Vec<i32> = weights.map(i32::from).collect();
    hadamard(simd, &mut values);
    for (residual, value) in residual.iter_mut().zip(values) {
        let scaled = round_shift(widening_mul(value, scale.multiplier), scale.shift - 24);
        *residual = scaled.clamp(-RESIDUAL_MAX, RESIDUAL_MAX);
    }
}

/// The reciprocal of the length of a Q24 vector that was packed by `shift`.
#[inline(always)]
fn inverse_length(packed: &[i32], shift: i32, norm: &Norm) -> (i64, i32) {
    let squares = packed.iter().fold(0u64, |sum, &m| sum.wrapping_add(widening_mul(m, m) as u64));
    reciprocal((squares + (norm.epsilon >> (2 * shift))).isqrt())
}

#[inline(always)]
fn unit_times_gain(packed: i32, (inverse, inverse_shift): (i64, i32), gain: i32) -> i64 {
    widening_mul(round_shift(widening_mul(packed, inverse as i32), inverse_shift - 24) as i32, gain)
}

#[inline(always)]
pub(super) fn head_norm(head: &mut [i32], norm: &Norm) {
    let magnitudes = head.iter().fold(0, |bits, value| bits | value.unsigned_abs());
    let shift = (bit_length(u64::from(magnitudes) << 8) - 24).max(0);
    for value in head.iter_mut() {
        *value = round_shift(i64::from(*value) << 8, shift) as i32;
    }
    let inverse = inverse_length(head, shift, norm);
    for (value, &gain) in head.iter_mut().zip(&norm.gain) {
        *value = saturate(round_shift(unit_times_gain(*value, inverse, gain), 23 - 16 - norm.exponent));
    }
}

/// Replaces each value of a head by `combine(value, bias)`, which saturates.
#[inline(always)]
pub(super) fn apply_biases(head: &mut [i32], biases: &[i32], combine: impl Fn(i32, i32) -> i32) {
    for (value, &bias) in head.iter_mut().zip(biases) {
        *value = combine(*value, bias).max(-i32::MAX);
    }
}

/// Writes the activation and returns its exponent. `scratch` is as long as the row.
#[inline(always)]
pub(super) fn rms_norm(
    simd: impl Simd,
    residual: &[i64],
    norm: &Norm,
    scratch: &mut [i32],
    activation: &mut [i16],
) -> i32 {
    let shift = pack_wide(residual, scratch);
    let inverse = inverse_length(scratch, shift, norm);
    let mut magnitudes = 0;
    for (value, &gain) in scratch.iter_mut().zip(&norm.gain) {
        *value = round_shift(unit_times_gain(*value, inverse, gain), 23) as i32;
        magnitudes |= value.unsigned_abs();
    }
    let repack_shift = (bit_length(magnitudes.into()) - 24).max(0);
    if repack_shift > 0 {
        for value in scratch.iter_mut() {
            *value = round_shift_32(*value, repack_shift);
        }
    }
    norm.exponent + repack_shift + rotate_packed(simd, scratch, activation)
}

/// Writes the activation and returns what to add to the exponent of `wide`.
#[inline(always)]
pub(super) fn rotate(simd: impl Simd, wide: &[i64], scratch: &mut [i32], activation: &mut [i16]) -> i32 {
    pack_wide(wide, scratch) + rotate_packed(simd, scratch, activation)
}

#[inline(always)]
fn rotate_packed(simd: impl Simd, packed: &mut [i32], activation: &mut [i16]) -> i32 {
    hadamard(simd, packed);
    let l1_norm = packed.iter().fold(0u64, |sum, value| sum.wrapping_add(value.unsigned_abs().into()));
    pack_narrow(packed, ACTIVATION_BITS, (bit_length(l1_norm) - 24).max(0), activation)
}

/// A linear map's sum at its row's scale. `exponent` is the activation's plus the output's fraction bits.
#[inline(always)]
fn rescale(sum: i32, scale: Scale, exponent: i32) -> i64 {
    round_shift(widening_mul(sum, scale.multiplier), scale.shift.wrapping_sub(exponent))
}

#[inline(always)]
pub(super) fn store_q16<S: Simd>(_simd: S, sums: &[i32], scales: &[Scale], exponent: i32, out: &mut [i32]) {
    #[cfg(target_arch = "x86_64")]
    if S::IS_AVX2 && sums.len().is_multiple_of(stages_avx2::RUN) {
        for ((out, sums), scales) in out.as_chunks_mut().0.iter_mut().zip(sums.as_chunks().0).zip(scales.as_chunks().0)
        {
            // SAFETY: `_simd` proves AVX2.
            unsafe { stages_avx2::store_saturated(sums, scales, exponent + 16, out) };
        }
        return;
    }
    for ((out, &sum), &scale) in out.iter_mut().zip(sums).zip(scales) {
        *out = saturate(rescale(sum, scale, exponent + 16));
    }
}

#[inline(always)]
pub(super) fn add_to_residual<S: Simd>(_simd: S, sums: &[i32], scales: &[Scale], exponent: i32, residual: &mut [i64]) {
    #[cfg(target_arch = "x86_64")]
    if S::IS_AVX2 && sums.len().is_multiple_of(stages_avx2::RUN) {
        for ((out, sums), scales) in
            residual.as_chunks_mut().0.iter_mut().zip(sums.as_chunks().0).zip(scales.as_chunks().0)
        {
            // SAFETY: `_simd` proves AVX2.
            unsafe { stages_avx2::add_to_residual(sums, scales, exponent + 24, out) };
        }
        return;
    }
    for ((residual, &sum), &scale) in residual.iter_mut().zip(sums).zip(scales) {
        *residual = residual.wrapping_add(rescale(sum, scale, exponent + 24)).clamp(-RESIDUAL_MAX, RESIDUAL_MAX);
    }
}

#[inline(always)]
pub(super) fn swiglu(
    simd: impl Simd,
    tables: &Tables,
    sums: &[i32],
    scales: &[Scale],
    exponent: i32,
    wide: &mut [i64],
) {
    let mut outputs = [[0; 2]; LOOKUP_RUN];
    let mut ends = [[0; 2]; LOOKUP_RUN];
    let magnitude = |gate: i32| gate.unsigned_abs().min((1 << 21) - 1);
    for ((sums, scales), wide) in
        sums.chunks(2 * LOOKUP_RUN).zip(scales.chunks(2 * LOOKUP_RUN)).zip(wide.chunks_mut(LOOKUP_RUN))
    {
        store_q16(simd, sums, scales, exponent, outputs.as_flattened_mut());
        look_up(&tables.sigmoid, outputs[..wide.len()].iter().map(|&[gate, _]| magnitude(gate) >> 11), &mut ends);
        for ((wide, &[gate, up]), &ends) in wide.iter_mut().zip(&outputs).zip(&ends) {
            let of_magnitude = between(ends, magnitude(gate), 11);
            let sigmoid = if gate < 0 { (1i32 << 22).wrapping_sub(of_magnitude) } else { of_magnitude };
            *wide = widening_mul(round_shift(widening_mul(gate, sigmoid), 22) as i32, up);
        }
    }
}

/// Turns a head in place, given the sines and then the cosines of its position.
#[inline(always)]
pub(super) fn rope(head: &mut [i32], sines_cosines: &[i32]) {
    let (sines, cosines) = sines_cosines.split_at(head.len() / 2);
    let (low, high) = head.split_at_mut(sines.len());
    for ((a, b), (&sin, &cos)) in low.iter_mut().zip(high).zip(sines.iter().zip(cosines)) {
        (*a, *b) = (
            saturate(round_shift(widening_mul(*a, cos).wrapping_sub(widening_mul(*b, sin)), 22)),
            saturate(round_shift(widening_mul(*b, cos).wrapping_add(widening_mul(*a, sin)), 22)),
        );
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
            let exact = |i: usize, bits| round_shift(widening_mul(sums[i], multiplier), scales[i].shift + 9 - bits);
            for isa in Isa::available() {
                let mut q16 = [0; 8];
                let mut residual = start;
                with_simd!(isa, |simd| store_q16(simd, &sums, &scales, -9, &mut q16));
                with_simd!(isa, |simd| add_to_residual(simd, &sums, &scales, -9, &mut residual));
                let added = std::array::from_fn(|i| (start[i] + exact(i, 24)).clamp(-RESIDUAL_MAX, RESIDUAL_MAX));
                assert_eq!((q16, residual), (std::array::from_fn(|i| saturate(exact(i, 16))), added), "{isa} {shift}");
            }
        }
    }
}
