//! What lives on a fabric's own thread, and the queue that feeds it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Instant;

use joulemux_fabrics::{Fabric, FabricError, Sequences};
use joulemux_kernels::decode::Plan;
use joulemux_scheduler::Time;

pub(super) type Task = Box<dyn FnOnce(&mut Station) + Send>;
/// `None` ends the thread. Each job has one task queued at a time, so the jobs in flight bound it.
pub(super) type Queue = Receiver<Option<Task>>;

/// A fabric and the models that are resident on it.
pub(crate) struct Station {
    // Declared first, so that models are dropped before their device.
    models: HashMap<String, Sequences>,
    pub(crate) fabric: Box<dyn Fabric>,
}

impl Station {
    pub(super) fn new(fabric: Box<dyn Fabric>) -> Self {
        Self { models: HashMap::new(), fabric }
    }

    pub(super) fn serve(mut self, queue: Queue) {
        while let Ok(Some(task)) = queue.recv() {
            task(&mut self);
        }
    }

    /// The model's sequences, loading its weights if this is its first use here.
    pub(crate) fn model(&mut self, name: &str, plan: &Arc<Plan>) -> Result<&mut Sequences, FabricError> {
        Ok(match self.models.entry(name.into()) {
            Entry::Occupied(resident) => resident.into_mut(),
            Entry::Vacant(place) => place.insert(Sequences::load(&*self.fabric, plan)?),
        })
    }

    pub(crate) fn resident(&mut self, name: &str) -> Option<&mut Sequences> {
        self.models.get_mut(name)
    }

    pub(super) fn stopwatch(&self) -> Stopwatch {
        Stopwatch { cpu_ns: self.fabric.usage().host_cpu_ns, started: Instant::now() }
    }

    pub(super) fn time_since(&self, stopwatch: &Stopwatch) -> Time {
        let busy_ns = stopwatch.started.elapsed().as_nanos() as u64;
        Time { busy_ns, cpu_ns: self.fabric.usage().host_cpu_ns.saturating_sub(stopwatch.cpu_ns) }
    }
}

pub(super) struct Stopwatch {
    started: Instant,
    cpu_ns: u64,
}
