//! Products with weights in a grouped format, which stay as small in memory as they are in their rows.
//!
//! A panel holds 16 columns. For each block of 64 weights it has the words of their four planes in turn, so one vector
//! is a quad of codes, or two scales, of every column. One row is multiplied straight from those. For more, a piece of
//! the panel is first expanded to a byte for each code, and serves all rows from the L1 cache.
//!
//! A code is its value plus a bias, so a group's dot product starts at minus the bias times the sum of the activation.
//! What remains fits the 16 bits in which `vpmaddubsw` sums each half of a lane.

use bytemuck::{Pod, Zeroable, cast};
use rayon::prelude::*;

use super::byte_dot::weight_flip;
use super::bytes::{ByteSimd, Quad, Totals, Words, with_bytes};
use super::simd::{Isa, LANES};
use crate::decode::{VALUE_TABLE, WeightFormat};
use crate::fixed::BLOCK;

const BLOCK_QUADS: usize = BLOCK / 4;
/// This many blocks of a panel are expanded at a time, which takes half of an L1 cache.
const PIECE_BLOCKS: usize = 12;
/// An expanded block is its codes, and then at most two words of scales and offsets.
const EXPANDED_WORDS: usize = BLOCK_QUADS + 2;
const PREFETCH_WORDS: usize = 24;
const EACH_BYTE: u32 = 0x0101_0101;

/// One block of one row, with what each group needs beside its bytes.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct InputBlock {
    quads: [Quad; BLOCK_QUADS],
    /// Where each group's dot product starts.
    starts: [i32; 4],
    /// The sum of each half of the block, which an offset multiplies.
    sums: [i16; 2],
    multiplier: i32,
}

/// The left operand, in the order in which it is read: by piece, by tile of rows, by block, and by row.
pub(super) struct GroupedRows {
    isa: Isa,
    format: WeightFormat,
    rows: usize,
    blocks: usize,
    inputs: Vec<InputBlock>,
}

/// How a panel's codes are read.
trait Codes {
    /// The words that a block's codes take.
    const WORDS: usize;
    const GROUP_QUADS: usize = 8;
    /// Whether they are whole bytes, as [`ByteSimd::dot_bytes`] takes them.
    const ARE_BYTES: bool = false;

    fn quad<S: ByteSimd>(simd: S, block: &[Words], index: usize) -> S::Vector;
}

struct Four;
struct TableLookup;
struct Five;
struct Six;
struct Expanded<const GROUP_QUADS: usize, const ARE_BYTES: bool>;

impl Codes for Four {
    const WORDS: usize = 8;

    #[inline(always)]
    fn quad<S: ByteSimd>(simd: S, block: &[Words], index: usize) -> S::Vector {
        simd.bits(cast(block[index / 2]), 4 * (index as u32 % 2), 0, 15 * EACH_BYTE)
    }
}

impl Codes for TableLookup {
    const WORDS: usize = 8;
    const ARE_BYTES: bool = true;

    #[inline(always)]
    fn quad<S: ByteSimd>(simd: S, block: &[Words], index: usize) -> S::Vector {
        let table = const {
            let mut table = [0; 16];
            let mut code = 0;
            while code < 16 {
                table[code] = (VALUE_TABLE[code] as i32 + S::WEIGHT_BIAS) as u8;
                code += 1;
            }
            table
        };
        simd.look_up(table, Four::quad(simd, block, index))
    }
}

/// The low bits of a quad, joined with `mask` of the bits that start at `first_bit` of each byte of `high`.
#[inline(always)]
fn with_high_bits<S: ByteSimd>(simd: S, low: S::Vector, high: Words, first_bit: u32, mask: u32) -> S::Vector {
    let moved =
        simd.bits(cast(high), first_bit.saturating_sub(4), 4u32.saturating_sub(first_bit), mask * 16 * EACH_BYTE);
    simd.or(low, moved)
}

impl Codes for Five {
    const WORDS: usize = 10;

    #[inline(always)]
    fn quad<S: ByteSimd>(simd: S, block: &[Words], index: usize) -> S::Vector {
        with_high_bits(simd, Four::quad(simd, block, index), block[8 + index / 8], index as u32 % 8, 1)
    }
}

impl Codes for Six {
    const WORDS: usize = 12;
    const GROUP_QUADS: usize = 4;

    #[inline(always)]
    fn quad<S: ByteSimd>(simd: S, block: &[Words], index: usize) -> S::Vector {
        with_high_bits(simd, Four::quad(simd, block, index), block[8 + index / 4], 2 * (index as u32 % 4), 3)
    }
}

impl<const GROUP_QUADS: usize, const ARE_BYTES: bool> Codes for Expanded<GROUP_QUADS, ARE_BYTES> {
    const WORDS: usize = BLOCK_QUADS;
    const GROUP_QUADS: usize = GROUP_QUADS;
    const ARE_BYTES: bool = ARE_BYTES;

    #[inline(always)]
    fn quad<S: ByteSimd>(_: S, block: &[Words], index: usize) -> S::Vector {
        cast(block[index])
    }
}

/// The compiler declines to unroll loops this long, and would then shift and address by variables.
macro_rules! for_each_quad {
    (|$index:ident| $body:block) => {
        for_each_quad!($index $body 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
    };
    ($index:ident $body:block $($value:literal)*) => {{
        $({
            let $index: usize = $value;
            $body
        })*
    }};
}

/// The size of a panel.
pub(super) fn panel_words(format: WeightFormat, inputs: usize) -> usize {
    inputs / BLOCK * format.block_words().iter().sum::<usize>()
}

/// For each word of a column of a panel, its index in the row and what it is XORed with.
pub(super) fn word_order(isa: Isa, format: WeightFormat, inputs: usize) -> Vec<(usize, u32)> {
    let blocks = inputs / BLOCK;
    // An 8-bit code is already its value plus 128.
    let code_flip = if format == WeightFormat::Q8 { weight_flip(isa) ^ (128 * EACH_BYTE) } else { 0 };
    let mut order = Vec::new();
    for block in 0..blocks {
        let mut plane_start = 0;
        for (plane, words) in format.block_words().into_iter().enumerate() {
            let first = plane_start + block * words;
            order.extend((first..first + words).map(|index| (index, if plane == 0 { code_flip } else { 0 })));
            plane_start += blocks * words;
        }
    }
    order
}

/// The most rows of a tile. Each takes a vector for its group's sums, and where there is room one for its block's.
const fn widest_tile<S: ByteSimd>() -> usize {
    if S::ACCUMULATORS >= 16 { 8 } else { 4 }
}

/// The first row and the height of each tile.
fn tiles<S: ByteSimd>(rows: usize) -> impl Iterator<Item = (usize, usize)> {
    let mut next = 0;
    std::iter::from_fn(move || {
        let first = next;
        let height = [widest_tile::<S>(), 2, 1].into_iter().find(|&height| first + height <= rows)?;
        next += height;
        Some((first, height))
    })
}

impl GroupedRows {
    pub(super) fn new(isa: Isa, format: WeightFormat, bytes: &[i8], multipliers: &[i32], rows: usize) -> Self {
        let blocks = multipliers.len() / rows;
        let mut inputs = vec![InputBlock::zeroed(); multipliers.len()];
        let pieces = inputs.par_chunks_mut(PIECE_BLOCKS * rows).enumerate().with_min_len(32usize.div_ceil(rows) * 4);
        let bytes = bytes.as_chunks().0;
        pieces.for_each(|(piece, inputs)| {
            let piece_blocks = piece * PIECE_BLOCKS..blocks.min((piece + 1) * PIECE_BLOCKS);
            with_bytes!(isa, |simd| fill_piece(simd, format, bytes, multipliers, blocks, piece_blocks, inputs));
        });
        Self { isa, format, rows, blocks, inputs }
    }

    /// Multiplies all rows by `panels`. Row r times panel p goes to `sums[r * panel count + p]`.
    pub(super) fn multiply(&self, panels: &[Words], sums: &mut [[i64; LANES]]) {
        let panel_words = panel_words(self.format, self.blocks * BLOCK);
        let count = panels.len() / panel_words;
        let mut totals = vec![Totals::default(); self.rows];
        let mut expanded =
            if self.rows > 1 { vec![Words::default(); PIECE_BLOCKS * EXPANDED_WORDS] } else { Vec::new() };
        for (index, panel) in panels.chunks_exact(panel_words).enumerate() {
            match &mut totals[..] {
                [totals] => self.multiply_one_row(panel, totals),
                totals => self.multiply_many_rows(panel, &mut expanded, totals),
            }
            for (sums, totals) in sums[index..].iter_mut().step_by(count).zip(&mut totals) {
                let Totals(halves) = std::mem::take(totals);
                *sums = std::array::from_fn(|lane| halves[lane % 2][lane / 2]);
            }
        }
    }

    fn multiply_one_row(&self, panel: &[Words], totals: &mut Totals) {
        let stride = panel.len() / self.blocks;
        let work = Tile {
            panel,
            stride,
            inputs: &self.inputs,
            fetch: panel.as_ptr().wrapping_add(PREFETCH_WORDS),
            fetch_words: stride,
        };
        let totals = std::array::from_mut(totals);
        match self.format {
            WeightFormat::Q4 | WeightFormat::Q4Offset => work.run::<Four, 1>(self.isa, totals),
            WeightFormat::Q4Table => work.run::<TableLookup, 1>(self.isa, totals),
            WeightFormat::Q5 | WeightFormat::Q5Offset => work.run::<Five, 1>(self.isa, totals),
            WeightFormat::Q6 => work.run::<Six, 1>(self.isa, totals),
            WeightFormat::Q8 => work.run::<Expanded<8, true>, 1>(self.isa, totals),
            WeightFormat::Int8 => unreachable!("int8 has no groups"),
        }
    }

    fn multiply_many_rows(&self, panel: &[Words], expanded: &mut [Words], totals: &mut [Totals]) {
        let stride = panel.len() / self.blocks;
        let isa = self.isa;
        for (piece, inputs) in panel.chunks(PIECE_BLOCKS * stride).zip(self.inputs.chunks(PIECE_BLOCKS * self.rows)) {
            let words = match self.format {
                WeightFormat::Q4 | WeightFormat::Q4Offset => expand::<Four>(isa, piece, stride, expanded),
                WeightFormat::Q4Table => expand::<TableLookup>(isa, piece, stride, expanded),
                WeightFormat::Q5 | WeightFormat::Q5Offset => expand::<Five>(isa, piece, stride, expanded),
                WeightFormat::Q6 => expand::<Six>(isa, piece, stride, expanded),
                WeightFormat::Q8 => piece,
                WeightFormat::Int8 => unreachable!("int8 has no groups"),
            };
            let blocks = piece.len() / stride;
            // The first tile fetches the next piece meanwhile.
            let work = Tile {
                panel: words,
                stride: words.len() / blocks,
                inputs,
                fetch: piece.as_ptr_range().end,
                fetch_words: stride,
            };
            match self.format {
                WeightFormat::Q4Table | WeightFormat::Q8 => work.run_all_rows::<Expanded<8, true>>(isa, totals),
                WeightFormat::Q6 => work.run_all_rows::<Expanded<4, false>>(isa, totals),
                _ => work.run_all_rows::<Expanded<8, false>>(isa, totals),
            }
        }
    }
}

#[inline(always)]
fn fill_piece<S: ByteSimd>(
    _: S,
    format: WeightFormat,
    bytes: &[[i8; BLOCK]],
    multipliers: &[i32],
    row_blocks: usize,
    piece_blocks: std::ops::Range<usize>,
    inputs: &mut [InputBlock],
) {
    let are_bytes = matches!(format, WeightFormat::Q4Table | WeightFormat::Q8);
    let bias = if are_bytes { S::WEIGHT_BIAS } else { 1 << (format.code_bits() - 1) };
    let start = |[low, high]: [i16; 2]| {
        if S::SUMS_HALVES {
            cast([low, high].map(|sum| sum.wrapping_mul(-bias as i16)))
        } else {
            -bias * (i32::from(low) + i32::from(high))
        }
    };
    let join = |a: [i16; 2], b: [i16; 2]| [a[0].wrapping_add(b[0]), a[1].wrapping_add(b[1])];
    let mut inputs = inputs.iter_mut();
    for (first_row, height) in tiles::<S>(bytes.len() / row_blocks) {
        for block in piece_blocks.clone() {
            for (row, input) in (first_row..first_row + height).zip(&mut inputs) {
                let index = row * row_blocks + block;
                let pairs: [[i8; 2]; BLOCK / 2] = cast(bytes[index]);
                let halves: [[[i16; 2]; 4]; 4] = cast(pairs.map(|[a, b]| i16::from(a).wrapping_add(b.into())));
                let sixteens = halves.map(|[a, b, c, d]| join(join(a, b), join(c, d)));
                let groups = [join(sixteens[0], sixteens[1]), join(sixteens[2], sixteens[3])];
                *input = InputBlock {
                    quads: cast(bytes[index]),
                    starts: if format.group_len() == 16 {
                        sixteens.map(start)
                    } else {
                        [start(groups[0]), start(groups[1]), 0, 0]
                    },
                    sums: groups.map(|[low, high]| low.wrapping_add(high)),
                    multiplier: multipliers[index],
                };
            }
        }
    }
}

/// Gives each code of some blocks a byte, and returns the part of `expanded` that holds them.
fn expand<'a, C: Codes>(isa: Isa, piece: &[Words], stride: usize, expanded: &'a mut [Words]) -> &'a [Words] {
    let expanded_stride = BLOCK_QUADS + stride - C::WORDS;
    let expanded = &mut expanded[..piece.len() / stride * expanded_stride];
    with_bytes!(isa, |simd| {
        for (block, out) in piece.chunks_exact(stride).zip(expanded.chunks_exact_mut(expanded_stride)) {
            let (codes, rest) = block.split_at(C::WORDS);
            let (out, out_rest) = out.split_at_mut(BLOCK_QUADS);
            for_each_quad!(|index| {
                out[index] = cast(C::quad(simd, codes, index));
            });
            out_rest[0] = rest[0];
            out_rest[rest.len() - 1] = rest[rest.len() - 1];
        }
    });
    expanded
}

/// Some blocks of a panel, and of the rows that meet them.
#[derive(Clone, Copy)]
struct Tile<'a> {
    panel: &'a [Words],
    /// The words of one block.
    stride: usize,
    inputs: &'a [InputBlock],
    /// Each block fetches `fetch_words` more words from here on.
    fetch: *const Words,
    fetch_words: usize,
}

impl Tile<'_> {
    fn run_all_rows<C: Codes>(self, isa: Isa, totals: &mut [Totals]) {
        with_bytes!(isa, |simd| self.run_tiles::<_, C>(simd, totals));
    }

    #[inline(always)]
    fn run_tiles<S: ByteSimd, C: Codes>(mut self, simd: S, totals: &mut [Totals]) {
        let blocks = self.panel.len() / self.stride;
        for (first, height) in tiles::<S>(totals.len()) {
            let tile = Tile { inputs: &self.inputs[first * blocks..][..height * blocks], ..self };
            let totals = &mut totals[first..][..height];
            match height {
                1 => tile.add::<S, C, 1>(simd, &mut totals.as_chunks_mut().0[0]),
                2 => tile.add::<S, C, 2>(simd, &mut totals.as_chunks_mut().0[0]),
                _ if const { widest_tile::<S>() == 4 } => tile.add::<S, C, 4>(simd, &mut totals.as_chunks_mut().0[0]),
                _ => tile.add::<S, C, 8>(simd, &mut totals.as_chunks_mut().0[0]),
            }
            self.fetch_words = 0;
        }
    }

    fn run<C: Codes, const ROWS: usize>(self, isa: Isa, totals: &mut [Totals; ROWS]) {
        with_bytes!(isa, |simd| self.add::<_, C, ROWS>(simd, totals));
    }

    #[inline(always)]
    fn add<S: ByteSimd, C: Codes, const ROWS: usize>(mut self, simd: S, totals: &mut [Totals; ROWS]) {
        let scale_words = BLOCK_QUADS / C::GROUP_QUADS / 2;
        assert!(self.stride >= C::WORDS + scale_words);
        for (block, inputs) in self.panel.chunks_exact(self.stride).zip(self.inputs.as_chunks::<ROWS>().0) {
            for _ in 0..self.fetch_words {
                simd.prefetch(self.fetch.cast());
                self.fetch = self.fetch.wrapping_add(1);
            }
            let mut sums = [simd.splat(0); ROWS];
            if let Some(&offsets) = block.get(C::WORDS + scale_words) {
                for r in 0..ROWS {
                    sums[r] = simd.dot_halves(cast(offsets), inputs[r].sums);
                }
            }
            let mut dots = sums;
            for_each_quad!(|index| {
                let group = index / C::GROUP_QUADS;
                let codes = C::quad(simd, block, index);
                for r in 0..ROWS {
                    if index.is_multiple_of(C::GROUP_QUADS) {
                        dots[r] = simd.splat(inputs[r].starts[group]);
                    }
                    let quad = simd.splat(cast(inputs[r].quads[index]));
                    dots[r] = if C::ARE_BYTES {
                        simd.dot_bytes(codes, quad, dots[r])
                    } else {
                        simd.dot_codes(codes, quad, dots[r])
                    };
                }
                if (index + 1).is_multiple_of(C::GROUP_QUADS) {
                    let scales = cast(block[C::WORDS + group / 2]);
                    for r in 0..ROWS {
                        sums[r] = if C::ARE_BYTES {
                            simd.mul_add(dots[r], simd.widen_half(scales, group % 2), sums[r])
                        } else {
                            simd.add_scaled_codes(dots[r], scales, group % 2, sums[r])
                        };
                    }
                }
            });
            for r in 0..ROWS {
                simd.add_to_totals(sums[r], inputs[r].multiplier, &mut totals[r]);
            }
        }
    }
}
