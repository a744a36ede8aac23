//! Fixed-point primitives of the decode step. `Qn` is an integer that stands for `value * 2^n`.

/// The residual stream is Q24, and saturates here.
pub const RESIDUAL_MAX: i64 = (1 << 47) - 1;
/// This many values of an activation share a multiplier.
pub const BLOCK: usize = 64;
/// A rotated activation is packed to this many bits before it becomes bytes.
pub const ROTATED_BITS: i32 = 14;
/// And its L1 norm to this many. Rounding to bytes at most doubles it, which keeps an int8 product within 32 bits.
pub const ROTATED_L1_BITS: i32 = 23;
/// An activation that is not rotated is packed to this many bits.
pub const PLAIN_BITS: i32 = 20;
/// A wide query or key has a second plane of this many more bits.
pub const FINE_BITS: i32 = 10;
/// Attention's scores are in base 2, with this many bits after the point.
pub const SCORE_FRACTION_BITS: i32 = 12;
/// A cached key is at most `2^KEY_BITS` in magnitude.
pub const KEY_BITS: i32 = 12;
/// A cached value is at most `2^VALUE_BITS` in magnitude.
pub const VALUE_BITS: i32 = 11;
/// An attention weight is below `2^WEIGHT_BITS`: two planes of 14 bits, each of which can be
/// multiplied by 64 cached values and summed in 32 bits.
pub const WEIGHT_BITS: i32 = 28;
/// The length of one Walsh-Hadamard rotation.
pub const ROTATION: usize = 64;

/// The number of bits that `x` needs.
#[inline(always)]
pub fn bit_length(x: u64) -> i32 {
    64 - x.leading_zeros() as i32
}

/// `x / 2^shift` with ties toward +infinity. The shift is clamped to `0..=62`.
#[inline(always)]
pub fn round_shift(x: i64, shift: i32) -> i64 {
    let shift = shift.clamp(0, 62);
    (x + ((1 << shift) >> 1)) >> shift
}

/// `x / 2^shift` for any shift. One to the left saturates at ±2^61.
#[inline(always)]
pub fn shift_either_way(x: i64, shift: i32) -> i64 {
    if shift >= 0 {
        return round_shift(x, shift);
    }
    let left = shift.unsigned_abs().min(61);
    let limit = 1 << (61 - left);
    x.clamp(-limit, limit) << left
}

/// The multiplier of a block of an activation, and its reciprocal in Q24, from the block's largest magnitude.
#[inline(always)]
pub fn block_multiplier(largest: u32) -> (i32, i32) {
    let multiplier = largest.div_ceil(127).max(1);
    (multiplier as i32, ((1 << 24) / multiplier) as i32)
}

/// A value of that block as a byte from -127 to 127.
#[inline(always)]
pub fn to_byte(value: i32, reciprocal_q24: i32) -> i8 {
    (value.wrapping_mul(reciprocal_q24).wrapping_add(1 << 23) >> 24) as i8
}

/// Clamps to ±(2^31 - 1), so that the result can be negated.
#[inline(always)]
pub fn saturate(x: i64) -> i32 {
    x.clamp(-i64::from(i32::MAX), i64::from(i32::MAX)) as i32
}

/// `(r, s)` with `1 / z ≈ r / 2^s` and `2^29 < r <= 2^30`, for `z > 0`.
#[inline(always)]
pub fn reciprocal(z: u64) -> (i64, i32) {
    let bits = bit_length(z);
    let top = if bits < 30 { z << (30 - bits) } else { z >> (bits - 30) };
    (((1 << 59) / top) as i64, bits + 29)
}

/// `(m, s)` with `x ≈ m * 2^s`, `|m| <= 2^bits` and the least such `s >= min_shift`.
pub fn pack(x: &[i64], bits: i32, min_shift: i32) -> (Vec<i64>, i32) {
    let largest = x.iter().map(|value| value.unsigned_abs()).max().unwrap_or(0);
    let shift = (bit_length(largest) - bits).max(min_shift);
    (x.iter().map(|&value| round_shift(value, shift)).collect(), shift)
}

/// The unnormalised Walsh-Hadamard transform of each run of [`ROTATION`] values. Twice is times 64.
pub fn hadamard(x: &mut [i64]) {
    for run in x.as_chunks_mut::<ROTATION>().0 {
        for half in [1, 2, 4, 8, 16, 32] {
            for pair in run.chunks_exact_mut(2 * half) {
                let (low, high) = pair.split_at_mut(half);
                for (a, b) in low.iter_mut().zip(high) {
                    (*a, *b) = (*a + *b, *a - *b);
                }
            }
        }
    }
}
