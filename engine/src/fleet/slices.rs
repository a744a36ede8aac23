//! Tensor jobs on a fabric's thread: in slices, so that a long one holds up no short one, and with
//! uploaded weights kept packed.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::time::Instant;

use joulemux_fabrics::{FabricError, Packed, RunError, TensorRun};
use joulemux_kernels::{Tensor, TensorPlan, TensorWork};
use joulemux_scheduler::{Time, Work};

use super::Member;
use super::member::Done;
use super::tab::{Lap, Ticket};
use super::work::tensor_work;
use super::worker::{Station, guarded};
use crate::Cancel;
use crate::energy::Bill;
use crate::tensors::TensorRef;

/// About how long other work waits for a long job.
pub(crate) const SLICE_NS: u64 = 100_000_000;
/// A slice of fewer rows would spend its time reading the weight.
const FEWEST_ROWS: usize = 32;

#[derive(Clone)]
pub(crate) struct TensorOrder {
    pub(crate) plan: Arc<TensorPlan<'static>>,
    /// The right operand's name, if it is worth keeping packed.
    pub(crate) weight: Option<TensorRef>,
    pub(crate) cancel: Cancel,
}

pub(super) struct SlicedJob {
    order: TensorOrder,
    run: TensorRun,
    work: Work,
    rows_per_slice: usize,
    ticket: Ticket,
    time: Time,
    bill: Bill,
    queued: Instant,
    reply: SyncSender<Done<Option<Tensor>>>,
}

impl TensorOrder {
    pub(crate) fn is_resident_on(&self, member: &Member) -> bool {
        self.weight.is_some_and(|name| member.weights.lock().unwrap().contains(&name))
    }

    pub(crate) fn work_on(&self, member: &Member) -> Work {
        tensor_work(self.plan.work(), self.is_resident_on(member))
    }

    pub(super) fn start(
        self,
        station: &mut Station,
        member: &Member,
        ticket: Ticket,
        queued: Instant,
        reply: SyncSender<Done<Option<Tensor>>>,
    ) {
        let packed = self.weight.as_ref().and_then(|name| station.weights.take(name));
        let work = tensor_work(self.plan.work(), packed.is_some());
        let slices = member.expected_ns(work, ticket.threads).div_ceil(SLICE_NS).max(1);
        let job = SlicedJob {
            rows_per_slice: self.rows().div_ceil(slices as usize).max(FEWEST_ROWS),
            run: packed.map(TensorRun::reusing).unwrap_or_default(),
            order: self,
            work,
            ticket,
            time: Time::default(),
            bill: Bill::default(),
            queued,
            reply,
        };
        let unfinished = if slices == 1 { job.advance(station, member) } else { Some(job) };
        station.long_jobs.extend(unfinished);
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

impl SlicedJob {
    /// Runs one slice, and returns the job if it has more.
    pub(super) fn advance(mut self, station: &mut Station, member: &Member) -> Option<Self> {
        let result = if self.order.cancel.is_cancelled() {
            Ok(None)
        } else {
            let lap = Lap::begin(member, &*station.fabric, self.ticket.threads);
            let result = guarded(|| self.run.advance(&*station.fabric, &self.order.plan, self.rows_per_slice));
            let (time, bill) = lap.end(&*station.fabric, self.work, self.ticket);
            self.time = self.time + time;
            self.bill.add(&bill);
            if matches!(result, Ok(None)) {
                return Some(self);
            }
            result
        };
        match &result {
            Ok(Some(_)) => {
                member.observe(self.work, self.ticket.threads, self.time);
                if let Some((size_bytes, name)) = self.order.packed_bytes().zip(self.order.weight.take()) {
                    station.weights.keep(name, std::mem::take(&mut self.run).into_packed(), size_bytes);
                }
            }
            Err(RunError::Fabric(FabricError::OutOfMemory(_))) => station.weights.clear(),
            _ => {}
        }
        station.weights.publish(member);
        self.answer(result);
        None
    }

    pub(super) fn answer(self, result: Result<Option<Tensor>, RunError>) {
        let queue_ns = (self.queued.elapsed().as_nanos() as u64).saturating_sub(self.time.busy_ns);
        // The job waits for this, so the send cannot fail.
        let _ = self.reply.send(Done { result, bill: self.bill, run_ns: self.time.busy_ns, queue_ns });
    }
}

/// Packed weights, the least recently used first.
pub(super) struct Weights {
    kept: VecDeque<(TensorRef, Packed, u64)>,
    budget_bytes: u64,
    has_changed: bool,
}

impl Weights {
    /// Tiny weights would otherwise be without number.
    const MOST: usize = 256;

    pub(super) fn new(budget_bytes: u64) -> Self {
        Self { kept: VecDeque::new(), budget_bytes, has_changed: false }
    }

    fn take(&mut self, name: &TensorRef) -> Option<Packed> {
        self.has_changed = true;
        let index = self.kept.iter().position(|(kept, ..)| kept == name)?;
        self.kept.remove(index).map(|(_, packed, _)| packed)
    }

    fn keep(&mut self, name: TensorRef, packed: Packed, size_bytes: u64) {
        self.take(&name);
        if size_bytes <= self.budget_bytes {
            self.kept.push_back((name, packed, size_bytes));
        }
        while self.kept.len() > Self::MOST || self.kept.iter().map(|(.., bytes)| bytes).sum::<u64>() > self.budget_bytes
        {
            self.kept.pop_front();
        }
    }

    pub(super) fn clear(&mut self) {
        self.has_changed = true;
        self.kept.clear();
    }

    /// Tells the router what is here.
    pub(super) fn publish(&mut self, member: &Member) {
        if std::mem::take(&mut self.has_changed) {
            *member.weights.lock().unwrap() = self.kept.iter().map(|(name, ..)| *name).collect();
        }
    }
}
