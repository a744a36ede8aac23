//! The decode step of arithmetic 1, which is kept to replay its receipts. No bit of it may change.
//!
//! It differs from version 2 in these ways. An activation is int16, without blocks. A score is Q16. A key has its
//! unturned bias subtracted, and no fine plane. Nothing is shifted to the left, and what saturates does so silently.

use bytemuck::cast_slice;

use super::attention::{PackedHead, dot, weighted_mean};
use super::cache::SlotCache;
use super::stages::{add_biases, add_to_residual, gate_times_up, rms_norm, rope, staged_heads};
use crate::decode::{Epilogue, Op, Plan, Row, Scale};
use crate::fixed::{KEY_BITS, RESIDUAL_MAX, VALUE_BITS, bit_length, hadamard, pack, round_shift, saturate};
use crate::tables::tables;

/// `values * 2^exponent` is the rotated vector.
#[derive(Default)]
struct Activation {
    values: Vec<i16>,
    exponent: i32,
}

/// Returns the row's logits, if it wants them.
pub(super) fn run(plan: &Plan, weights: &[Vec<u32>], cache: &mut SlotCache, row: Row) -> Vec<i32> {
    let shape = plan.shape();
    let mut residual = Vec::new();
    let mut activation = Activation::default();
    let mut qkv = Vec::new();
    let mut queries = Vec::new();
    let mut wide = Vec::new();
    for &op in plan.ops() {
        match op {
            Op::Embed { linear } => {
                let token = row.token as usize;
                let weights = &cast_slice(&weights[linear])[token * shape.hidden..][..shape.hidden];
                residual = embed(weights, plan.linears()[linear].scales[token]);
            }
            Op::Norm { norm, .. } => {
                let norm = &plan.norms()[norm];
                activation = rotate(&rms_norm(&residual, norm), norm.exponent);
            }
            Op::Quantize { width, exponent, .. } => activation = rotate(&wide[..width], exponent),
            Op::Linear { linear: index, epilogue } => {
                let scales = &plan.linears()[index].scales;
                let outputs = |fraction_bits| linear(cast_slice(&weights[index]), scales, &activation, fraction_bits);
                let q16 = || outputs(16).into_iter().map(saturate).collect::<Vec<_>>();
                match epilogue {
                    Epilogue::Qkv { first } => qkv = [&qkv[..first], &q16()].concat(),
                    Epilogue::Logits => return q16(),
                    Epilogue::Glu => {
                        let sigmoid = &tables().sigmoid;
                        wide = q16().chunks_exact(2).map(|pair| gate_times_up(sigmoid, pair[0], pair[1])).collect();
                    }
                    Epilogue::Residual => add_to_residual(&mut residual, &outputs(24)),
                    Epilogue::Wide => unreachable!("a plan of version 1 has no norm after a block"),
                }
            }
            Op::AddNorm { .. } => unreachable!("a plan of version 1 has no norm after a block"),
            Op::Rope { layer } => {
                let attention = &plan.attentions()[layer];
                let heads = staged_heads(shape, &attention.head_stage, &qkv);
                let turned = |index: usize| rope(&heads[index], row.position, &attention.rope_steps);
                queries = (0..shape.heads).map(|index| PackedHead::new(&turned(index), shape.query_bits())).collect();
                for (index, cache) in (shape.heads..).zip(&mut cache.0[layer]) {
                    let key = turned(index);
                    let biases = attention.head_stage.biases(shape, index);
                    let key = biases.map(|biases| add_biases(&key, biases, -1)).unwrap_or(key);
                    let value = &heads[index + shape.kv_heads];
                    cache.truncate(row.position as usize);
                    cache.push((PackedHead::new(&key, KEY_BITS), PackedHead::new(value, VALUE_BITS)));
                }
            }
            Op::Attend { layer } => {
                let group = shape.heads / shape.kv_heads;
                let of_head = |(head, query): (usize, _)| attend(query, &cache.0[layer][head / group]);
                wide = queries.iter().enumerate().flat_map(of_head).collect();
            }
            Op::Select if row.wants_logits => {}
            Op::Select => break,
        }
    }
    Vec::new()
}

fn embed(row: &[i8], scale: Scale) -> Vec<i64> {
    let mut values: Vec<i64> = row.iter().map(|&weight| weight.into()).collect();
    hadamard(&mut values);
    let scaled = |value: i64| round_shift(value * i64::from(scale.multiplier), scale.shift - 24);
    values.into_iter().map(|value| scaled(value).clamp(-RESIDUAL_MAX, RESIDUAL_MAX)).collect()
}

fn rotate(x: &[i64], exponent: i32) -> Activation {
    let (mut rotated, first_shift) = pack(x, 24, 0);
    hadamard(&mut rotated);
    let l1_norm = rotated.iter().map(|value| value.unsigned_abs()).sum();
    let (values, second_shift) = pack(&rotated, 14, (bit_length(l1_norm) - 24).max(0));
    Activation {
        values: values.into_iter().map(|value| value as i16).collect(),
        exponent: exponent + first_shift + second_shift,
    }
}

fn linear(weights: &[i8], scales: &[Scale], input: &Activation, fraction_bits: i32) -> Vec<i64> {
    let output = |(row, scale): (&[i8], &Scale)| {
        // The sum cannot wrap; saying so lets builds with overflow checks vectorise it.
        let products = row.iter().zip(&input.values).map(|(&w, &a)| i32::from(w) * i32::from(a));
        let sum = products.fold(0, i32::wrapping_add);
        round_shift(i64::from(sum) * i64::from(scale.multiplier), scale.shift - input.exponent - fraction_bits)
    };
    weights.chunks_exact(input.values.len()).zip(scales).map(output).collect()
}

fn attend(query: &PackedHead, cache: &[(PackedHead, PackedHead)]) -> Vec<i64> {
    let power = |(key, _): &(PackedHead, PackedHead)| {
        let score = round_shift(dot(&query.values, &key.values) << 24, 40 - query.exponent - key.exponent);
        tables().exp2_parts(score.clamp(-(1 << 30), 1 << 30) as i32)
    };
    weighted_mean(&cache.iter().map(power).collect::<Vec<_>>(), cache)
}
