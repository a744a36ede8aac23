//! Work that can be repeated on a fabric, to time it or to let a counter resolve it.

mod kernel;
mod sample;
mod timing;

use std::sync::Arc;
use std::time::Duration;

use joulemux_fabrics::{Fabric, FabricError, Packed, RunError, Sequences, TensorRun, run_tensor};
use joulemux_kernels::TensorPlan;
use joulemux_kernels::decode::{Plan, Row, Slot};
use joulemux_protocol::TensorRef;
use joulemux_scheduler::Work;
use sha2::{Digest, Sha256};

pub(crate) use self::sample::{SAMPLE_ROWS, SampleSize, seeded_jobs, seeded_tensors};
pub(crate) use self::timing::{Stopwatch, time_runs};
use crate::weights::ModelKey;
use crate::work::{Weight, load_work, move_work, step_work, tensor_work};

/// Runs take turns among copies of their weights that fill this much, so that none finds them in a cache.
const COLD_BYTES: u64 = 40 << 20;
const MAX_COPIES: u64 = 8;
/// No job has this slot.
const SLOT: Slot = Slot(u64::MAX);

/// Work that is ready to run, any number of times.
pub(crate) trait Repeat {
    fn run(&mut self) -> Result<(), RunError>;

    /// The digest of a run's result, if it has one.
    fn digest(&mut self) -> Result<Option<String>, RunError> {
        Ok(None)
    }

    /// The mean run on the device's own clock, over about `duration`, if it has such a clock.
    fn device_ns(&mut self, _duration: Duration) -> Result<Option<u64>, RunError> {
        Ok(None)
    }
}

impl<F: FnMut() -> Result<(), RunError>> Repeat for F {
    fn run(&mut self) -> Result<(), RunError> {
        self()
    }
}

pub(crate) type PreparedRuns<'a> = Result<Box<dyn Repeat + 'a>, RunError>;
type Prepare = dyn for<'a> Fn(&'a dyn Fabric, Option<&'a mut Sequences>) -> PreparedRuns<'a> + Send + Sync;

#[derive(Clone)]
pub(crate) struct Workload {
    pub(crate) work: Work,
    /// The model whose resident weights it uses, where a fabric has them.
    pub(crate) model: Option<ModelKey>,
    pub(crate) prepare: Arc<Prepare>,
}

/// How many copies of their operands runs have.
#[derive(Clone, Copy)]
pub(crate) enum OperandCopies {
    /// Enough that each run finds them in memory, as a job does.
    Cold,
    /// It may be in a cache.
    One,
}

impl OperandCopies {
    /// How many copies of this size the runs take turns among.
    fn copies(self, size_bytes: u64) -> u64 {
        match self {
            Self::Cold => (COLD_BYTES / size_bytes.max(1)).clamp(1, MAX_COPIES),
            Self::One => 1,
        }
    }
}

impl Workload {
    pub(crate) fn new(
        work: Work,
        prepare: impl for<'a> Fn(&'a dyn Fabric, Option<&'a mut Sequences>) -> PreparedRuns<'a> + Send + Sync + 'static,
    ) -> Self {
        Self { work, model: None, prepare: Arc::new(prepare) }
    }

    /// Plans of one shape in turn, each run as a job is. The first gives the digest.
    pub(crate) fn jobs(plans: Vec<Arc<TensorPlan<'static>>>) -> Self {
        let work = tensor_work(plans[0].work(), Weight::Unpacked);
        Self::new(work, move |fabric, _| Ok(Box::new(TensorRuns { fabric, plans: plans.clone(), turn: 0 })))
    }

    /// A kernel alone, the way other libraries are timed: its output buffer is reused.
    pub(crate) fn kernel(plan: TensorPlan<'static>, weight: Weight) -> Self {
        let plan = Arc::new(plan);
        Self::new(tensor_work(plan.work(), weight), move |fabric, _| Ok(kernel::runs(fabric, &plan, weight)))
    }

    /// A job whose weight is already packed.
    pub(crate) fn packed_job(plan: Arc<TensorPlan<'static>>) -> Self {
        Self::new(tensor_work(plan.work(), Weight::Packed), move |fabric, _| {
            let plan = Arc::clone(&plan);
            let mut packed = Packed::default();
            let mut job = move || {
                let mut run = TensorRun::reusing(std::mem::take(&mut packed));
                run.advance(fabric, &plan, usize::MAX)?;
                packed = run.into_packed();
                Ok(())
            };
            job()?;
            Ok(Box::new(job))
        })
    }

    /// A step of `rows` rows, after `position` earlier ones.
    pub(crate) fn step(model: Option<ModelKey>, plan: Arc<Plan>, position: u32, rows: u32) -> Self {
        Self::step_on(OperandCopies::Cold, model, plan, position, rows)
    }

    fn step_on(operands: OperandCopies, model: Option<ModelKey>, plan: Arc<Plan>, position: u32, rows: u32) -> Self {
        let work = step_work(plan.shape(), position, rows);
        let workload = Self::new(work, move |fabric, resident| {
            let count = if resident.is_some() { 0 } else { operands.copies(plan.weight_bytes()) };
            let own = (0..count).map(|_| Sequences::load(fabric, &plan)).collect::<Result<_, FabricError>>()?;
            let mut steps = StepRuns { resident, own, rows: sample_rows(&plan, position, rows), turn: 0 };
            if position > 0 {
                let earlier = sample_rows(&plan, 0, position);
                for sequences in steps.copies() {
                    sequences.step(&earlier)?;
                }
            }
            Ok(Box::new(steps))
        });
        Self { model, ..workload }
    }

    fn load(plan: Arc<Plan>) -> Self {
        Self::new(load_work(&plan), move |fabric, _| {
            let plan = Arc::clone(&plan);
            Ok(Box::new(move || Ok(Sequences::load(fabric, &plan).map(drop)?)))
        })
    }

    fn kv_read(plan: Arc<Plan>, positions: u32) -> Self {
        Self::new(move_work(plan.shape(), positions), move |fabric, _| {
            let mut sequences = Sequences::load(fabric, &plan)?;
            sequences.step(&sample_rows(&plan, 0, positions))?;
            Ok(Box::new(move || sequences.read_kv(SLOT, 0..positions).map(drop)))
        })
    }
}

fn sample_rows(plan: &Plan, first: u32, count: u32) -> Vec<Row> {
    let end = first + count;
    let vocabulary = plan.shape().vocabulary as u32;
    let row = |position| Row {
        slot: SLOT,
        position,
        token: position % vocabulary,
        wants_logits: position + 1 == end,
        long_rope: false,
    };
    (first..end).map(row).collect()
}

struct TensorRuns<'a> {
    fabric: &'a dyn Fabric,
    plans: Vec<Arc<TensorPlan<'static>>>,
    turn: usize,
}

impl Repeat for TensorRuns<'_> {
    fn run(&mut self) -> Result<(), RunError> {
        self.turn += 1;
        run_tensor(self.fabric, &self.plans[self.turn % self.plans.len()]).map(drop)
    }

    fn digest(&mut self) -> Result<Option<String>, RunError> {
        Ok(Some(TensorRef::of(&run_tensor(self.fabric, &self.plans[0])?).to_string()))
    }
}

struct StepRuns<'a> {
    resident: Option<&'a mut Sequences>,
    own: Vec<Sequences>,
    rows: Vec<Row>,
    turn: usize,
}

impl StepRuns<'_> {
    fn copies(&mut self) -> impl Iterator<Item = &mut Sequences> {
        self.resident.as_deref_mut().into_iter().chain(&mut self.own)
    }

    fn logits(&mut self) -> Result<Vec<i32>, RunError> {
        self.turn += 1;
        match &mut self.resident {
            Some(sequences) => sequences.step(&self.rows),
            None => {
                let index = self.turn % self.own.len();
                self.own[index].step(&self.rows)
            }
        }
    }
}

impl Repeat for StepRuns<'_> {
    fn run(&mut self) -> Result<(), RunError> {
        self.logits().map(drop)
    }

    fn digest(&mut self) -> Result<Option<String>, RunError> {
        Ok(Some(format!("sha256:{}", hex::encode(Sha256::digest(bytemuck::cast_slice(&self.logits()?))))))
    }
}

impl Drop for StepRuns<'_> {
    fn drop(&mut self) {
        for sequences in self.copies() {
            sequences.release(SLOT);
        }
    }
}
