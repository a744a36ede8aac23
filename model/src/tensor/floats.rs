//! Decodes floats to Q32 integers.

use joulemux_kernels::fixed::round_shift;

/// Weights are below 2^14, so that a rotated Q32 row stays far inside 64 bits.
const MAX_EXPONENT: i32 = 13;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FloatType {
    BF16,
    F16,
    F32,
}

impl FloatType {
    pub(super) const ALL: [Self; 3] = [Self::BF16, Self::F16, Self::F32];

    pub(crate) fn value_bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    /// `None` if a value is not finite, or not below 16,384.
    pub(crate) fn decode_q32(self, bytes: &[u8]) -> Option<Vec<i64>> {
        let halves = || bytes.as_chunks().0.iter().map(|&half| u32::from(u16::from_le_bytes(half)));
        match self {
            Self::BF16 => to_q32(halves(), 8, 7),
            Self::F16 => to_q32(halves(), 5, 10),
            Self::F32 => to_q32(bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)), 8, 23),
        }
    }
}

/// Decodes floats from their bit patterns, unless one is out of range.
#[inline(always)]
fn to_q32(patterns: impl Iterator<Item = u32>, exponent_bits: u32, mantissa_bits: u32) -> Option<Vec<i64>> {
    let mut largest_exponent = i32::MIN;
    let decode = |bits: u32| {
        let biased = (bits >> mantissa_bits) & ((1 << exponent_bits) - 1);
        let mantissa = (bits & ((1 << mantissa_bits) - 1)) | (biased.min(1) << mantissa_bits);
        let exponent = biased.max(1) as i32 - ((1 << (exponent_bits - 1)) - 1);
        largest_exponent = largest_exponent.max(exponent);
        let magnitude = round_shift(i64::from(mantissa) << (46 - mantissa_bits), 14 - exponent);
        if bits >> (exponent_bits + mantissa_bits) == 0 { magnitude } else { -magnitude }
    };
    let values = patterns.map(decode).collect();
    (largest_exponent <= MAX_EXPONENT).then_some(values)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// A float64 holds each of these values, and its product with 2^32, exactly.
    fn expected(value: f64) -> Option<Vec<i64>> {
        (value.abs() < 16_384.0).then(|| vec![(value * 2f64.powi(32)).round() as i64])
    }

    #[test]
    fn every_16_bit_pattern_is_rounded_to_q32_or_refused() {
        for bits in 0..1u32 << 16 {
            assert_eq!(to_q32([bits].into_iter(), 8, 7), expected(f32::from_bits(bits << 16).into()), "bf16 {bits:#x}");
            // Moved into a float32, the bits of an f16 stand for its value over 2^112.
            let f16 = f64::from(f32::from_bits((bits & 0x8000) << 16 | (bits & 0x7FFF) << 13)) * 2f64.powi(112);
            assert_eq!(to_q32([bits].into_iter(), 5, 10), expected(f16), "f16 {bits:#x}");
        }
    }

    proptest! {
        #![proptest_config(joulemux_testing::proptest_config(1024))]

        #[test]
        fn any_f32_is_rounded_to_q32_or_refused(bits: u32) {
            prop_assert_eq!(to_q32([bits].into_iter(), 8, 23), expected(f32::from_bits(bits).into()));
        }
    }
}
