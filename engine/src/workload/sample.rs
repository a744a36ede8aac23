//! The sizes at which each operation is calibrated, and their seeded data.

use std::sync::Arc;

use joulemux_fabrics::Silicon;
use joulemux_kernels::decode::{Plan, Shape, seeded_plan};
use joulemux_kernels::{GemmShape, Refusal, Tensor, TensorPlan, Values, random};
use joulemux_scheduler::{Operation, Work};
use joulemux_util::buffers;

use super::{OperandCopies, Workload};
use crate::work::{Weight, gemm_work, move_work, step_work};

/// The rows of a sample prefill, and the positions of a sample move.
pub(crate) const SAMPLE_ROWS: u32 = 32;

/// One size of one operation, described without its data.
#[derive(Clone, Copy)]
pub(crate) struct SampleSize {
    operation: Operation,
    /// The side of a GEMM or a softmax, or the hidden size of a model.
    side: usize,
    operands: OperandCopies,
}

impl SampleSize {
    pub(crate) const TENSOR_OPERATIONS: [Operation; 3] = [Operation::GemmI8, Operation::GemmF32, Operation::Softmax];
    pub(crate) const MODEL_OPERATIONS: [Operation; 4] =
        [Operation::Decode, Operation::Prefill, Operation::LoadWeights, Operation::MoveKv];

    /// Large enough to tell two sets of kernels apart, and small enough for a software GPU.
    pub(crate) const RACE: [Self; 2] = [
        Self { operation: Operation::GemmI8, side: 256, operands: OperandCopies::Cold },
        Self { operation: Operation::Decode, side: 256, operands: OperandCopies::Cold },
    ];

    /// The operation's samples, smallest first. The largest would take too much of the host's memory.
    pub(crate) fn all(
        operation: Operation,
        silicon: &Silicon,
        operands: OperandCopies,
    ) -> impl Iterator<Item = Self> + use<> {
        let sides: &[usize] = match operation {
            Operation::GemmI8 | Operation::GemmF32 => &[4, 32, 128, 256, 512, 1024, 2048],
            Operation::Softmax => &[4, 64, 256, 1024, 2048],
            Operation::MoveKv => &[64, 256, 512],
            Operation::Decode | Operation::Prefill | Operation::LoadWeights => &[64, 256, 512, 1024],
        };
        let left_out = usize::from(*silicon == Silicon::Host);
        sides[..sides.len() - left_out].iter().map(move |&side| Self { operation, side, operands })
    }

    fn shape(self) -> Shape {
        let hidden = self.side;
        let heads = hidden / 64;
        Shape {
            layers: heads.min(6),
            hidden,
            intermediate: 2 * hidden,
            heads,
            kv_heads: heads.div_ceil(4),
            head_dim: 64,
            vocabulary: 8 * hidden,
            context: 64,
            wide_keys: false,
        }
    }

    pub(crate) fn work(self) -> Work {
        let Self { operation, side, .. } = self;
        match operation {
            Operation::GemmI8 | Operation::GemmF32 => {
                gemm_work(operation, GemmShape { batch: 1, m: side, k: side, n: side }, Weight::Unpacked)
            }
            Operation::Softmax => Work { operation, size: (side * side) as u64 },
            Operation::Decode => step_work(&self.shape(), 0, 1),
            Operation::Prefill => step_work(&self.shape(), 0, SAMPLE_ROWS),
            Operation::LoadWeights => {
                Work { operation, size: self.shape().layer_weights() + self.shape().head_weights() }
            }
            Operation::MoveKv => move_work(&self.shape(), SAMPLE_ROWS),
        }
    }

    pub(crate) fn workload(self) -> Result<Workload, Refusal> {
        let model = || Ok::<Arc<Plan>, Refusal>(Arc::new(seeded_plan(self.shape(), 1, 0, true)?));
        let Self { operation, side, operands } = self;
        let workload = match operation {
            Operation::GemmI8 | Operation::GemmF32 | Operation::Softmax => {
                seeded_jobs_on(operands, operation, [side; 3])?
            }
            Operation::Decode => Workload::step_on(operands, None, model()?, 0, 1),
            Operation::Prefill => Workload::step_on(operands, None, model()?, 0, SAMPLE_ROWS),
            Operation::LoadWeights => Workload::load(model()?),
            Operation::MoveKv => Workload::kv_read(model()?, SAMPLE_ROWS),
        };
        Ok(Workload { work: self.work(), ..workload })
    }
}

/// Tensor jobs of one shape, with enough different operands to keep each cold.
pub(crate) fn seeded_jobs(operation: Operation, sizes: [usize; 3]) -> Result<Workload, Refusal> {
    seeded_jobs_on(OperandCopies::Cold, operation, sizes)
}

fn seeded_jobs_on(operands: OperandCopies, operation: Operation, sizes: [usize; 3]) -> Result<Workload, Refusal> {
    let first = seeded_tensors(operation, sizes, 0)?;
    let operand_bytes: usize = first.operands().iter().map(|(_, tensor)| tensor.bytes().len()).sum();
    // A run also takes room for its packed weight and its result.
    let mut plans = vec![Arc::new(first)];
    for copy in 1..operands.copies(3 * operand_bytes as u64) {
        plans.push(Arc::new(seeded_tensors(operation, sizes, copy)?));
    }
    Ok(Workload::jobs(plans))
}

/// A GEMM of `[m, k] × [k, n]`, or a softmax of `[m, k]`.
pub(crate) fn seeded_tensors(
    operation: Operation,
    [m, k, n]: [usize; 3],
    copy: u64,
) -> Result<TensorPlan<'static>, Refusal> {
    let tensor = |seed: u64, shape: [usize; 2]| {
        let count = Tensor::element_count(&shape)?;
        if count > joulemux_kernels::MAX_TENSOR_BYTES / if operation == Operation::GemmI8 { 1 } else { 4 } {
            return Err(Refusal::TooLarge(format!("an operand of shape {shape:?} is too large; use smaller sizes")));
        }
        let values = match operation {
            Operation::GemmI8 => Values::Int8(random::int8s(2 * copy + seed, count)),
            _ => {
                // In the same kind of pages as a job's operand.
                let mut values = buffers::take_for_operand(count);
                values.copy_from_slice(&random::floats(2 * copy + seed, count, [-2, 2]));
                Values::Float32(values)
            }
        };
        Tensor::new(Vec::from(shape), values)
    };
    match operation {
        Operation::Softmax => TensorPlan::softmax(tensor(1, [m, k])?),
        _ => TensorPlan::gemm(tensor(1, [m, k])?, tensor(2, [k, n])?),
    }
}
