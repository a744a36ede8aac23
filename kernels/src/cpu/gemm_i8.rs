//! Products with a packed int8 matrix: the int8 GEMM, and the int8 linear maps of the decode step.
//!
//! A processor that has a dot product of bytes keeps the matrix in quads for [`byte_dot`]. The others keep it in pairs,
//! for [`pair_dot`] or, on x86-64 with many rows, `quad_dot`.

use std::ops::Range;

use bytemuck::{Zeroable, cast, cast_slice, cast_slice_mut};
use rayon::prelude::*;

use super::blocks::{Block, BlockSize, for_each_block};
use super::buffer::Buffer;
use super::byte_dot::{self, ByteRows};
use super::bytes::Words;
use super::pair_dot;
#[cfg(target_arch = "x86_64")]
use super::quad_dot::{self, Bands};
use super::simd::{Int8Pairs, Isa, LANES, with_simd};
use crate::Matrix;

/// Packing this many panels together reads whole cache lines of a row-major operand.
const PANELS_PER_PACK: usize = 8;

/// The right operand of an int8 GEMM.
pub struct PackedI8 {
    isa: Isa,
    words: Buffer<Words>,
    depth: usize,
    cols: usize,
}

/// The left operand, in the form that its product reads.
pub(super) enum Int8Rows<'a> {
    Bytes(ByteRows<'a>),
    Pairs {
        isa: Isa,
        rows: &'a [[i16; 2]],
        steps: usize,
    },
    #[cfg(target_arch = "x86_64")]
    Bands(Bands),
}

impl PackedI8 {
    /// Packs `b`.
    pub fn new(isa: Isa, b: Matrix<'_, i8>) -> Self {
        let panels = b.cols().div_ceil(LANES);
        let words = if isa.has_byte_dot() {
            let mut words = Buffer::zeroed(panels * b.rows().div_ceil(4));
            let flip = byte_dot::weight_flip(isa);
            pack(b, &mut words, |quads: [[i8; 4]; LANES]| Words(quads.map(|quad| cast::<_, u32>(quad) ^ flip)));
            words
        } else {
            let steps = panels * b.rows().div_ceil(2);
            let mut words = Buffer::zeroed(steps.div_ceil(2));
            pack(b, &mut cast_slice_mut(&mut words)[..steps], Int8Pairs);
            words
        };
        Self { isa, words, depth: b.rows(), cols: b.cols() }
    }

    /// `out = a × self`, for whole rows of `a`.
    pub fn gemm(&self, a: &[i8], out: &mut [i32]) {
        let Self { isa, depth, .. } = *self;
        if isa.has_byte_dot() {
            let steps = depth.div_ceil(4);
            let padded = if depth.is_multiple_of(4) { Vec::new() } else { widen::<i8, 4>(a, depth) };
            let quads = if padded.is_empty() { a.as_chunks().0 } else { &padded };
            return self.product(&Int8Rows::Bytes(ByteRows::new(isa, quads, steps, &[])), 2 * steps, out);
        }
        let steps = depth.div_ceil(2);
        #[cfg(target_arch = "x86_64")]
        if quad_dot::suits(a.len() / depth, depth, self.cols) {
            let panels = &cast_slice(&self.words)[..self.cols.div_ceil(LANES) * steps];
            return quad_dot::gemm(isa, a, panels, depth, self.cols, out);
        }
        self.product(&Int8Rows::Pairs { isa, rows: &widen::<i16, 2>(a, depth), steps }, steps, out);
    }

    /// A panel is as large as `panel_pairs` steps of pairs.
    fn product(&self, left: &Int8Rows<'_>, panel_pairs: usize, out: &mut [i32]) {
        let size = left.block_size(out.len() / self.cols, self.depth, self.cols);
        for_each_block(out, self.cols, size, |Block { first_row, first_col, rows: mut out }| {
            let cols = out[0].len();
            let panels =
                &cast_slice(&self.words)[first_col / LANES * panel_pairs..][..cols.div_ceil(LANES) * panel_pairs];
            let rows = first_row..first_row + out.len();
            left.multiply(rows, panels, cols, &mut |row, sums| out[row - first_row].copy_from_slice(sums));
        });
    }
}

impl<'a> Int8Rows<'a> {
    /// `widened` holds each byte times its block's multiplier.
    pub(super) fn of_activations(
        isa: Isa,
        bytes: &'a [i8],
        widened: &'a [i16],
        multipliers: &'a [i32],
        depth: usize,
        #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))] cols: usize,
    ) -> Self {
        if isa.has_byte_dot() {
            return Self::Bytes(ByteRows::new(isa, bytes.as_chunks().0, depth / 4, multipliers));
        }
        #[cfg(target_arch = "x86_64")]
        if quad_dot::suits(bytes.len() / depth, depth, cols) {
            return Self::Bands(Bands::new(isa, bytes, multipliers, depth, cols));
        }
        Self::Pairs { isa, rows: widened.as_chunks().0, steps: depth / 2 }
    }

    pub(super) fn block_size(&self, rows: usize, depth: usize, cols: usize) -> BlockSize {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Bands(bands) => bands.block_size(),
            _ => BlockSize::new(rows, depth, cols, depth.max(256)),
        }
    }

    /// Multiplies the rows of one block by the panels of its `cols` columns, and gives each row's sums to `finish`.
    pub(super) fn multiply(
        &self,
        rows: Range<usize>,
        panels: &[Int8Pairs],
        cols: usize,
        finish: &mut dyn FnMut(usize, &[i32]),
    ) {
        let (max_alone, max_rows) = match self {
            Self::Bytes(_) => (byte_dot::TILE_ROWS, byte_dot::TILE_ROWS),
            Self::Pairs { .. } => (pair_dot::BATCH_ROWS, pair_dot::TILE_ROWS),
            #[cfg(target_arch = "x86_64")]
            Self::Bands(_) => (rows.len(), rows.len()),
        };
        // Even tiles, because a last one of one or two rows would load every weight for little.
        let tiles = if rows.len() <= max_alone { 1 } else { rows.len().div_ceil(max_rows) };
        let tile_rows = rows.len().div_ceil(tiles);
        let panel_count = cols.div_ceil(LANES);
        let mut sums = vec![[0; LANES]; tile_rows * panel_count];
        for first in rows.clone().step_by(tile_rows) {
            let tile = first..rows.end.min(first + tile_rows);
            match self {
                Self::Bytes(left) => left.multiply(first, tile.len(), cast_slice(panels), &mut sums),
                &Self::Pairs { isa, rows, steps } => {
                    let rows = &rows[first * steps..tile.end * steps];
                    with_simd!(isa, |simd| pair_dot::multiply_batch(simd, rows, panels, steps, &mut sums));
                }
                #[cfg(target_arch = "x86_64")]
                Self::Bands(bands) => bands.multiply(first, panels, sums.as_flattened_mut(), panel_count * LANES),
            }
            for (row, sums) in tile.zip(sums.chunks_exact(panel_count)) {
                finish(row, &sums.as_flattened()[..cols]);
            }
        }
    }
}

/// Fills each panel of `b` with steps that hold `DEPTH` of its rows. What lies past the matrix is zero.
fn pack<Step: Send, const DEPTH: usize>(
    b: Matrix<'_, i8>,
    panels: &mut [Step],
    step: impl Fn([[i8; DEPTH]; LANES]) -> Step + Sync,
) {
    let steps = b.rows().div_ceil(DEPTH);
    panels.par_chunks_mut(PANELS_PER_PACK * steps).enumerate().for_each(|(group, panels)| {
        for (index, rows) in b.values().chunks(DEPTH * b.cols()).enumerate() {
            for (panel, out) in (group * PANELS_PER_PACK..).zip(panels[index..].iter_mut().step_by(steps)) {
                let mut lanes = [[0; LANES]; DEPTH];
                for (lanes, row) in lanes.iter_mut().zip(rows.chunks(b.cols())) {
                    let values = &row[panel * LANES..];
                    match values.first_chunk() {
                        Some(whole) => *lanes = *whole,
                        None => lanes[..values.len()].copy_from_slice(values),
                    }
                }
                *out = step(std::array::from_fn(|lane| std::array::from_fn(|row| lanes[row][lane])));
            }
        }
    });
}

/// The rows of `a` as `T`, each padded with zeros to whole steps.
fn widen<T: From<i8> + Zeroable + Copy + Send, const DEPTH: usize>(a: &[i8], depth: usize) -> Vec<[T; DEPTH]> {
    let steps = depth.div_ceil(DEPTH);
    let mut widened = vec![[T::zeroed(); DEPTH]; a.len() / depth * steps];
    let rows = widened.par_chunks_mut(steps).zip(a.par_chunks(depth));
    rows.with_min_len((1usize << 16).div_ceil(depth)).for_each(|(wide, row)| {
        for (wide, &value) in wide.as_flattened_mut().iter_mut().zip(row) {
            *wide = value.into();
        }
    });
    widened
}
