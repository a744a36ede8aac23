//! Attention for one head. Every reduction is an integer sum or maximum, so order cannot matter.

use crate::fixed::{WEIGHT_BITS, bit_length, pack, reciprocal, round_shift};
use crate::tables::tables;

/// One head of a query, a key or a value: `values * 2^exponent` is the head in Q16.
#[derive(Clone, Debug, Default)]
pub struct PackedHead {
    pub(super) values: Vec<i16>,
    pub(super) exponent: i32,
}

impl PackedHead {
    /// Packs a Q16 head to at most `2^bits` in magnitude.
    pub fn new(head: &[i32], bits: i32) -> Self {
        let (values, exponent) = pack(&head.iter().map(|&value| value.into()).collect::<Vec<_>>(), bits, 0);
        Self { values: values.into_iter().map(|value| value as i16).collect(), exponent }
    }
}

/// The softmax-weighted mean of the values, in Q24. `cache` holds each visible key and value.
pub fn attend(query: &PackedHead, cache: &[(PackedHead, PackedHead)]) -> Vec<i64> {
    // 2^score for each key, as a Q22 mantissa and a whole exponent.
    let powers: Vec<(i32, i32)> = cache.iter().map(|(key, _)| tables().exp2_parts(score(query, key))).collect();
    let terms = || powers.iter().zip(cache).map(|(&(mantissa, whole), (_, value))| (mantissa, whole, value));

    // The denominator is scaled to its largest term. The numerator folds in each value's exponent
    // and is scaled to its own largest term, so a heavy key with a tiny value costs no precision.
    let top = terms().map(|(_, whole, _)| whole).max().expect("a row sees its own key");
    let value_top = terms().map(|(_, whole, value)| whole + value.exponent).max().expect("as above");
    let mut denominator = 0;
    let mut weight_sum = 0;
    let mut numerator = vec![0; query.values.len()];
    for (mantissa, whole, value) in terms() {
        denominator += weight(mantissa, top - whole);
        let weight = weight(mantissa, value_top - whole - value.exponent);
        weight_sum += weight;
        for (sum, &channel) in numerator.iter_mut().zip(&value.values) {
            *sum += weight * i64::from(channel);
        }
    }

    // Dropping these bits leaves at most 2^31, whose product with the reciprocal fits 64 bits.
    let dropped = bit_length(weight_sum as u64) - 20;
    let (inverse, inverse_shift) = reciprocal(denominator as u64);
    let shift = inverse_shift - dropped - (value_top - top) - 8;
    numerator.into_iter().map(|sum| round_shift(round_shift(sum, dropped) * inverse, shift)).collect()
}

/// In base 2 and Q16, saturating at ±2^30.
fn score(query: &PackedHead, key: &PackedHead) -> i32 {
    let dot: i32 = query.values.iter().zip(&key.values).map(|(&q, &k)| i32::from(q) * i32::from(k)).sum();
    round_shift(i64::from(dot) << 24, 40 - query.exponent - key.exponent).clamp(-(1 << 30), 1 << 30) as i32
}

/// A Q22 mantissa as a weight below `2^WEIGHT_BITS`, `gap` binary places below the largest.
fn weight(mantissa: i32, gap: i32) -> i64 {
    round_shift(i64::from(mantissa) << (WEIGHT_BITS - 23), gap)
}
