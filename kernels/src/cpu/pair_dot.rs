//! The inner loop of every integer product: a few int16 rows times panels of 16 columns.

use super::simd::{Int8Pairs, Int16Pairs, LANES, Simd};

/// The most rows that one call of [`multiply`] takes.
pub(super) const TILE_ROWS: usize = 6;
/// The most that [`multiply_batch`] takes.
pub(super) const BATCH_ROWS: usize = 8;
const PREFETCH_BYTES: usize = 512;
const CACHE_LINE_BYTES: usize = 64;

/// One step along a panel.
pub(super) trait Pairs: Sized {
    fn load<S: Simd>(&self, simd: S) -> S::Ints;
}

impl Pairs for Int8Pairs {
    #[inline(always)]
    fn load<S: Simd>(&self, simd: S) -> S::Ints {
        simd.load_int8_pairs(self)
    }
}

impl Pairs for Int16Pairs {
    #[inline(always)]
    fn load<S: Simd>(&self, simd: S) -> S::Ints {
        simd.load_int16_pairs(self)
    }
}

/// Multiplies `rows`, up to [`TILE_ROWS`] of `depth` pairs each, by `panels`, each of `depth` steps.
/// Row r times panel p goes to `sums[r * panel count + p]`. What lies `ahead_bytes` past each step is fetched.
#[inline(always)]
pub(super) fn multiply<S: Simd, P: Pairs>(
    simd: S,
    rows: &[[i16; 2]],
    panels: &[P],
    depth: usize,
    ahead_bytes: usize,
    sums: &mut [[i32; LANES]],
) {
    match rows.len() / depth {
        1 => multiply_rows::<S, P, 1>(simd, rows, panels, depth, ahead_bytes, sums),
        2 => multiply_rows::<S, P, 2>(simd, rows, panels, depth, ahead_bytes, sums),
        3 => multiply_rows::<S, P, 3>(simd, rows, panels, depth, ahead_bytes, sums),
        4 => multiply_rows::<S, P, 4>(simd, rows, panels, depth, ahead_bytes, sums),
        5 => multiply_rows::<S, P, 5>(simd, rows, panels, depth, ahead_bytes, sums),
        6 => multiply_rows::<S, P, 6>(simd, rows, panels, depth, ahead_bytes, sums),
        count => unreachable!("{count} rows in one tile"),
    }
}

/// As [`multiply`], for up to [`BATCH_ROWS`]. Two passes of fewer rows would wait for memory in the first, and leave
/// it idle in the second, so it makes one where the registers allow.
#[inline(always)]
pub(super) fn multiply_batch<S: Simd>(
    simd: S,
    rows: &[[i16; 2]],
    panels: &[Int8Pairs],
    depth: usize,
    sums: &mut [[i32; LANES]],
) {
    let fits = const { 2 * BATCH_ROWS <= S::ACCUMULATORS };
    // A batch is the only pass over its panels, and slow enough to fetch all of the next tile's two meanwhile.
    let tile_bytes = 2 * depth * size_of::<Int8Pairs>();
    match rows.len() / depth {
        7 if fits => multiply_rows::<S, _, 7>(simd, rows, panels, depth, tile_bytes, sums),
        8 if fits => multiply_rows::<S, _, 8>(simd, rows, panels, depth, tile_bytes, sums),
        7 => multiply_in_two_passes::<S, 3>(simd, rows, panels, depth, sums),
        8 => multiply_in_two_passes::<S, 4>(simd, rows, panels, depth, sums),
        _ => multiply(simd, rows, panels, depth, PREFETCH_BYTES, sums),
    }
}

/// Four rows and then the `REST` take turns at each panel. Each pass fetches half of the next, so memory is never idle.
#[inline(always)]
fn multiply_in_two_passes<S: Simd, const REST: usize>(
    simd: S,
    rows: &[[i16; 2]],
    panels: &[Int8Pairs],
    depth: usize,
    sums: &mut [[i32; LANES]],
) {
    let count = panels.len() / depth;
    let panel_bytes = depth * size_of::<Int8Pairs>();
    let rest = &rows[4 * depth..];
    let second_half_bytes = panel_bytes + panel_bytes / 2;
    for (p, panel) in panels.chunks_exact(depth).enumerate() {
        tile::<S, _, 4, 1, 2>(simd, rows, panel, depth, panel_bytes, &mut sums[p..], count);
        tile::<S, _, REST, 1, 2>(simd, rest, panel, depth, second_half_bytes, &mut sums[4 * count + p..], count);
    }
}

/// Takes as many panels at a time as the registers hold sums for.
#[inline(always)]
fn multiply_rows<S: Simd, P: Pairs, const ROWS: usize>(
    simd: S,
    rows: &[[i16; 2]],
    panels: &[P],
    depth: usize,
    ahead_bytes: usize,
    sums: &mut [[i32; LANES]],
) {
    let count = panels.len() / depth;
    let mut first = 0;
    while first < count {
        let panels = &panels[first * depth..];
        let sums = &mut sums[first..];
        first += if 4 * ROWS <= S::ACCUMULATORS && count - first >= 4 {
            tile::<S, P, ROWS, 4, 1>(simd, rows, panels, depth, ahead_bytes, sums, count)
        } else if 2 * ROWS <= S::ACCUMULATORS && count - first >= 2 {
            tile::<S, P, ROWS, 2, 1>(simd, rows, panels, depth, ahead_bytes, sums, count)
        } else {
            tile::<S, P, ROWS, 1, 1>(simd, rows, panels, depth, ahead_bytes, sums, count)
        };
    }
}

/// Returns how many panels it multiplied. It fetches ahead at its share of the rate of all the `PASSES` over them.
#[inline(always)]
fn tile<S: Simd, P: Pairs, const ROWS: usize, const PANELS: usize, const PASSES: usize>(
    simd: S,
    rows: &[[i16; 2]],
    panels: &[P],
    depth: usize,
    ahead_bytes: usize,
    sums: &mut [[i32; LANES]],
    sums_stride: usize,
) -> usize {
    assert!(rows.len() >= ROWS * depth && panels.len() >= PANELS * depth);
    let mut tile = [[simd.splat_pair([0; 2]); PANELS]; ROWS];
    // Two steps per pass halve the instructions that do no arithmetic.
    for first in (0..depth - 1).step_by(2) {
        for p in 0..PANELS {
            let step = panels.as_ptr().wrapping_add(p.wrapping_mul(depth).wrapping_add(first / PASSES)).cast::<u8>();
            for line in (0..2 * size_of::<P>()).step_by(CACHE_LINE_BYTES) {
                simd.prefetch(step.wrapping_add(ahead_bytes).wrapping_add(line));
            }
        }
        // SAFETY: both steps are below `depth`, and the lengths are asserted above.
        unsafe {
            add_step(simd, rows, panels, depth, first, &mut tile);
            add_step(simd, rows, panels, depth, first.wrapping_add(1), &mut tile);
        }
    }
    if depth % 2 == 1 {
        // SAFETY: as above.
        unsafe { add_step(simd, rows, panels, depth, depth - 1, &mut tile) };
    }
    for r in 0..ROWS {
        for p in 0..PANELS {
            sums[r * sums_stride + p] = simd.ints(tile[r][p]);
        }
    }
    PANELS
}

/// # Safety
/// `k` must be below `depth`, with `ROWS * depth` pairs in `rows` and `PANELS * depth` steps in `panels`.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant bounds let the sums live in registers")]
unsafe fn add_step<S: Simd, P: Pairs, const ROWS: usize, const PANELS: usize>(
    simd: S,
    rows: &[[i16; 2]],
    panels: &[P],
    depth: usize,
    k: usize,
    tile: &mut [[S::Ints; PANELS]; ROWS],
) {
    let mut columns = tile[0];
    for p in 0..PANELS {
        // SAFETY: the caller vouches for the index.
        columns[p] = unsafe { panels.get_unchecked(p.wrapping_mul(depth).wrapping_add(k)) }.load(simd);
    }
    for r in 0..ROWS {
        // SAFETY: the caller vouches for the index.
        let pair = simd.splat_pair(unsafe { *rows.get_unchecked(r.wrapping_mul(depth).wrapping_add(k)) });
        for p in 0..PANELS {
            tile[r][p] = simd.dot_pairs(pair, columns[p], tile[r][p]);
        }
    }
}
