//! Learns each fabric's times and powers by repeating sample work, while the machine is idle.

mod kernel;
mod power;
mod sample;
mod timing;
mod trial;
mod workload;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::thread::{Thread, park, park_timeout};
use std::time::Duration;

use joulemux_fabrics::{FabricError, FabricKind, RunError, Silicon};
use joulemux_meter::MeterError;
use joulemux_scheduler::{Operation, Work};

pub(crate) use sample::{Sample, seeded_jobs, seeded_tensors};
pub(crate) use timing::{time_alone, time_at_start, time_sizes};
pub(crate) use trial::{Lease, Measurement, Protocol, Purpose};
pub(crate) use workload::Workload;

use crate::fleet::{Fleet, Member};
use sample::SAMPLE_ROWS;

/// The machine counts as idle after this long without a job.
const QUIET: Duration = Duration::from_millis(300);
/// A meter that fails this often in a row is left alone for a while.
const MAX_FAULTS: u32 = 4;
const RETRY_AFTER: Duration = Duration::from_secs(600);
/// A stored power that is less sure than this is measured again, once, in case the machine is quieter now.
const SURE_PERCENT: u32 = 30;
/// The operations with a power of their own. Loads and moves borrow one.
const POWERED: [Operation; 5] =
    [Operation::GemmI8, Operation::Decode, Operation::GemmF32, Operation::Softmax, Operation::Prefill];

/// The calibration that is wanted or under way.
#[derive(Default)]
pub(crate) struct Agenda(Mutex<Wanted>);

#[derive(Default)]
struct Wanted {
    /// The fabrics that the present round has yet to finish.
    fabrics: BTreeSet<String>,
    afresh: bool,
    thread: Option<Thread>,
    /// What the last round could not measure.
    faults: Vec<String>,
}

impl Agenda {
    pub(crate) fn includes(&self, id: &str) -> bool {
        self.0.lock().unwrap().fabrics.contains(id)
    }

    pub(crate) fn faults(&self) -> Vec<String> {
        self.0.lock().unwrap().faults.clone()
    }
}

/// How many trials of how long calibrate a power on this fabric.
pub(crate) fn trials(member: &Member) -> usize {
    if member.meter.shortest_window() > Duration::from_secs(1) { 2 } else { 3 }
}

pub(crate) fn is_power_measured(fleet: &Fleet, member: &Member) -> bool {
    if member.kind == FabricKind::Reference {
        return fleet.host.draw().calibration.is_some();
    }
    let measured: BTreeSet<Operation> = member.recall(|learned| {
        learned.costs.cells().filter(|cell| cell.draw.is_some()).map(|cell| cell.operation).collect()
    });
    timing::operations(fleet).all(|operation| measured.contains(&operation) || !POWERED.contains(&operation))
}

/// One thing to repeat.
struct Cell {
    work: Work,
    threads: u32,
    source: Source,
}

impl Cell {
    fn is_timed(&self, member: &Member) -> bool {
        let Self { work, threads, .. } = *self;
        let is_near = |size: u64| size.abs_diff(work.size) <= work.size / 2;
        member.recall(|learned| {
            learned
                .costs
                .cells()
                .any(|cell| (cell.operation, cell.threads) == (work.operation, threads) && is_near(cell.size))
        })
    }
}

enum Source {
    Sample(Sample),
    Model(Workload),
}

impl Fleet {
    /// Starts the thread that calibrates, unless it runs, and has it begin a round. `after_timing`
    /// is called in each round, once the times are known.
    pub(crate) fn calibrate_in_background(
        self: &Arc<Self>,
        afresh: bool,
        after_timing: impl Fn(&Arc<Self>) + Send + 'static,
    ) {
        let mut wanted = self.agenda.0.lock().unwrap();
        wanted.afresh |= afresh;
        wanted.fabrics = self.subjects().iter().map(|member| member.id.clone()).collect();
        match &wanted.thread {
            Some(thread) => thread.unpark(),
            None => wanted.thread = Some(self.spawn("calibrate", move |fleet| fleet.calibrate_for_ever(&after_timing))),
        }
    }

    fn subjects(&self) -> Vec<Arc<Member>> {
        self.admitted().into_iter().filter(|member| member.kind != FabricKind::Reference).collect()
    }

    fn calibrate_for_ever(self: &Arc<Self>, after_timing: &dyn Fn(&Arc<Self>)) {
        while !self.is_stopping() {
            let afresh = std::mem::take(&mut self.agenda.0.lock().unwrap().afresh);
            let faults = self.calibrate_round(afresh, after_timing);
            faults.iter().for_each(|fault| tracing::warn!("{fault}"));
            let mut wanted = self.agenda.0.lock().unwrap();
            if wanted.afresh {
                continue;
            }
            let has_faults = !faults.is_empty();
            (wanted.fabrics, wanted.faults) = (BTreeSet::new(), faults);
            drop(wanted);
            crate::heap::trim();
            if has_faults && !self.is_stopping() {
                park_timeout(RETRY_AFTER);
            }
            while !has_faults && !self.is_stopping() && self.agenda.0.lock().unwrap().fabrics.is_empty() {
                park();
            }
        }
    }

    /// Returns a line for each fabric that could not be measured.
    fn calibrate_round(self: &Arc<Self>, afresh: bool, after_timing: &dyn Fn(&Arc<Self>)) -> Vec<String> {
        let (mut faults, mut quiet_epoch) = (Vec::new(), None);
        let mut members = self.subjects();
        members.retain(|member| {
            let timed = self.time_member(member, afresh, &mut quiet_epoch);
            timed.map_err(|fault| faults.push(format!("cannot time {}: {fault}", member.id))).is_ok()
        });
        after_timing(self);
        // The host comes first, because every other fabric's figure includes it.
        members.sort_by_key(|member| member.kind != FabricKind::Cpu);
        // Each fabric has a first power before any has its second, so that they are soon compared alike.
        for most_cells in [1, usize::MAX] {
            members.retain(|member| {
                let cells = self.power_cells(member).into_iter().take(most_cells).skip(usize::from(most_cells > 1));
                let is_sure = |cell: &Cell| {
                    let draw = member.recall(|learned| learned.costs.own_draw(cell.work, cell.threads).cloned());
                    !afresh && draw.is_some_and(|draw| draw.uncertainty_percent <= SURE_PERCENT)
                };
                let measured = cells
                    .filter(|cell| !is_sure(cell))
                    .try_for_each(|cell| self.run_cell(member, &cell, true, &mut quiet_epoch));
                let fault =
                    |fault| format!("cannot measure the power of {}, so it may stay estimated: {fault}", member.id);
                measured.map_err(|cause| faults.push(fault(cause))).is_ok()
            });
        }
        faults
    }

    fn time_member(
        self: &Arc<Self>,
        member: &Arc<Member>,
        afresh: bool,
        quiet: &mut Option<u64>,
    ) -> Result<(), String> {
        for operation in timing::operations(self) {
            for &threads in &member.thread_counts {
                let is_timed = !afresh && member.recall(|learned| learned.fully_timed.contains(&(operation, threads)));
                let models = model_cells(member, operation, threads);
                // A resident model's time anchors the sizes below it, whose cold copies would crowd the host's memory.
                let is_spanned = |sample: Sample| {
                    member.info.silicon == Silicon::Host
                        && models.iter().any(|cell| cell.work.size >= sample.work().size)
                };
                for (index, sample) in timing::samples(member, operation).enumerate().filter(|_| !is_timed) {
                    if index < 2 || (timing::is_affordable(member, sample, threads) && !is_spanned(sample)) {
                        let cell = Cell { work: sample.work(), threads, source: Source::Sample(sample) };
                        self.run_cell(member, &cell, false, quiet)?;
                    }
                }
                for cell in models.iter().filter(|cell| !is_timed || !cell.is_timed(member)) {
                    self.run_cell(member, cell, false, quiet)?;
                }
                if !self.is_stopping() {
                    member.learn(|learned| learned.fully_timed.insert((operation, threads)));
                }
            }
        }
        member.save(self);
        Ok(())
    }

    /// The sizes whose power is measured, the most telling first. A GPU's power depends on how full
    /// the work keeps it, so it gets every size. A core's depends far less on that.
    fn power_cells(&self, member: &Member) -> Vec<Cell> {
        let (mut first, mut later) = (Vec::new(), Vec::new());
        let served = |operation: &Operation| timing::operations(self).any(|served| served == *operation);
        for operation in POWERED.into_iter().filter(served).filter(|_| member.meter.has_counter()) {
            for (index, &threads) in member.thread_counts.iter().enumerate() {
                let samples = timing::samples(member, operation).enumerate().collect::<Vec<_>>().into_iter().rev();
                let samples =
                    samples.filter(|&(place, sample)| place == 0 || timing::is_affordable(member, sample, threads));
                let samples =
                    samples.map(|(_, sample)| Cell { work: sample.work(), threads, source: Source::Sample(sample) });
                let mut cells = model_cells(member, operation, threads).into_iter().chain(samples);
                if index == 0 { &mut first } else { &mut later }.extend(cells.next());
                match (&member.rated_device_draw, member.kind) {
                    (Some(_), _) => later.extend(cells),
                    (None, FabricKind::Cpu) if index == 0 => later.extend(cells.last()),
                    _ => {}
                }
            }
        }
        first.extend(later);
        first
    }

    /// Times a cell, or measures its power too, in the first lease that no job cuts short.
    fn run_cell(
        self: &Arc<Self>,
        member: &Arc<Member>,
        &Cell { work, threads, ref source }: &Cell,
        with_power: bool,
        quiet_epoch: &mut Option<u64>,
    ) -> Result<(), String> {
        let mut faults = 0;
        while !self.is_stopping() {
            if !self.admitted().iter().any(|admitted| admitted.id == member.id) {
                return Err("it is no longer admitted".into());
            }
            let Some(epoch) = self.idle_epoch().filter(|&epoch| *quiet_epoch == Some(epoch)) else {
                *quiet_epoch = self.idle_epoch();
                park_timeout(QUIET);
                continue;
            };
            let trials = if with_power { trials(member) } else { 0 };
            let (lease, duration, purpose) = (Lease::WhileIdle(epoch), Duration::ZERO, Purpose::Calibration);
            match self.attempt(member, source, Protocol { lease, threads, trials, duration, purpose }, epoch) {
                Ok(None) => {}
                Ok(Some(measurement)) => match self.adopt(member, work, threads, &measurement) {
                    Err(fault) if faults + 1 == MAX_FAULTS => return Err(fault),
                    Err(_) => faults += 1,
                    Ok(()) => return Ok(()),
                },
                Err(Spoiled::Meter(_)) if faults + 1 < MAX_FAULTS => (faults, *quiet_epoch) = (faults + 1, None),
                Err(Spoiled::Meter(fault)) => return Err(fault.to_string()),
                Err(Spoiled::Run(RunError::Fabric(FabricError::OutOfMemory(_)))) => return Ok(()),
                Err(Spoiled::Run(error)) => {
                    self.note_failure(member, &error);
                    return Err(error.to_string());
                }
            }
        }
        Ok(())
    }

    fn attempt(
        self: &Arc<Self>,
        member: &Arc<Member>,
        source: &Source,
        protocol: Protocol,
        epoch: u64,
    ) -> Result<Option<Measurement>, Spoiled> {
        if protocol.trials > 0 {
            match member.meter.wait_for_baseline(|| self.idle_epoch() != Some(epoch)) {
                Err(MeterError::Interrupted) => return Ok(None),
                other => other.map_err(Spoiled::Meter)?,
            };
        }
        let _hold = self.host.domain.hold();
        let workload = match source {
            Source::Sample(sample) => sample.workload().map_err(|refusal| Spoiled::Run(refusal.into()))?,
            Source::Model(workload) => workload.clone(),
        };
        self.repeat(member, &workload, protocol).map_err(Spoiled::Run)
    }

    /// Makes a measurement the fabric's time for this work and, if it has trials on a counter, its power.
    pub(crate) fn adopt(&self, member: &Member, work: Work, threads: u32, found: &Measurement) -> Result<(), String> {
        member.learn(|learned| learned.costs.calibrate(work, threads, &found.lone_times));
        if found.trials.is_empty() || !member.meter.has_counter() {
            return Ok(());
        }
        self.learn_power(member, work, threads, &found.trials)
    }
}

enum Spoiled {
    Meter(MeterError),
    Run(RunError),
}

/// Steps of the models that are already on the fabric. Nothing is loaded for the sake of calibration.
fn model_cells(member: &Member, operation: Operation, threads: u32) -> Vec<Cell> {
    let rows = match operation {
        Operation::Decode => 1,
        Operation::Prefill => SAMPLE_ROWS,
        _ => return Vec::new(),
    };
    let models = member.models.lock().unwrap().clone();
    let steps = models.into_iter().map(|(name, plan)| Workload::step(Some(name), plan, 0, rows));
    // A job that arrives waits for the run in progress.
    let brief = steps.filter(|step| member.expected_ns(step.work, threads) <= 500_000_000);
    brief.map(|step| Cell { work: step.work, threads, source: Source::Model(step) }).collect()
}
