//! How the size of work is counted, and the sample work that calibration runs.

use std::sync::Arc;

use joulemux_fabrics::{Fabric, RunError, Sequences, run_tensor};
use joulemux_kernels::decode::{Plan, Row, Shape, Slot, seeded_plan};
use joulemux_kernels::{GemmShape, Tensor, TensorPlan, TensorWork, Values, random};
use joulemux_scheduler::{Operation, Work};

/// Moving or packing one value costs about as much as this many multiply-adds.
const MOVE_COST: u64 = 32;
/// The rows of a sample prefill, and the positions of a sample move.
const SAMPLE_ROWS: u32 = 32;
const SAMPLE_SLOT: Slot = Slot(0);

/// A GEMM counts its multiply-adds and the values that it moves. A softmax counts its values.
pub(crate) fn tensor_work(work: TensorWork<'_>) -> Work {
    match work {
        TensorWork::GemmI8 { shape, .. } => gemm_work(Operation::GemmI8, shape),
        TensorWork::GemmF32 { shape, .. } => gemm_work(Operation::GemmF32, shape),
        TensorWork::Softmax { x, .. } => Work { operation: Operation::Softmax, size: x.len() as u64 },
    }
}

fn gemm_work(operation: Operation, GemmShape { batch, m, k, n }: GemmShape) -> Work {
    let [batch, m, k, n] = [batch, m, k, n].map(|size| size as u64);
    Work { operation, size: batch * (m * k * n + MOVE_COST * (m * k + k * n + m * n)) }
}

/// The multiply-adds of a step of `rows` rows, the first at `position`, with one row of logits.
pub(crate) fn step_work(shape: &Shape, position: u32, rows: u32) -> Work {
    let mean_visible = u64::from(position) + u64::from(rows).div_ceil(2);
    let attention = 2 * (shape.layers * shape.query_width()) as u64 * mean_visible;
    let size = u64::from(rows) * (shape.layer_weights() + attention) + shape.head_weights();
    Work { operation: if rows == 1 { Operation::Decode } else { Operation::Prefill }, size }
}

pub(crate) fn load_work(plan: &Plan) -> Work {
    Work { operation: Operation::LoadWeights, size: plan.weight_bytes() }
}

pub(crate) fn move_work(shape: &Shape, positions: u32) -> Work {
    Work { operation: Operation::MoveKv, size: shape.kv_bytes_per_position() * u64::from(positions) }
}

/// One size of one operation, described without its data.
#[derive(Clone, Copy)]
pub(super) struct Sample {
    operation: Operation,
    /// The side of a GEMM or a softmax, or the hidden size of a model.
    side: usize,
}

/// A sample that is ready to run, any number of times.
pub(super) type Repeatable<'a> = Box<dyn FnMut() -> Result<(), RunError> + 'a>;

impl Sample {
    pub(super) const TENSOR_OPERATIONS: [Operation; 3] = [Operation::GemmI8, Operation::GemmF32, Operation::Softmax];
    pub(super) const MODEL_OPERATIONS: [Operation; 4] =
        [Operation::Decode, Operation::Prefill, Operation::LoadWeights, Operation::MoveKv];

    /// Large enough to tell two sets of kernels apart, and small enough for a software GPU.
    pub(super) const RACE: [Self; 2] =
        [Self { operation: Operation::GemmI8, side: 256 }, Self { operation: Operation::Decode, side: 256 }];

    /// The operation's samples, smallest first. The largest model is beyond a processor's caches.
    pub(super) fn all(operation: Operation) -> impl Iterator<Item = Self> {
        let sides: &[usize] = match operation {
            Operation::GemmI8 | Operation::GemmF32 => &[4, 32, 128, 256, 512, 1024, 2048],
            Operation::Softmax => &[4, 64, 256, 1024, 2048],
            Operation::MoveKv => &[64, 256],
            Operation::Decode | Operation::Prefill | Operation::LoadWeights => &[64, 256, 512, 1024],
        };
        sides.iter().map(move |&side| Self { operation, side })
    }

    fn shape(self) -> Shape {
        let (hidden, heads) = (self.side, self.side / 64);
        let (layers, kv_heads) = (heads.min(6), heads.div_ceil(4));
        Shape {
            layers,
            hidden,
            intermediate: 2 * hidden,
            heads,
            kv_heads,
            head_dim: 64,
            vocabulary: 8 * hidden,
            context: 64,
        }
    }

    pub(super) fn work(self) -> Work {
        let Self { operation, side } = self;
        match operation {
            Operation::GemmI8 | Operation::GemmF32 => {
                gemm_work(operation, GemmShape { batch: 1, m: side, k: side, n: side })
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

    pub(super) fn prepare(self, fabric: &dyn Fabric) -> Result<Repeatable<'_>, RunError> {
        let square = |values| Tensor::new(vec![self.side; 2], values);
        let int8s = |seed| square(Values::Int8(random::int8s(seed, self.side * self.side)));
        let floats = |seed| square(Values::Float32(random::floats(seed, self.side * self.side, [-2, 1])));
        let plan = match self.operation {
            Operation::GemmI8 => TensorPlan::gemm(int8s(1)?, int8s(2)?)?,
            Operation::GemmF32 => TensorPlan::gemm(floats(1)?, floats(2)?)?,
            Operation::Softmax => TensorPlan::softmax(floats(1)?)?,
            _ => return self.prepare_model(fabric),
        };
        Ok(Box::new(move || run_tensor(fabric, &plan).map(drop)))
    }

    fn prepare_model(self, fabric: &dyn Fabric) -> Result<Repeatable<'_>, RunError> {
        let plan = Arc::new(seeded_plan(self.shape(), 1, 0, true)?);
        if self.operation == Operation::LoadWeights {
            return Ok(Box::new(move || Ok(Sequences::load(fabric, &plan).map(drop)?)));
        }
        let count = if self.operation == Operation::Decode { 1 } else { SAMPLE_ROWS };
        let row = |position| Row { slot: SAMPLE_SLOT, position, token: position, wants_logits: position + 1 == count };
        let (rows, mut sequences) = ((0..count).map(row).collect::<Vec<_>>(), Sequences::load(fabric, &plan)?);
        if self.operation == Operation::MoveKv {
            sequences.step(&rows)?;
            return Ok(Box::new(move || sequences.read_kv(SAMPLE_SLOT, 0..count).map(drop)));
        }
        Ok(Box::new(move || sequences.step(&rows).map(drop)))
    }
}
