//! What lives on a fabric's own thread, and the queue that feeds it.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Receiver;

use joulemux_fabrics::{Fabric, FabricError, RunError, Sequences};
use joulemux_kernels::decode::Plan;

use super::Member;
use super::batch::{Batch, Rider};
use super::slices::{SlicedJob, Weights};

pub(super) type Task = Box<dyn FnOnce(&mut Station) + Send>;
/// `None` ends the thread. Each job has one task queued at a time, so the jobs in flight bound it.
pub(super) type Queue = Receiver<Option<Task>>;

/// A fabric and what is resident on it.
pub(crate) struct Station {
    models: HashMap<String, Batch>,
    pub(super) weights: Weights,
    pub(super) long_jobs: VecDeque<SlicedJob>,
    // Declared last, so that it is dropped after what it holds.
    pub(crate) fabric: Box<dyn Fabric>,
}

impl Station {
    pub(super) fn new(fabric: Box<dyn Fabric>, weight_budget_bytes: u64) -> Self {
        Self { models: HashMap::new(), weights: Weights::new(weight_budget_bytes), long_jobs: VecDeque::new(), fabric }
    }

    /// Takes turns between the tasks that are waiting, one slice of a long job, and one step of
    /// each model's batch.
    pub(super) fn serve(mut self, member: &Member, queue: Queue) {
        loop {
            let is_idle = self.long_jobs.is_empty() && self.models.values().all(Batch::is_empty);
            let first = is_idle.then(|| queue.recv().unwrap_or(None));
            for task in first.into_iter().chain(queue.try_iter()).collect::<Vec<_>>() {
                let Some(task) = task else { return };
                task(&mut self);
            }
            if let Some(unfinished) = self.long_jobs.pop_front().and_then(|job| job.advance(&mut self, member)) {
                self.long_jobs.push_back(unfinished);
            }
            self.models
                .values_mut()
                .filter(|batch| !batch.is_empty())
                .for_each(|batch| batch.step(member, &*self.fabric));
            member.load.kv_tokens.store(self.models.values().map(|batch| batch.sequences.total_held()).sum(), Relaxed);
        }
    }

    /// Puts a model's weights on the fabric, unless they are there.
    pub(crate) fn load(&mut self, member: &Member, name: &str, plan: &Arc<Plan>) -> Result<(), FabricError> {
        if let Entry::Vacant(place) = self.models.entry(name.into()) {
            place.insert(Batch::new(Sequences::load(&*self.fabric, plan)?, *plan.shape()));
            member.models.lock().unwrap().insert(name.into(), Arc::clone(plan));
        }
        Ok(())
    }

    /// The sequences of a model. It is gone only if the fabric has been emptied since it was loaded.
    pub(crate) fn sequences(&mut self, name: &str) -> Result<&mut Sequences, FabricError> {
        self.models.get_mut(name).map(|batch| &mut batch.sequences).ok_or_else(emptied)
    }

    /// The fabric, and the sequences of a model if it is here.
    pub(crate) fn split(&mut self, model: Option<&str>) -> (&dyn Fabric, Option<&mut Sequences>) {
        (&*self.fabric, model.and_then(|name| self.models.get_mut(name)).map(|batch| &mut batch.sequences))
    }

    pub(super) fn board(&mut self, name: &str, rider: Rider) {
        match self.models.get_mut(name) {
            Some(batch) => batch.board(rider),
            None => rider.leave(Err(emptied().into())),
        }
    }

    /// Drops all that the fabric holds, since a fault may have spoiled it. Jobs under way fail, and move.
    pub(super) fn empty(&mut self, member: &Member) {
        member.models.lock().unwrap().clear();
        self.models.drain().for_each(|(_, batch)| batch.fail(&emptied().into()));
        self.long_jobs.drain(..).for_each(|job| job.answer(Err(emptied().into())));
        self.weights.clear();
        self.weights.publish(member);
    }
}

fn emptied() -> FabricError {
    FabricError::Driver("the fabric was emptied after a fault".into())
}

/// Nothing that a fabric holds can be trusted after a panic, so it counts as lost.
pub(super) fn guarded<T>(work: impl FnOnce() -> Result<T, RunError>) -> Result<T, RunError> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(FabricError::Lost("its kernel panicked".into()).into()))
}
