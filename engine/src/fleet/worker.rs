//! What lives on a fabric's own thread, and the queue that feeds it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Instant;

use joulemux_fabrics::{Fabric, FabricError, RunError, Sequences};
use joulemux_kernels::decode::Plan;
use joulemux_scheduler::Time;

use super::Member;
use super::batch::{Batch, Rider};

pub(super) type Task = Box<dyn FnOnce(&mut Station) + Send>;
/// `None` ends the thread. Each job has one task queued at a time, so the jobs in flight bound it.
pub(super) type Queue = Receiver<Option<Task>>;

/// A fabric and the models that are resident on it.
pub(crate) struct Station {
    // Declared first, so that models are dropped before their device.
    models: HashMap<String, Batch>,
    pub(crate) fabric: Box<dyn Fabric>,
}

impl Station {
    pub(super) fn new(fabric: Box<dyn Fabric>) -> Self {
        Self { models: HashMap::new(), fabric }
    }

    /// Takes turns between the tasks that are waiting and one step of each model's batch.
    pub(super) fn serve(mut self, member: &Member, queue: Queue) {
        loop {
            let is_idle = self.models.values().all(|batch| batch.riders.is_empty());
            let first = is_idle.then(|| queue.recv().unwrap_or(None));
            for task in first.into_iter().chain(queue.try_iter()).collect::<Vec<_>>() {
                let Some(task) = task else { return };
                task(&mut self);
            }
            for batch in self.models.values_mut().filter(|batch| !batch.riders.is_empty()) {
                let (stopwatch, step) = (Stopwatch::start(&*self.fabric), batch.next_step());
                let result = guarded(|| batch.run(&step));
                let time = stopwatch.read(&*self.fabric);
                member.note_usage(&*self.fabric);
                batch.settle(step, &result, time);
            }
        }
    }

    /// Puts a model's weights on the fabric, unless they are there.
    pub(crate) fn load(&mut self, name: &str, plan: &Arc<Plan>) -> Result<(), FabricError> {
        if let Entry::Vacant(place) = self.models.entry(name.into()) {
            place.insert(Batch { sequences: Sequences::load(&*self.fabric, plan)?, riders: Default::default() });
        }
        Ok(())
    }

    /// The sequences of a model that has been loaded here.
    pub(crate) fn sequences(&mut self, name: &str) -> &mut Sequences {
        &mut self.batch(name).sequences
    }

    pub(super) fn board(&mut self, name: &str, rider: Rider) {
        self.batch(name).riders.push_back(rider);
    }

    fn batch(&mut self, name: &str) -> &mut Batch {
        self.models.get_mut(name).expect("a model is loaded before it is used, and never unloaded")
    }
}

/// Nothing that a fabric holds can be trusted after a panic, so it counts as lost.
pub(super) fn guarded<T>(work: impl FnOnce() -> Result<T, RunError>) -> Result<T, RunError> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(FabricError::Lost("its kernel panicked".into()).into()))
}

/// Reads both of a fabric's clocks.
pub(crate) struct Stopwatch {
    started: Instant,
    cpu_ns: u64,
}

impl Stopwatch {
    pub(crate) fn start(fabric: &dyn Fabric) -> Self {
        Self { cpu_ns: fabric.usage().host_cpu_ns, started: Instant::now() }
    }

    pub(crate) fn read(&self, fabric: &dyn Fabric) -> Time {
        let busy_ns = self.started.elapsed().as_nanos() as u64;
        Time { busy_ns, cpu_ns: fabric.usage().host_cpu_ns.saturating_sub(self.cpu_ns) }
    }
}
