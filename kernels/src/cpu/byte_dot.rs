//! int8 products on processors that sum four products of bytes in one instruction, as `vpdpbusd` and `sdot` do.
//! Arm's `smmla` takes two such steps of two rows at once.
//!
//! A step of a panel is a quad of each of its 16 columns. Where the instruction wants those unsigned, they are stored
//! with 128 added, and each row's sums start at -128 times the sum of its values. All sums wrap, and the last ones fit.

use std::array::from_fn;
use std::ops::Range;

use bytemuck::{cast, cast_slice};
use rayon::prelude::*;

use super::bytes::{ByteSimd, Quad, Words, with_bytes};
use super::simd::{Isa, LANES};
use crate::fixed::BLOCK;

/// The most rows that one call of [`ByteRows::multiply`] takes.
pub(super) const TILE_ROWS: usize = 6;
const PREFETCH_BYTES: usize = 512;

/// The left operand.
pub(super) struct ByteRows<'a> {
    isa: Isa,
    quads: &'a [Quad],
    /// The quads of one row.
    depth: usize,
    /// One for each [`BLOCK`] of each row. An int8 GEMM has none.
    multipliers: &'a [i32],
    /// Where each row's sums start.
    corrections: Vec<i32>,
}

/// What to XOR a word of signed weights with, to get them as this instruction set wants them.
pub(super) fn weight_flip(isa: Isa) -> u32 {
    fn bias<S: ByteSimd>(_: S) -> i32 {
        S::WEIGHT_BIAS
    }
    with_bytes!(isa, |simd| bias(simd)) as u32 * 0x0101_0101
}

impl<'a> ByteRows<'a> {
    pub(super) fn new(isa: Isa, quads: &'a [Quad], depth: usize, multipliers: &'a [i32]) -> Self {
        let bias = (weight_flip(isa) & 255) as i32;
        let correction = |(index, row): (usize, &[Quad])| {
            let mut multipliers = multipliers.iter().skip(index * depth * 4 / BLOCK);
            let mut total = 0i32;
            with_bytes!(isa, |simd| {
                for block in cast_slice::<_, i8>(row).chunks(BLOCK) {
                    let sum = block.iter().fold(0i16, |sum, &byte| sum.wrapping_add(byte.into()));
                    total = total.wrapping_add(i32::from(sum) * multipliers.next().unwrap_or(&1));
                }
            });
            total.wrapping_mul(-bias)
        };
        let rows = quads.par_chunks(depth).enumerate().with_min_len((1usize << 14).div_ceil(depth));
        Self { isa, quads, depth, multipliers, corrections: rows.map(correction).collect() }
    }

    /// Multiplies `count` rows from `first` on by `panels`. Row r times panel p goes to `sums[r * panel count + p]`.
    pub(super) fn multiply(&self, first: usize, count: usize, panels: &[Words], sums: &mut [[i32; LANES]]) {
        with_bytes!(self.isa, |simd| match count {
            1 => self.multiply_rows::<_, 1>(simd, first, panels, sums),
            2 => self.multiply_rows::<_, 2>(simd, first, panels, sums),
            3 => self.multiply_rows::<_, 3>(simd, first, panels, sums),
            4 => self.multiply_rows::<_, 4>(simd, first, panels, sums),
            5 => self.multiply_rows::<_, 5>(simd, first, panels, sums),
            6 => self.multiply_rows::<_, 6>(simd, first, panels, sums),
            count => unreachable!("{count} rows in one tile"),
        });
    }

    /// Takes as many panels at a time as the registers hold sums for.
    #[inline(always)]
    fn multiply_rows<S: ByteSimd, const ROWS: usize>(
        &self,
        simd: S,
        first_row: usize,
        panels: &[Words],
        sums: &mut [[i32; LANES]],
    ) {
        // The instruction sets that sum halves take another path, and need not compile this one.
        assert!(const { !S::SUMS_HALVES });
        let count = panels.len() / self.depth;
        for (sums, &correction) in sums.chunks_exact_mut(count).zip(&self.corrections[first_row..][..ROWS]) {
            sums.fill([correction; LANES]);
        }
        let mut first = 0;
        while first < count {
            let panels = &panels[first * self.depth..];
            let sums = &mut sums[first..];
            first += if const { 4 * ROWS <= S::ACCUMULATORS } && count - first >= 4 {
                self.tile::<S, ROWS, 4>(simd, first_row, panels, sums, count)
            } else if const { 2 * ROWS <= S::ACCUMULATORS } && count - first >= 2 {
                self.tile::<S, ROWS, 2>(simd, first_row, panels, sums, count)
            } else {
                self.tile::<S, ROWS, 1>(simd, first_row, panels, sums, count)
            };
        }
    }

    /// Adds to `sums`, which stay in memory, since the registers hold those of one block. Returns `PANELS`.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant bounds let the sums live in registers")]
    fn tile<S: ByteSimd, const ROWS: usize, const PANELS: usize>(
        &self,
        simd: S,
        first_row: usize,
        panels: &[Words],
        sums: &mut [[i32; LANES]],
        sums_stride: usize,
    ) -> usize {
        let depth = self.depth;
        let rows = &self.quads[first_row * depth..][..ROWS * depth];
        assert!(panels.len() >= PANELS * depth);
        let block_steps = if self.multipliers.is_empty() { depth } else { BLOCK / 4 };
        let blocks = depth / block_steps;
        for block in 0..blocks {
            let mut tile = [[simd.splat(0); PANELS]; ROWS];
            let mut steps = block * block_steps..(block + 1) * block_steps;
            if const { S::MULTIPLIES_MATRICES && ROWS > 1 } {
                let paired = steps.start..steps.end - block_steps % 2;
                tile = sum_paired_steps(simd, rows, panels, paired.clone());
                steps.start = paired.end;
            }
            for step in steps {
                let mut columns = tile[0];
                for p in 0..PANELS {
                    // SAFETY: `step` is below `depth`, and the length is asserted above.
                    let words = unsafe { panels.get_unchecked(p.wrapping_mul(depth).wrapping_add(step)) };
                    // With more rows, the panels are in the cache after the first tile.
                    if ROWS < TILE_ROWS {
                        simd.prefetch(std::ptr::from_ref(words).cast::<u8>().wrapping_add(PREFETCH_BYTES));
                    }
                    columns[p] = cast(*words);
                }
                for r in 0..ROWS {
                    // SAFETY: `step` is below `depth`, and `rows` holds `ROWS` times that.
                    let quad =
                        simd.splat(cast(unsafe { *rows.get_unchecked(r.wrapping_mul(depth).wrapping_add(step)) }));
                    for p in 0..PANELS {
                        tile[r][p] = simd.dot_bytes(columns[p], quad, tile[r][p]);
                    }
                }
            }
            for r in 0..ROWS {
                let multiplier = simd.splat(self.multipliers.get((first_row + r) * blocks + block).map_or(1, |&m| m));
                let sums = &mut sums[r * sums_stride..][..PANELS];
                for p in 0..PANELS {
                    sums[p] = cast(simd.mul_add(tile[r][p], multiplier, cast(sums[p])));
                }
            }
        }
        PANELS
    }
}

/// A tile's sums over an even number of steps, with the rows taken two at a time.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant bounds let the sums live in registers")]
fn sum_paired_steps<S: ByteSimd, const ROWS: usize, const PANELS: usize>(
    simd: S,
    rows: &[Quad],
    panels: &[Words],
    steps: Range<usize>,
) -> [[S::Vector; PANELS]; ROWS] {
    let depth = rows.len() / ROWS;
    let pairs = steps.len() / 2;
    let rows: [&[[Quad; 2]]; ROWS] = from_fn(|r| &rows[r * depth + steps.start..].as_chunks().0[..pairs]);
    let panels: [&[[Words; 2]]; PANELS] = from_fn(|p| &panels[p * depth + steps.start..].as_chunks().0[..pairs]);
    let mut tile = [[simd.splat(0); PANELS]; ROWS];
    for pair in 0..pairs {
        for p in 0..PANELS {
            if ROWS < TILE_ROWS {
                simd.prefetch(panels[p][pair].as_ptr().cast::<u8>().wrapping_add(PREFETCH_BYTES));
            }
            let columns: [S::Vector; 2] = [cast(panels[p][pair][0]), cast(panels[p][pair][1])];
            for r in (1..ROWS).step_by(2) {
                let quads = [rows[r - 1][pair], rows[r][pair]];
                [tile[r - 1][p], tile[r][p]] = simd.dot_two_rows(columns, quads, [tile[r - 1][p], tile[r][p]]);
            }
            if ROWS % 2 == 1 {
                for (column, quad) in columns.into_iter().zip(rows[ROWS - 1][pair]) {
                    tile[ROWS - 1][p] = simd.dot_bytes(column, simd.splat(cast(quad)), tile[ROWS - 1][p]);
                }
            }
        }
    }
    for p in 0..PANELS {
        for r in (1..ROWS).step_by(2) {
            [tile[r - 1][p], tile[r][p]] = simd.part_two_rows([tile[r - 1][p], tile[r][p]]);
        }
    }
    tile
}
