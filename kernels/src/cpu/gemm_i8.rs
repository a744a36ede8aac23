//! Products with a packed int8 matrix: the int8 GEMM, and the linear maps of the decode step.

use std::io;

use rayon::prelude::*;

use super::blocks::{Block, BlockSize, for_each_block};
use super::pair_dot::{TILE_ROWS, multiply};
use super::simd::{Int8Pairs, Isa, LANES, with_simd};
use crate::Matrix;
use crate::decode::Linear;

/// Packing this many panels together reads whole cache lines of a row-major operand.
const PANELS_PER_PACK: usize = 8;

/// An int8 matrix as panels of 16 columns, each stored in the order in which it is summed.
pub struct PackedI8 {
    isa: Isa,
    panels: Vec<Int8Pairs>,
    depth: usize,
    cols: usize,
}

impl PackedI8 {
    /// Packs the right operand of a GEMM.
    pub fn new(isa: Isa, b: Matrix<'_, i8>) -> Self {
        let mut packed = Self::zeroed(isa, b.rows(), b.cols());
        let steps = packed.steps();
        let past_odd_depth = [0; PANELS_PER_PACK * LANES];
        packed.panels.par_chunks_mut(PANELS_PER_PACK * steps).enumerate().for_each(|(group, panels)| {
            let cols = group * PANELS_PER_PACK * LANES..b.cols().min((group + 1) * PANELS_PER_PACK * LANES);
            for (step, two_rows) in b.values().chunks(2 * b.cols()).enumerate() {
                let (even, odd) = two_rows.split_at(b.cols());
                let odd = odd.get(cols.clone()).unwrap_or(&past_odd_depth);
                for (panel, (even, odd)) in even[cols.clone()].chunks(LANES).zip(odd.chunks(LANES)).enumerate() {
                    interleave(even, odd, &mut panels[panel * steps + step]);
                }
            }
        });
        packed
    }

    /// Packs a linear map, each of whose rows becomes a column.
    pub(super) fn from_linear(isa: Isa, linear: &Linear) -> io::Result<Self> {
        let mut packed = Self::zeroed(isa, linear.inputs, linear.outputs());
        let steps = packed.steps();
        packed.panels.par_chunks_mut(steps).enumerate().try_for_each(|(index, panel)| {
            let rows = linear.read_rows(index * LANES..linear.outputs().min((index + 1) * LANES))?;
            for (lane, row) in rows.chunks_exact(linear.inputs).enumerate() {
                panel.iter_mut().zip(row.as_chunks().0).for_each(|(step, pair)| step.0[lane] = *pair);
            }
            io::Result::Ok(())
        })?;
        Ok(packed)
    }

    fn zeroed(isa: Isa, depth: usize, cols: usize) -> Self {
        Self { isa, panels: vec![Int8Pairs::default(); cols.div_ceil(LANES) * depth.div_ceil(2)], depth, cols }
    }

    fn steps(&self) -> usize {
        self.depth.div_ceil(2)
    }

    /// One column, unpacked.
    pub(super) fn column(&self, col: usize) -> impl Iterator<Item = i8> {
        self.panels[col / LANES * self.steps()..][..self.steps()].iter().flat_map(move |step| step.0[col % LANES])
    }

    /// `out = a × self`, for whole rows of `a`.
    pub fn gemm(&self, a: &[i8], out: &mut [i32]) {
        let mut widened = vec![[0; 2]; a.len() / self.depth * self.steps()];
        let rows = widened.par_chunks_mut(self.steps()).zip(a.par_chunks(self.depth));
        rows.with_min_len((1usize << 16).div_ceil(self.depth)).for_each(|(wide, row)| {
            wide.as_flattened_mut().iter_mut().zip(row).for_each(|(wide, &value)| *wide = value.into());
        });
        self.product(&widened, out, 1, |_, _, sums, out| out.copy_from_slice(sums));
    }

    /// Multiplies rows of int16 pairs by the matrix. `finish(row, first column, sums, out)` turns
    /// part of a row of sums into the same part of `out`, which has a value per `sums_per_value` sums.
    pub(super) fn product<T: Send>(
        &self,
        rows: &[[i16; 2]],
        out: &mut [T],
        sums_per_value: usize,
        finish: impl Fn(usize, usize, &[i32], &mut [T]) + Sync,
    ) {
        let steps = self.steps();
        let size = BlockSize::new(rows.len() / steps, self.depth, self.cols, self.depth.max(256));
        let out_size = BlockSize { cols: size.cols / sums_per_value, ..size };
        for_each_block(out, self.cols / sums_per_value, out_size, |Block { first_row, first_col, rows: mut out }| {
            let (first_col, cols) = (first_col * sums_per_value, out[0].len() * sums_per_value);
            let panel_count = cols.div_ceil(LANES);
            let panels = &self.panels[first_col / LANES * steps..][..panel_count * steps];
            let mut sums = vec![[0; LANES]; out.len().min(TILE_ROWS) * panel_count];
            for (tile_row, out) in (first_row..).step_by(TILE_ROWS).zip(out.chunks_mut(TILE_ROWS)) {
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
    with_simd!(isa, |simd| multiply(simd, rows, panels, steps, sums));
}

#[inline(always)]
fn interleave(even: &[i8], odd: &[i8], step: &mut Int8Pairs) {
    match (even.first_chunk::<LANES>(), odd.first_chunk::<LANES>()) {
        (Some(even), Some(odd)) => step.0 = std::array::from_fn(|lane| [even[lane], odd[lane]]),
        _ => step.0.iter_mut().zip(even.iter().zip(odd)).for_each(|(pair, (&even, &odd))| *pair = [even, odd]),
    }
}
