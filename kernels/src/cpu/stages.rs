//! The decode stages that work on one row, in the narrowest integers that hold their values.
//! Each is inlined into code for one instruction set, where the compiler vectorises it.

use super::simd::Simd;
#[cfg(target_arch = "x86_64")]
use super::stages_avx2;
use crate::decode::{Norm, Scale};
use crate::fixed::{
    BLOCK, FINE_BITS, PLAIN_BITS, RESIDUAL_MAX, ROTATED_BITS, ROTATED_L1_BITS, ROTATION, bit_length, block_multiplier,
    reciprocal, round_shift, saturate, shift_either_way, to_byte,
};
use crate::tables::Table;

/// `round_shift` for `|x| <= 2^30` and a shift in `0..=30`.
#[inline(always)]
pub(super) fn round_shift_32(x: i32, shift: i32) -> i32 {
    x.wrapping_add((1i32.wrapping_shl(shift as u32)) >> 1).wrapping_shr(shift as u32)
}

#[inline(always)]
pub(super) fn widening_mul(a: i32, b: i32) -> i64 {
    i64::from(a).wrapping_mul(b.into())
}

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

/// Packs to 24 bits, and returns the bit length of `x`. OR has the same as the maximum, and is cheaper.
#[inline(always)]
fn pack_wide(x: &[i64], packed: &mut [i32]) -> i32 {
    let bits = bit_length(x.iter().fold(0, |bits, value| bits | value.unsigned_abs()));
    for (packed, &value) in packed.iter_mut().zip(x) {
        *packed = round_shift(value, bits - 24) as i32;
    }
    bits
}

#[inline(always)]
pub(super) fn magnitude_bits(x: &[i32]) -> i32 {
    bit_length(x.iter().fold(0, |bits, value| bits | value.unsigned_abs()).into())
}

/// `round_shift` for any `x` and a shift in `0..=31`. Adding half first could overflow, so the rounding bit comes after.
#[inline(always)]
fn round_shift_any(x: i32, shift: i32) -> i32 {
    let round_bit = (shift - 1).max(0) as u32;
    x.wrapping_shr(shift as u32).wrapping_add(x.wrapping_shr(round_bit) & i32::from(shift > 0))
}

/// Packs a head to `bits` bits, with a fine plane if `packed` has room for one, and returns its exponent.
#[inline(always)]
pub(super) fn pack_head(head: &[i32], bits: i32, packed: &mut [i16]) -> i32 {
    let (coarse, fine) = packed.split_at_mut(head.len());
    if fine.is_empty() {
        let shift = (magnitude_bits(head) - bits).max(0);
        for (coarse, &value) in coarse.iter_mut().zip(head) {
            *coarse = round_shift_any(value, shift) as i16;
        }
        return shift;
    }
    let shift = (magnitude_bits(head) - bits - FINE_BITS).max(0);
    for ((coarse, fine), &value) in coarse.iter_mut().zip(fine).zip(head) {
        let whole = round_shift_any(value, shift);
        let high = round_shift_32(whole, FINE_BITS);
        *coarse = high as i16;
        *fine = whole.wrapping_sub(high << FINE_BITS) as i16;
    }
    shift + FINE_BITS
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
pub(super) fn embed(simd: impl Simd, weights: &mut [i32], is_rotated: bool, scale: Scale, residual: &mut [i64]) {
    if is_rotated {
        hadamard(simd, weights);
    }
    for (residual, &weight) in residual.iter_mut().zip(&*weights) {
        let scaled = shift_either_way(widening_mul(weight, scale.multiplier), scale.shift - 24);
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

#[inline(always)]
pub(super) fn add_biases(head: &mut [i32], biases: &[i32]) {
    for (value, &bias) in head.iter_mut().zip(biases) {
        *value = value.saturating_add(bias).max(-i32::MAX);
    }
}

/// Adds the norm of a block's output to the residual, and returns the output's bit length.
#[inline(always)]
pub(super) fn add_norm(output: &[i64], norm: &Norm, scratch: &mut [i32], residual: &mut [i64]) -> i32 {
    let bits = pack_wide(output, scratch);
    let inverse = inverse_length(scratch, (bits - 24).max(0), norm);
    for ((residual, &value), &gain) in residual.iter_mut().zip(&*scratch).zip(&norm.gain) {
        let addend = round_shift(unit_times_gain(value, inverse, gain), 23 - 24 - norm.exponent);
        *residual = residual.wrapping_add(addend).clamp(-RESIDUAL_MAX, RESIDUAL_MAX);
    }
    bits
}

/// Where one row's activation goes.
pub(super) struct ActivationRow<'a> {
    pub(super) rotates: bool,
    pub(super) bytes: &'a mut [i8],
    pub(super) widened: &'a mut [i16],
    pub(super) multipliers: &'a mut [i32],
    pub(super) exponent: &'a mut i32,
}

/// Writes the activation, and returns the bit length of `residual`. `scratch` is as long as the row.
#[inline(always)]
pub(super) fn rms_norm(
    simd: impl Simd,
    residual: &[i64],
    norm: &Norm,
    scratch: &mut [i32],
    out: ActivationRow<'_>,
) -> i32 {
    let bits = pack_wide(residual, scratch);
    let inverse = inverse_length(scratch, (bits - 24).max(0), norm);
    for (value, &gain) in scratch.iter_mut().zip(&norm.gain) {
        *value = round_shift(unit_times_gain(*value, inverse, gain), 23) as i32;
    }
    let repack_shift = (magnitude_bits(scratch) - 24).max(0);
    if repack_shift > 0 {
        for value in scratch.iter_mut() {
            *value = round_shift_32(*value, repack_shift);
        }
    }
    quantize_packed(simd, scratch, norm.exponent + repack_shift, out);
    bits
}

/// Writes the activation of `wide * 2^exponent`, and returns the bit length of `wide`.
#[inline(always)]
pub(super) fn quantize(
    simd: impl Simd,
    wide: &[i64],
    exponent: i32,
    scratch: &mut [i32],
    out: ActivationRow<'_>,
) -> i32 {
    let bits = pack_wide(wide, scratch);
    quantize_packed(simd, scratch, exponent + (bits - 24).max(0), out);
    bits
}

#[inline(always)]
fn quantize_packed(simd: impl Simd, packed: &mut [i32], exponent: i32, out: ActivationRow<'_>) {
    let shift = if out.rotates {
        hadamard(simd, packed);
        let l1_norm = packed.iter().fold(0u64, |sum, value| sum.wrapping_add(value.unsigned_abs().into()));
        (magnitude_bits(packed) - ROTATED_BITS).max(bit_length(l1_norm) - ROTATED_L1_BITS).max(0)
    } else {
        (magnitude_bits(packed) - PLAIN_BITS).max(0)
    };
    *out.exponent = exponent + shift;
    let outputs = out.bytes.as_chunks_mut::<BLOCK>().0.iter_mut().zip(out.widened.as_chunks_mut::<BLOCK>().0);
    for ((block, multiplier), (bytes, widened)) in
        packed.as_chunks_mut::<BLOCK>().0.iter_mut().zip(out.multipliers).zip(outputs)
    {
        let mut largest = 0;
        for value in block.iter_mut() {
            *value = round_shift_32(*value, shift);
            largest = value.unsigned_abs().max(largest);
        }
        let (step, reciprocal_q24) = block_multiplier(largest);
        *multiplier = step;
        for (byte, &value) in bytes.iter_mut().zip(&*block) {
            *byte = to_byte(value, reciprocal_q24);
        }
        if out.rotates {
            for (widened, &byte) in widened.iter_mut().zip(&*bytes) {
                *widened = i16::from(byte).wrapping_mul(step as i16);
            }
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
