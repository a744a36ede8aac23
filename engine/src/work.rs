//! How the size of work is counted.

use joulemux_kernels::decode::{MAX_STEP_ROWS, Plan, Row, Shape};
use joulemux_kernels::{GemmShape, TensorWork};
use joulemux_scheduler::{Item, Operation, Work};

/// Moving or packing one value costs about as much as this many multiply-adds.
const MOVE_COST: u64 = 32;
/// Reading a value that is already packed on the fabric costs about this many.
const READ_COST: u64 = 2;

/// The rows of a whole chunk of a prefill.
pub(crate) const CHUNK_ROWS: u32 = MAX_STEP_ROWS as u32;

/// How a GEMM finds its right operand.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Weight {
    /// On the fabric, from an earlier run.
    Packed,
    Unpacked,
}

/// A GEMM counts its multiply-adds and the values that it moves. A softmax counts its values.
pub(crate) fn tensor_work(work: TensorWork<'_>, weight: Weight) -> Work {
    match work {
        TensorWork::GemmI8 { shape, .. } => gemm_work(Operation::GemmI8, shape, weight),
        TensorWork::GemmF32 { shape, .. } => gemm_work(Operation::GemmF32, shape, weight),
        TensorWork::Softmax { x, .. } => Work { operation: Operation::Softmax, size: x.len() as u64 },
    }
}

pub(crate) fn gemm_work(operation: Operation, shape: GemmShape, weight: Weight) -> Work {
    let [batch, m, k, n] = [shape.batch, shape.m, shape.k, shape.n].map(|size| size as u64);
    let weight_cost = if weight == Weight::Packed { READ_COST } else { MOVE_COST };
    Work { operation, size: batch * (m * k * n + MOVE_COST * (m * k + m * n) + weight_cost * k * n) }
}

/// The multiply-adds of a step of `rows` rows, the first at `position`, with one row of logits.
pub(crate) fn step_work(shape: &Shape, position: u32, rows: u32) -> Work {
    let mean_visible = u64::from(position) + u64::from(rows).div_ceil(2);
    rows_work(shape, rows.into(), u64::from(rows) * mean_visible, 1)
}

/// The multiply-adds of a step that may hold several generations.
pub(crate) fn batch_work(shape: &Shape, rows: &[Row]) -> Work {
    let visible = rows.iter().map(|row| u64::from(row.position) + 1).sum();
    rows_work(shape, rows.len() as u64, visible, rows.iter().filter(|row| row.wants_logits).count() as u64)
}

fn rows_work(shape: &Shape, rows: u64, visible_positions: u64, logit_rows: u64) -> Work {
    let attention = 2 * (shape.layers * shape.query_width()) as u64 * visible_positions;
    let size = rows * shape.layer_weights() + attention + logit_rows * shape.head_weights();
    Work { operation: if rows == 1 { Operation::Decode } else { Operation::Prefill }, size }
}

/// The prefill from `cached` tokens to `len`: its whole chunks, and its last.
pub(crate) fn prefill_items(shape: &Shape, cached: u32, len: u32, expected_ns: impl Fn(Work) -> u64) -> [Item; 2] {
    let whole_chunks = (len - cached - 1) / CHUNK_ROWS;
    let last_rows = (len - cached - 1) % CHUNK_ROWS + 1;
    let middle_chunk = step_work(shape, (cached + len - last_rows).saturating_sub(CHUNK_ROWS) / 2, CHUNK_ROWS);
    // A step of a few rows still reads every weight once.
    let one_row = step_work(shape, len - 1, 1);
    let all_rows = step_work(shape, len - last_rows, last_rows);
    let last_chunk = std::cmp::max_by_key(one_row, all_rows, |&work| expected_ns(work));
    [Item::times(middle_chunk, whole_chunks.into()), Item::times(last_chunk, 1)]
}

pub(crate) fn load_work(plan: &Plan) -> Work {
    Work { operation: Operation::LoadWeights, size: plan.weight_bytes() }
}

pub(crate) fn move_work(shape: &Shape, positions: u32) -> Work {
    Work { operation: Operation::MoveKv, size: shape.kv_bytes_per_position() * u64::from(positions) }
}

/// A generation that sets no limit is priced as if it had this many steps left.
pub(crate) const OPEN_ENDED_STEPS: u32 = 256;

pub(crate) fn expected_steps(max_steps: u32, is_open_ended: bool) -> u32 {
    max_steps.clamp(1, if is_open_ended { OPEN_ENDED_STEPS } else { u32::MAX })
}
