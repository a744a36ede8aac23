//! An open fabric as other threads see it: its queue, its meter and its costs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use joulemux_fabrics::{Fabric, FabricError, FabricInfo, FabricKind, RunError, conform};
use joulemux_kernels::Tensor;
use joulemux_meter::Domain;
use joulemux_protocol::{FabricIdentity, FabricLoad, MeterIdentity, TensorRef};
use joulemux_scheduler::{CostModel, Costs, Item, Operation, Power, Quote, Time, Work};
use serde::{Deserialize, Serialize};

use super::batch::RunningSequence;
use super::slices::QueuedTask;
use super::trust::DeviceTrust;
use super::{
    AccountId, Command, Host, SLICE_NS, SequenceTask, SlicedTask, TimeAtPower, TimedSpan, Worker, catch_panic,
};
use crate::state::StateStore;
use crate::weights::{ModelKey, ModelWeights};

pub(crate) struct Device {
    pub(crate) id: String,
    pub(crate) kind: FabricKind,
    pub(crate) info: FabricInfo,
    /// Most first.
    pub(crate) thread_counts: Vec<u32>,
    pub(crate) host: Arc<Host>,
    /// The meter of the silicon that computes.
    pub(crate) meter: Arc<Domain>,
    /// For a GPU, its power until a counter has measured it.
    pub(crate) rated_power: Option<Power>,
    pub(crate) resident: Resident,
    pub(crate) trust: DeviceTrust,
    learned: Mutex<LearnedCosts>,
    has_unsaved_changes: AtomicBool,
    queue: CommandQueue,
}

/// What the fabric's thread tells others of what it holds.
#[derive(Default)]
pub(crate) struct Resident {
    /// The models whose weights are on the fabric.
    pub(super) models: Mutex<BTreeMap<ModelKey, Arc<ModelWeights>>>,
    /// The uploaded weights that are packed on it.
    pub(crate) weights: Mutex<Vec<TensorRef>>,
    pub(crate) compilations: AtomicU64,
    pub(super) kv_tokens: AtomicU64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct LearnedCosts {
    pub(crate) costs: Costs,
    /// The operations and thread counts whose larger sizes have been timed too.
    pub(crate) fully_timed: BTreeSet<(Operation, u32)>,
}

/// Each job has one command queued at a time, so the jobs in flight bound it.
struct CommandQueue {
    commands: Sender<Command>,
    jobs: AtomicU64,
    short_ns: AtomicU64,
    /// Of the jobs that run in slices, and give way to short ones.
    long_ns: AtomicU64,
}

/// A task's result, and what it took whether or not it succeeded.
pub(crate) struct TaskResult<T> {
    pub(crate) result: Result<T, RunError>,
    /// Of a batched step, only this job's share.
    pub(crate) usage: TimeAtPower,
    pub(crate) run_ns: u64,
    pub(crate) queue_ns: u64,
}

impl Device {
    /// Also returns what the fabric's thread is to serve.
    pub(crate) fn new(
        id: &str,
        kind: FabricKind,
        fabric: &dyn Fabric,
        host: &Arc<Host>,
        state: &StateStore,
    ) -> (Arc<Self>, Receiver<Command>) {
        let meters = host.meters_of(fabric.info());
        let key = state_key(fabric.info(), host, &meters.domain);
        let (commands, received) = mpsc::channel();
        let device = Self {
            id: id.into(),
            kind,
            info: fabric.info().clone(),
            thread_counts: fabric.thread_counts(),
            host: Arc::clone(host),
            meter: meters.domain,
            rated_power: meters.rated_power,
            resident: Resident::default(),
            trust: DeviceTrust::new(state.get("unchecked", &key)),
            learned: Mutex::new(state.get("costs", &key).unwrap_or_default()),
            has_unsaved_changes: AtomicBool::new(false),
            queue: CommandQueue { commands, jobs: 0.into(), short_ns: 0.into(), long_ns: 0.into() },
        };
        (Arc::new(device), received)
    }

    pub(crate) fn all_threads(&self) -> u32 {
        self.thread_counts[0]
    }

    /// Whether its work is counted by the host's meter.
    pub(crate) fn shares_host_meter(&self) -> bool {
        Arc::ptr_eq(&self.meter, &self.host.domain)
    }

    /// The domains that work here draws from.
    pub(crate) fn domains(&self) -> impl Iterator<Item = &Domain> {
        let own = if self.shares_host_meter() { None } else { Some(&*self.meter) };
        std::iter::once(&*self.host.domain).chain(own)
    }

    pub(crate) fn has_model(&self, key: ModelKey) -> bool {
        self.resident.models.lock().unwrap().contains_key(&key)
    }

    pub(crate) fn models(&self) -> Vec<Arc<ModelWeights>> {
        self.resident.models.lock().unwrap().values().cloned().collect()
    }

    /// Returns whether the weights were here, and are now to go. A job holds them before it looks for them, so it
    /// either keeps them here, or finds them gone and queues its load behind this.
    pub(crate) fn unload_if_idle(&self, weights: &ModelWeights) -> bool {
        let mut models = self.resident.models.lock().unwrap();
        let is_leaving = weights.is_idle() && models.remove(&weights.key).is_some();
        if is_leaving {
            self.send(Command::Unload(weights.key));
        }
        is_leaving
    }

    /// What a signed entry says of the fabric.
    pub(crate) fn identity(&self) -> FabricIdentity {
        let meter = self.meter.info();
        let limits = self.domains().map(|domain| (domain.info().domain.clone(), self.max_power_mw(domain)));
        FabricIdentity {
            id: self.id.clone(),
            device: self.info.device.clone(),
            driver: self.info.driver.clone(),
            kernel_digest: self.info.kernel_digest.clone(),
            meter: MeterIdentity { domain: meter.domain.clone(), source: meter.source, scope: meter.scope.clone() },
            max_power_mw: limits.collect(),
            host_cores: self.host.cores,
        }
    }

    /// A stored calibration may have seen more than the counter has shown to this process.
    fn max_power_mw(&self, domain: &Domain) -> u64 {
        let own: Vec<_> = self.read_costs(|learned| learned.costs.cells().filter_map(|cell| cell.draw).collect());
        let host = self.host.power();
        let calibrated = own.iter().chain([&*host]).filter(|power| power.calibration.is_some());
        let on_domain = calibrated.filter(|power| power.domain == domain.info().domain);
        on_domain.map(|power| 2 * (power.active_mw + power.idle_mw)).fold(domain.most_mw(), u64::max)
    }

    /// Runs `task`, which does `work`, on the fabric's thread, and waits for it.
    pub(crate) fn run<T: Send + 'static>(
        &self,
        account: AccountId,
        work: Work,
        task: impl FnOnce(&mut Worker) -> Result<T, RunError> + Send + 'static,
    ) -> TaskResult<T> {
        let queued = Instant::now();
        let threads = self.all_threads();
        self.submit(&self.queue.short_ns, self.expected_ns(work, threads), |reply| {
            Command::Call(Box::new(move |worker| {
                let device = Arc::clone(&worker.device);
                let span = TimedSpan::begin(&device, &*worker.fabric, threads);
                let queue_ns = queued.elapsed().as_nanos() as u64;
                let result = catch_panic(|| task(worker));
                let (time, usage) = span.end(&*worker.fabric, work, account);
                // The caller waits for this, so the send cannot fail.
                _ = reply.send(TaskResult { result, usage, run_ns: time.busy_ns, queue_ns });
            }))
        })
    }

    /// Computes a GEMM or a softmax. The result is `None` if it was cancelled.
    pub(crate) fn compute(&self, account: AccountId, threads: u32, task: SlicedTask) -> TaskResult<Option<Tensor>> {
        let expected_ns = self.expected_ns(task.work_on(self), threads);
        let queued_ns = if expected_ns > SLICE_NS { &self.queue.long_ns } else { &self.queue.short_ns };
        let queued = Instant::now();
        self.submit(queued_ns, expected_ns, |reply| {
            Command::Compute(QueuedTask { task, account, threads, queued, reply })
        })
    }

    /// Puts a generation in its model's batch until it has made the task's steps or ended. Other work
    /// waits for one of its steps at most, so only one counts as queued.
    pub(crate) fn generate(&self, account: AccountId, threads: u32, task: SequenceTask) -> TaskResult<()> {
        self.submit(&self.queue.short_ns, self.expected_ns(task.step_work, threads), |reply| {
            Command::Generate(RunningSequence::new(task, &self.id, account, threads, reply))
        })
    }

    fn submit<T>(
        &self,
        queued_ns: &AtomicU64,
        expected_ns: u64,
        command: impl FnOnce(SyncSender<TaskResult<T>>) -> Command,
    ) -> TaskResult<T> {
        let (reply, answer) = mpsc::sync_channel(1);
        queued_ns.fetch_add(expected_ns, Relaxed);
        self.send(command(reply));
        self.queue.jobs.fetch_add(1, Relaxed);
        let lost =
            |_| TaskResult { result: Err(thread_ended()), usage: TimeAtPower::default(), run_ns: 0, queue_ns: 0 };
        let completion = answer.recv().unwrap_or_else(lost);
        queued_ns.fetch_sub(expected_ns, Relaxed);
        self.queue.jobs.fetch_sub(1, Relaxed);
        completion
    }

    /// Runs a task that is no job's and keeps its own account, and waits for it.
    pub(crate) fn call<T: Send + 'static>(
        &self,
        task: impl FnOnce(&mut Worker) -> Result<T, RunError> + Send + 'static,
    ) -> Result<T, RunError> {
        let (reply, answer) = mpsc::sync_channel(1);
        self.send(Command::Call(Box::new(move |worker| _ = reply.send(catch_panic(|| task(worker))))));
        answer.recv().unwrap_or_else(|_| Err(thread_ended()))
    }

    /// Queues a command without waiting. If the fabric's thread has ended, it is dropped.
    pub(crate) fn send(&self, command: Command) {
        _ = self.queue.commands.send(command);
    }

    /// How long a step or a short job that comes now would wait. It waits for one slice of a long job at most.
    pub(crate) fn queue_us(&self) -> u64 {
        (self.queue.short_ns.load(Relaxed) + self.queue.long_ns.load(Relaxed).min(SLICE_NS)) / 1000
    }

    /// How long a long GEMM or softmax would wait.
    pub(crate) fn long_queue_us(&self) -> u64 {
        (self.queue.short_ns.load(Relaxed) + self.queue.long_ns.load(Relaxed)) / 1000
    }

    pub(crate) fn load(&self) -> FabricLoad {
        let queue_depth = self.queue.jobs.load(Relaxed);
        FabricLoad { fabric: self.id.clone(), queue_depth, kv_tokens: self.resident.kv_tokens.load(Relaxed) }
    }

    pub(crate) fn note_compilations(&self, fabric: &dyn Fabric) {
        self.resident.compilations.store(fabric.usage().compilations, Relaxed);
    }

    pub(crate) fn with_cost_model<T>(&self, read: impl FnOnce(CostModel<'_>) -> T) -> T {
        let host = self.host.power();
        let learned = self.learned.lock().unwrap();
        let device = self.rated_power.as_ref();
        read(CostModel { costs: &learned.costs, host: &host, device, threads: &self.thread_counts })
    }

    /// The price of `items` here, unless the fabric has not been timed for them.
    pub(crate) fn quote(&self, items: &[Item]) -> Option<Quote> {
        self.with_cost_model(|cost_model| cost_model.quote(items))
    }

    pub(crate) fn expected_ns(&self, work: Work, threads: u32) -> u64 {
        self.read_costs(|learned| learned.costs.time(work, threads)).map_or(0, |time| time.busy_ns)
    }

    /// Learns from work that succeeded. A fabric that failed says nothing about its cost.
    pub(crate) fn observe(&self, work: Work, threads: u32, time: Time) {
        self.update_costs(|learned| learned.costs.observe(work, threads, time));
    }

    pub(crate) fn read_costs<T>(&self, read: impl FnOnce(&LearnedCosts) -> T) -> T {
        read(&self.learned.lock().unwrap())
    }

    pub(crate) fn update_costs<T>(&self, change: impl FnOnce(&mut LearnedCosts) -> T) -> T {
        self.mark_unsaved();
        change(&mut self.learned.lock().unwrap())
    }

    pub(crate) fn mark_unsaved(&self) {
        self.has_unsaved_changes.store(true, Relaxed);
    }

    pub(crate) fn save(&self, state: &StateStore) {
        if self.has_unsaved_changes.swap(false, Relaxed) {
            let key = state_key(&self.info, &self.host, &self.meter);
            // Copies, so that no lock is held while the disk is written.
            state.put("costs", &key, &self.read_costs(LearnedCosts::clone));
            state.put("unchecked", &key, &self.trust.unchecked());
        }
    }
}

/// A software adapter counts, since its driver compiles the kernels just as a card's does.
pub(crate) fn is_gpu(kind: FabricKind) -> bool {
    matches!(kind, FabricKind::Cuda | FabricKind::Webgpu)
}

/// Everything that a verdict or a cost depends on.
pub(crate) fn fabric_key(FabricInfo { device, driver, kernel_digest, silicon }: &FabricInfo) -> String {
    let version = env!("CARGO_PKG_VERSION");
    let corpus = conform::corpus_digest();
    format!("{device} | {silicon:?} | {driver} | kernels {kernel_digest} | corpus {corpus} | joulemux {version}")
}

fn state_key(info: &FabricInfo, host: &Host, meter: &Domain) -> String {
    format!("{} | {}", fabric_key(info), host.meter_key(meter))
}

fn thread_ended() -> RunError {
    FabricError::Lost("its thread has ended".into()).into()
}
