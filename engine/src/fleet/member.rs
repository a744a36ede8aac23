//! An open fabric as other threads see it: its queue, its meter and its costs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Sender, SyncSender};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use joulemux_fabrics::conform::Probe;
use joulemux_fabrics::{Fabric, FabricError, FabricInfo, FabricKind, RunError, Silicon};
use joulemux_kernels::decode::Plan;
use joulemux_meter::{Domain, GpuIdentity};
use joulemux_scheduler::{Basis, CostModel, Costs, Item, Operation, Power, Quote, Time, Work};
use serde::{Deserialize, Serialize};

use super::batch::Rider;
use super::host::{Host, meter_key, rated_draw};
use super::quarantine::Unchecked;
use super::slices::{SLICE_NS, TensorOrder};
use super::tab::{Lap, Ticket};
use super::trust::Schedule;
use super::worker::{Queue, Station, Task, guarded};
use super::{Fleet, admission};
use crate::energy::Bill;
use crate::generation::SharedGeneration;
use crate::tensors::TensorRef;

pub(crate) struct Member {
    pub(crate) id: String,
    pub(crate) kind: FabricKind,
    pub(crate) info: FabricInfo,
    /// The meter of the silicon that computes.
    pub(crate) meter: Arc<Domain>,
    pub(crate) host: Arc<Host>,
    /// Most first.
    pub(crate) thread_counts: Vec<u32>,
    /// For a GPU, its power until a counter has measured it.
    pub(crate) rated_device_draw: Option<Power>,
    /// The models whose weights are on the fabric.
    pub(crate) models: Mutex<BTreeMap<String, Arc<Plan>>>,
    /// The uploaded weights that are packed on it.
    pub(crate) weights: Mutex<Vec<TensorRef>>,
    pub(super) unchecked: Mutex<Unchecked>,
    pub(super) schedules: Mutex<BTreeMap<Probe, Schedule>>,
    /// When it was last quarantined, or 0.
    pub(super) quarantined_at_us: AtomicU64,
    pub(super) load: Load,
    learned: Mutex<Learned>,
    has_unsaved_changes: AtomicBool,
    key: String,
    tasks: Sender<Option<Task>>,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Learned {
    pub(crate) costs: Costs,
    /// The operations and thread counts whose larger sizes have been timed too.
    pub(crate) fully_timed: BTreeSet<(Operation, u32)>,
}

#[derive(Default)]
pub(super) struct Load {
    pub(super) jobs: AtomicU64,
    pub(super) kv_tokens: AtomicU64,
    pub(super) compilations: AtomicU64,
    short_ns: AtomicU64,
    /// Of the jobs that run in slices, and give way to short ones.
    long_ns: AtomicU64,
}

/// A task's result, and what it took whether or not it succeeded.
pub(crate) struct Done<T> {
    pub(crate) result: Result<T, RunError>,
    /// Of a batched step, only this job's share.
    pub(crate) bill: Bill,
    pub(crate) run_ns: u64,
    pub(crate) queue_ns: u64,
}

impl Member {
    pub(super) fn new(fleet: &Fleet, kind: FabricKind, id: &str, fabric: &dyn Fabric) -> (Arc<Self>, Queue) {
        let (info, (meter, card)) = (fabric.info().clone(), meter_of(fleet, fabric.info()));
        let rated_device_draw =
            card.map(|card| Power { domain: meter.info().domain.clone(), ..rated_draw(&card, Basis::BusyTime, 1) });
        let key = format!("{} | {}", admission::key(&info), meter_key(&meter, &fleet.origin));
        let (tasks, queue) = mpsc::channel();
        let member = Self {
            id: id.into(),
            kind,
            host: Arc::clone(&fleet.host),
            thread_counts: fabric.thread_counts(),
            rated_device_draw,
            models: Mutex::default(),
            weights: Mutex::default(),
            unchecked: Mutex::new(fleet.state.get("unchecked", &key).unwrap_or_else(Unchecked::starting_now)),
            schedules: Mutex::default(),
            quarantined_at_us: AtomicU64::new(0),
            load: Load::default(),
            learned: Mutex::new(fleet.state.get("costs", &key).unwrap_or_default()),
            has_unsaved_changes: AtomicBool::new(false),
            info,
            meter,
            key,
            tasks,
        };
        (Arc::new(member), queue)
    }

    pub(crate) fn is_gpu(&self) -> bool {
        is_gpu(self.kind)
    }

    /// The domains that work here draws from.
    pub(crate) fn domains(&self) -> impl Iterator<Item = &Domain> {
        let own = Some(&*self.meter).filter(|_| !Arc::ptr_eq(&self.meter, &self.host.domain));
        [&*self.host.domain].into_iter().chain(own)
    }

    /// Runs `task`, which does `work`, on the fabric's thread, and waits for it.
    pub(crate) fn run<T: Send + 'static>(
        self: &Arc<Self>,
        ticket: Ticket,
        work: Work,
        task: impl FnOnce(&mut Station) -> Result<T, RunError> + Send + 'static,
    ) -> Done<T> {
        let (member, queued) = (Arc::clone(self), Instant::now());
        self.wait_for(&self.load.short_ns, self.expected_ns(work, ticket.threads), |reply| {
            self.post(move |station| {
                let lap = Lap::begin(&member, &*station.fabric, ticket.threads);
                let (queue_ns, result) = (queued.elapsed().as_nanos() as u64, guarded(|| task(station)));
                let (time, bill) = lap.end(&*station.fabric, work, ticket);
                // The caller waits for this, so the send cannot fail.
                let _ = reply.send(Done { result, bill, run_ns: time.busy_ns, queue_ns });
            });
        })
    }

    /// Computes a GEMM or a softmax. The result is `None` if it was cancelled.
    pub(crate) fn compute(
        self: &Arc<Self>,
        ticket: Ticket,
        order: TensorOrder,
    ) -> Done<Option<joulemux_kernels::Tensor>> {
        let expected_ns = self.expected_ns(order.work_on(self), ticket.threads);
        let queue = if expected_ns > SLICE_NS { &self.load.long_ns } else { &self.load.short_ns };
        let (member, queued) = (Arc::clone(self), Instant::now());
        self.wait_for(queue, expected_ns, |reply| {
            self.post(move |station| order.start(station, &member, ticket, queued, reply));
        })
    }

    /// Puts a generation in its model's batch until it has made `steps` tokens or ended. Other work
    /// waits for one of its steps at most, so only one, of size `work`, counts as queued.
    pub(crate) fn ride(
        &self,
        ticket: Ticket,
        work: Work,
        model: &str,
        generation: SharedGeneration,
        steps: u32,
    ) -> Done<()> {
        self.wait_for(&self.load.short_ns, self.expected_ns(work, ticket.threads), |reply| {
            let (model, rider) = (model.to_owned(), Rider::new(ticket, generation, steps, reply));
            self.post(move |station| station.board(&model, rider));
        })
    }

    fn wait_for<T>(&self, queue: &AtomicU64, expected_ns: u64, submit: impl FnOnce(SyncSender<Done<T>>)) -> Done<T> {
        let (reply, answer) = mpsc::sync_channel(1);
        self.load.jobs.fetch_add(1, Relaxed);
        queue.fetch_add(expected_ns, Relaxed);
        submit(reply);
        let done = answer.recv().unwrap_or_else(|_| Done {
            result: Err(ended()),
            bill: Bill::default(),
            run_ns: 0,
            queue_ns: 0,
        });
        queue.fetch_sub(expected_ns, Relaxed);
        self.load.jobs.fetch_sub(1, Relaxed);
        done
    }

    /// Runs a task that is no job's and keeps its own account, and waits for it.
    pub(crate) fn call<T: Send + 'static>(
        &self,
        task: impl FnOnce(&mut Station) -> Result<T, RunError> + Send + 'static,
    ) -> Result<T, RunError> {
        let (reply, answer) = mpsc::sync_channel(1);
        self.post(move |station| drop(reply.send(guarded(|| task(station)))));
        answer.recv().unwrap_or_else(|_| Err(ended()))
    }

    /// Queues `task` without waiting. If the fabric's thread has ended, it is dropped.
    pub(crate) fn post(&self, task: impl FnOnce(&mut Station) + Send + 'static) {
        let _ = self.tasks.send(Some(Box::new(task)));
    }

    pub(super) fn stop(&self) {
        let _ = self.tasks.send(None);
    }

    /// How long work that comes now would wait. Only a long tensor job waits for the whole of another.
    pub(crate) fn queue_us(&self, is_long_tensor_job: bool) -> u64 {
        let long_ns = self.load.long_ns.load(Relaxed);
        (self.load.short_ns.load(Relaxed) + if is_long_tensor_job { long_ns } else { long_ns.min(SLICE_NS) }) / 1000
    }

    pub(super) fn note_usage(&self, fabric: &dyn Fabric) {
        self.load.compilations.store(fabric.usage().compilations, Relaxed);
    }

    pub(crate) fn has_model(&self, name: &str) -> bool {
        self.models.lock().unwrap().contains_key(name)
    }

    pub(crate) fn with_cost_model<T>(&self, read: impl FnOnce(CostModel<'_>) -> T) -> T {
        let (host, learned) = (self.host.draw(), self.learned.lock().unwrap());
        let (costs, device) = (&learned.costs, self.rated_device_draw.as_ref());
        read(CostModel { costs, host: &host, device, threads: &self.thread_counts })
    }

    /// The price of `items` here, unless the fabric has not been timed for them.
    pub(crate) fn quote(&self, items: &[Item]) -> Option<Quote> {
        self.with_cost_model(|cost_model| cost_model.quote(items))
    }

    pub(crate) fn expected_ns(&self, work: Work, threads: u32) -> u64 {
        self.recall(|learned| learned.costs.time(work, threads)).map_or(0, |time| time.busy_ns)
    }

    /// Learns from work that succeeded. A fabric that failed says nothing about its cost.
    pub(crate) fn observe(&self, work: Work, threads: u32, time: Time) {
        self.learn(|learned| learned.costs.observe(work, threads, time));
    }

    pub(crate) fn recall<T>(&self, read: impl FnOnce(&Learned) -> T) -> T {
        read(&self.learned.lock().unwrap())
    }

    pub(crate) fn learn<T>(&self, change: impl FnOnce(&mut Learned) -> T) -> T {
        self.has_unsaved_changes.store(true, Relaxed);
        change(&mut self.learned.lock().unwrap())
    }

    pub(crate) fn save(&self, fleet: &Fleet) {
        if self.has_unsaved_changes.swap(false, Relaxed) {
            // The locks are not held while the disk is written.
            let learned = serde_json::json!(*self.learned.lock().unwrap());
            let unchecked = self.unchecked.lock().unwrap().clone();
            fleet.state.put("costs", &self.key, &learned);
            fleet.state.put("unchecked", &self.key, &unchecked);
        }
    }
}

/// A software adapter counts, since its driver compiles the kernels just as a card's does.
pub(super) fn is_gpu(kind: FabricKind) -> bool {
    matches!(kind, FabricKind::Cuda | FabricKind::Webgpu)
}

/// The meter that counts a fabric's work and, if it is a GPU, the card's own domain.
pub(super) fn meter_of(fleet: &Fleet, info: &FabricInfo) -> (Arc<Domain>, Option<Arc<Domain>>) {
    let host = Arc::clone(&fleet.host.domain);
    let Silicon::Gpu { integrated, uuid, pci_address } = info.silicon.clone() else { return (host, None) };
    let card = fleet.meters.gpu(&GpuIdentity { name: info.device.clone(), uuid, pci_address, integrated });
    // An integrated GPU is inside the package's counter.
    (if integrated && host.has_counter() { host } else { Arc::clone(&card) }, Some(card))
}

fn ended() -> RunError {
    FabricError::Lost("its thread has ended".into()).into()
}
