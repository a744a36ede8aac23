//! How a row of weights is stored, in 32-bit words. GPUs read these words as they are.
//!
//! Every format but [`WeightFormat::Int8`] is *grouped*, as GGUF's types are: a weight is the integer
//! `scale * value + offset`, where a short code gives the value, and a group of codes shares the other two. A row has up
//! to four planes, one after another, and then zeros up to a multiple of four words. A *quad* is four neighbouring codes,
//! which lie in the four bytes of a word:
//!
//! | Plane | A word holds |
//! |---|---|
//! | Low bits | Two quads, the first in the low half of each byte. With 8-bit codes, one quad. |
//! | High bits | The rest of one group's codes, with its first quad in the lowest bits of each byte |
//! | Scales | Those of two groups, as int16 |
//! | Offsets | Likewise |

use bytemuck::{cast, cast_slice, cast_slice_mut};
use serde::Deserialize;

use super::Scale;
use crate::fixed::{BLOCK, bit_length, round_shift};

/// The values of [`WeightFormat::Q4Table`], which are those of GGUF's IQ4_NL and IQ4_XS.
pub const VALUE_TABLE: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// The fraction bits of the scales and offsets that [`WeightFormat::pack_row`] takes.
pub const GROUP_FRACTION_BITS: i32 = 48;
const OFFSET_BITS: i32 = 14;
const EACH_BYTE: u32 = 0x0101_0101;

/// The form of a matrix's weights. A code of b bits stands for the value `code - 2^(b - 1)`, unless it indexes a table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WeightFormat {
    /// Signed bytes of the rotated row, without groups. None is -128.
    #[default]
    Int8,
    /// Holds Q4_0.
    Q4,
    /// Holds Q4_K and Q4_1.
    Q4Offset,
    /// Holds IQ4_NL and IQ4_XS. A code indexes [`VALUE_TABLE`].
    Q4Table,
    /// Holds Q5_0.
    Q5,
    /// Holds Q5_K and Q5_1.
    Q5Offset,
    /// Holds Q6_K. Its groups are 16 long, and the others' 32.
    Q6,
    /// Holds Q8_0.
    Q8,
}

/// The planes of a grouped row.
pub(crate) struct Planes<'a> {
    pub(crate) low: &'a [u32],
    pub(crate) high: &'a [u32],
    pub(crate) scales: &'a [u32],
    pub(crate) offsets: &'a [u32],
}

impl WeightFormat {
    /// Every format.
    pub const ALL: [Self; 8] =
        [Self::Int8, Self::Q4, Self::Q4Offset, Self::Q4Table, Self::Q5, Self::Q5Offset, Self::Q6, Self::Q8];

    /// Whether the rows are rotated, so that an input must be too.
    pub fn is_rotated(self) -> bool {
        self == Self::Int8
    }

    /// The bits of one code.
    pub const fn code_bits(self) -> usize {
        match self {
            Self::Q4 | Self::Q4Offset | Self::Q4Table => 4,
            Self::Q5 | Self::Q5Offset => 5,
            Self::Q6 => 6,
            Self::Int8 | Self::Q8 => 8,
        }
    }

    /// How many codes of a grouped format share a scale.
    pub const fn group_len(self) -> usize {
        if matches!(self, Self::Q6) { 16 } else { 32 }
    }

    /// Whether each group has an offset.
    pub const fn has_offsets(self) -> bool {
        matches!(self, Self::Q4Offset | Self::Q5Offset)
    }

    /// The size of a row of `inputs` weights.
    pub fn row_words(self, inputs: usize) -> usize {
        (inputs / BLOCK * self.block_words().iter().sum::<usize>()).next_multiple_of(4)
    }

    /// What [`BLOCK`] weights take in each plane.
    pub(crate) const fn block_words(self) -> [usize; 4] {
        let offsets = self.has_offsets() as usize;
        match (self, self.code_bits()) {
            (Self::Int8, _) => [BLOCK / 4, 0, 0, 0],
            (_, 8) => [BLOCK / 4, 0, 1, offsets],
            (_, bits) => [BLOCK / 8, (bits - 4) * BLOCK / 32, BLOCK / self.group_len() / 2, offsets],
        }
    }

    /// A scale is at most 2 to this power, so that no weight exceeds 2^18, and a block's sum fits 32 bits.
    pub(super) fn scale_bits(self) -> i32 {
        match self {
            Self::Q4 | Self::Q4Offset | Self::Q5 => 14,
            Self::Q5Offset | Self::Q6 => 13,
            Self::Int8 | Self::Q4Table | Self::Q8 => 11,
        }
    }

    pub(crate) fn planes(self, row: &[u32], inputs: usize) -> Planes<'_> {
        let mut rest = row;
        let [low, high, scales, offsets] =
            self.block_words().map(|words| rest.split_off(..inputs / BLOCK * words).expect("the row is whole"));
        Planes { low, high, scales, offsets }
    }

    /// Writes a grouped row from one code for each weight, and one scale and offset for each group. Those have
    /// [`GROUP_FRACTION_BITS`], are below 2^62, and are rounded to one power of two, which is the row's [`Scale`].
    pub fn pack_row(self, codes: &[u8], scales: &[i64], offsets: &[i64], row: &mut [u32]) -> Scale {
        assert!(self != Self::Int8 && scales.len() * self.group_len() == codes.len());
        assert_eq!(offsets.len(), if self.has_offsets() { scales.len() } else { 0 });
        row.fill(0);
        let [low_words, high_words, ..] = self.block_words().map(|words| codes.len() / BLOCK * words);
        let (low, rest) = row.split_at_mut(low_words);
        let (high, rest) = rest.split_at_mut(high_words);
        let high_bits = self.code_bits() - 4;
        let group_quads = self.group_len() / 4;
        for (index, quad) in codes.as_chunks().0.iter().map(|&quad| u32::from_le_bytes(quad)).enumerate() {
            if self == Self::Q8 {
                low[index] = quad;
                continue;
            }
            low[index / 2] |= (quad & (15 * EACH_BYTE)) << (4 * (index % 2));
            if high_bits > 0 {
                let bits = (quad >> 4) & (((1 << high_bits) - 1) * EACH_BYTE);
                high[index / group_quads] |= bits << (high_bits * (index % group_quads));
            }
        }

        let bits = |values: &[i64]| bit_length(values.iter().fold(0, |bits, value| bits | value.unsigned_abs()));
        let shift = (bits(scales) - self.scale_bits()).max(bits(offsets) - OFFSET_BITS).max(0);
        for (stored, &value) in cast_slice_mut(rest).iter_mut().zip(scales.iter().chain(offsets)) {
            *stored = round_shift(value, shift) as i16;
        }
        Scale { multiplier: 1, shift: GROUP_FRACTION_BITS - shift }
    }

    /// The value that each code of a row stands for.
    pub fn unpack_values(self, row: &[u32], values: &mut [i8]) {
        let Planes { low, high, .. } = self.planes(row, values.len());
        let codes: &mut [[u8; 4]] = cast_slice_mut(values);
        if self.code_bits() == 8 {
            codes.copy_from_slice(cast_slice(low));
        } else {
            for (quads, &word) in codes.as_chunks_mut::<2>().0.iter_mut().zip(low) {
                *quads = cast([word & (15 * EACH_BYTE), (word >> 4) & (15 * EACH_BYTE)]);
            }
        }
        let high_bits = self.code_bits() - 4;
        for (group, &word) in codes.chunks_exact_mut(self.group_len() / 4).zip(high) {
            for (index, quad) in group.iter_mut().enumerate() {
                let bits = (word >> (high_bits * index)) & (((1 << high_bits) - 1) * EACH_BYTE);
                *quad = (u32::from_le_bytes(*quad) | bits << 4).to_le_bytes();
            }
        }
        let middle = (1 << (self.code_bits() - 1)) as i8;
        match self {
            Self::Int8 => {}
            Self::Q4Table => values.iter_mut().for_each(|code| *code = VALUE_TABLE[*code as usize & 15]),
            _ => values.iter_mut().for_each(|code| *code = code.wrapping_sub(middle)),
        }
    }

    /// The integer weights of a row, which its [`Scale`] multiplies.
    pub fn unpack_weights(self, row: &[u32], inputs: usize) -> Vec<i32> {
        let mut values = vec![0; inputs];
        self.unpack_values(row, &mut values);
        let Planes { scales, offsets, .. } = self.planes(row, inputs);
        let of_group = |words: &[u32], index: usize| cast_slice::<_, i16>(words).get(index / self.group_len()).copied();
        let weight = |(index, value): (usize, i8)| {
            let scale = of_group(scales, index).unwrap_or(1);
            let offset = of_group(offsets, index).unwrap_or(0);
            i32::from(scale) * i32::from(value) + i32::from(offset)
        };
        values.into_iter().enumerate().map(weight).collect()
    }

    /// Whether the row keeps to the bounds on which the accumulators rely.
    pub(super) fn is_in_range(self, row: &[u32], inputs: usize) -> bool {
        let Planes { low, scales, offsets, .. } = self.planes(row, inputs);
        let fit = |words: &[u32], bits: i32| {
            cast_slice::<_, i16>(words).iter().map(|value| value.unsigned_abs()).max() <= Some(1 << bits)
        };
        match self {
            Self::Int8 => !cast_slice(low).contains(&i8::MIN),
            _ => fit(scales, self.scale_bits()) && fit(offsets, OFFSET_BITS),
        }
    }

    /// What `weights.cuh` and `grouped.wgsl` are told of a format: its code's bits, and then a bit each for a table and
    /// for offsets.
    #[cfg(any(feature = "cuda", feature = "wgsl"))]
    pub(crate) fn descriptor(self) -> usize {
        self.code_bits() | usize::from(self == Self::Q4Table) << 4 | usize::from(self.has_offsets()) << 5
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::random64;

    #[test]
    fn a_packed_row_gives_each_weight_back_to_the_precision_of_its_scale() {
        let inputs = 3 * BLOCK;
        for (seed, format) in (0..).zip(&WeightFormat::ALL[1..]) {
            let bits = format.code_bits();
            let codes: Vec<u8> = (0..inputs as u64).map(|i| (random64(seed, i) % (1 << bits)) as u8).collect();
            let groups = (inputs / format.group_len()) as u64;
            let draw = |first: u64, count: u64| (first..first + count).map(|i| random64(!seed, i) as i64 >> 20);
            let scales: Vec<i64> = draw(0, groups).collect();
            let offsets: Vec<i64> = draw(groups, if format.has_offsets() { groups } else { 0 }).collect();
            let mut row = vec![!0; format.row_words(inputs)];
            let scale = format.pack_row(&codes, &scales, &offsets, &mut row);
            assert!(format.is_in_range(&row, inputs));

            let unit = 1i64 << (GROUP_FRACTION_BITS - scale.shift);
            assert_eq!(unit, 1 << (43 - format.scale_bits()), "the largest scale uses all of its bits");
            for (index, weight) in format.unpack_weights(&row, inputs).into_iter().enumerate() {
                let value = match format {
                    WeightFormat::Q4Table => VALUE_TABLE[usize::from(codes[index])].into(),
                    _ => i64::from(codes[index]) - (1 << (bits - 1)),
                };
                let group = index / format.group_len();
                let exact = scales[group] * value + offsets.get(group).unwrap_or(&0);
                assert!((i64::from(weight) * unit - exact).abs() <= (value.abs() + 1) * unit / 2, "{format:?} {index}");
                assert!(weight.abs() <= 1 << 18);
            }
        }
    }
}
