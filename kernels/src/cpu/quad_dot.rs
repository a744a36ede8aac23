//! The int8 product of x86-64 processors without VNNI: three instructions for four products in each lane, where
//! [`pair_dot`](super::pair_dot) takes four.
//!
//! `vpmaddubsw` sums two products of an unsigned and a signed byte, and saturates to int16. That cannot happen while
//! the unsigned bytes are at most 128, so it is given the magnitudes of `a`. With `s` as the sign of `a0`, and since
//! `-b = !b + 1`:
//!
//! ```text
//! a0 b0 + a1 b1 = s (|a0| b0 + |a1|  b1)         if a1 has the same sign
//!               = s (|a0| b0 + |a1| !b1) - a1    if not
//! ```
//!
//! None of this costs arithmetic in the inner loop. `s` is the multiplier of the `vpmaddwd` that widens the sums
//! anyway, and takes an activation's multiplier along. The terms `-a1` are summed once for each row. And the choice of `b1` or `!b1` is an address: a small piece
//! of the matrix is laid out in all four variants that two pairs can ask for, and serves many rows from the L1 cache.

use std::arch::asm;
use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};

use bytemuck::{Zeroable, cast};
use rayon::prelude::*;

use super::blocks::{Block, BlockSize, for_each_block};
use super::simd::{Detected, Int8Pairs, Isa, LANES, QuadSimd, Simd, with_simd};
use crate::fixed::BLOCK;

/// A table covers this many quads along the summed axis and this many panels, which makes half an L1 cache.
const QUADS: usize = 16;
const WIDE_PANELS: usize = 4;
/// Or two narrow ones take turns, and each row fills a quad of the next.
const NARROW_PANELS: usize = WIDE_PANELS / 2;
const TABLE_STEPS: usize = 2 * QUADS;
const TABLE_DEPTH: usize = 4 * QUADS;
/// The bits of a quad that each variant complements: none, the first pair's `b1`, the second pair's, and both.
const COMPLEMENTS: [u32; VARIANTS] = [0, 0x0000_ff00, 0xff00_0000, 0xff00_ff00];
const VARIANTS: usize = 4;
const VECTOR_BYTES: u32 = 4 * LANES as u32;
/// Filling a table takes as long as multiplying three rows by it, so fewer rows would gain nothing.
const MIN_ROWS: usize = 16;

type Variants<S> = [<S as Simd>::Ints; VARIANTS];
type Table<S, const PANELS: usize> = [[Variants<S>; PANELS]; QUADS];

/// Some rows of `a`, as the inner loop reads them.
struct Band {
    /// Every row's first segment, then every row's second, and so on.
    segments: Vec<Segment>,
    /// Each row's sum of the terms `-a1`.
    corrections: Vec<i32>,
}

/// The part of a row that meets one table.
#[derive(Clone, Copy, Zeroable)]
struct Segment {
    magnitudes: [[u8; 4]; QUADS],
    signs: [[i16; 2]; QUADS],
    /// How far each quad's variant lies from the first variant.
    offsets_bytes: [u8; QUADS],
}

/// Whether a product is large enough to repay the tables, and the padding to whole ones.
pub(super) fn suits(rows: usize, depth: usize, cols: usize) -> bool {
    let padded = depth.next_multiple_of(TABLE_DEPTH) * cols.next_multiple_of(WIDE_PANELS * LANES);
    rows >= MIN_ROWS && padded - depth * cols <= padded / 6
}

/// Runs `$body` for the instruction sets that have these kernels.
macro_rules! with_quads {
    ($isa:expr, |$simd:ident| $body:expr) => {
        match $isa.0 {
            Detected::Avx512($simd) => with_simd!(@enable $simd, $body),
            Detected::Avx2($simd, None) => with_simd!(@enable $simd, $body),
            _ => unreachable!("it has a dot product of bytes"),
        }
    };
}

fn block_size(isa: Isa, rows: usize, depth: usize, cols: usize) -> BlockSize {
    fn max_rows<S: QuadSimd>(_: S) -> usize {
        S::MAX_BAND_ROWS
    }
    BlockSize::banded(rows, depth, cols, with_quads!(isa, |simd| max_rows(simd)))
}

/// `out = a × panels`, where the panels hold a matrix of `depth` rows and `cols` columns.
pub(super) fn gemm(isa: Isa, a: &[i8], panels: &[Int8Pairs], depth: usize, cols: usize, out: &mut [i32]) {
    let size = block_size(isa, a.len() / depth, depth, cols);
    let steps = depth.div_ceil(2);
    let bands = a.par_chunks(size.rows * depth).zip(out.par_chunks_mut(size.rows * cols));
    bands.with_max_len(1).for_each(|(a, out)| {
        let band = Band::new(isa, a, &[], depth);
        for_each_block(out, cols, size, |Block { first_col, rows: mut out, .. }| {
            band.multiply(isa, &panels[first_col / LANES * steps..], steps, &mut out);
        });
    });
}

/// The activations of a step.
pub(super) struct Bands {
    isa: Isa,
    bands: Vec<Band>,
    size: BlockSize,
    steps: usize,
}

impl Bands {
    pub(super) fn new(isa: Isa, bytes: &[i8], multipliers: &[i32], depth: usize, cols: usize) -> Self {
        const { assert!(TABLE_DEPTH == BLOCK) };
        let size = block_size(isa, bytes.len() / depth, depth, cols);
        let bands = bytes.chunks(size.rows * depth).zip(multipliers.chunks(size.rows * depth / BLOCK));
        let bands = bands.map(|(bytes, multipliers)| Band::new(isa, bytes, multipliers, depth)).collect();
        Self { isa, bands, size, steps: depth / 2 }
    }

    pub(super) fn block_size(&self) -> BlockSize {
        self.size
    }

    /// Multiplies the band that starts at `first_row` by the panels of `cols` columns.
    pub(super) fn multiply(&self, first_row: usize, panels: &[Int8Pairs], sums: &mut [i32], cols: usize) {
        let mut out: Vec<&mut [i32]> = sums.chunks_exact_mut(cols).collect();
        self.bands[first_row / self.size.rows].multiply(self.isa, panels, self.steps, &mut out);
    }
}

impl Band {
    /// `multipliers` has one for each segment of each row, or none.
    fn new(isa: Isa, a: &[i8], multipliers: &[i32], depth: usize) -> Self {
        let rows = a.len() / depth;
        let row_segments = depth.div_ceil(TABLE_DEPTH);
        let mut segments = vec![Segment::zeroed(); rows * row_segments];
        let fill = |mut corrections: Vec<i32>, (index, segments): (usize, &mut [Segment])| {
            with_quads!(isa, |simd| {
                for (row, (segment, correction)) in segments.iter_mut().zip(&mut corrections).enumerate() {
                    let values = &a[row * depth..][index * TABLE_DEPTH..depth];
                    let values = values.first_chunk().copied().unwrap_or_else(|| pad(values));
                    let multiplier = multipliers.get(row * row_segments + index).map_or(1, |&multiplier| multiplier);
                    *segment = Segment::new(values, multiplier as i16, correction);
                }
            });
            corrections
        };
        let add = |a: Vec<i32>, b: Vec<i32>| a.iter().zip(b).map(|(a, b)| a.wrapping_add(b)).collect();
        let parts = segments.par_chunks_mut(rows).enumerate().with_min_len(256usize.div_ceil(rows));
        let corrections = parts.fold(|| vec![0; rows], fill).reduce_with(add).expect("a row has a segment");
        Self { segments, corrections }
    }

    fn multiply(&self, isa: Isa, panels: &[Int8Pairs], steps: usize, out: &mut [&mut [i32]]) {
        fn is_narrow<S: QuadSimd>(_: S, rows: usize) -> bool {
            (QUADS..S::NARROW_BELOW_ROWS).contains(&rows)
        }
        if with_quads!(isa, |simd| is_narrow(simd, out.len())) {
            with_quads!(isa, |simd| multiply_block::<_, NARROW_PANELS>(simd, self, panels, steps, out));
        } else {
            with_quads!(isa, |simd| multiply_block::<_, WIDE_PANELS>(simd, self, panels, steps, out));
        }
    }
}

impl Segment {
    /// Adds the segment's terms `-a1` to `correction`.
    #[inline(always)]
    fn new(values: [i8; TABLE_DEPTH], multiplier: i16, correction: &mut i32) -> Self {
        let mut magnitudes = [0; TABLE_DEPTH];
        for (magnitude, value) in magnitudes.iter_mut().zip(values) {
            *magnitude = value.unsigned_abs();
        }
        // Masks in place of branches let the compiler use vectors.
        let pairs: [i16; TABLE_STEPS] = cast(values);
        let mut signs = [0; TABLE_STEPS];
        let mut signs_differ = [0; TABLE_STEPS];
        let mut sum = 0i16;
        for i in 0..TABLE_STEPS {
            let a0 = pairs[i] << 8 >> 8;
            let a1 = pairs[i] >> 8;
            signs[i] = ((a0 >> 15) | 1).wrapping_mul(multiplier);
            signs_differ[i] = (a0 ^ a1) >> 15;
            sum = sum.wrapping_add(a1 & signs_differ[i]);
        }
        *correction -= i32::from(sum) * i32::from(multiplier);
        let mut offsets_bytes = [0; QUADS];
        for (offset, differ) in offsets_bytes.iter_mut().zip(cast::<_, [u32; QUADS]>(signs_differ)) {
            *offset = ((differ & VECTOR_BYTES) | ((differ >> 16) & (2 * VECTOR_BYTES))) as u8;
        }
        Self { magnitudes: cast(magnitudes), signs: cast(signs), offsets_bytes }
    }
}

#[inline(always)]
fn multiply_block<S: QuadSimd, const PANELS: usize>(
    simd: S,
    band: &Band,
    panels: &[Int8Pairs],
    steps: usize,
    out: &mut [&mut [i32]],
) {
    let zero = simd.splat_pair([0; 2]);
    let cols = out[0].len();
    let is_double_buffered = PANELS == NARROW_PANELS;
    let mut tables: [Table<S, PANELS>; 2] = [[[[zero; VARIANTS]; PANELS]; QUADS]; 2];
    let [mut table, mut next] = tables.each_mut();
    let mut sums = vec![[zero; PANELS]; out.len()];
    for (first_col, panels) in (0..cols).step_by(PANELS * LANES).zip(panels.chunks(PANELS * steps)) {
        for (sums, &correction) in sums.iter_mut().zip(&band.corrections) {
            *sums = [simd.splat_pair(cast(correction)); PANELS];
        }
        let mut is_filled = false;
        for (first_step, segments) in (0..steps).step_by(TABLE_STEPS).zip(band.segments.chunks_exact(out.len())) {
            if is_filled {
                std::mem::swap(&mut table, &mut next);
            } else {
                // Past the last column the table is stale, and its sums are dropped.
                for p in 0..(cols - first_col).div_ceil(LANES).min(PANELS) {
                    fill_table(simd, &panels[p * steps..][first_step..steps], p, table);
                }
            }
            let next_step = first_step + TABLE_STEPS;
            is_filled = is_double_buffered && next_step + TABLE_STEPS <= steps && panels.len() == PANELS * steps;
            // Each row fetches a quad of a later table. All at once, they would stall the loop.
            let mut ahead = panels.as_ptr().wrapping_add(next_step + usize::from(is_double_buffered) * TABLE_STEPS);
            for (row, (segment, sums)) in segments.iter().zip(&mut sums).enumerate() {
                for p in 0..PANELS {
                    // SAFETY: every x86-64 processor has the instruction, and it never faults.
                    unsafe { _mm_prefetch::<_MM_HINT_T1>(ahead.wrapping_add(p.wrapping_mul(steps)).cast()) };
                }
                ahead = in_one_register(ahead.wrapping_add(2));
                if is_double_buffered && is_filled && row < QUADS {
                    for (p, variants) in next[row].iter_mut().enumerate() {
                        let quad = panels[p * steps + next_step + 2 * row..].first_chunk().expect("the table is whole");
                        fill_quad(simd, quad, variants);
                    }
                }
                add_segment(simd, segment, table, sums);
            }
        }
        for (sums, out) in sums.iter().zip(&mut *out) {
            for (&sums, out) in sums.iter().zip(out[first_col..].chunks_mut(LANES)) {
                match out.first_chunk_mut() {
                    Some(whole) => *whole = simd.ints(sums),
                    None => out.copy_from_slice(&simd.ints(sums)[..out.len()]),
                }
            }
        }
    }
}

/// Lays out the first steps of `panel` as the table's panel `p`.
#[inline(always)]
fn fill_table<S: QuadSimd, const PANELS: usize>(simd: S, panel: &[Int8Pairs], p: usize, table: &mut Table<S, PANELS>) {
    let steps: &[Int8Pairs; TABLE_STEPS] = match panel.first_chunk() {
        Some(steps) => steps,
        None => &pad(panel),
    };
    for (steps, entries) in steps.as_chunks().0.iter().zip(table) {
        fill_quad(simd, steps, &mut entries[p]);
    }
}

#[inline(always)]
fn fill_quad<S: QuadSimd>(simd: S, steps: &[Int8Pairs; 2], variants: &mut Variants<S>) {
    let quads = simd.load_quads(steps);
    for (variant, complement) in variants.iter_mut().zip(COMPLEMENTS) {
        *variant = simd.xor(quads, simd.splat_pair(cast(complement)));
    }
}

#[cold]
fn pad<T: Copy + Default, const LEN: usize>(values: &[T]) -> [T; LEN] {
    let mut padded = [T::default(); LEN];
    padded[..values.len()].copy_from_slice(values);
    padded
}

/// Sums may wrap on the way, since the last ones fit.
#[inline(always)]
fn add_segment<S: QuadSimd, const PANELS: usize>(
    simd: S,
    segment: &Segment,
    table: &Table<S, PANELS>,
    sums: &mut [S::Ints; PANELS],
) {
    const { assert!(size_of::<S::Ints>() == VECTOR_BYTES as usize) };
    let mut tile = *sums;
    let table = in_one_register(table.as_ptr().cast::<S::Ints>());
    // The compiler declines to unroll this loop, which then loses all that the method gains.
    macro_rules! add_quads {
        ($($q:literal)*) => {
            let _: [usize; QUADS] = [$($q),*];
            $(
                let magnitudes = simd.splat_pair(cast(segment.magnitudes[$q]));
                let signs = simd.splat_pair(segment.signs[$q]);
                let chosen = in_one_register(table.wrapping_byte_add(segment.offsets_bytes[$q].into()));
                for (p, sums) in tile.iter_mut().enumerate() {
                    // SAFETY: the offset is that of one of the variants, so this is `table[q][p][variant]`.
                    let quads = unsafe { chosen.add(($q * PANELS + p) * VARIANTS).read() };
                    *sums = simd.dot_quads(magnitudes, quads, signs, *sums);
                }
            )*
        };
    }
    add_quads!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
    *sums = tile;
}

/// Hides how an address was formed. An operand at a base plus an index takes two slots to issue, not one.
#[inline(always)]
fn in_one_register<T>(pointer: *const T) -> *const T {
    let mut address = pointer.expose_provenance();
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(reg) address, options(pure, nomem, nostack, preserves_flags)) };
    std::ptr::with_exposed_provenance(address)
}

#[cfg(test)]
mod tests {
    use super::suits;
    use crate::conformance::{self, Input};
    use crate::cpu::{Isa, PackedI8};
    use crate::random::int8s;
    use crate::{Matrix, Values, reference};

    /// Returns the product, on which every instruction set agrees with the reference.
    fn agreed_product(a: &[i8], b: Matrix<'_, i8>) -> Vec<i32> {
        let rows = a.len() / b.rows();
        let depth = b.rows();
        let cols = b.cols();
        assert!(suits(rows, depth, cols), "{rows} × {depth} × {cols} takes another path");
        let mut expected = vec![0; rows * cols];
        reference::gemm_i8(a, b, &mut expected);
        for isa in Isa::available() {
            let mut out = vec![i32::MIN; rows * cols];
            PackedI8::new(isa, b).gemm(a, &mut out);
            assert!(out == expected, "{isa} differs at {rows} × {depth} × {cols}");
        }
        expected
    }

    #[test]
    fn ragged_edges_are_exact() {
        for (seed, depth) in (0..).zip([61, 62, 63, 64, 125, 449, 450, 451, 452]) {
            for [rows, cols] in [[16, 64], [17, 63], [47, 367], [65, 319], [131, 127]] {
                agreed_product(&int8s(seed, rows * depth), Matrix::new(&int8s(!seed, depth * cols), cols));
            }
        }
        // Whole panels are missing from the last table of these.
        for cols in [321, 336, 337, 368] {
            agreed_product(&int8s(1, 16 * 128), Matrix::new(&int8s(2, 128 * cols), cols));
        }
    }

    #[test]
    fn no_quad_of_extreme_values_saturates() {
        let values = [-128, -127, -1, 0, 127];
        let depth = 64;
        let quads = 5usize.pow(4);
        let value = |quad: usize, k: usize| values[quad / 5usize.pow(k as u32 % 4) % 5];
        let a: Vec<i8> = (0..quads * depth).map(|i| value(i / depth, i % depth)).collect();
        let b: Vec<i8> = (0..depth * quads).map(|i| value(i % quads, i / quads)).collect();
        agreed_product(&a, Matrix::new(&b, quads));
    }

    #[test]
    fn the_deepest_sums_are_exact() {
        let rows = 16;
        let depth = 131_071;
        let cols = 55;
        let pairs = [[-128, -128], [127, 127], [-128, 127], [127, -128]];
        let a: Vec<i8> = (0..rows * depth).map(|i| pairs[i / depth % 4][i % depth % 2]).collect();
        let b: Vec<i8> = (0..depth * cols).map(|i| pairs[i % cols % 4][i / cols % 2]).collect();
        assert_eq!(agreed_product(&a, Matrix::new(&b, cols))[0], 131_071 << 14);
    }

    #[test]
    fn admission_reaches_the_tables_with_ragged_edges_and_extreme_values() {
        let reaches = |case: conformance::Case| {
            let Input::Gemm(a, b) = case.input else { return false };
            let (Ok(a), Ok(b)) = (a.build(), b.build()) else { return false };
            let (&[rows, depth], &[_, cols], Values::Int8(values)) = (a.shape(), b.shape(), a.values()) else {
                return false;
            };
            suits(rows, depth, cols) && depth % 2 == 1 && cols % 2 == 1 && values.starts_with(&[-128, -128])
        };
        assert!(conformance::cases().into_iter().any(reaches));
    }
}
