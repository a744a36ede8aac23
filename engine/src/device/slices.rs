//! Tensor jobs on a fabric's thread: in slices, so that a long one holds up no short one, and with
//! uploaded weights kept packed.

use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::time::Instant;

use joulemux_fabrics::{Fabric, FabricError, Packed, RunError, TensorRun};
use joulemux_kernels::{Tensor, TensorPlan, TensorWork};
use joulemux_protocol::TensorRef;
use joulemux_scheduler::{Time, Work};
use joulemux_util::LruCache;

use super::{AccountId, Device, TaskResult, TimeAtPower, TimedSpan, catch_panic};
use crate::Cancel;
use crate::work::{Weight, tensor_work};

/// About how long other work waits for a long job.
pub(crate) const SLICE_NS: u64 = 100_000_000;
/// A slice of fewer rows would spend its time reading the weight.
const MIN_SLICE_ROWS: usize = 32;
/// Tiny weights would otherwise be without number.
const MAX_PACKED_WEIGHTS: usize = 256;

/// A GEMM or a softmax, as a fabric is given it.
#[derive(Clone)]
pub(crate) struct SlicedTask {
    pub(crate) plan: Arc<TensorPlan<'static>>,
    /// The right operand's name, if it is worth keeping packed.
    pub(crate) weight: Option<TensorRef>,
    pub(crate) cancel: Cancel,
}

impl SlicedTask {
    pub(crate) fn is_resident_on(&self, device: &Device) -> bool {
        self.weight.is_some_and(|name| device.resident.weights.lock().unwrap().contains(&name))
    }

    pub(crate) fn work_on(&self, device: &Device) -> Work {
        tensor_work(self.plan.work(), if self.is_resident_on(device) { Weight::Packed } else { Weight::Unpacked })
    }

    fn rows(&self) -> usize {
        match self.plan.work() {
            TensorWork::GemmI8 { shape, .. } | TensorWork::GemmF32 { shape, .. } => shape.batch * shape.m,
            TensorWork::Softmax { x, cols } => x.len() / cols,
        }
    }

    /// The memory that the right operand takes when packed, if there is just one.
    fn packed_bytes(&self) -> Option<u64> {
        let (shape, value_bytes) = match self.plan.work() {
            TensorWork::GemmI8 { shape, .. } => (shape, 1),
            TensorWork::GemmF32 { shape, .. } => (shape, 4),
            TensorWork::Softmax { .. } => return None,
        };
        (shape.batch == 1).then(|| (shape.k * shape.n.next_multiple_of(16) * value_bytes) as u64)
    }
}

/// Such a task on its way to the fabric's thread.
pub(crate) struct QueuedTask {
    pub(super) task: SlicedTask,
    pub(super) account: AccountId,
    pub(super) threads: u32,
    pub(super) queued: Instant,
    pub(super) reply: SyncSender<TaskResult<Option<Tensor>>>,
}

/// Such a task there, and how far it has come.
pub(super) struct SlicedJob {
    request: QueuedTask,
    run: TensorRun,
    work: Work,
    /// How many it is expected to need.
    pub(super) slices: u64,
    time: Time,
    usage: TimeAtPower,
}

impl SlicedJob {
    /// Takes the job's weight, if it is packed here.
    pub(super) fn new(request: QueuedTask, device: &Device, weights: &mut PackedWeights) -> Self {
        let (run, weight) = match request.task.weight.and_then(|name| weights.take(name)) {
            Some(packed) => (TensorRun::reusing(packed), Weight::Packed),
            None => (TensorRun::default(), Weight::Unpacked),
        };
        let work = tensor_work(request.task.plan.work(), weight);
        let slices = device.expected_ns(work, request.threads).div_ceil(SLICE_NS).max(1);
        Self { request, run, work, slices, time: Time::default(), usage: TimeAtPower::default() }
    }

    /// Returns the job if it has more.
    pub(super) fn run_slice(
        mut self,
        device: &Device,
        fabric: &dyn Fabric,
        weights: &mut PackedWeights,
    ) -> Option<Self> {
        let QueuedTask { ref task, account, threads, .. } = self.request;
        let mut result = Ok(None);
        if !task.cancel.is_cancelled() {
            let rows = task.rows().div_ceil(self.slices as usize).max(MIN_SLICE_ROWS);
            let span = TimedSpan::begin(device, fabric, threads);
            result = catch_panic(|| self.run.advance(fabric, &task.plan, rows));
            let (time, usage) = span.end(fabric, self.work, account);
            self.time = self.time + time;
            self.usage.add(&usage);
            if matches!(result, Ok(None)) {
                return Some(self);
            }
        }
        match &result {
            Ok(Some(_)) => {
                device.observe(self.work, threads, self.time);
                if let Some(name) = task.weight
                    && let Some(size_bytes) = task.packed_bytes()
                {
                    weights.insert(name, std::mem::take(&mut self.run).into_packed(), size_bytes);
                }
            }
            Err(RunError::Fabric(FabricError::OutOfMemory(_))) => weights.clear(),
            _ => {}
        }
        weights.publish(device);
        self.finish(result);
        None
    }

    pub(super) fn finish(self, result: Result<Option<Tensor>, RunError>) {
        let queue_ns = (self.request.queued.elapsed().as_nanos() as u64).saturating_sub(self.time.busy_ns);
        // The job waits for this, so the send cannot fail.
        _ = self.request.reply.send(TaskResult { result, usage: self.usage, run_ns: self.time.busy_ns, queue_ns });
    }
}

/// The uploaded weights that are kept on a fabric.
pub(super) struct PackedWeights {
    cache: LruCache<TensorRef, Packed>,
    has_changed: bool,
}

impl PackedWeights {
    pub(super) fn new(budget_bytes: u64) -> Self {
        Self { cache: LruCache::new(budget_bytes).with_max_entries(MAX_PACKED_WEIGHTS), has_changed: false }
    }

    fn take(&mut self, name: TensorRef) -> Option<Packed> {
        self.has_changed = true;
        self.cache.remove(&name)
    }

    fn insert(&mut self, name: TensorRef, packed: Packed, size_bytes: u64) {
        self.has_changed = true;
        self.cache.insert(name, packed, size_bytes);
    }

    pub(super) fn clear(&mut self) {
        self.has_changed = true;
        self.cache.clear();
    }

    /// Tells the router what is here.
    pub(super) fn publish(&mut self, device: &Device) {
        if std::mem::take(&mut self.has_changed) {
            *device.resident.weights.lock().unwrap() = self.cache.iter().map(|(name, _)| *name).collect();
        }
    }
}
