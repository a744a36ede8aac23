//! Repeats work alone on the machine. A kernel is shorter than a counter's tick, so that is the only
//! way for a counter to resolve it.

use std::sync::{Arc, PoisonError, RwLockWriteGuard};
use std::time::{Duration, Instant};

use joulemux_fabrics::{Fabric, RunError};
use joulemux_meter::MeterError;
use joulemux_protocol::Energy;
use joulemux_scheduler::{Method, Time, Work};

use crate::activity::ActivityTracker;
use crate::device::{Device, EnergyAccount, TimedSpan, Trusted};
use crate::workload::{Repeat, Workload, time_runs};

/// Times of single runs are kept up to this many.
const MAX_TIMES: usize = 1 << 16;
/// How long an operator's request waits for a quiet moment in which to read idle power.
const BASELINE_TIMEOUT: Duration = Duration::from_secs(8);

/// How the machine is had alone.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Isolation {
    /// Until a job ends this idle epoch.
    WhileIdle(u64),
    /// Jobs wait for the end of each trial.
    Exclusive,
}

#[derive(Clone, Copy)]
pub(crate) struct TrialPlan {
    pub(crate) isolation: Isolation,
    pub(crate) threads: u32,
    pub(crate) trials: usize,
    /// The least that a trial lasts, beside what its counters need.
    pub(crate) duration: Duration,
    pub(crate) purpose: TrialPurpose,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TrialPurpose {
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

impl Trial {
    /// Whether every counter saw this work alone, so that another trial could do no better.
    fn is_final(&self) -> bool {
        self.faults.is_empty() && self.energy.parts.iter().all(|part| part.method() != Method::Apportioned)
    }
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

/// How many trials calibrate a power on this fabric. A slow counter's take longer, so it gets fewer.
pub(crate) fn trial_count(device: &Device) -> usize {
    if device.meter.shortest_window() > Duration::from_secs(1) { 2 } else { 3 }
}

/// Reads the idle power of the devices' domains, where it is not known. The caller holds none of them.
pub(crate) fn learn_baselines(activity: &Arc<ActivityTracker>, devices: &[Arc<Device>]) {
    let _paused = activity.pause_calibration();
    let started = Instant::now();
    for domain in devices.iter().flat_map(|device| device.domains()).filter(|domain| domain.has_counter()) {
        // Without a baseline the trials have no reading, and say so.
        _ = domain.wait_for_baseline(|| started.elapsed() > BASELINE_TIMEOUT || activity.is_stopping());
    }
}

/// `None` if the isolation ended first.
pub(crate) fn repeat(
    activity: &Arc<ActivityTracker>,
    device: &Device,
    workload: &Workload,
    plan: TrialPlan,
) -> Result<Option<Measurement>, RunError> {
    let activity = Arc::clone(activity);
    let workload = workload.clone();
    device.call(move |worker| {
        let device = Arc::clone(&worker.device);
        let _not_idle: Vec<_> = device.domains().map(|domain| domain.hold()).collect();
        let (fabric, resident) = worker.split(workload.model);
        let runner = TrialRunner { activity: &activity, device: &device, fabric, work: workload.work, plan };
        if !runner.may_go_on() {
            return Ok(None);
        }
        fabric.use_threads(plan.threads);
        let mut repeat = runner.outside_trial(|| (workload.prepare)(fabric, resident))?;
        runner.run(&mut *repeat)
    })
}

/// Lives on the fabric's thread.
struct TrialRunner<'a> {
    activity: &'a ActivityTracker,
    device: &'a Arc<Device>,
    fabric: &'a dyn Fabric,
    work: Work,
    plan: TrialPlan,
}

impl TrialRunner<'_> {
    fn may_go_on(&self) -> bool {
        match self.plan.isolation {
            Isolation::WhileIdle(epoch) => self.activity.idle_epoch() == Some(epoch),
            Isolation::Exclusive => !self.activity.is_stopping(),
        }
    }

    fn run(&self, repeat: &mut dyn Repeat) -> Result<Option<Measurement>, RunError> {
        let TrialPlan { purpose, trials, duration, .. } = self.plan;
        let mut measurement = Measurement::default();
        // These runs are the warm-up too. A job has had its own.
        if purpose != TrialPurpose::Job {
            let _alone = self.take_machine();
            measurement.lone_times = self.outside_trial(|| time_runs(repeat, self.fabric, || self.may_go_on()))?;
        }
        for _ in 0..trials {
            let Some(trial) = self.trial(repeat, &mut measurement.times_ns)? else { return Ok(None) };
            let is_enough = purpose == TrialPurpose::Job && trial.is_final();
            measurement.trials.push(trial);
            if is_enough {
                break;
            }
        }
        if purpose == TrialPurpose::Bench {
            let _alone = self.take_machine();
            measurement.digest = self.outside_trial(|| repeat.digest())?;
            measurement.device_ns = self.outside_trial(|| repeat.device_ns(duration))?;
        }
        Ok(self.may_go_on().then_some(measurement))
    }

    /// Tells the meters of work that is no trial, so that they bill it to no job.
    fn outside_trial<T>(&self, work: impl FnOnce() -> T) -> T {
        let account = EnergyAccount::open(self.device);
        let span = TimedSpan::begin_alone(self.device, self.fabric, self.plan.threads, Trusted::Never);
        let result = work();
        span.end(self.fabric, self.work, account.id);
        result
    }

    fn take_machine(&self) -> Option<RwLockWriteGuard<'_, ()>> {
        let is_exclusive = self.plan.isolation == Isolation::Exclusive;
        is_exclusive.then(|| self.device.host.exclusive.write().unwrap_or_else(PoisonError::into_inner))
    }

    fn trial(&self, repeat: &mut dyn Repeat, times_ns: &mut Vec<u64>) -> Result<Option<Trial>, RunError> {
        let _alone = self.take_machine();
        let mut account = EnergyAccount::open(self.device);
        let mut duration = self.plan.duration;
        for domain in self.device.domains().filter(|domain| domain.has_counter()) {
            duration = duration.max(domain.shortest_window());
            // The window must hold no earlier work. A counter that fails here fails the settling too.
            _ = domain.wait_for_tick();
        }
        let trusted = if self.plan.purpose == TrialPurpose::Job { Trusted::IfCalibrated } else { Trusted::Never };
        let span = TimedSpan::begin_alone(self.device, self.fabric, self.plan.threads, trusted);
        let started = Instant::now();
        let mut runs = 0;
        let mut outcome = Ok(());
        while outcome.is_ok() && self.may_go_on() && (runs == 0 || started.elapsed() <= duration) {
            let run_started = Instant::now();
            outcome = repeat.run();
            runs += 1;
            if times_ns.len() < MAX_TIMES {
                times_ns.push(run_started.elapsed().as_nanos() as u64);
            }
        }
        let (time, usage) = span.end(self.fabric, self.work, account.id);
        outcome?;
        if !self.may_go_on() {
            return Ok(None);
        }
        account.usage = usage;
        let (parts, faults) = account.settle(runs);
        Ok(Some(Trial { runs, time, energy: Energy::of(parts).expect("a span has a part"), faults }))
    }
}
