//! Products with int8 panels through NEON's `sdot`, which sums four products of bytes in each lane.
//!
//! Two steps of a panel are zipped into the quads that it wants. A row of int16 values becomes two
//! planes of bytes, `256 * high + low`, which are multiplied apart and joined in wrapping i32.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::cast;

use super::{Int8Pairs, LANES};

/// The sums of this many planes fill 24 of the 32 registers.
const TILE_PLANES: usize = 6;

/// The largest value whose high and low bytes are both signed.
const MAX_VALUE: i16 = 256 * 127 + 127;

/// Four bytes of a plane that are neighbours along the summed axis.
type Quad = [i8; 4];

#[derive(Clone, Copy, Debug)]
pub(in crate::cpu) struct Dotprod(());

impl Dotprod {
    pub(super) fn detect() -> Option<Self> {
        if is_aarch64_feature_detected!("dotprod") { Some(Self(())) } else { None }
    }

    /// Multiplies `rows`, each of `depth` pairs, by `panels`, each of `depth` steps. Row r times panel p goes to
    /// `sums[r * panel count + p]`. Returns false, having done nothing, if a value is too large for two signed bytes.
    #[must_use]
    pub(in crate::cpu) fn try_multiply(
        self,
        rows: &[[i16; 2]],
        panels: &[Int8Pairs],
        depth: usize,
        sums: &mut [[i32; LANES]],
    ) -> bool {
        let Some(planes) = split(rows, depth) else { return false };
        let row_count = rows.len() / depth;
        let panel_count = panels.len() / depth;
        let quads = depth.div_ceil(2);
        // The sums of high planes that were left out stay zero.
        let mut plane_sums = vec![[0; LANES]; 2 * row_count];
        for (p, panel) in panels.chunks_exact(depth).enumerate() {
            for (planes, sums) in planes.chunks(TILE_PLANES * quads).zip(plane_sums.chunks_mut(TILE_PLANES)) {
                let tile = [tile::<1>, tile::<2>, tile::<3>, tile::<4>, tile::<5>, tile::<6>][planes.len() / quads - 1];
                // SAFETY: `self` proves that the processor has `sdot`.
                unsafe { tile(planes, panel, sums) };
            }
            let (low, high) = plane_sums.split_at(row_count);
            for (r, (low, high)) in low.iter().zip(high).enumerate() {
                sums[r * panel_count + p] = std::array::from_fn(|lane| low[lane].wrapping_add(high[lane] << 8));
            }
        }
        true
    }
}

/// Every row's low plane, then every row's high plane unless all those are zero. Zeros fill each last quad.
fn split(rows: &[[i16; 2]], depth: usize) -> Option<Vec<Quad>> {
    let values = rows.as_flattened();
    let (min, max) = values.iter().fold((0, 0), |(min, max), &value| (value.min(min), value.max(max)));
    if max > MAX_VALUE {
        return None;
    }
    let has_high = min < i8::MIN.into() || max > i8::MAX.into();
    let quads = depth.div_ceil(2);
    let low_len = rows.len() / depth * quads;
    let mut planes = vec![[0; 4]; if has_high { 2 * low_len } else { low_len }];
    let (low, high) = planes.split_at_mut(low_len);
    for (row, plane) in values.chunks_exact(2 * depth).zip(low.chunks_exact_mut(quads)) {
        for (byte, &value) in plane.as_flattened_mut().iter_mut().zip(row) {
            *byte = value as i8;
        }
    }
    for (row, plane) in values.chunks_exact(2 * depth).zip(high.chunks_exact_mut(quads)) {
        // Rounding to the nearest multiple of 256 makes up for the sign of the low byte.
        for (byte, &value) in plane.as_flattened_mut().iter_mut().zip(row) {
            *byte = (value.wrapping_add(128) >> 8) as i8;
        }
    }
    Some(planes)
}

#[target_feature(enable = "dotprod")]
#[expect(clippy::needless_range_loop, reason = "constant bounds let the sums live in registers")]
fn tile<const PLANES: usize>(planes: &[Quad], panel: &[Int8Pairs], sums: &mut [[i32; LANES]]) {
    let quads = panel.len().div_ceil(2);
    assert!(planes.len() >= PLANES * quads);
    let mut tile = [[vdupq_n_s32(0); 4]; PLANES];
    for (k, steps) in panel.chunks(2).enumerate() {
        // An odd last step is zipped with itself, and its copy meets the zeros that fill the planes.
        let [a, b]: [int16x8_t; 2] = cast(steps[0].0);
        let [c, d]: [int16x8_t; 2] = cast(steps[steps.len() - 1].0);
        let columns = [vzip1q_s16(a, c), vzip2q_s16(a, c), vzip1q_s16(b, d), vzip2q_s16(b, d)];
        for plane in 0..PLANES {
            // SAFETY: plane < PLANES and k < quads, so the assertion above covers the index.
            let quad = unsafe { *planes.get_unchecked(plane.wrapping_mul(quads).wrapping_add(k)) };
            for i in 0..4 {
                tile[plane][i] = sdot(tile[plane][i], columns[i], quad);
            }
        }
    }
    for plane in 0..PLANES {
        sums[plane] = cast(tile[plane]);
    }
}

/// Adds to each lane the dot product of its four bytes with `quad`. The intrinsic is unstable in Rust 1.94.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sums: int32x4_t, columns: int16x8_t, quad: Quad) -> int32x4_t {
    // SAFETY: this function has the feature, and the instruction touches only its operands.
    unsafe {
        asm!(
            "sdot {sums:v}.4s, {columns:v}.16b, {quad:v}.4b[0]",
            sums = inout(vreg) sums,
            columns = in(vreg) columns,
            quad = in(vreg) cast::<Quad, f32>(quad),
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}
