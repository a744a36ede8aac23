//! The stages of the decode step that work on one row alone.

use crate::decode::{Norm, Scale};
use crate::fixed::{ACTIVATION_BITS, RESIDUAL_MAX, bit_length, hadamard, pack, reciprocal, round_shift, saturate};
use crate::tables::tables;

/// The input of a linear map: `values * 2^exponent` is the rotated vector.
#[derive(Clone, Default)]
pub(super) struct Activation {
    values: Vec<i16>,
    exponent: i32,
}

/// A token's row of the embedding, rotated back, in Q24.
pub(super) fn embed(row: &[i8], scale: Scale) -> Vec<i64> {
    let mut values: Vec<i64> = row.iter().map(|&weight| weight.into()).collect();
    hadamard(&mut values);
    let scaled = |value: i64| round_shift(value * i64::from(scale.multiplier), scale.shift - 24);
    values.into_iter().map(|value| scaled(value).clamp(-RESIDUAL_MAX, RESIDUAL_MAX)).collect()
}

pub(super) fn rms_norm(residual: &[i64], norm: &Norm) -> Activation {
    let gained: Vec<i64> = unit_times_gain(residual, norm).into_iter().map(|value| round_shift(value, 23)).collect();
    rotate(&gained, norm.exponent)
}

/// RMSNorm of one head, from Q16 to Q16.
pub(super) fn head_norm(head: &[i32], norm: &Norm) -> Vec<i32> {
    let q24: Vec<i64> = head.iter().map(|&value| i64::from(value) << 8).collect();
    unit_times_gain(&q24, norm).into_iter().map(|value| saturate(round_shift(value, 23 - 16 - norm.exponent))).collect()
}

/// The norm of a Q24 vector, which stands for its integers times `2^(norm.exponent - 23)`.
fn unit_times_gain(x: &[i64], norm: &Norm) -> Vec<i64> {
    let (packed, shift) = pack(x, 24, 0);
    let squares = packed.iter().map(|&m| (m * m) as u64).sum::<u64>() + (norm.epsilon >> (2 * shift));
    let (inverse, inverse_shift) = reciprocal(squares.isqrt());
    let unit_q24 = packed.iter().map(|&m| round_shift(m * inverse, inverse_shift - 24));
    unit_q24.zip(&norm.gain).map(|(unit, &gain)| unit * i64::from(gain)).collect()
}

/// Adds the biases to a head, or with a `sign` of -1 subtracts them.
pub(super) fn add_biases(head: &[i32], biases: &[i32], sign: i64) -> Vec<i32> {
    head.iter().zip(biases).map(|(&value, &bias)| saturate(i64::from(value) + sign * i64::from(bias))).collect()
}

/// Rotates `x * 2^exponent` and packs it so that no partial sum of a linear map leaves 32 bits:
/// the L1 norm is at most 2^24 + K / 2, and a weight is at most 127.
pub(super) fn rotate(x: &[i64], exponent: i32) -> Activation {
    let (mut rotated, first_shift) = pack(x, 24, 0);
    hadamard(&mut rotated);
    let l1_norm = rotated.iter().map(|value| value.unsigned_abs()).sum();
    let (values, second_shift) = pack(&rotated, ACTIVATION_BITS, (bit_length(l1_norm) - 24).max(0));
    Activation {
        values: values.into_iter().map(|value| value as i16).collect(),
        exponent: exponent + first_shift + second_shift,
    }
}

/// Each row of `weights` times the activation, with `fraction_bits` bits after the point.
pub(super) fn linear(weights: &[i8], scales: &[Scale], input: &Activation, fraction_bits: i32) -> Vec<i64> {
    let output = |(row, scale): (&[i8], &Scale)| {
        // The sum cannot wrap; saying so lets builds with overflow checks vectorise it.
        let products = row.iter().zip(&input.values).map(|(&w, &a)| i32::from(w) * i32::from(a));
        let sum = products.fold(0, i32::wrapping_add);
        round_shift(i64::from(sum) * i64::from(scale.multiplier), scale.shift - input.exponent - fraction_bits)
    };
    weights.chunks_exact(input.values.len()).zip(scales).map(output).collect()
}

/// Turns one head in Q16. Channel i is paired with channel `i + head_dim / 2`.
pub(super) fn rope(head: &[i32], position: u32, steps: &[u32]) -> Vec<i32> {
    let half = steps.len();
    let mut turned = vec![0; 2 * half];
    for (i, step) in steps.iter().enumerate() {
        let (sin, cos) = tables().sin_cos(position.wrapping_mul(*step));
        let [a, b, sin, cos] = [head[i], head[i + half], sin, cos].map(i64::from);
        turned[i] = saturate(round_shift(a * cos - b * sin, 22));
        turned[i + half] = saturate(round_shift(b * cos + a * sin, 22));
    }
    turned
}

/// Q32 from two Q16 inputs. Their scales hold `log2(e)` and `ln 2`, so the sigmoid is in base 2.
pub(super) fn swiglu(gate: i32, up: i32) -> i64 {
    round_shift(i64::from(gate) * i64::from(tables().sigmoid(gate)), 22) * i64::from(up)
}
