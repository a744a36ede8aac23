//! Repeats work alone on the machine. A kernel is shorter than a counter's tick, so that is the only
//! way for a counter to resolve it.

use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use joulemux_fabrics::{Fabric, RunError};
use joulemux_meter::MeterError;
use joulemux_scheduler::{Method, Time};

use super::timing::time_runs;
use super::workload::{Repeat, Workload};
use crate::Energy;
use crate::fleet::{Fleet, Lap, Member, Tab};

/// Times of single runs are kept up to this many.
const MAX_TIMES: usize = 1 << 16;
/// How long an operator's request waits for a quiet moment in which to read idle power.
const BASELINE_PATIENCE: Duration = Duration::from_secs(8);

/// How the machine is had alone.
#[derive(Clone, Copy)]
pub(crate) enum Lease {
    /// Until a job ends this idle epoch.
    WhileIdle(u64),
    /// Jobs wait for the end of each trial.
    Exclusive,
}

#[derive(Clone, Copy)]
pub(crate) struct Protocol {
    pub(crate) lease: Lease,
    pub(crate) threads: u32,
    pub(crate) trials: usize,
    /// The least that a trial lasts, beside what its counters need.
    pub(crate) duration: Duration,
    pub(crate) purpose: Purpose,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Calibration,
    /// Also takes the result's digest and the device's own time.
    Bench,
    /// One job's `measure`. It stops at the first trial that is `measured`.
    Job,
}

pub(crate) struct Trial {
    pub(crate) runs: u64,
    /// Of all the runs.
    pub(crate) time: Time,
    /// Of one run.
    pub(crate) energy: Energy,
    /// Why a counter gave no reading.
    pub(crate) faults: Vec<MeterError>,
}

#[derive(Default)]
pub(crate) struct Measurement {
    /// Runs from a standing start, as a job's is.
    pub(crate) lone_times: Vec<Time>,
    pub(crate) trials: Vec<Trial>,
    /// The runs of the trials.
    pub(crate) times_ns: Vec<u64>,
    pub(crate) digest: Option<String>,
    pub(crate) device_ns: Option<u64>,
}

impl Fleet {
    /// Reads the idle power of the members' domains, where it is not known. The caller holds none of them.
    pub(crate) fn learn_baselines(&self, members: &[Arc<Member>]) {
        let (_quiet, started) = (self.hush(), Instant::now());
        for domain in members.iter().flat_map(|member| member.domains()).filter(|domain| domain.has_counter()) {
            // Without a baseline the trials have no reading, and say so.
            let _ = domain.wait_for_baseline(|| started.elapsed() > BASELINE_PATIENCE || self.is_stopping());
        }
    }

    /// `None` if the lease ended first.
    pub(crate) fn repeat(
        self: &Arc<Self>,
        member: &Arc<Member>,
        workload: &Workload,
        protocol: Protocol,
    ) -> Result<Option<Measurement>, RunError> {
        let (session, workload) =
            (Session { fleet: Arc::clone(self), member: Arc::clone(member), protocol }, workload.clone());
        member.call(move |station| {
            let _holds: Vec<_> = session.member.domains().map(|domain| domain.hold()).collect();
            if !session.may_go_on() {
                return Ok(None);
            }
            let (fabric, resident) = station.split(workload.model.as_deref());
            fabric.use_threads(protocol.threads);
            let mut repeat = session.aside(fabric, &workload, || (workload.prepare)(fabric, resident))?;
            session.run(fabric, &workload, &mut *repeat)
        })
    }
}

struct Session {
    fleet: Arc<Fleet>,
    member: Arc<Member>,
    protocol: Protocol,
}

impl Session {
    fn may_go_on(&self) -> bool {
        match self.protocol.lease {
            Lease::WhileIdle(epoch) => self.fleet.idle_epoch() == Some(epoch),
            Lease::Exclusive => !self.fleet.is_stopping(),
        }
    }

    fn run(
        &self,
        fabric: &dyn Fabric,
        workload: &Workload,
        repeat: &mut dyn Repeat,
    ) -> Result<Option<Measurement>, RunError> {
        let (Protocol { purpose, trials, duration, .. }, mut measurement) = (self.protocol, Measurement::default());
        // These runs are the warm-up too. A job has had its own.
        if purpose != Purpose::Job {
            let _alone = self.take_machine();
            measurement.lone_times = self.aside(fabric, workload, || time_runs(repeat, fabric, || self.may_go_on()))?;
        }
        for _ in 0..trials {
            let Some(trial) = self.trial(fabric, workload, repeat, &mut measurement.times_ns)? else { return Ok(None) };
            let is_enough = purpose == Purpose::Job && trial.is_final();
            measurement.trials.push(trial);
            if is_enough {
                break;
            }
        }
        if purpose == Purpose::Bench {
            let _alone = self.take_machine();
            measurement.digest = self.aside(fabric, workload, || repeat.digest())?;
            measurement.device_ns = self.aside(fabric, workload, || repeat.device_ns(duration))?;
        }
        Ok(self.may_go_on().then_some(measurement))
    }

    /// Tells the meters of work that is no trial, so that they bill it to no job.
    fn aside<T>(&self, fabric: &dyn Fabric, workload: &Workload, work: impl FnOnce() -> T) -> T {
        let (tab, threads) = (Tab::open(&self.member), self.protocol.threads);
        let lap = Lap::begin_trial(&self.member, fabric, threads, false);
        let result = work();
        lap.end(fabric, workload.work, tab.ticket(threads));
        result
    }

    fn take_machine(&self) -> Option<impl Sized> {
        matches!(self.protocol.lease, Lease::Exclusive)
            .then(|| self.member.host.turn.write().unwrap_or_else(PoisonError::into_inner))
    }

    fn trial(
        &self,
        fabric: &dyn Fabric,
        workload: &Workload,
        repeat: &mut dyn Repeat,
        times_ns: &mut Vec<u64>,
    ) -> Result<Option<Trial>, RunError> {
        let (member, _alone) = (&self.member, self.take_machine());
        let counted = || member.domains().filter(|domain| domain.has_counter());
        let duration = counted().map(|domain| domain.shortest_window()).fold(self.protocol.duration, Duration::max);
        let mut tab = Tab::open(member);
        // The window must hold no earlier work. A counter that fails here fails the settling too.
        counted().for_each(|domain| drop(domain.wait_for_tick()));
        let lap = Lap::begin_trial(member, fabric, self.protocol.threads, self.protocol.purpose == Purpose::Job);
        let (started, mut runs, mut outcome) = (Instant::now(), 0, Ok(()));
        while outcome.is_ok() && self.may_go_on() && (runs == 0 || started.elapsed() <= duration) {
            let run_started = Instant::now();
            outcome = repeat.run();
            runs += 1;
            if times_ns.len() < MAX_TIMES {
                times_ns.push(run_started.elapsed().as_nanos() as u64);
            }
        }
        let (time, bill) = lap.end(fabric, workload.work, tab.ticket(self.protocol.threads));
        outcome?;
        if !self.may_go_on() {
            return Ok(None);
        }
        tab.bill = bill;
        let (parts, faults) = tab.settle(runs);
        Ok(Some(Trial { runs, time, energy: Energy::of(parts).expect("a lap has a part"), faults }))
    }
}

impl Trial {
    /// Whether every counter saw this work alone, so that another trial could do no better.
    fn is_final(&self) -> bool {
        self.faults.is_empty() && self.energy.parts.iter().all(|part| part.method() != Method::Apportioned)
    }
}
