//! What lives on a fabric's own thread, and the loop that serves its commands.

use std::collections::{HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Receiver;

use joulemux_fabrics::{Fabric, FabricError, RunError, Sequences};
use joulemux_kernels::decode::Slot;

use super::batch::{Batch, RunningSequence};
use super::slices::{PackedWeights, QueuedTask, SlicedJob};
use super::{Device, Eviction};
use crate::heap;
use crate::weights::{ModelKey, ModelWeights};

/// What a fabric's thread can be asked to do.
pub(crate) enum Command {
    /// A GEMM or a softmax, in slices if it is long.
    Compute(QueuedTask),
    /// Steps of a generation, in its model's batch.
    Generate(RunningSequence),
    /// Frees a generation's KV rows.
    Release {
        model: ModelKey,
        slot: Slot,
    },
    /// Frees the weights and the KV rows of a model that no job is using.
    Unload(ModelKey),
    /// Anything else that needs the fabric, such as loading a model or timing a kernel.
    Call(Box<dyn FnOnce(&mut Worker) + Send>),
    /// Drops all that the fabric holds, since a fault may have spoiled it. Jobs under way fail, and move.
    Clear,
    Stop,
}

/// A fabric and what is resident on it.
pub(crate) struct Worker {
    pub(crate) device: Arc<Device>,
    batches: HashMap<ModelKey, Batch>,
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
                    Command::Release { model, slot } => self.release(model, slot),
                    Command::Unload(model) => self.unload(model),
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
    pub(crate) fn load(&mut self, weights: &Arc<ModelWeights>, eviction: Eviction) -> Result<(), FabricError> {
        if self.batches.contains_key(&weights.key) {
            return Ok(());
        }
        let sequences = loop {
            match Sequences::load(&*self.fabric, &weights.plan) {
                Err(FabricError::OutOfMemory(_)) if eviction == Eviction::Allowed && self.evict_longest_idle() => {}
                loaded => break loaded?,
            }
        };
        self.batches.insert(weights.key, Batch::new(sequences, *weights.plan.shape()));
        self.device.resident.models.lock().unwrap().insert(weights.key, Arc::clone(weights));
        Ok(())
    }

    /// Returns whether any model was idle.
    fn evict_longest_idle(&mut self) -> bool {
        let mut models = self.device.resident.models.lock().unwrap();
        let idle = models.values().filter(|weights| weights.is_idle());
        let Some(weights) = idle.min_by_key(|weights| weights.last_used_tick()).cloned() else { return false };
        models.remove(&weights.key);
        drop(models);
        tracing::info!(model = weights.name, fabric = self.device.id, "an idle model gave way to another");
        self.unload(weights.key);
        true
    }

    fn unload(&mut self, model: ModelKey) {
        self.batches.remove(&model);
        heap::trim();
    }

    /// The sequences of a model. It is gone only if the fabric has been cleared since it was loaded.
    pub(crate) fn sequences(&mut self, model: ModelKey) -> Result<&mut Sequences, FabricError> {
        self.batches.get_mut(&model).map(|batch| &mut batch.sequences).ok_or_else(cleared)
    }

    /// The fabric, and the sequences of a model if it is here.
    pub(crate) fn split(&mut self, model: Option<ModelKey>) -> (&dyn Fabric, Option<&mut Sequences>) {
        (&*self.fabric, model.and_then(|key| self.batches.get_mut(&key)).map(|batch| &mut batch.sequences))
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
        match self.batches.get_mut(&sequence.model()) {
            Some(batch) => batch.add(sequence),
            None => sequence.finish(Err(cleared().into())),
        }
    }

    fn release(&mut self, model: ModelKey, slot: Slot) {
        if let Some(batch) = self.batches.get_mut(&model) {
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
