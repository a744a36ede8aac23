//! The account of one job on one fabric, from the clocks that it starts to the joules that it owes.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLockReadGuard};

use joulemux_fabrics::Fabric;
use joulemux_meter::{ActivityGuard, BusyGuard, MeterError, Share, Span, now_us};
use joulemux_protocol::{EnergyEvidence, EnergyPart, counter_charge, counter_method};
use joulemux_scheduler::{Basis, Method, Power, Time, Work};

use super::Device;
use crate::workload::Stopwatch;

/// Whom the meters are told that some work is for.
#[derive(Clone, Copy)]
pub(crate) struct AccountId(u64);

/// One fabric's time by power, so that rounding happens once per part.
#[derive(Clone, Debug, Default)]
pub(crate) struct TimeAtPower(Vec<(Power, u64)>);

impl TimeAtPower {
    pub(crate) fn add(&mut self, other: &Self) {
        for (power, time_ns) in &other.0 {
            self.add_time(power, *time_ns);
        }
    }

    fn add_time(&mut self, power: &Power, time_ns: u64) {
        match self.0.iter_mut().find(|(known, _)| known == power) {
            Some((_, total_ns)) => *total_ns = total_ns.saturating_add(time_ns),
            None => self.0.push((power.clone(), time_ns)),
        }
    }
}

pub(crate) struct EnergyAccount {
    pub(crate) id: AccountId,
    pub(crate) device: Arc<Device>,
    pub(crate) usage: TimeAtPower,
    _domains: Vec<ActivityGuard>,
}

impl EnergyAccount {
    pub(crate) fn open(device: &Arc<Device>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Self {
            id: AccountId(NEXT_ID.fetch_add(1, Relaxed)),
            device: Arc::clone(device),
            usage: TimeAtPower::default(),
            _domains: device.domains().map(|domain| domain.hold()).collect(),
        }
    }

    /// The parts of one of the `repeats` runs on the account. A domain whose counter can resolve them
    /// gives its reading. The others keep their time at a known power, and say why.
    pub(crate) fn settle(self, repeats: u64) -> (Vec<EnergyPart>, Vec<MeterError>) {
        let mut parts = Vec::new();
        for (power, time_ns) in &self.usage.0 {
            parts.push(EnergyPart::at_power(&self.device.id, power.clone(), time_ns.div_ceil(repeats)));
        }
        let mut faults = Vec::new();
        for domain in self.device.domains().filter(|domain| domain.has_counter()) {
            match domain.settle(self.id.0) {
                Ok(share) => {
                    let replaced: Vec<_> = parts.extract_if(.., |part| part.domain() == domain.info().domain).collect();
                    parts.extend(counted_part(&replaced, share, repeats));
                }
                Err(fault) => faults.push(fault),
            }
        }
        parts.sort_by_key(|part| part.basis() == Basis::CpuTime);
        (parts, faults)
    }
}

impl Drop for EnergyAccount {
    fn drop(&mut self) {
        for domain in self.device.domains() {
            domain.forget(self.id.0);
        }
    }
}

/// One run's part, from the counter's share for `repeats` of them, in place of the parts on the counter's domain.
fn counted_part(replaced: &[EnergyPart], share: Share, repeats: u64) -> Option<EnergyPart> {
    let first = replaced.first()?;
    let on_its_clock = replaced.iter().filter(|part| part.basis() == first.basis());
    Some(EnergyPart {
        fabric: first.fabric.clone(),
        time_ns: on_its_clock.map(|part| part.time_ns).sum(),
        charge: counter_charge(&share, repeats),
        evidence: EnergyEvidence::Counter {
            domain: first.domain().into(),
            basis: first.basis(),
            method: counter_method(&share),
            idle_mw: share.window.idle_mw,
            repeats,
            share: Box::new(share),
        },
    })
}

/// Whether the meters may believe the power that work is charged at.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Trusted {
    IfCalibrated,
    /// For a calibration, so that no earlier figure sways the new one.
    Never,
}

/// One stretch of work on a fabric's thread.
pub(crate) struct TimedSpan<'a> {
    device: &'a Device,
    threads: u32,
    trusted: Trusted,
    start_us: u64,
    stopwatch: Stopwatch,
    _busy: Vec<BusyGuard>,
    _shared: Option<RwLockReadGuard<'a, ()>>,
}

impl<'a> TimedSpan<'a> {
    /// Waits while something is being measured alone.
    pub(super) fn begin(device: &'a Device, fabric: &dyn Fabric, threads: u32) -> Self {
        let shared = device.host.exclusive.read().unwrap_or_else(PoisonError::into_inner);
        Self { _shared: Some(shared), ..Self::begin_alone(device, fabric, threads, Trusted::IfCalibrated) }
    }

    /// For work that has the machine alone.
    pub(crate) fn begin_alone(device: &'a Device, fabric: &dyn Fabric, threads: u32, trusted: Trusted) -> Self {
        fabric.use_threads(threads);
        let _busy = device.domains().map(|domain| domain.begin()).collect();
        let start_us = now_us();
        Self { device, threads, trusted, start_us, stopwatch: Stopwatch::start(fabric), _busy, _shared: None }
    }

    /// Tells the meters what was done for `account`.
    pub(crate) fn end(self, fabric: &dyn Fabric, work: Work, account: AccountId) -> (Time, TimeAtPower) {
        let (time, mut usages) = self.end_shared(fabric, work, &[(account, 1)]);
        (time, usages.remove(0))
    }

    /// Divides the span among accounts by their rows.
    pub(super) fn end_shared(
        self,
        fabric: &dyn Fabric,
        work: Work,
        shares: &[(AccountId, u64)],
    ) -> (Time, Vec<TimeAtPower>) {
        let time = self.stopwatch.read(fabric);
        let end_us = now_us();
        self.device.note_compilations(fabric);
        let powers: Vec<_> = self.device.with_cost_model(|model| model.draws(work, self.threads).cloned().collect());
        let all_rows: u64 = shares.iter().map(|(_, rows)| rows).sum();
        let mut usages = Vec::new();
        for &(account, rows) in shares {
            let share = Time { busy_ns: time.busy_ns * rows / all_rows, cpu_ns: time.cpu_ns * rows / all_rows };
            let mut usage = TimeAtPower::default();
            for power in &powers {
                usage.add_time(power, power.time_ns(share));
                self.tell_meter(account, power, share, end_us);
            }
            usages.push(usage);
        }
        (time, usages)
    }

    fn tell_meter(&self, account: AccountId, power: &Power, time: Time, end_us: u64) {
        let charge = power.charge(power.time_ns(time));
        let (domain, cpu_ns) = match power.basis {
            Basis::CpuTime => (&self.device.host.domain, time.cpu_ns),
            Basis::BusyTime => (&self.device.meter, 0),
        };
        domain.record(Span {
            owner: account.0,
            start_us: self.start_us,
            end_us,
            cpu_ns,
            expected_uj: charge.above_idle_uj,
            expected_uncertainty_uj: charge.uncertainty_uj,
            calibrated: self.trusted == Trusted::IfCalibrated && power.method == Method::Calibrated,
        });
    }
}
