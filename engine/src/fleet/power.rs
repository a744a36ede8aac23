//! The second half of calibration: the power that each size draws, from a counter.
//!
//! A kernel is shorter than a counter's tick, so it is repeated, alone, for a whole window. That
//! takes seconds per size, so it happens while the machine is idle, and gives way to any job.

use std::sync::Arc;
use std::thread::park_timeout;
use std::time::{Duration, Instant};

use joulemux_fabrics::{Kind, RunError};
use joulemux_meter::{Domain, Reading};
use joulemux_scheduler::{Basis, Bill, Draw, Method, Operation, Point, Time, Work};

use super::worker::Stopwatch;
use super::workload::Sample;
use super::{Fleet, Member};

/// The machine counts as idle after this long without a job.
const QUIET: Duration = Duration::from_millis(500);
/// A meter that fails this often in a row is left alone until the next start.
const MOST_FAULTS: u32 = 4;

/// Why a window gave no power.
enum Spoiled {
    ByJob,
    ByFault(String),
}

impl<E: std::error::Error> From<E> for Spoiled {
    fn from(error: E) -> Self {
        Self::ByFault(error.to_string())
    }
}

pub(super) fn host_key(host: &Domain) -> String {
    format!("{} | {:?} {}", joulemux_meter::host_cpu_name(), host.info().source, host.info().scope)
}

pub(super) fn rated_device_draw(card: &Domain) -> Draw {
    rated_draw(card, Basis::BusyTime, 1)
}

fn rated_draw(domain: &Domain, basis: Basis, idle_shares: u64) -> Draw {
    let rating = domain.rating();
    Draw {
        domain: domain.info().domain.clone(),
        basis,
        method: Method::Estimated,
        active_mw: rating.active_mw,
        idle_mw: rating.idle_mw / idle_shares,
        uncertainty_percent: rating.uncertainty_percent,
    }
}

impl Fleet {
    /// Adds the energy of `time`, spent on `work`, to a bill. A GPU also pays for the host's time.
    pub(crate) fn charge(&self, bill: &mut Bill, member: &Member, work: Work, time: Time) {
        let measured = member.costs.lock().unwrap().draw(work).cloned();
        match &member.rated_device_draw {
            None => bill.charge(&member.id, &measured.unwrap_or_else(|| self.host_draw()), time),
            Some(rated) => {
                bill.charge(&member.id, measured.as_ref().unwrap_or(rated), time);
                bill.charge(&member.id, &self.host_draw(), time);
            }
        }
    }

    /// All fabrics share this until they have their own, so that none looks cheap for being unmeasured.
    fn host_draw(&self) -> Draw {
        let measured = self.host_draw.lock().unwrap().clone();
        measured.unwrap_or_else(|| rated_draw(&self.host, Basis::CpuTime, self.host_cores))
    }

    pub(super) fn power_measured(&self, member: &Member) -> bool {
        match member.kind {
            Kind::Reference => self.host_draw.lock().unwrap().is_some(),
            _ => member.meter.has_counter() && next_sample(member).is_none(),
        }
    }

    /// Measures on a thread of its own whatever has not been measured.
    pub(crate) fn measure_power_when_idle(self: &Arc<Self>) {
        self.spawn("calibrate", |fleet| {
            fleet.measure_power().iter().for_each(|fault| eprintln!("warning: {fault}"));
        });
    }

    /// Returns when every fabric with a counter is measured, with a line for each that could not be.
    pub(crate) fn measure_power(self: &Arc<Self>) -> Vec<String> {
        let entries = self.entries_when_settled(|_| true);
        let members = entries.iter().filter_map(|entry| entry.admitted());
        let metered = members.filter(|member| member.meter.has_counter() && member.kind != Kind::Reference);
        let failure = |member: &Arc<Member>| {
            let fault = self.measure_member(member).err()?;
            Some(format!("cannot measure the power of {}, so it may stay estimated: {fault}", member.id))
        };
        metered.filter_map(failure).collect()
    }

    fn measure_member(self: &Arc<Self>, member: &Arc<Member>) -> Result<(), String> {
        let (mut idle, mut faults, mut quiet_epoch) = (None, 0, None);
        while let Some((sample, time)) = next_sample(member).filter(|_| !self.is_stopping()) {
            let Some(epoch) = self.idle_epoch().filter(|&epoch| quiet_epoch == Some(epoch)) else {
                quiet_epoch = self.idle_epoch();
                park_timeout(QUIET);
                continue;
            };
            let attempt = match &idle {
                None => self.idle_window(&member.meter, epoch).map(|reading| idle = Some(reading)),
                Some(idle) => self.busy_window(member, sample, epoch).and_then(|(reading, busy)| {
                    let draw = self.draw_from(member, idle, &reading, busy)?;
                    self.learn_draw(member, sample.work(), Point { time, draw: Some(draw) });
                    faults = 0;
                    Ok(())
                }),
            };
            match attempt {
                Ok(()) | Err(Spoiled::ByJob) => {}
                Err(Spoiled::ByFault(fault)) if faults + 1 == MOST_FAULTS => return Err(fault),
                Err(Spoiled::ByFault(_)) => (idle, faults, quiet_epoch) = (None, faults + 1, None),
            }
        }
        Ok(())
    }

    fn idle_window(&self, meter: &Domain, epoch: u64) -> Result<Reading, Spoiled> {
        let (window, started) = (meter.start_window()?, Instant::now());
        while let Some(left) = meter.shortest_window().checked_sub(started.elapsed()) {
            park_timeout(left);
            self.check_still_idle(epoch)?;
        }
        Ok(window.finish()?)
    }

    fn busy_window(
        self: &Arc<Self>,
        member: &Arc<Member>,
        sample: Sample,
        epoch: u64,
    ) -> Result<(Reading, Time), Spoiled> {
        let (fleet, meter) = (Arc::clone(self), Arc::clone(&member.meter));
        let done = member.run(0, move |station| {
            let measure = || {
                fleet.check_still_idle(epoch)?;
                let mut run = sample.prepare(&*station.fabric)?;
                run()?;
                let (window, stopwatch, started) =
                    (meter.start_window()?, Stopwatch::start(&*station.fabric), Instant::now());
                while started.elapsed() < meter.shortest_window() {
                    fleet.check_still_idle(epoch)?;
                    run()?;
                }
                let time = stopwatch.read(&*station.fabric);
                let reading = window.finish()?;
                fleet.check_still_idle(epoch).map(|()| (reading, time))
            };
            Ok::<_, RunError>(measure())
        });
        done.result?
    }

    fn check_still_idle(&self, epoch: u64) -> Result<(), Spoiled> {
        if self.idle_epoch() == Some(epoch) { Ok(()) } else { Err(Spoiled::ByJob) }
    }

    /// The power above idle that explains a busy window.
    fn draw_from(&self, member: &Member, idle: &Reading, busy: &Reading, time: Time) -> Result<Draw, Spoiled> {
        let scale =
            |value: u64, by: u64, per: u64| (u128::from(value) * u128::from(by) / u128::from(per.max(1))) as u64;
        let over_window = |idle_figure: u64| scale(idle_figure, busy.duration_ns, idle.duration_ns);
        let idle_mw = scale(idle.energy_uj, 1_000_000, idle.duration_ns);
        let (basis, time_ns, idle_mw, billed_to_host_uj) = match member.rated_device_draw {
            None => (Basis::CpuTime, time.cpu_ns, idle_mw / self.host_cores, 0),
            // The counter of an integrated GPU also saw the cores that drove it, and has no idle of its own.
            Some(_) if Arc::ptr_eq(&member.meter, &self.host) => {
                (Basis::BusyTime, time.busy_ns, 0, scale(time.cpu_ns, self.host_draw().active_mw, 1_000_000))
            }
            Some(_) => (Basis::BusyTime, time.busy_ns, idle_mw, 0),
        };
        let above_idle_uj = busy.energy_uj.saturating_sub(over_window(idle.energy_uj) + billed_to_host_uj);
        if above_idle_uj == 0 {
            return Err(Spoiled::ByFault("the counter saw no more power than at idle".into()));
        }
        // Other processes raise both windows, and by an unknown wattage.
        let other_load_ns = busy.other_load_cpu_ns.max(over_window(idle.other_load_cpu_ns));
        let uncertainty_percent = scale(busy.uncertainty_uj + over_window(idle.uncertainty_uj), 100, above_idle_uj)
            + scale(other_load_ns, 100, time_ns);
        Ok(Draw {
            domain: member.meter.info().domain.clone(),
            basis,
            method: Method::Calibrated,
            active_mw: scale(above_idle_uj, 1_000_000, time_ns).max(1),
            idle_mw,
            uncertainty_percent: u32::try_from(uncertainty_percent + 1).unwrap_or(u32::MAX),
        })
    }

    fn learn_draw(&self, member: &Member, work: Work, point: Point) {
        let mut host_draw = self.host_draw.lock().unwrap();
        if member.rated_device_draw.is_none() && host_draw.is_none() {
            host_draw.clone_from(&point.draw);
            self.state.put("host power", &host_key(&self.host), &point.draw);
        }
        drop(host_draw);
        member.learn(self, |costs| costs.insert(work, point));
    }
}

/// A timed sample whose power is not yet known, and its time. Each operation's largest comes first,
/// because it stands in for the others until they are measured. Loads and moves borrow a power.
fn next_sample(member: &Member) -> Option<(Sample, Time)> {
    let costs = member.costs.lock().unwrap();
    let unmeasured = |sample: Sample| {
        let (_, point) = costs.points().find(|(work, _)| *work == sample.work())?;
        point.draw.is_none().then_some((sample, point.time))
    };
    let operations = Sample::TENSOR_OPERATIONS.into_iter().chain([Operation::Decode, Operation::Prefill]);
    let waiting = operations.map(|operation| Sample::all(operation).filter_map(unmeasured).collect::<Vec<_>>());
    waiting.rev().max_by_key(Vec::len)?.pop()
}
