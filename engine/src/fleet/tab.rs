//! The account of one job on one fabric, from the clocks that it starts to the joules that it owes.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLockReadGuard};
use std::time::Instant;

use joulemux_fabrics::Fabric;
use joulemux_meter::{ActivityGuard, BusyGuard, MeterError, Span, now_us};
use joulemux_scheduler::{Basis, Method, Time, Work};

use super::Member;
use crate::energy::{Bill, Part};

/// Whom a task is for, and how many threads it was given.
#[derive(Clone, Copy)]
pub(crate) struct Ticket {
    pub(super) owner: u64,
    pub(super) threads: u32,
}

pub(crate) struct Tab {
    pub(crate) member: Arc<Member>,
    pub(crate) bill: Bill,
    owner: u64,
    _holds: Vec<ActivityGuard>,
}

impl Tab {
    pub(crate) fn open(member: &Arc<Member>) -> Self {
        static OWNERS: AtomicU64 = AtomicU64::new(1);
        let _holds = member.domains().map(|domain| domain.hold()).collect();
        Self { member: Arc::clone(member), bill: Bill::default(), owner: OWNERS.fetch_add(1, Relaxed), _holds }
    }

    pub(crate) fn ticket(&self, threads: u32) -> Ticket {
        Ticket { owner: self.owner, threads }
    }

    /// The parts of one of the `repeats` runs on the tab. A domain whose counter can resolve them
    /// gives its reading. The others keep their time at a known power, and say why.
    pub(crate) fn settle(self, repeats: u64) -> (Vec<Part>, Vec<MeterError>) {
        let (mut parts, mut faults) = (self.bill.parts(&self.member.id, repeats), Vec::new());
        for domain in self.member.domains().filter(|domain| domain.has_counter()) {
            match domain.settle(self.owner) {
                Err(fault) => faults.push(fault),
                Ok(share) => {
                    let replaced: Vec<Part> =
                        parts.extract_if(.., |part| part.domain() == domain.info().domain).collect();
                    let Some(first) = replaced.first() else { continue };
                    let on_its_clock = replaced.iter().filter(|part| part.basis() == first.basis());
                    let time_ns = on_its_clock.map(|part| part.time_ns).sum();
                    parts.push(Part { time_ns, ..first.counted(share, repeats) });
                }
            }
        }
        parts.sort_by_key(|part| part.basis() == Basis::CpuTime);
        (parts, faults)
    }
}

impl Drop for Tab {
    fn drop(&mut self) {
        self.member.domains().for_each(|domain| domain.forget(self.owner));
    }
}

/// One stretch of work on a fabric's thread.
pub(crate) struct Lap<'a> {
    member: &'a Member,
    threads: u32,
    /// Whether the power that the work is charged at may be believed by the meters.
    is_vouched: bool,
    start_us: u64,
    stopwatch: Stopwatch,
    _busy: Vec<BusyGuard>,
    _turn: Option<RwLockReadGuard<'a, ()>>,
}

impl<'a> Lap<'a> {
    /// Waits while something is being measured alone.
    pub(super) fn begin(member: &'a Member, fabric: &dyn Fabric, threads: u32) -> Self {
        let turn = member.host.turn.read().unwrap_or_else(PoisonError::into_inner);
        Self { _turn: Some(turn), ..Self::begin_trial(member, fabric, threads, true) }
    }

    /// For work that has the machine alone. A calibration is not vouched for, so that no earlier
    /// figure sways the new one.
    pub(crate) fn begin_trial(member: &'a Member, fabric: &dyn Fabric, threads: u32, is_vouched: bool) -> Self {
        fabric.use_threads(threads);
        let _busy = member.domains().map(|domain| domain.begin()).collect();
        let (start_us, stopwatch) = (now_us(), Stopwatch::start(fabric));
        Self { member, threads, is_vouched, start_us, stopwatch, _busy, _turn: None }
    }

    /// Tells the meters what was done for `ticket`.
    pub(crate) fn end(self, fabric: &dyn Fabric, work: Work, ticket: Ticket) -> (Time, Bill) {
        let (time, mut bills) = self.end_shared(fabric, work, &[(ticket, 1)]);
        (time, bills.remove(0))
    }

    /// Divides the lap among tickets by their rows.
    pub(super) fn end_shared(self, fabric: &dyn Fabric, work: Work, riders: &[(Ticket, u64)]) -> (Time, Vec<Bill>) {
        let (time, end_us) = (self.stopwatch.read(fabric), now_us());
        let all_rows: u64 = riders.iter().map(|(_, rows)| rows).sum();
        self.member.note_usage(fabric);
        let draws: Vec<_> =
            self.member.with_cost_model(|cost_model| cost_model.draws(work, self.threads).cloned().collect());
        let book = |&(Ticket { owner, .. }, rows): &(Ticket, u64)| {
            let share = Time { busy_ns: time.busy_ns * rows / all_rows, cpu_ns: time.cpu_ns * rows / all_rows };
            let mut bill = Bill::default();
            for draw in &draws {
                bill.charge(draw, share);
                let (charge, is_host) = (draw.charge(draw.time_ns(share)), draw.basis == Basis::CpuTime);
                let domain = if is_host { &self.member.host.domain } else { &self.member.meter };
                domain.record(Span {
                    owner,
                    start_us: self.start_us,
                    end_us,
                    cpu_ns: if is_host { share.cpu_ns } else { 0 },
                    expected_uj: charge.above_idle_uj,
                    expected_uncertainty_uj: charge.uncertainty_uj,
                    calibrated: self.is_vouched && draw.method == Method::Calibrated,
                });
            }
            bill
        };
        (time, riders.iter().map(book).collect())
    }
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
