//! Attention for one head. Every reduction is an integer sum or maximum, so order cannot matter.

use crate::decode::{OUT_OF_RANGE, SCORE_LIMIT_BITS};
use crate::fixed::{FINE_BITS, SCORE_FRACTION_BITS, WEIGHT_BITS, bit_length, pack, reciprocal, round_shift};
use crate::tables::tables;

/// One head of a query, a key or a value: `values * 2^exponent` is the head in Q16.
#[derive(Clone, Debug, Default)]
pub struct PackedHead {
    pub(super) values: Vec<i16>,
    /// Of a wide head: what `values` leave, with [`FINE_BITS`] more bits.
    pub(super) fine: Vec<i16>,
    pub(super) exponent: i32,
}

impl PackedHead {
    /// Packs a Q16 head to at most `2^bits` in magnitude.
    pub fn new(head: &[i32], bits: i32) -> Self {
        let (values, exponent) = pack(&head.iter().map(|&value| value.into()).collect::<Vec<_>>(), bits, 0);
        Self { values: values.into_iter().map(|value| value as i16).collect(), fine: Vec::new(), exponent }
    }

    /// As [`Self::new`], with a fine plane.
    pub fn wide(head: &[i32], bits: i32) -> Self {
        let (packed, shift) = pack(&head.iter().map(|&value| value.into()).collect::<Vec<_>>(), bits + FINE_BITS, 0);
        let coarse = |value: i64| round_shift(value, FINE_BITS);
        Self {
            values: packed.iter().map(|&value| coarse(value) as i16).collect(),
            fine: packed.iter().map(|&value| (value - (coarse(value) << FINE_BITS)) as i16).collect(),
            exponent: shift + FINE_BITS,
        }
    }
}

/// The softmax-weighted mean of the values, in Q24. `cache` holds each visible key and value.
pub fn attend(query: &PackedHead, cache: &[(PackedHead, PackedHead)]) -> Vec<i64> {
    let scores: Vec<i32> = cache.iter().map(|(key, _)| score(query, key)).collect();
    let top = scores.iter().max().expect("a row sees its own key") >> SCORE_FRACTION_BITS;
    if top.abs() >= 1 << SCORE_LIMIT_BITS {
        return vec![OUT_OF_RANGE; query.values.len()];
    }
    let power = |score: i32| (tables().exp2_parts(score << (16 - SCORE_FRACTION_BITS)).0, score >> SCORE_FRACTION_BITS);
    weighted_mean(&scores.into_iter().map(power).collect::<Vec<_>>(), cache)
}

/// `powers` holds 2^score for each key, as a Q22 mantissa and a whole exponent.
pub(super) fn weighted_mean(powers: &[(i32, i32)], cache: &[(PackedHead, PackedHead)]) -> Vec<i64> {
    let terms = || powers.iter().zip(cache).map(|(&(mantissa, whole), (_, value))| (mantissa, whole, value));

    // The denominator is scaled to its largest term. The numerator folds in each value's exponent
    // and is scaled to its own largest term, so a heavy key with a tiny value costs no precision.
    let top = terms().map(|(_, whole, _)| whole).max().expect("a row sees its own key");
    let value_top = terms().map(|(_, whole, value)| whole + value.exponent).max().expect("as above");
    let mut denominator = 0;
    let mut weight_sum = 0;
    let mut numerator = vec![0; cache[0].1.values.len()];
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

/// In base 2, with [`SCORE_FRACTION_BITS`], saturating at ±2^30. The product of two fine planes is left out, since it is
/// about as small as the rounding of the rest.
fn score(query: &PackedHead, key: &PackedHead) -> i32 {
    let fine = dot(&query.values, &key.fine) + dot(&query.fine, &key.values);
    let whole = (dot(&query.values, &key.values) + round_shift(fine, FINE_BITS)).clamp(-(1 << 30), 1 << 30);
    let shift = 24 + 32 - SCORE_FRACTION_BITS - query.exponent - key.exponent;
    round_shift(whole << 24, shift).clamp(-(1 << 30), 1 << 30) as i32
}

pub(super) fn dot(query: &[i16], key: &[i16]) -> i64 {
    query.iter().zip(key).map(|(&q, &k)| i32::from(q) * i32::from(k)).fold(0, i32::wrapping_add).into()
}

/// A Q22 mantissa as a weight below `2^WEIGHT_BITS`, `gap` binary places below the largest.
fn weight(mantissa: i32, gap: i32) -> i64 {
    round_shift(i64::from(mantissa) << (WEIGHT_BITS - 23), gap)
}
