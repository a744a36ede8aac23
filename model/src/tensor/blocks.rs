//! Takes GGUF's quantised blocks apart into codes, scales and offsets, without rounding.
//!
//! A block's scales are float16 values times small integers, so Q24 holds each of them exactly.

use joulemux_kernels::decode::{VALUE_TABLE, WeightFormat};

/// Weights are below 2^13, so that a Q48 scale or offset stays below 2^62 after a factor of up to 2.
const WEIGHT_LIMIT_Q24: i64 = 1 << (13 + 24);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(non_camel_case_types, reason = "these are GGUF's names, which receipts and errors show")]
pub(crate) enum BlockType {
    Q4_0,
    Q4_1,
    Q4_K,
    Q5_0,
    Q5_1,
    Q5_K,
    Q6_K,
    Q8_0,
    IQ4_NL,
    IQ4_XS,
}

/// A run of weights, each of which is its group's `scale * value + offset`, as in [`WeightFormat`].
pub(crate) struct Groups {
    format: WeightFormat,
    pub(crate) codes: Vec<u8>,
    pub(crate) scales_q24: Vec<i64>,
    /// Empty if the format has none.
    pub(crate) offsets_q24: Vec<i64>,
}

impl BlockType {
    pub(super) const ALL: [Self; 10] = [
        Self::Q4_0,
        Self::Q4_1,
        Self::Q4_K,
        Self::Q5_0,
        Self::Q5_1,
        Self::Q5_K,
        Self::Q6_K,
        Self::Q8_0,
        Self::IQ4_NL,
        Self::IQ4_XS,
    ];

    /// The format that holds its codes as they are.
    pub(crate) fn format(self) -> WeightFormat {
        match self {
            Self::Q4_0 => WeightFormat::Q4,
            Self::Q4_1 | Self::Q4_K => WeightFormat::Q4Offset,
            Self::Q5_0 => WeightFormat::Q5,
            Self::Q5_1 | Self::Q5_K => WeightFormat::Q5Offset,
            Self::Q6_K => WeightFormat::Q6,
            Self::Q8_0 => WeightFormat::Q8,
            Self::IQ4_NL | Self::IQ4_XS => WeightFormat::Q4Table,
        }
    }

    /// The weights in one block.
    pub(crate) fn block_len(self) -> usize {
        if matches!(self, Self::Q4_K | Self::Q5_K | Self::Q6_K | Self::IQ4_XS) { 256 } else { 32 }
    }

    pub(crate) fn block_bytes(self) -> usize {
        match self {
            Self::Q4_0 | Self::IQ4_NL => 18,
            Self::Q4_1 => 20,
            Self::Q5_0 => 22,
            Self::Q5_1 => 24,
            Self::Q8_0 => 34,
            Self::IQ4_XS => 136,
            Self::Q4_K => 144,
            Self::Q5_K => 176,
            Self::Q6_K => 210,
        }
    }

    /// Whole blocks. `None` if a scale is not finite, or could make a weight of 8,192 or more.
    pub(crate) fn decode(self, bytes: &[u8]) -> Option<Groups> {
        let format = self.format();
        let weights = bytes.len() / self.block_bytes() * self.block_len();
        let mut groups = Groups {
            format,
            codes: Vec::with_capacity(weights),
            scales_q24: Vec::with_capacity(weights / format.group_len()),
            offsets_q24: Vec::new(),
        };
        for block in bytes.chunks_exact(self.block_bytes()) {
            match self {
                Self::Q4_0 | Self::IQ4_NL | Self::Q4_1 | Self::Q5_0 | Self::Q5_1 => groups.push_short(block)?,
                Self::Q8_0 => groups.push_q8_0(block)?,
                Self::Q4_K | Self::Q5_K => groups.push_q4_k_or_q5_k(block)?,
                Self::Q6_K => groups.push_q6_k(block)?,
                Self::IQ4_XS => groups.push_iq4_xs(block)?,
            }
        }
        groups.is_in_range().then_some(groups)
    }
}

impl Groups {
    /// The weights themselves.
    pub(crate) fn weights_q32(&self) -> Vec<i64> {
        let weight = |(index, &code): (usize, &u8)| {
            let group = index / self.format.group_len();
            let value = match self.format {
                WeightFormat::Q4Table => VALUE_TABLE[usize::from(code)].into(),
                _ => i64::from(code) - self.middle_code(),
            };
            (self.scales_q24[group] * value + self.offsets_q24.get(group).unwrap_or(&0)) << 8
        };
        self.codes.iter().enumerate().map(weight).collect()
    }

    /// The code whose value is 0.
    fn middle_code(&self) -> i64 {
        1 << (self.format.code_bits() - 1)
    }

    fn is_in_range(&self) -> bool {
        let largest = |values: &[i64]| values.iter().map(|value| value.abs()).max().unwrap_or(0);
        let largest_value = if self.format == WeightFormat::Q4Table { 127 } else { self.middle_code() };
        largest(&self.scales_q24) * largest_value + largest(&self.offsets_q24) < WEIGHT_LIMIT_Q24
    }

    /// A group in which the code 0 stands for `lowest_q24`.
    fn push_scale_and_lowest(&mut self, scale_q24: i64, lowest_q24: i64) {
        self.scales_q24.push(scale_q24);
        self.offsets_q24.push(lowest_q24 + self.middle_code() * scale_q24);
    }

    /// The low halves of some bytes, and then their high halves.
    fn push_nibbles(&mut self, bytes: &[u8]) {
        self.codes.extend(bytes.iter().map(|byte| byte & 15));
        self.codes.extend(bytes.iter().map(|byte| byte >> 4));
    }

    /// A scale, perhaps the lowest weight, perhaps a word of fifth bits, and 32 nibbles.
    fn push_short(&mut self, block: &[u8]) -> Option<()> {
        let scale_q24 = f16_q24(block)?;
        if self.format.has_offsets() {
            self.push_scale_and_lowest(scale_q24, f16_q24(&block[2..])?);
        } else {
            self.scales_q24.push(scale_q24);
        }
        let first = self.codes.len();
        let (head, nibbles) = block.split_at(block.len() - 16);
        self.push_nibbles(nibbles);
        if self.format.code_bits() == 5 {
            let fifth_bits = u32::from_le_bytes(*head.last_chunk()?);
            for (index, code) in self.codes[first..].iter_mut().enumerate() {
                *code |= ((fifth_bits >> index) as u8 & 1) << 4;
            }
        }
        Some(())
    }

    /// A scale, and 32 signed bytes.
    fn push_q8_0(&mut self, block: &[u8]) -> Option<()> {
        self.scales_q24.push(f16_q24(block)?);
        self.codes.extend(block[2..].iter().map(|value| value.wrapping_add(128)));
        Some(())
    }

    /// Units for scales and minimums, eight 6-bit multiples of each, perhaps 32 bytes of fifth bits, and 256 nibbles.
    fn push_q4_k_or_q5_k(&mut self, block: &[u8]) -> Option<()> {
        let scale_unit_q24 = f16_q24(block)?;
        let minimum_unit_q24 = f16_q24(&block[2..])?;
        let packed = &block[4..16];
        for group in 0..8 {
            // The last four groups borrow their top bits from the bytes of the first four.
            let [scale, minimum] = match group {
                0..4 => [packed[group] & 63, packed[group + 4] & 63],
                _ => [
                    packed[group + 4] & 15 | (packed[group - 4] >> 6) << 4,
                    packed[group + 4] >> 4 | (packed[group] >> 6) << 4,
                ],
            };
            self.push_scale_and_lowest(scale_unit_q24 * i64::from(scale), -minimum_unit_q24 * i64::from(minimum));
        }
        let first = self.codes.len();
        let (fifth_bits, nibbles) = block[16..].split_at(block.len() - 16 - 128);
        for two_groups in nibbles.chunks_exact(32) {
            self.push_nibbles(two_groups);
        }
        for (group, codes) in self.codes[first..].chunks_exact_mut(32).enumerate() {
            for (code, bits) in codes.iter_mut().zip(fifth_bits) {
                *code |= (bits >> group & 1) << 4;
            }
        }
        Some(())
    }

    /// 256 nibbles, 256 pairs of high bits, 16 signed multiples of a unit, and that unit.
    fn push_q6_k(&mut self, block: &[u8]) -> Option<()> {
        let unit_q24 = f16_q24(&block[208..])?;
        self.scales_q24.extend(block[192..208].iter().map(|&scale| unit_q24 * i64::from(scale as i8)));
        for (nibbles, high_bits) in block[..128].chunks_exact(64).zip(block[128..192].chunks_exact(32)) {
            let first = self.codes.len();
            self.push_nibbles(nibbles);
            for (quarter, codes) in self.codes[first..].chunks_exact_mut(32).enumerate() {
                for (code, bits) in codes.iter_mut().zip(high_bits) {
                    *code |= (bits >> (2 * quarter) & 3) << 4;
                }
            }
        }
        Some(())
    }

    /// A unit, the high and then the low bits of eight 6-bit multiples of it, and 256 nibbles.
    fn push_iq4_xs(&mut self, block: &[u8]) -> Option<()> {
        let unit_q24 = f16_q24(block)?;
        for (group, nibbles) in block[8..].chunks_exact(16).enumerate() {
            let high = block[2 + group / 4] >> (2 * (group % 4)) & 3;
            let low = block[4 + group / 2] >> (4 * (group % 2)) & 15;
            self.scales_q24.push(unit_q24 * (i64::from(high << 4 | low) - 32));
            self.push_nibbles(nibbles);
        }
        Some(())
    }
}

/// The float16 that some bytes start with, unless it is not finite.
fn f16_q24(bytes: &[u8]) -> Option<i64> {
    let bits = i64::from(u16::from_le_bytes(*bytes.first_chunk()?));
    let mantissa = bits & 0x3FF;
    let magnitude = match bits >> 10 & 31 {
        0 => mantissa,
        31 => return None,
        exponent => (mantissa | 0x400) << (exponent - 1),
    };
    Some(if bits >> 15 == 0 { magnitude } else { -magnitude })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::FloatType;

    #[test]
    fn every_float16_scale_is_exact_or_is_not_finite() {
        for bits in 0..=u16::MAX {
            let bytes = bits.to_le_bytes();
            match (f16_q24(&bytes), FloatType::F16.decode_q32(&bytes)) {
                (Some(scale_q24), Some(expected_q32)) => assert_eq!(scale_q24 << 8, expected_q32[0]),
                (Some(scale_q24), None) => assert!((16_384..=65_504).contains(&(scale_q24.abs() >> 24))),
                (None, _) => assert_eq!(bits & 0x7C00, 0x7C00),
            }
        }
    }

    #[test]
    fn scales_that_are_huge_or_not_finite_are_refused() {
        for block_type in BlockType::ALL {
            let decode = |byte| block_type.decode(&vec![byte; block_type.block_bytes()]);
            assert_eq!(decode(0x11).unwrap().weights_q32().len(), block_type.block_len());
            // As float16 values, these bytes make 61,280 and NaN.
            assert!(decode(0x7B).is_none() && decode(0xFF).is_none(), "{block_type:?}");
        }
    }
}
