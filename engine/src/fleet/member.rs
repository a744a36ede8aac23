//! An open fabric as other threads see it: its queue, its meter and its costs.

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use joulemux_fabrics::{FabricError, FabricInfo, Kind, RunError, Silicon};
use joulemux_meter::{Domain, GpuIdentity};
use joulemux_scheduler::{Costs, Draw, Time, Work};

use super::worker::{Queue, Station, Task};
use super::{Fleet, admission, power};

pub(crate) struct Member {
    pub(crate) id: String,
    pub(crate) kind: Kind,
    pub(crate) info: FabricInfo,
    /// The meter of the silicon that computes.
    pub(crate) meter: Arc<Domain>,
    /// For a GPU, its power until a counter has measured it.
    pub(super) rated_device_draw: Option<Draw>,
    pub(super) costs: Mutex<Costs>,
    /// The models whose weights are on the fabric.
    pub(crate) resident: Mutex<HashSet<String>>,
    costs_key: String,
    tasks: Sender<Option<Task>>,
    queued_ns: AtomicU64,
    compilations: AtomicU64,
}

/// A task's result, and the time that it took whether or not it succeeded.
pub(crate) struct Done<T> {
    pub(crate) result: Result<T, RunError>,
    pub(crate) time: Time,
    pub(crate) queue_ns: u64,
}

impl Member {
    pub(super) fn new(fleet: &Fleet, kind: Kind, id: &str, info: FabricInfo) -> (Arc<Self>, Queue) {
        let (meter, rated_device_draw) = match info.silicon.clone() {
            Silicon::Host => (Arc::clone(&fleet.host), None),
            Silicon::Gpu { integrated, uuid, pci_address } => {
                let card = fleet.meters.gpu(&GpuIdentity { name: info.device.clone(), uuid, pci_address, integrated });
                let rated = power::rated_device_draw(&card);
                // An integrated GPU is inside the package's counter.
                (if integrated && fleet.host.has_counter() { Arc::clone(&fleet.host) } else { card }, Some(rated))
            }
        };
        let costs_key = format!("{} | {:?} {}", admission::key(&info), meter.info().source, meter.info().scope);
        let (tasks, queue) = mpsc::channel();
        let member = Self {
            id: id.into(),
            kind,
            info,
            meter,
            rated_device_draw,
            costs: Mutex::new(fleet.state.get("costs", &costs_key).unwrap_or_default()),
            resident: Mutex::default(),
            costs_key,
            tasks,
            queued_ns: AtomicU64::new(0),
            compilations: AtomicU64::new(0),
        };
        (Arc::new(member), queue)
    }

    /// Runs `task` on the fabric's thread, after those before it, and waits for it.
    /// `expected_ns` is what it adds to the queue that the router sees meanwhile.
    pub(crate) fn run<T: Send + 'static>(
        self: &Arc<Self>,
        expected_ns: u64,
        task: impl FnOnce(&mut Station) -> Result<T, RunError> + Send + 'static,
    ) -> Done<T> {
        let (member, queued, (reply, answer)) = (Arc::clone(self), Instant::now(), mpsc::sync_channel(1));
        let lost = |cause: &str| Err(FabricError::Lost(cause.into()).into());
        self.queued_ns.fetch_add(expected_ns, Relaxed);
        self.post(move |station| {
            let (queue_ns, stopwatch) = (queued.elapsed().as_nanos() as u64, station.stopwatch());
            let result =
                catch_unwind(AssertUnwindSafe(|| task(station))).unwrap_or_else(|_| lost("its kernel panicked"));
            let time = station.time_since(&stopwatch);
            member.note_usage(station);
            // The caller waits for this, so the send cannot fail.
            let _ = reply.send(Done { result, time, queue_ns });
        });
        let done = answer.recv().unwrap_or_else(|_| Done {
            result: lost("its thread has ended"),
            time: Time::default(),
            queue_ns: 0,
        });
        self.queued_ns.fetch_sub(expected_ns, Relaxed);
        done
    }

    /// Queues `task` without waiting. If the fabric's thread has ended, it is dropped.
    pub(crate) fn post(&self, task: impl FnOnce(&mut Station) + Send + 'static) {
        let _ = self.tasks.send(Some(Box::new(task)));
    }

    pub(super) fn stop(&self) {
        let _ = self.tasks.send(None);
    }

    pub(crate) fn queued_ns(&self) -> u64 {
        self.queued_ns.load(Relaxed)
    }

    pub(super) fn compilations(&self) -> u64 {
        self.compilations.load(Relaxed)
    }

    pub(super) fn note_usage(&self, station: &Station) {
        self.compilations.store(station.fabric.usage().compilations, Relaxed);
    }

    /// How long calibration says that `work` takes here.
    pub(crate) fn expected_time(&self, work: Work) -> Option<Time> {
        self.costs.lock().unwrap().time(work)
    }

    /// Changes the costs, and stores them.
    pub(super) fn learn(&self, fleet: &Fleet, change: impl FnOnce(&mut Costs)) {
        let mut costs = self.costs.lock().unwrap();
        change(&mut costs);
        fleet.state.put("costs", &self.costs_key, &*costs);
    }
}
