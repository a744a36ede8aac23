//! Cuts a product's output into blocks that fit the cache and keep every thread busy.

use rayon::prelude::*;

use super::simd::LANES;

/// A block's share of the packed operand stays within this, to be reread from the L2 cache.
const PACKED_BYTES: usize = 256 << 10;
/// Fewer multiply-adds than this are not worth another thread's attention.
const MIN_BLOCK_WORK: usize = 1 << 16;
/// Several blocks per thread even out threads that run at different speeds.
const BLOCKS_PER_THREAD: usize = 6;
/// Up to this many rows, a product only streams its operand, which one long block per thread does best.
const MAX_STREAMING_ROWS: usize = 12;
/// Fewer rows would not repay fetching a block's share of the packed operand.
const MIN_WIDE_BLOCK_ROWS: usize = 96;
/// More rows would push a block's output out of the L2 cache between its passes.
const MAX_WIDE_BLOCK_ROWS: usize = 264;
/// Blocks are whole tiles of every kernel.
const COLS_MULTIPLE: usize = 64;
const ROWS_MULTIPLE: usize = 12;

/// The size of a product's blocks.
#[derive(Clone, Copy)]
pub(super) struct BlockSize {
    pub(super) rows: usize,
    pub(super) cols: usize,
}

impl BlockSize {
    /// For `[rows, depth] × [depth, cols]`, where a block rereads `col_bytes` for each of its columns.
    pub(super) fn new(rows: usize, depth: usize, cols: usize, col_bytes: usize) -> Self {
        let threads = rayon::current_num_threads();
        let max_blocks = (rows * depth * cols / MIN_BLOCK_WORK).max(1);
        let cached_cols = (PACKED_BYTES / col_bytes / COLS_MULTIPLE).max(1) * COLS_MULTIPLE;
        if rows <= MAX_STREAMING_ROWS {
            let blocks = cols.div_ceil(2 * cached_cols).next_multiple_of(threads).min(max_blocks);
            return Self { rows, cols: cols.div_ceil(blocks).next_multiple_of(LANES) };
        }
        let wanted = max_blocks.min(BLOCKS_PER_THREAD * threads);
        let block_cols = cols.div_ceil(wanted).next_multiple_of(COLS_MULTIPLE).min(cached_cols);
        let row_blocks = wanted.div_ceil(cols.div_ceil(block_cols));
        Self { rows: rows.div_ceil(row_blocks).next_multiple_of(ROWS_MULTIPLE), cols: block_cols }
    }

    /// As [`BlockSize::new`], for a kernel that unpacks its operand once for all the rows.
    pub(super) fn all_rows(rows: usize, depth: usize, cols: usize, col_bytes: usize) -> Self {
        Self { rows, ..Self::new(rows, depth, cols, col_bytes) }
    }

    /// As [`BlockSize::new`], for a kernel that copies its rows for each block: rows are divided first.
    pub(super) fn wide(rows: usize, depth: usize, cols: usize, col_bytes: usize) -> Self {
        let block_cols = (PACKED_BYTES / col_bytes).next_multiple_of(COLS_MULTIPLE);
        let row_blocks = (BLOCKS_PER_THREAD * rayon::current_num_threads()).div_ceil(cols.div_ceil(block_cols));
        match rows.div_ceil(row_blocks) {
            ..MIN_WIDE_BLOCK_ROWS => Self::new(rows, depth, cols, col_bytes),
            block_rows => {
                Self { rows: block_rows.min(MAX_WIDE_BLOCK_ROWS).next_multiple_of(ROWS_MULTIPLE), cols: block_cols }
            }
        }
    }

    /// As [`BlockSize::new`], for a kernel that keeps a band of rows in the L2 cache and streams the packed operand.
    #[cfg(target_arch = "x86_64")]
    pub(super) fn banded(rows: usize, depth: usize, cols: usize, max_rows: usize) -> Self {
        const MAX_VALUES: usize = 64 * 256;
        let bands = rows.div_ceil(max_rows);
        let wanted = (rows * depth * cols / MIN_BLOCK_WORK).clamp(1, BLOCKS_PER_THREAD * rayon::current_num_threads());
        let block_cols = cols.div_ceil(wanted.div_ceil(bands)).next_multiple_of(COLS_MULTIPLE);
        Self { rows: rows.div_ceil(bands), cols: block_cols.min(MAX_VALUES / max_rows) }
    }
}

/// A rectangle of a row-major output.
pub(super) struct Block<'a, T> {
    pub(super) first_row: usize,
    pub(super) first_col: usize,
    pub(super) rows: Vec<&'a mut [T]>,
}

/// Runs `compute` on every block of `out`, in parallel.
pub(super) fn for_each_block<T: Send>(
    out: &mut [T],
    cols: usize,
    size: BlockSize,
    compute: impl Fn(Block<'_, T>) + Sync,
) {
    for_each_block_of(out.chunks_exact_mut(cols), size, compute);
}

/// As [`for_each_block`], for rows that need not be adjacent.
pub(super) fn for_each_block_of<'a, T: Send + 'a>(
    rows: impl IntoIterator<Item = &'a mut [T]>,
    size: BlockSize,
    compute: impl Fn(Block<'_, T>) + Sync,
) {
    let mut blocks = Vec::new();
    let mut band_start = 0;
    for (index, row) in rows.into_iter().enumerate() {
        if index % size.rows == 0 {
            band_start = blocks.len();
            let block = |first_col| Block { first_row: index, first_col, rows: Vec::new() };
            blocks.extend((0..row.len()).step_by(size.cols).map(block));
        }
        for (block, part) in blocks[band_start..].iter_mut().zip(row.chunks_mut(size.cols)) {
            block.rows.push(part);
        }
    }
    blocks.into_par_iter().with_max_len(1).for_each(&compute);
}
