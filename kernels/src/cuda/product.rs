//! Picks the kernel for an int8 product. The choice rests on the shape alone, so the conformance
//! corpus reaches the same kernels on every device.

use super::launch::word;
use super::{Address, Function, Launch};

/// Kernels load this many bytes at once, and every row of an operand is padded to a multiple of it.
pub(super) const CHUNK_BYTES: usize = 16;
const THREADS: usize = 128;
const GEMV_TEAM_COLS: usize = 4;
const GEMV_SMALLEST_TEAM: usize = 4;

/// `Epilogue` of `product.cuh`.
#[derive(Clone, Copy, Default)]
pub(super) enum Finish {
    #[default]
    Sums,
    Saturated,
    Residual,
    SwiGlu,
}

/// `m` rows of `a` times `n` rows of `b`, each `k` long. Only a decode step has the last three addresses.
#[derive(Default)]
pub(super) struct Product {
    pub(super) m: usize,
    pub(super) k: usize,
    pub(super) n: usize,
    pub(super) finish: Finish,
    pub(super) a: Address,
    pub(super) b: Address,
    pub(super) out: Address,
    pub(super) scales: Address,
    pub(super) exponents: Address,
    pub(super) tables: Address,
}

impl Product {
    pub(super) fn launch(&self) -> Launch {
        let Self { m, k, n, finish, a, b, out, scales, exponents, tables } = *self;
        let chunks = k.div_ceil(CHUNK_BYTES);
        // Two to four chunks for each thread keep many loads in flight, and the final sum cheap.
        let team = chunks.div_ceil(4).next_power_of_two().clamp(GEMV_SMALLEST_TEAM, THREADS);
        let gemv_blocks = n.div_ceil(THREADS / team * GEMV_TEAM_COLS);
        let tiles = |size| m.div_ceil(size) * n.div_ceil(size);
        let (function, blocks) = match (m, n) {
            (..=2, _) => (Function::GEMV_I8_2_ROWS, gemv_blocks),
            (..=8, _) => (Function::GEMV_I8_8_ROWS, gemv_blocks),
            (..=64, _) | (_, ..=64) => (Function::GEMM_I8_SMALL_TILE, tiles(32)),
            _ => (Function::GEMM_I8_LARGE_TILE, tiles(128)),
        };
        let words = [m, n, chunks, finish as usize, team].map(word);
        Launch::new(function, blocks, THREADS, &[a, b, out, scales, exponents, tables], &words)
    }
}
