//! The linear maps of the decode step: their packed weights, and the choice of a product for each.

use std::io;
use std::ops::Range;

use bytemuck::{cast, cast_slice, cast_slice_mut};
use rayon::prelude::*;

use super::blocks::{Block, BlockSize, for_each_block_of};
use super::buffer::Buffer;
use super::byte_dot::weight_flip;
use super::bytes::Words;
use super::epilogue::{Outputs, Sums};
use super::gemm_i8::Int8Rows;
use super::grouped::{self, GroupedRows};
use super::simd::{Int8Pairs, Isa, LANES};
use crate::decode::{Linear, Scale, WeightFormat};
use crate::fixed::BLOCK;

/// The activation of every row of a step, row after row.
#[derive(Default)]
pub(super) struct Activations {
    pub(super) bytes: Vec<i8>,
    /// Of a rotated activation: each byte times its multiplier.
    pub(super) widened: Vec<i16>,
    pub(super) multipliers: Vec<i32>,
    pub(super) exponents: Vec<i32>,
}

/// A model's matrices in one buffer, so that even small ones lie in huge pages.
pub(super) struct PackedLinears {
    isa: Isa,
    words: Buffer<Words>,
    extents: Vec<Extent>,
}

/// Where one matrix lies among the packed ones.
#[derive(Clone, Copy)]
struct Extent {
    first_word: usize,
    format: WeightFormat,
    inputs: usize,
    cols: usize,
    min_shift: i32,
}

/// A matrix as panels of 16 columns, each stored in the order in which it is summed.
#[derive(Clone, Copy)]
pub(super) struct Panels<'a> {
    isa: Isa,
    words: &'a [Words],
    extent: Extent,
}

/// Where the words of a row go in its column of a panel.
enum ColumnLayout {
    /// Each step holds two int8 weights.
    Pairs,
    /// Each step is one word of the row, by its index, XORed with a mask.
    Words(Vec<(usize, u32)>),
}

impl ColumnLayout {
    fn new(isa: Isa, format: WeightFormat, inputs: usize) -> Self {
        match format {
            WeightFormat::Int8 if !isa.has_byte_dot() => Self::Pairs,
            WeightFormat::Int8 => Self::Words((0..inputs / 4).zip(std::iter::repeat(weight_flip(isa))).collect()),
            _ => Self::Words(grouped::word_order(isa, format, inputs)),
        }
    }

    fn write(&self, row: &[u32], lane: usize, panel: &mut [Words]) {
        match self {
            Self::Pairs => {
                for (step, pair) in cast_slice_mut::<_, Int8Pairs>(panel).iter_mut().zip(cast_slice(row)) {
                    step.0[lane] = *pair;
                }
            }
            Self::Words(order) => {
                for (step, &(index, flip)) in panel.iter_mut().zip(order) {
                    step.0[lane] = row[index] ^ flip;
                }
            }
        }
    }

    fn read(&self, panel: &[Words], lane: usize, row: &mut [u32]) {
        match self {
            Self::Pairs => {
                for (step, word) in panel.iter().zip(row) {
                    let [first, second]: [Int8Pairs; 2] = cast(*step);
                    *word = cast([first.0[lane], second.0[lane]]);
                }
            }
            Self::Words(order) => {
                for (step, &(index, flip)) in panel.iter().zip(order) {
                    row[index] = step.0[lane] ^ flip;
                }
            }
        }
    }
}

impl PackedLinears {
    /// Each row of a linear map becomes a column.
    pub(super) fn new(isa: Isa, linears: &[Linear]) -> io::Result<Self> {
        let panel_words = |linear: &Linear| grouped::panel_words(linear.format, linear.inputs);
        let len = |linear: &Linear| linear.outputs().div_ceil(LANES) * panel_words(linear);
        let mut words = Buffer::zeroed(linears.iter().map(len).sum());
        let mut extents = Vec::new();
        let mut first_word = 0;
        for linear in linears {
            let Linear { inputs, format, .. } = *linear;
            let layout = ColumnLayout::new(isa, format, inputs);
            let own: &mut [Words] = &mut words[first_word..][..len(linear)];
            own.par_chunks_mut(panel_words(linear)).enumerate().try_for_each(|(index, panel)| {
                let rows = linear.read_rows(index * LANES..linear.outputs().min((index + 1) * LANES))?;
                for (lane, row) in rows.chunks_exact(linear.row_words()).enumerate() {
                    layout.write(row, lane, panel);
                }
                io::Result::Ok(())
            })?;
            let min_shift = linear.scales.iter().map(|scale| scale.shift).min().expect("a matrix has a row");
            extents.push(Extent { first_word, format, inputs, cols: linear.outputs(), min_shift });
            first_word += len(linear);
        }
        Ok(Self { isa, words, extents })
    }

    pub(super) fn get(&self, index: usize) -> Panels<'_> {
        let extent = self.extents[index];
        Panels { isa: self.isa, words: &self.words[extent.first_word..], extent }
    }
}

impl Panels<'_> {
    /// The integer weights of one column.
    pub(super) fn column(self, col: usize) -> Vec<i32> {
        let Extent { format, inputs, .. } = self.extent;
        let mut row = vec![0; format.row_words(inputs)];
        ColumnLayout::new(self.isa, format, inputs).read(self.panels(col..col + 1), col % LANES, &mut row);
        format.unpack_weights(&row, inputs)
    }

    /// Multiplies a row of `input` by the matrix for each row of `out`, which has a value per `sums_per_value` sums.
    /// `finish` turns part of a row of outputs into the same part of `out`.
    pub(super) fn product<T: Send>(
        self,
        input: &Activations,
        scales: &[Scale],
        out: Vec<&mut [T]>,
        sums_per_value: usize,
        finish: impl Fn(Outputs<'_>, &mut [T]) + Sync,
    ) {
        let (left, size) = self.left_operand(input, out.len());
        let out_size = BlockSize { cols: size.cols / sums_per_value, ..size };
        for_each_block_of(out, out_size, |Block { first_row, first_col, rows: mut out }| {
            let first_col = first_col * sums_per_value;
            let rows = first_row..first_row + out.len();
            let cols = first_col..first_col + out[0].len() * sums_per_value;
            self.multiply_block(&left, rows, cols, &mut |row, sums| {
                let outputs = Outputs {
                    sums,
                    scales: &scales[first_col..],
                    min_shift: self.extent.min_shift,
                    exponent: input.exponents[row],
                };
                finish(outputs, out[row - first_row]);
            });
        });
    }

    fn left_operand(self, input: &Activations, rows: usize) -> (LeftOperand<'_>, BlockSize) {
        let Extent { format, inputs, cols, .. } = self.extent;
        let bytes = &input.bytes[..rows * inputs];
        let multipliers = &input.multipliers[..rows * inputs / BLOCK];
        if format == WeightFormat::Int8 {
            let left =
                Int8Rows::of_activations(self.isa, bytes, &input.widened[..bytes.len()], multipliers, inputs, cols);
            let size = left.block_size(rows, inputs, cols);
            return (LeftOperand::Int8(left), size);
        }
        let size = BlockSize::all_rows(rows, inputs, cols, format.row_words(inputs) * size_of::<u32>());
        (LeftOperand::Grouped(GroupedRows::new(self.isa, format, bytes, multipliers, rows)), size)
    }

    /// Not generic, so that the inner loops are compiled once for all epilogues.
    fn multiply_block(
        self,
        left: &LeftOperand<'_>,
        rows: Range<usize>,
        cols: Range<usize>,
        finish: &mut dyn FnMut(usize, Sums<'_>),
    ) {
        let panels = self.panels(cols.clone());
        match left {
            LeftOperand::Int8(left) => {
                left.multiply(rows, cast_slice(panels), cols.len(), &mut |row, sums| finish(row, Sums::Narrow(sums)));
            }
            LeftOperand::Grouped(left) => {
                let count = cols.len().div_ceil(LANES);
                let mut sums = vec![[0; LANES]; rows.len() * count];
                left.multiply(panels, &mut sums);
                for (row, sums) in rows.zip(sums.chunks_exact(count)) {
                    finish(row, Sums::Wide(&sums.as_flattened()[..cols.len()]));
                }
            }
        }
    }

    fn panels(&self, cols: Range<usize>) -> &[Words] {
        let panel_words = grouped::panel_words(self.extent.format, self.extent.inputs);
        &self.words[cols.start / LANES * panel_words..cols.end.div_ceil(LANES) * panel_words]
    }
}

enum LeftOperand<'a> {
    Int8(Int8Rows<'a>),
    Grouped(GroupedRows),
}
