//! The stages of the decode step that work on one row alone.

use bytemuck::cast_slice;

use crate::decode::{HeadStage, Linear, Norm, OUT_OF_RANGE, Planes, Q16_LIMIT_BITS, Scale, Shape, WeightFormat};
use crate::fixed::{
    BLOCK, PLAIN_BITS, RESIDUAL_MAX, ROTATED_BITS, ROTATED_L1_BITS, bit_length, block_multiplier, hadamard, pack,
    reciprocal, round_shift, saturate, shift_either_way, to_byte,
};
use crate::tables::{Table, gate_share, tables};

/// The input of a linear map. A value is its byte, times its block's multiplier, times `2^exponent`.
#[derive(Clone, Default)]
pub(super) struct Activation {
    bytes: Vec<i8>,
    multipliers: Vec<i32>,
    exponent: i32,
}

/// A token's row of the embedding, in Q24.
pub(super) fn embed(matrix: &Linear, words: &[u32], token: u32) -> Vec<i64> {
    let row = &words[token as usize * matrix.row_words()..][..matrix.row_words()];
    let mut values: Vec<i64> = matrix.format.unpack_weights(row, matrix.inputs).into_iter().map(i64::from).collect();
    if matrix.format.is_rotated() {
        hadamard(&mut values);
    }
    let scale = matrix.scales[token as usize];
    values.into_iter().map(|value| rescale(value, scale, 24).clamp(-RESIDUAL_MAX, RESIDUAL_MAX)).collect()
}

fn rescale(sum: i64, scale: Scale, exponent: i32) -> i64 {
    shift_either_way(sum * i64::from(scale.multiplier), scale.shift - exponent)
}

pub(super) fn add_to_residual(residual: &mut [i64], addends: &[i64]) {
    for (residual, addend) in residual.iter_mut().zip(addends) {
        *residual = (*residual + addend).clamp(-RESIDUAL_MAX, RESIDUAL_MAX);
    }
}

/// The result stands for its integers times `2^norm.exponent`.
pub(super) fn rms_norm(residual: &[i64], norm: &Norm) -> Vec<i64> {
    unit_times_gain(residual, norm).into_iter().map(|value| round_shift(value, 23)).collect()
}

/// RMSNorm of a block's output, from Q24 to Q24.
pub(super) fn output_norm(output: &[i64], norm: &Norm) -> Vec<i64> {
    unit_times_gain(output, norm).into_iter().map(|value| round_shift(value, 23 - 24 - norm.exponent)).collect()
}

/// Each head of `qkv`, after its biases or its norm.
pub(super) fn staged_heads(shape: &Shape, stage: &HeadStage, qkv: &[i32]) -> Vec<Vec<i32>> {
    let staged = |(index, head): (usize, &[i32])| {
        let head = stage.biases(shape, index).map_or(head.to_vec(), |biases| add_biases(head, biases, 1));
        stage.norm(shape, index).map(|norm| head_norm(&head, norm)).unwrap_or(head)
    };
    qkv.chunks_exact(shape.head_dim).enumerate().map(staged).collect()
}

/// RMSNorm of one head, from Q16 to Q16.
fn head_norm(head: &[i32], norm: &Norm) -> Vec<i32> {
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

/// Makes `x * 2^exponent` bytes. With their multipliers, those of a rotated vector have an L1 norm of at most
/// 2^24 + K, and an int8 weight is at most 127, so no partial sum of their product leaves 32 bits.
pub(super) fn quantize(x: &[i64], exponent: i32, rotates: bool) -> Activation {
    let (mut values, first_shift) = pack(x, 24, 0);
    let (packed, second_shift) = if rotates {
        hadamard(&mut values);
        let l1_norm = values.iter().map(|value| value.unsigned_abs()).sum();
        pack(&values, ROTATED_BITS, (bit_length(l1_norm) - ROTATED_L1_BITS).max(0))
    } else {
        pack(&values, PLAIN_BITS, 0)
    };
    let mut activation = Activation { exponent: exponent + first_shift + second_shift, ..Activation::default() };
    for block in packed.as_chunks::<BLOCK>().0 {
        let largest = block.iter().fold(0, |largest, value| value.unsigned_abs().max(largest));
        let (multiplier, reciprocal_q24) = block_multiplier(largest as u32);
        activation.bytes.extend(block.map(|value| to_byte(value as i32, reciprocal_q24)));
        activation.multipliers.push(multiplier);
    }
    activation
}

/// Each row of the matrix times the activation, with `fraction_bits` bits after the point. The sum is exact.
pub(super) fn linear(matrix: &Linear, words: &[u32], input: &Activation, fraction_bits: i32) -> Vec<i64> {
    let format = matrix.format;
    let group_len = if format == WeightFormat::Int8 { BLOCK } else { format.group_len() };
    let group_sums: Vec<i64> = input.bytes.chunks(group_len).map(|bytes| dot(&[1; BLOCK], bytes)).collect();
    let multipliers: Vec<i64> =
        (0..matrix.inputs).step_by(group_len).map(|first| input.multipliers[first / BLOCK].into()).collect();
    let mut values = vec![0; matrix.inputs];
    let output = |(row, &scale): (&[u32], &Scale)| {
        format.unpack_values(row, &mut values);
        let Planes { scales, offsets, .. } = format.planes(row, matrix.inputs);
        let [scales, offsets]: [&[i16]; 2] = [scales, offsets].map(cast_slice);
        let mut sum = 0;
        for (group, (values, bytes)) in values.chunks(group_len).zip(input.bytes.chunks(group_len)).enumerate() {
            let group_scale = scales.get(group).map_or(1, |&scale| i64::from(scale));
            let offset = offsets.get(group).map_or(0, |&offset| i64::from(offset));
            sum += (group_scale * dot(values, bytes) + offset * group_sums[group]) * multipliers[group];
        }
        rescale(sum, scale, input.exponent + fraction_bits)
    };
    words.chunks_exact(matrix.row_words()).zip(&matrix.scales).map(output).collect()
}

fn dot(values: &[i8], bytes: &[i8]) -> i64 {
    // The sum cannot wrap; saying so lets builds with overflow checks vectorise it.
    values.iter().zip(bytes).map(|(&value, &byte)| i32::from(value) * i32::from(byte)).fold(0, i32::wrapping_add).into()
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

/// [`gate_times_up`], or the mark that one of the two is out of range.
pub(super) fn glu(table: &Table, gate: i32, up: i32) -> i64 {
    if gate.abs().max(up.abs()) >= 1 << Q16_LIMIT_BITS { OUT_OF_RANGE } else { gate_times_up(table, gate, up) }
}

/// Q32 from two Q16 inputs. Their scales hold `log2(e)` and `ln 2`, so the table's argument is in base 2.
pub(super) fn gate_times_up(table: &Table, gate: i32, up: i32) -> i64 {
    round_shift(i64::from(gate) * i64::from(gate_share(table, gate)), 22) * i64::from(up)
}
