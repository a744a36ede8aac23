//! An open fabric as other threads see it: its queue, its meter and its costs.

use std::collections::HashSet;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Sender, SyncSender};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use joulemux_fabrics::{Fabric, FabricError, FabricInfo, Kind, RunError, Silicon};
use joulemux_meter::{Domain, GpuIdentity};
use joulemux_scheduler::{Costs, Draw, Time, Work};

use super::batch::Rider;
use super::worker::{Queue, Station, Stopwatch, Task, guarded};
use super::{Fleet, admission, power};
use crate::generation::SharedGeneration;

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
    /// What is billed: of a batched step, only this job's share.
    pub(crate) time: Time,
    pub(crate) run_ns: u64,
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
            costs: Mutex::new(
                fleet.state.get("costs", &costs_key).filter(|_| !fleet.config.recalibrate).unwrap_or_default(),
            ),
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
        let (member, queued) = (Arc::clone(self), Instant::now());
        self.wait_for(expected_ns, |reply| {
            self.post(move |station| {
                let (queue_ns, stopwatch) = (queued.elapsed().as_nanos() as u64, Stopwatch::start(&*station.fabric));
                let result = guarded(|| task(station));
                let time = stopwatch.read(&*station.fabric);
                member.note_usage(&*station.fabric);
                // The caller waits for this, so the send cannot fail.
                let _ = reply.send(Done { result, time, run_ns: time.busy_ns, queue_ns });
            });
        })
    }

    /// Puts a generation in its model's batch until it has made `steps` tokens or ended. Other work
    /// waits for one of its steps at most, so only one, of size `work`, counts as queued.
    pub(crate) fn ride(&self, work: Work, model: &str, generation: SharedGeneration, steps: u32) -> Done<()> {
        self.wait_for(self.expected_ns(work), |reply| {
            let (model, rider) = (model.to_owned(), Rider::new(generation, steps, reply));
            self.post(move |station| station.board(&model, rider));
        })
    }

    fn wait_for<T>(&self, expected_ns: u64, submit: impl FnOnce(SyncSender<Done<T>>)) -> Done<T> {
        let (reply, answer) = mpsc::sync_channel(1);
        self.queued_ns.fetch_add(expected_ns, Relaxed);
        submit(reply);
        let done = answer.recv().unwrap_or_else(|_| {
            let result = Err(FabricError::Lost("its thread has ended".into()).into());
            Done { result, time: Time::default(), run_ns: 0, queue_ns: 0 }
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

    pub(super) fn note_usage(&self, fabric: &dyn Fabric) {
        self.compilations.store(fabric.usage().compilations, Relaxed);
    }

    /// How long calibration says that `work` takes here.
    pub(crate) fn expected_time(&self, work: Work) -> Option<Time> {
        self.costs.lock().unwrap().time(work)
    }

    pub(crate) fn expected_ns(&self, work: Work) -> u64 {
        self.expected_time(work).map_or(0, |time| time.busy_ns)
    }

    /// Changes the costs, and stores them.
    pub(super) fn learn(&self, fleet: &Fleet, change: impl FnOnce(&mut Costs)) {
        let mut costs = self.costs.lock().unwrap();
        change(&mut costs);
        fleet.state.put("costs", &self.costs_key, &*costs);
    }
}
