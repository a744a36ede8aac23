//! The f32 GEMM. Its blocks along K are the chunks of the definition, so order costs nothing.

use bytemuck::{Pod, Zeroable, pod_align_to, pod_align_to_mut};
use joulemux_util::buffers;
use rayon::prelude::*;

use super::blocks::{Block, BlockSize, for_each_block};
use super::simd::{Isa, LANES, Simd, with_simd};
use crate::Matrix;
use crate::reference::F32_CHUNK;

const MAX_TILE_ROWS: usize = 12;
/// Packing reads this many rows side by side, which the hardware can prefetch.
const ROWS_PER_PACK: usize = 8;

/// One chunk of a row of A. The padding keeps a tile's rows from sharing cache sets.
type RowChunk = [f32; F32_CHUNK + LANES];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct DepthStep([f32; LANES]);

/// An f32 matrix as, for each chunk of K, panels of 16 columns.
pub struct PackedF32 {
    isa: Isa,
    /// The panels start at its first aligned value. Fresh pages would cost as much as the packing.
    buffer: Vec<f32>,
    depth: usize,
    cols: usize,
}

impl PackedF32 {
    /// Packs the right operand of a GEMM.
    pub fn new(isa: Isa, b: Matrix<'_, f32>) -> Self {
        let panel_count = b.cols().div_ceil(LANES);
        let steps = panel_count * b.rows();
        let mut buffer = buffers::take::<f32>((steps + 1) * LANES - 1);
        let panels = &mut pod_align_to_mut::<_, DepthStep>(&mut buffer).1[..steps];
        let chunks = panels.par_chunks_mut(F32_CHUNK * panel_count).zip(b.values().par_chunks(F32_CHUNK * b.cols()));
        chunks.for_each(|(panels, rows)| {
            let depth = rows.len() / b.cols();
            for (first_k, rows) in (0..).step_by(ROWS_PER_PACK).zip(rows.chunks(ROWS_PER_PACK * b.cols())) {
                for (panel, first_col) in panels.chunks_exact_mut(depth).zip((0..).step_by(LANES)) {
                    for (step, row) in panel[first_k..].iter_mut().zip(rows.chunks(b.cols())) {
                        match row[first_col..].first_chunk() {
                            Some(&whole) => step.0 = whole,
                            None => {
                                *step = DepthStep::zeroed();
                                step.0[..b.cols() - first_col].copy_from_slice(&row[first_col..]);
                            }
                        }
                    }
                }
            }
        });
        Self { isa, buffer, depth: b.rows(), cols: b.cols() }
    }

    /// `out = a × self`, for whole rows of `a`.
    pub fn gemm(&self, a: &[f32], out: &mut [f32]) {
        let size = BlockSize::wide(a.len() / self.depth, self.depth, self.cols, 4 * F32_CHUNK);
        for_each_block(out, self.cols, size, |block| with_simd!(self.isa, |simd| self.block(simd, a, block)));
    }

    #[inline(always)]
    fn block<S: Simd>(&self, simd: S, a: &[f32], Block { first_row, first_col, mut rows }: Block<'_, f32>) {
        let panel_count = rows[0].len().div_ceil(LANES);
        let mut tile_of_a: [RowChunk; MAX_TILE_ROWS] = [[0.0; _]; _];
        let chunks = pod_align_to::<_, DepthStep>(&self.buffer).1.chunks(F32_CHUNK * self.cols.div_ceil(LANES));
        for (first_k, panels) in (0..).step_by(F32_CHUNK).zip(chunks) {
            let depth = F32_CHUNK.min(self.depth - first_k);
            let panels = &panels[first_col / LANES * depth..][..panel_count * depth];
            let mut row = 0;
            while row < rows.len() {
                let count = match rows.len() - row {
                    12.. if S::ACCUMULATORS >= 24 => 12,
                    6.. => 6,
                    4.. => 4,
                    left => left.min(2),
                };
                for (i, copy) in tile_of_a[..count].iter_mut().enumerate() {
                    copy[..depth].copy_from_slice(&a[(first_row + row + i) * self.depth + first_k..][..depth]);
                }
                let next_a = a.as_ptr().wrapping_add((first_row + row + count) * self.depth + first_k);
                let chunk =
                    Chunk { a: &tile_of_a, next_a, a_stride: self.depth, panels, depth, is_first: first_k == 0 };
                let out = &mut rows[row..row + count];
                match count {
                    12 => chunk.add_rows::<S, 12>(simd, out),
                    6 => chunk.add_rows::<S, 6>(simd, out),
                    4 => chunk.add_rows::<S, 4>(simd, out),
                    2 => chunk.add_rows::<S, 2>(simd, out),
                    _ => chunk.add_rows::<S, 1>(simd, out),
                }
                row += count;
            }
        }
    }
}

impl Drop for PackedF32 {
    fn drop(&mut self) {
        buffers::give_back(std::mem::take(&mut self.buffer));
    }
}

/// One chunk of K, for a few rows and a block's panels.
struct Chunk<'a> {
    a: &'a [RowChunk; MAX_TILE_ROWS],
    /// Where the next tile's rows start. It is only ever prefetched.
    next_a: *const f32,
    a_stride: usize,
    panels: &'a [DepthStep],
    depth: usize,
    is_first: bool,
}

impl Chunk<'_> {
    /// Takes as many panels at a time as the registers hold sums for.
    #[inline(always)]
    fn add_rows<S: Simd, const ROWS: usize>(&self, simd: S, out: &mut [&mut [f32]]) {
        let count = self.panels.len() / self.depth;
        let mut first = 0;
        while first < count {
            first += if 4 * ROWS <= S::ACCUMULATORS && count - first >= 4 {
                self.add_tile::<S, ROWS, 4>(simd, first, out)
            } else if 2 * ROWS <= S::ACCUMULATORS && count - first >= 2 {
                self.add_tile::<S, ROWS, 2>(simd, first, out)
            } else {
                self.add_tile::<S, ROWS, 1>(simd, first, out)
            };
        }
    }

    /// Returns how many panels it multiplied.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant bounds let the sums live in registers")]
    fn add_tile<S: Simd, const ROWS: usize, const PANELS: usize>(
        &self,
        simd: S,
        first_panel: usize,
        out: &mut [&mut [f32]],
    ) -> usize {
        let depth = self.depth.min(F32_CHUNK);
        let panels = &self.panels[first_panel * depth..][..PANELS * depth];
        for row in &out[..ROWS] {
            for p in 0..PANELS {
                simd.prefetch(row.as_ptr().wrapping_add((first_panel + p) * LANES).cast());
            }
        }
        // Each panel fetches one row of the next tile of A, so the fetches are spread over this tile.
        for row in first_panel..(first_panel + PANELS).min(ROWS) {
            for k in (0..depth).step_by(LANES) {
                simd.prefetch(self.next_a.wrapping_add(row * self.a_stride + k).cast());
            }
        }
        let zero = simd.splat_float(0.0);
        let mut tile = [[zero; PANELS]; ROWS];
        for k in 0..depth {
            let mut columns = [zero; PANELS];
            for p in 0..PANELS {
                // SAFETY: p < PANELS and k < depth, and `panels` has PANELS * depth steps.
                let step = unsafe { panels.get_unchecked(p.wrapping_mul(depth).wrapping_add(k)) };
                simd.prefetch(std::ptr::from_ref(step).wrapping_add(8).cast());
                columns[p] = simd.load_floats(&step.0);
            }
            for r in 0..ROWS {
                let a = simd.splat_float(self.a[r][k]);
                for p in 0..PANELS {
                    tile[r][p] = simd.fma(a, columns[p], tile[r][p]);
                }
            }
        }
        // The loop below is not unrolled. If it indexed `tile`, the sums would be kept in memory.
        let mut sums = [[[0.0; LANES]; PANELS]; ROWS];
        for r in 0..ROWS {
            for p in 0..PANELS {
                sums[r][p] = simd.floats(tile[r][p]);
            }
        }
        // The first chunk is added to +0, not stored, which turns -0 into +0. `sum * 1` is exact.
        let one = simd.splat_float(1.0);
        for (sums, row) in sums.iter().zip(out) {
            for (panel, sums) in (first_panel..).zip(sums) {
                let totals = &mut row[panel * LANES..];
                match totals.first_chunk_mut::<LANES>() {
                    Some(totals) => {
                        let before = if self.is_first { zero } else { simd.load_floats(totals) };
                        *totals = simd.floats(simd.fma(simd.load_floats(sums), one, before));
                    }
                    None => add_to_ragged_end(*sums, totals, self.is_first),
                }
            }
        }
        PANELS
    }
}

#[cold]
fn add_to_ragged_end(sums: [f32; LANES], totals: &mut [f32], is_first: bool) {
    for (total, sum) in totals.iter_mut().zip(sums) {
        *total = if is_first { 0.0 } else { *total } + sum;
    }
}
