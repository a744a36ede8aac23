//! What lives on a fabric's own thread, and the loop that serves its commands.

use std::collections::{HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Receiver;

use joulemux_fabrics::{Fabric, FabricError, RunError, Sequences};
use joulemux_kernels::decode::{Plan, Slot};

use super::Device;
use super::batch::{Batch, RunningSequence};
use super::slices::{PackedWeights, QueuedTask, SlicedJob};

/// What a fabric's thread can be asked to do.
pub(crate) enum Command {
    /// A GEMM or a softmax, in slices if it is long.
    Compute(QueuedTask),
    /// Steps of a generation, in its model's batch.
    Generate(RunningSequence),
    /// Frees a generation's KV rows.
    Release {
        model: String,
        slot: Slot,
    },
    /// Anything else that needs the fabric, such as loading a model or timing a kernel.
    Call(Box<dyn FnOnce(&mut Worker) + Send>),
    /// Drops all that the fabric holds, since a fault may have spoiled it. Jobs under way fail, and move.
    Clear,
    Stop,
}

/// A fabric and what is resident on it.
pub(crate) struct Worker {
    pub(crate) device: Arc<Device>,
    batches: HashMap<String, Batch>,
    weights: PackedWeights,
    long_jobs: VecDeque<SlicedJob>,
    // Declared last, so that it is dropped after what it holds.
    pub(crate) fabric: Box<dyn Fabric>,
}

impl Worker {
    pub(crate) fn new(device: Arc<Device>, fabric: Box<dyn Fabric>, weight_budget_bytes: u64) -> Self {
        let weights = PackedWeights::new(weight_budget_bytes);
        Self { device, batches: HashMap::new(), weights, long_jobs: VecDeque::new(), fabric }
    }

    /// Takes turns between the commands that are waiting, one slice of a long job, and one step of each model's batch.
    pub(crate) fn serve(mut self, commands: Receiver<Command>) {
        loop {
            let mut waiting = Vec::new();
            if self.long_jobs.is_empty() && self.batches.values().all(Batch::is_empty) {
                waiting.push(commands.recv().unwrap_or(Command::Stop));
            }
            waiting.extend(commands.try_iter());
            for command in waiting {
                match command {
                    Command::Compute(task) => self.start_job(task),
                    Command::Generate(sequence) => self.add_to_batch(sequence),
                    Command::Release { model, slot } => self.release(&model, slot),
                    Command::Call(task) => task(&mut self),
                    Command::Clear => self.clear(),
                    Command::Stop => return,
                }
            }
            if let Some(job) = self.long_jobs.pop_front() {
                self.run_slice(job);
            }
            for batch in self.batches.values_mut().filter(|batch| !batch.is_empty()) {
                batch.step(&self.device, &*self.fabric);
            }
            let kv_tokens = self.batches.values().map(|batch| batch.sequences.total_held()).sum();
            self.device.resident.kv_tokens.store(kv_tokens, Relaxed);
        }
    }

    /// Puts a model's weights on the fabric, unless they are there.
    pub(crate) fn load(&mut self, name: &str, plan: &Arc<Plan>) -> Result<(), FabricError> {
        if !self.batches.contains_key(name) {
            self.batches.insert(name.into(), Batch::new(Sequences::load(&*self.fabric, plan)?, *plan.shape()));
            self.device.resident.models.lock().unwrap().insert(name.into(), Arc::clone(plan));
        }
        Ok(())
    }

    /// The sequences of a model. It is gone only if the fabric has been cleared since it was loaded.
    pub(crate) fn sequences(&mut self, model: &str) -> Result<&mut Sequences, FabricError> {
        self.batches.get_mut(model).map(|batch| &mut batch.sequences).ok_or_else(cleared)
    }

    /// The fabric, and the sequences of a model if it is here.
    pub(crate) fn split(&mut self, model: Option<&str>) -> (&dyn Fabric, Option<&mut Sequences>) {
        (&*self.fabric, model.and_then(|name| self.batches.get_mut(name)).map(|batch| &mut batch.sequences))
    }

    /// As [`Command::Clear`].
    pub(crate) fn clear(&mut self) {
        self.device.resident.models.lock().unwrap().clear();
        for (_, batch) in self.batches.drain() {
            batch.fail(&cleared().into());
        }
        for job in self.long_jobs.drain(..) {
            job.finish(Err(cleared().into()));
        }
        self.weights.clear();
        self.weights.publish(&self.device);
    }

    fn start_job(&mut self, task: QueuedTask) {
        let job = SlicedJob::new(task, &self.device, &mut self.weights);
        if job.slices == 1 {
            self.run_slice(job);
        } else {
            self.long_jobs.push_back(job);
        }
    }

    fn run_slice(&mut self, job: SlicedJob) {
        if let Some(unfinished) = job.run_slice(&self.device, &*self.fabric, &mut self.weights) {
            self.long_jobs.push_back(unfinished);
        }
    }

    fn add_to_batch(&mut self, sequence: RunningSequence) {
        match self.batches.get_mut(sequence.model()) {
            Some(batch) => batch.add(sequence),
            None => sequence.finish(Err(cleared().into())),
        }
    }

    fn release(&mut self, model: &str, slot: Slot) {
        if let Some(batch) = self.batches.get_mut(model) {
            batch.sequences.release(slot);
        }
    }
}

fn cleared() -> FabricError {
    FabricError::Driver("the fabric was emptied after a fault".into())
}

/// Nothing that a fabric holds can be trusted after a panic, so it counts as lost.
pub(crate) fn catch_panic<T>(work: impl FnOnce() -> Result<T, RunError>) -> Result<T, RunError> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(FabricError::Lost("its kernel panicked".into()).into()))
}
