//! Picks the kernel for an integer product. The choice rests on the shape and the format alone, so the conformance
//! corpus reaches the same kernels on every device.

use super::launch::word;
use super::{Address, Function, Launch};
use crate::decode::WeightFormat;

/// Kernels load this many bytes at once, and every row of an operand is padded to a multiple of it.
pub(super) const CHUNK_BYTES: usize = 16;
const THREADS: usize = 128;
const GEMV_TEAM_COLS: usize = 4;
const GEMV_SMALLEST_TEAM: usize = 4;

/// `Epilogue` of `product.cuh`.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Finish {
    #[default]
    Sums,
    Saturated,
    Residual,
    Wide,
    Glu,
}

/// `m` rows of `a` times `n` rows of `b`, each `k` long. Only a decode step has the last four addresses.
#[derive(Default)]
pub(super) struct Product {
    pub(super) m: usize,
    pub(super) k: usize,
    pub(super) n: usize,
    /// From one row of outputs to the next.
    pub(super) out_stride: usize,
    pub(super) format: WeightFormat,
    pub(super) finish: Finish,
    pub(super) a: Address,
    pub(super) b: Address,
    pub(super) out: Address,
    pub(super) scales: Address,
    pub(super) exponents: Address,
    pub(super) multipliers: Address,
    pub(super) gate_table: Address,
}

impl Product {
    pub(super) fn launch(&self) -> Launch {
        let Self { m, k, n, format, .. } = *self;
        let chunks = k.div_ceil(CHUNK_BYTES);
        // Two to four chunks for each thread keep many loads in flight, and the final sum cheap.
        let team = chunks.div_ceil(4).next_power_of_two().clamp(GEMV_SMALLEST_TEAM, THREADS);
        let ((function, blocks), b_stride) = match format {
            WeightFormat::Int8 => (self.int8_kernel(team), chunks),
            _ => (self.grouped_kernel(), format.row_words(k) / 4),
        };
        let addresses = [self.a, self.b, self.out, self.scales, self.exponents, self.multipliers, self.gate_table];
        let words = [m, n, chunks, self.finish as usize, team, self.out_stride, b_stride, format.descriptor()];
        Launch::new(function, blocks, THREADS, &addresses, &words.map(word))
    }

    fn int8_kernel(&self, team: usize) -> (Function, usize) {
        let Self { m, n, .. } = *self;
        let gemv_blocks = n.div_ceil(THREADS / team * GEMV_TEAM_COLS);
        let tiles = |size| m.div_ceil(size) * n.div_ceil(size);
        let is_thin = m <= 64 || n <= 64;
        match (m, self.finish) {
            (..=2, _) => (Function::GEMV_I8_2_ROWS, gemv_blocks),
            (..=8, _) => (Function::GEMV_I8_8_ROWS, gemv_blocks),
            (_, Finish::Sums) if is_thin => (Function::GEMM_I8_SMALL_TILE, tiles(32)),
            (_, Finish::Sums) => (Function::GEMM_I8_LARGE_TILE, tiles(128)),
            _ if is_thin => (Function::LINEAR_I8_SMALL_TILE, tiles(32)),
            _ => (Function::LINEAR_I8_LARGE_TILE, tiles(64)),
        }
    }

    fn grouped_kernel(&self) -> (Function, usize) {
        // A warp takes two columns.
        let gemv_blocks = self.n.div_ceil(THREADS / 32 * 2);
        match self.m {
            1 => (Function::GROUPED_GEMV_1_ROW, gemv_blocks),
            ..=4 => (Function::GROUPED_GEMV_4_ROWS, gemv_blocks),
            _ => (Function::GROUPED_TILE, self.m.div_ceil(64) * self.n.div_ceil(32)),
        }
    }
}
