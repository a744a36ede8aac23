//! Products with a packed int8 matrix: the int8 GEMM, and the linear maps of the decode step.

use std::io;

use rayon::prelude::*;

use super::blocks::{Block, BlockSize, for_each_block};
use super::buffer::Buffer;
use super::pair_dot::{BATCH_ROWS, TILE_ROWS, multiply_batch};
use super::simd::{Int8Pairs, Isa, LANES, with_simd};
#[cfg(target_arch = "x86_64")]
use super::{quad_dot, simd::Detected};
use crate::Matrix;
use crate::decode::Linear;

/// Packing this many panels together reads whole cache lines of a row-major operand.
const PANELS_PER_PACK: usize = 8;

/// The right operand of an int8 GEMM.
pub struct PackedI8 {
    isa: Isa,
    panels: Buffer<Int8Pairs>,
    depth: usize,
    cols: usize,
}

/// A model's matrices in one buffer, so that even small ones lie in huge pages.
pub(super) struct PackedLinears {
    isa: Isa,
    panels: Buffer<Int8Pairs>,
    extents: Vec<Extent>,
}

/// Where one matrix lies among the packed ones.
#[derive(Clone, Copy)]
struct Extent {
    first_step: usize,
    /// In each panel.
    steps: usize,
    cols: usize,
}

/// An int8 matrix as panels of 16 columns, each stored in the order in which it is summed.
#[derive(Clone, Copy)]
pub(super) struct Panels<'a> {
    isa: Isa,
    panels: &'a [Int8Pairs],
    /// Pairs along the summed axis.
    steps: usize,
    cols: usize,
}

impl PackedI8 {
    /// Packs `b`.
    pub fn new(isa: Isa, b: Matrix<'_, i8>) -> Self {
        let steps = b.rows().div_ceil(2);
        let mut panels = Buffer::zeroed(b.cols().div_ceil(LANES) * steps);
        let past_odd_depth = [0; PANELS_PER_PACK * LANES];
        panels.par_chunks_mut(PANELS_PER_PACK * steps).enumerate().for_each(|(group, panels)| {
            let cols = group * PANELS_PER_PACK * LANES..b.cols().min((group + 1) * PANELS_PER_PACK * LANES);
            for (step, two_rows) in b.values().chunks(2 * b.cols()).enumerate() {
                let (even, odd) = two_rows.split_at(b.cols());
                let odd = odd.get(cols.clone()).unwrap_or(&past_odd_depth);
                for (panel, (even, odd)) in even[cols.clone()].chunks(LANES).zip(odd.chunks(LANES)).enumerate() {
                    interleave(even, odd, &mut panels[panel * steps + step]);
                }
            }
        });
        Self { isa, panels, depth: b.rows(), cols: b.cols() }
    }

    /// `out = a × self`, for whole rows of `a`.
    pub fn gemm(&self, a: &[i8], out: &mut [i32]) {
        #[cfg(target_arch = "x86_64")]
        if quad_dot::suits(a.len() / self.depth, self.depth, self.cols) {
            match self.isa.0 {
                Detected::Avx512(simd) => return quad_dot::gemm(simd, a, &self.panels, self.depth, self.cols, out),
                Detected::Avx2(simd) => return quad_dot::gemm(simd, a, &self.panels, self.depth, self.cols, out),
                Detected::Avx512Vnni(_) | Detected::Portable(_) => {}
            }
        }
        let steps = self.depth.div_ceil(2);
        let mut widened = vec![[0; 2]; a.len() / self.depth * steps];
        let rows = widened.par_chunks_mut(steps).zip(a.par_chunks(self.depth));
        rows.with_min_len((1usize << 16).div_ceil(self.depth)).for_each(|(wide, row)| {
            for (wide, &value) in wide.as_flattened_mut().iter_mut().zip(row) {
                *wide = value.into();
            }
        });
        let matrix = Panels { isa: self.isa, panels: &self.panels, steps, cols: self.cols };
        matrix.product(&widened, out, 1, |_, _, sums, out| out.copy_from_slice(sums));
    }
}

impl PackedLinears {
    /// Each row of a linear map becomes a column.
    pub(super) fn new(isa: Isa, linears: &[Linear]) -> io::Result<Self> {
        let len = |linear: &Linear| linear.outputs().div_ceil(LANES) * linear.inputs / 2;
        let mut panels = Buffer::zeroed(linears.iter().map(len).sum());
        let mut extents = Vec::new();
        let mut first = 0;
        for linear in linears {
            let own: &mut [Int8Pairs] = &mut panels[first..][..len(linear)];
            let steps = linear.inputs / 2;
            own.par_chunks_mut(steps).enumerate().try_for_each(|(index, panel)| {
                let rows = linear.read_rows(index * LANES..linear.outputs().min((index + 1) * LANES))?;
                for (lane, row) in rows.chunks_exact(linear.inputs).enumerate() {
                    for (step, pair) in panel.iter_mut().zip(row.as_chunks().0) {
                        step.0[lane] = *pair;
                    }
                }
                io::Result::Ok(())
            })?;
            extents.push(Extent { first_step: first, steps, cols: linear.outputs() });
            first += len(linear);
        }
        Ok(Self { isa, panels, extents })
    }

    pub(super) fn get(&self, index: usize) -> Panels<'_> {
        let Extent { first_step, steps, cols } = self.extents[index];
        Panels { isa: self.isa, panels: &self.panels[first_step..], steps, cols }
    }
}

impl Panels<'_> {
    /// One column, unpacked.
    pub(super) fn column(self, col: usize) -> impl Iterator<Item = i8> {
        self.panels[col / LANES * self.steps..][..self.steps].iter().flat_map(move |step| step.0[col % LANES])
    }

    /// Multiplies rows of int16 pairs by the matrix. `finish(row, first column, sums, out)` turns
    /// part of a row of sums into the same part of `out`, which has a value per `sums_per_value` sums.
    pub(super) fn product<T: Send>(
        self,
        rows: &[[i16; 2]],
        out: &mut [T],
        sums_per_value: usize,
        finish: impl Fn(usize, usize, &[i32], &mut [T]) + Sync,
    ) {
        let steps = self.steps;
        let size = BlockSize::new(rows.len() / steps, 2 * steps, self.cols, (2 * steps).max(256));
        let out_size = BlockSize { cols: size.cols / sums_per_value, ..size };
        for_each_block(out, self.cols / sums_per_value, out_size, |Block { first_row, first_col, rows: mut out }| {
            let first_col = first_col * sums_per_value;
            let cols = out[0].len() * sums_per_value;
            let panel_count = cols.div_ceil(LANES);
            let panels = &self.panels[first_col / LANES * steps..][..panel_count * steps];
            let tile_rows = match out.len() {
                count @ ..=BATCH_ROWS => count,
                // Even tiles, because a last one of one or two rows would widen every weight for little.
                count => count.div_ceil(count.div_ceil(TILE_ROWS)),
            };
            let mut sums = vec![[0; LANES]; tile_rows * panel_count];
            for (tile_row, out) in (first_row..).step_by(tile_rows).zip(out.chunks_mut(tile_rows)) {
                multiply_tile(self.isa, &rows[tile_row * steps..][..out.len() * steps], panels, steps, &mut sums);
                for (row, (sums, out)) in (tile_row..).zip(sums.chunks_exact(panel_count).zip(out)) {
                    finish(row, first_col, &sums.as_flattened()[..cols], out);
                }
            }
        });
    }
}

/// Not generic, so that the inner loops are compiled once for all epilogues.
fn multiply_tile(isa: Isa, rows: &[[i16; 2]], panels: &[Int8Pairs], steps: usize, sums: &mut [[i32; LANES]]) {
    #[cfg(target_arch = "aarch64")]
    if isa.dotprod().is_some_and(|dotprod| dotprod.try_multiply(rows, panels, steps, sums)) {
        return;
    }
    with_simd!(isa, |simd| multiply_batch(simd, rows, panels, steps, sums));
}

#[inline(always)]
fn interleave(even: &[i8], odd: &[i8], step: &mut Int8Pairs) {
    match (even.first_chunk::<LANES>(), odd.first_chunk::<LANES>()) {
        (Some(even), Some(odd)) => step.0 = std::array::from_fn(|lane| [even[lane], odd[lane]]),
        _ => {
            for (pair, (&even, &odd)) in step.0.iter_mut().zip(even.iter().zip(odd)) {
                *pair = [even, odd];
            }
        }
    }
}
