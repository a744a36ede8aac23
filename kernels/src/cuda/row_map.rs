//! The launches of a GEMM or a softmax.

use super::launch::{offset, word};
use super::product::{CHUNK_BYTES, Product};
use super::{Address, Function, Launch};
use crate::reference::F32_CHUNK;

/// Rows run in pieces of about this much input and output, which bounds the device memory of a job.
const PIECE_BYTES: usize = 128 << 20;
const F32_TILE: usize = 128;
/// An f32 product with no more rows or columns than this would waste most of a tile.
const F32_THIN: usize = 16;
const SOFTMAX_PER_THREAD: usize = 8;
const SOFTMAX_MAX_SHORT_COLS: usize = 1024 * SOFTMAX_PER_THREAD;
const SOFTMAX_SEGMENT_THREADS: usize = 256;

/// A map from rows to rows. A GEMM's right operand is `k` × `n`.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the usual letters")]
pub enum RowMap {
    GemmI8 { k: usize, n: usize },
    GemmF32 { k: usize, n: usize },
    Softmax { cols: usize },
}

/// The memory of one run of a [`RowMap`]. Each address is a multiple of 16.
#[derive(Clone, Copy, Debug, Default)]
pub struct RowBuffers {
    /// A GEMM's right operand, after [`RowMap::pack_weight`].
    pub weight: Address,
    /// The rows, as the caller has them.
    pub input: Address,
    /// [`RowMap::scratch_bytes`] of any content.
    pub scratch: Address,
    /// The result. It is written once and never read, so it may be mapped host memory.
    pub output: Address,
}

impl RowMap {
    /// The sizes of one row of input and one row of output.
    pub fn row_bytes(self) -> (usize, usize) {
        match self {
            Self::GemmI8 { k, n } => (k, 4 * n),
            Self::GemmF32 { k, n } => (4 * k, 4 * n),
            Self::Softmax { cols } => (4 * cols, 4 * cols),
        }
    }

    /// The most rows to give [`Self::launches`] at once.
    pub fn piece_rows(self) -> usize {
        let (input_bytes, output_bytes) = self.row_bytes();
        (PIECE_BYTES / (input_bytes + self.padded_row_bytes() + output_bytes)).max(1)
    }

    /// Whether the launches read each input once, so that mapped host memory serves as well as a copy.
    pub fn reads_input_once(self) -> bool {
        matches!(self, Self::Softmax { cols } if cols <= SOFTMAX_MAX_SHORT_COLS)
    }

    /// The size of the packed weight, or `None` if kernels read it as the caller has it.
    pub fn packed_weight_bytes(self) -> Option<usize> {
        self.weight_packing().map(Packing::packed_bytes)
    }

    /// The launch that packs the weight, if [`Self::packed_weight_bytes`] asks for one.
    pub fn pack_weight(self, raw: Address, packed: Address) -> Option<Launch> {
        self.weight_packing().map(|packing| packing.launch(raw, packed))
    }

    /// The scratch memory that `rows` rows need, which may be none.
    pub fn scratch_bytes(self, rows: usize) -> usize {
        let partial_bytes = match self {
            Self::GemmF32 { k, n } if is_thin(rows, n) && k > F32_CHUNK => 4 * k.div_ceil(F32_CHUNK) * rows * n,
            Self::Softmax { cols } if cols > SOFTMAX_MAX_SHORT_COLS => (8 + 4) * rows * softmax_segments(cols),
            _ => 0,
        };
        rows * self.padded_row_bytes() + partial_bytes
    }

    /// What to launch, in order.
    pub fn launches(self, rows: usize, buffers: RowBuffers) -> Vec<Launch> {
        let mut launches = Vec::new();
        let mut padded = buffers;
        if self.padded_row_bytes() > 0 {
            let packing = Packing::padding(rows, self.row_bytes().0);
            launches.push(packing.launch(buffers.input, buffers.scratch));
            padded.input = buffers.scratch;
            padded.scratch = offset(buffers.scratch, packing.packed_bytes());
        }
        match self {
            Self::GemmI8 { k, n } => {
                let RowBuffers { weight: b, input: a, output: out, .. } = padded;
                launches.push(Product { m: rows, k, n, out_stride: n, a, b, out, ..Product::default() }.launch());
            }
            Self::GemmF32 { k, n } => launches.extend(gemm_f32(rows, k, n, padded)),
            Self::Softmax { cols } => launches.extend(softmax(rows, cols, padded)),
        }
        launches
    }

    /// The size of a row's padded copy, or 0 if it needs none.
    fn padded_row_bytes(self) -> usize {
        let (input_bytes, _) = self.row_bytes();
        let usable = matches!(self, Self::Softmax { .. }) || input_bytes.is_multiple_of(CHUNK_BYTES);
        if usable { 0 } else { input_bytes.next_multiple_of(CHUNK_BYTES) }
    }

    fn weight_packing(self) -> Option<Packing> {
        match self {
            // Transposed, because `dp4a` and `mma` both take runs along K.
            Self::GemmI8 { k, n } => Some(Packing { rows: n, row_bytes: k, row_stride: 1, byte_stride: n }),
            Self::GemmF32 { k, n } if !(4 * n).is_multiple_of(CHUNK_BYTES) => Some(Packing::padding(k, 4 * n)),
            _ => None,
        }
    }
}

/// `Pack` of `pack.cu`.
#[derive(Clone, Copy)]
struct Packing {
    rows: usize,
    row_bytes: usize,
    row_stride: usize,
    byte_stride: usize,
}

impl Packing {
    fn padding(rows: usize, row_bytes: usize) -> Self {
        Self { rows, row_bytes, row_stride: row_bytes, byte_stride: 1 }
    }

    fn packed_bytes(self) -> usize {
        self.rows * self.row_bytes.next_multiple_of(CHUNK_BYTES)
    }

    fn launch(self, from: Address, to: Address) -> Launch {
        let words = [self.rows, self.row_bytes, self.row_stride, self.byte_stride].map(word);
        flat(Function::PACK_ROWS, self.packed_bytes() / CHUNK_BYTES, 256, &[from, to], &words)
    }
}

/// A launch with at least `total` threads, in blocks of `threads`.
fn flat(function: Function, total: usize, threads: usize, addresses: &[Address], words: &[u32]) -> Launch {
    assert!(total <= 1 << 31, "{function:?} numbers its {total} threads in 32 bits");
    Launch::new(function, total.div_ceil(threads), threads, addresses, words)
}

fn is_thin(m: usize, n: usize) -> bool {
    m.min(n) <= F32_THIN
}

fn gemm_f32(m: usize, k: usize, n: usize, RowBuffers { weight, input, scratch, output }: RowBuffers) -> Vec<Launch> {
    let sizes = [m, k, n].map(word);
    if !is_thin(m, n) {
        let tiles = m.div_ceil(F32_TILE) * n.div_ceil(F32_TILE);
        return vec![Launch::new(Function::GEMM_F32_TILE, tiles, 256, &[input, weight, output], &sizes)];
    }
    // The chunks of the definition are the only way to split K that keeps its bits.
    let chunks = k.div_ceil(F32_CHUNK);
    let threads = chunks * m.div_ceil(4) * n.div_ceil(4);
    let sum_chunks = |to| flat(Function::GEMM_F32_CHUNKS, threads, 128, &[input, weight, to], &sizes);
    if chunks == 1 {
        return vec![sum_chunks(output)];
    }
    let add_chunks = flat(Function::GEMM_F32_ADD_CHUNKS, m * n, 128, &[scratch, output], &[m * n, chunks].map(word));
    vec![sum_chunks(scratch), add_chunks]
}

fn softmax_segments(cols: usize) -> usize {
    cols.div_ceil(SOFTMAX_SEGMENT_THREADS * SOFTMAX_PER_THREAD)
}

fn softmax(rows: usize, cols: usize, RowBuffers { input, scratch, output, .. }: RowBuffers) -> Vec<Launch> {
    if cols > SOFTMAX_MAX_SHORT_COLS {
        let blocks = rows * softmax_segments(cols);
        let threads = SOFTMAX_SEGMENT_THREADS;
        let addresses = [input, output, scratch, offset(scratch, 8 * blocks)];
        let launch = |function| Launch::new(function, blocks, threads, &addresses, &[rows, cols, threads].map(word));
        return Function::SOFTMAX_LONG.map(launch).into();
    }
    // A team is a power of two of one warp's lanes, or else whole warps that make a block.
    let (team, threads) = match cols.div_ceil(SOFTMAX_PER_THREAD) {
        needed @ ..=32 => (needed.next_power_of_two(), 128),
        needed => (needed.next_multiple_of(32), needed.next_multiple_of(32)),
    };
    vec![flat(Function::SOFTMAX_SHORT, rows * team, threads, &[input, output, 0, 0], &[rows, cols, team].map(word))]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{MAX_GEMM_I8_DEPTH, MAX_SOFTMAX_COLS, MAX_TENSOR_BYTES};

    #[test]
    fn the_largest_jobs_fit_a_grid_and_bounded_scratch() {
        let sizes = [1, 2, 17, 65, 257, 8193, MAX_GEMM_I8_DEPTH, MAX_SOFTMAX_COLS, 10_000_000, 1 << 28];
        let mut maps = Vec::new();
        for (k, n) in sizes.into_iter().flat_map(|k| sizes.map(|n| (k, n))) {
            maps.extend((k <= MAX_GEMM_I8_DEPTH && k * n <= MAX_TENSOR_BYTES).then_some(RowMap::GemmI8 { k, n }));
            maps.extend((4 * k * n <= MAX_TENSOR_BYTES).then_some(RowMap::GemmF32 { k, n }));
            maps.extend((k == 1 && n <= MAX_SOFTMAX_COLS).then_some(RowMap::Softmax { cols: n }));
        }
        for map in maps {
            for rows in [1, 8, 16, 17, usize::MAX].map(|rows| rows.min(map.piece_rows())) {
                assert!(map.scratch_bytes(rows) <= MAX_TENSOR_BYTES + PIECE_BYTES, "{map:?} on {rows} rows");
                for launch in map.launches(rows, RowBuffers::default()).into_iter().chain(map.pack_weight(0, 0)) {
                    assert!((1..1 << 31).contains(&launch.blocks), "{map:?}: {launch:?}");
                    assert!(launch.threads <= 1024 && launch.threads % 32 == 0, "{map:?}: {launch:?}");
                }
            }
        }
    }

    #[test]
    fn the_longest_softmax_row_has_a_thread_for_each_segment() {
        assert!(softmax_segments(MAX_SOFTMAX_COLS) <= SOFTMAX_SEGMENT_THREADS);
    }

    #[test]
    fn aligned_operands_take_one_launch_and_no_scratch() {
        for map in [RowMap::GemmI8 { k: 4096, n: 4096 }, RowMap::GemmF32 { k: 4096, n: 4096 }] {
            assert_eq!((map.launches(4096, RowBuffers::default()).len(), map.scratch_bytes(4096)), (1, 0));
            assert!(map.piece_rows() >= 4096);
        }
    }
}
