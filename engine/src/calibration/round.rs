//! One round of calibration: every fabric's times, and then its powers, in the gaps between jobs.

use std::sync::Arc;
use std::thread::park_timeout;
use std::time::Duration;

use joulemux_fabrics::{FabricError, FabricKind, RunError, Silicon};
use joulemux_meter::MeterError;
use joulemux_scheduler::{Operation, Work};

use super::power::POWERED_OPERATIONS;
use super::{Isolation, Measurement, Scope, TrialPlan, TrialPurpose, adopt, repeat, timing, trial_count};
use crate::device::{Device, DevicePool};
use crate::health;
use crate::machine::Machine;
use crate::workload::{SAMPLE_ROWS, SampleSize, Workload};

/// The machine counts as idle after this long without a job.
const QUIET_PERIOD: Duration = Duration::from_millis(300);
/// A meter that fails this often in a row is left alone for a while.
const MAX_FAULTS: u32 = 4;
/// A stored power that is less sure than this is measured again, once, in case the machine is quieter now.
const SURE_PERCENT: u32 = 30;
/// A job that arrives waits for the run in progress.
const MAX_MODEL_STEP_NS: u64 = 500_000_000;

/// The reference is never chosen, so it is not calibrated.
pub(super) fn calibrated_devices(devices: &DevicePool) -> Vec<Arc<Device>> {
    devices.admitted().into_iter().filter(|device| device.kind != FabricKind::Reference).collect()
}

/// One thing to repeat.
struct CalibrationTarget {
    work: Work,
    threads: u32,
    data: TargetData,
}

enum TargetData {
    Seeded(SampleSize),
    Model(Workload),
}

impl CalibrationTarget {
    fn seeded(sample: SampleSize, threads: u32) -> Self {
        Self { work: sample.work(), threads, data: TargetData::Seeded(sample) }
    }

    fn is_timed(&self, device: &Device) -> bool {
        let is_near = |size: u64| size.abs_diff(self.work.size) <= self.work.size / 2;
        device.read_costs(|learned| {
            let mut cells = learned.costs.cells();
            cells
                .any(|cell| cell.operation == self.work.operation && cell.threads == self.threads && is_near(cell.size))
        })
    }

    fn has_sure_power(&self, device: &Device) -> bool {
        device.read_costs(|learned| {
            learned
                .costs
                .own_draw(self.work, self.threads)
                .is_some_and(|power| power.uncertainty_percent <= SURE_PERCENT)
        })
    }
}

enum AttemptError {
    Meter(MeterError),
    Run(RunError),
}

pub(super) struct Round<'a> {
    machine: &'a Machine,
    scope: Scope,
    /// The idle epoch that has been seen to last for [`QUIET_PERIOD`].
    quiet_epoch: Option<u64>,
}

impl<'a> Round<'a> {
    pub(super) fn new(machine: &'a Machine, scope: Scope) -> Self {
        Self { machine, scope, quiet_epoch: None }
    }

    /// Returns a line for each fabric that could not be measured.
    pub(super) fn run(mut self, after_timing: &dyn Fn()) -> Vec<String> {
        let mut faults = Vec::new();
        let mut timed = Vec::new();
        for device in calibrated_devices(&self.machine.devices) {
            match self.time_device(&device) {
                Ok(()) => timed.push(device),
                Err(cause) => faults.push(format!("cannot time {}: {cause}", device.id)),
            }
        }
        after_timing();
        // The host comes first, because every other fabric's figure includes it.
        timed.sort_by_key(|device| device.kind != FabricKind::Cpu);
        // Each fabric has a first power before any has its second, so that they are soon compared alike.
        for (skipped, taken) in [(0, 1), (1, usize::MAX)] {
            for device in std::mem::take(&mut timed) {
                let targets = self.power_targets(&device).into_iter().skip(skipped).take(taken);
                match self.measure_powers(&device, targets) {
                    Ok(()) => timed.push(device),
                    Err(cause) => faults
                        .push(format!("cannot measure the power of {}, so it may stay estimated: {cause}", device.id)),
                }
            }
        }
        faults
    }

    fn time_device(&mut self, device: &Device) -> Result<(), String> {
        for operation in timing::operations(self.machine) {
            for &threads in &device.thread_counts {
                self.time_operation(device, operation, threads)?;
            }
        }
        device.save(&self.machine.state);
        Ok(())
    }

    fn time_operation(&mut self, device: &Device, operation: Operation, threads: u32) -> Result<(), String> {
        let is_timed = self.scope == Scope::Missing
            && device.read_costs(|learned| learned.fully_timed.contains(&(operation, threads)));
        let models = model_targets(device, operation, threads);
        if !is_timed {
            for (index, sample) in timing::samples(device, operation).enumerate() {
                // A resident model's time anchors the sizes below it, whose cold copies would crowd the host's memory.
                let is_spanned = device.info.silicon == Silicon::Host
                    && models.iter().any(|model| model.work.size >= sample.work().size);
                if index < 2 || (timing::is_affordable(device, sample, threads) && !is_spanned) {
                    self.calibrate(device, &CalibrationTarget::seeded(sample, threads), 0)?;
                }
            }
        }
        for model in &models {
            if !is_timed || !model.is_timed(device) {
                self.calibrate(device, model, 0)?;
            }
        }
        if !self.machine.activity.is_stopping() {
            device.update_costs(|learned| learned.fully_timed.insert((operation, threads)));
        }
        Ok(())
    }

    fn measure_powers(
        &mut self,
        device: &Device,
        targets: impl Iterator<Item = CalibrationTarget>,
    ) -> Result<(), String> {
        for target in targets {
            if self.scope == Scope::Everything || !target.has_sure_power(device) {
                self.calibrate(device, &target, trial_count(device))?;
            }
        }
        Ok(())
    }

    /// The sizes whose power is measured, the most telling first. A GPU's power depends on how full
    /// the work keeps it, so it gets every size. A core's depends far less on that.
    fn power_targets(&self, device: &Device) -> Vec<CalibrationTarget> {
        if !device.meter.has_counter() {
            return Vec::new();
        }
        let served: Vec<_> = timing::operations(self.machine).collect();
        let mut first = Vec::new();
        let mut later = Vec::new();
        for operation in POWERED_OPERATIONS.into_iter().filter(|operation| served.contains(operation)) {
            for &threads in &device.thread_counts {
                let has_all_threads = threads == device.all_threads();
                let mut targets = targets_from_largest(device, operation, threads).into_iter();
                if has_all_threads {
                    first.extend(targets.next());
                } else {
                    later.extend(targets.next());
                }
                if device.rated_power.is_some() {
                    later.extend(targets);
                } else if device.kind == FabricKind::Cpu && has_all_threads {
                    later.extend(targets.next_back());
                }
            }
        }
        first.extend(later);
        first
    }

    /// Times a target, and with `trials` measures its power too, in the first idle stretch that no job cuts short.
    fn calibrate(&mut self, device: &Device, target: &CalibrationTarget, trials: usize) -> Result<(), String> {
        let machine = self.machine;
        let mut faults = 0;
        while !machine.activity.is_stopping() {
            if !machine.devices.admitted().iter().any(|admitted| admitted.id == device.id) {
                return Err("it is no longer admitted".into());
            }
            let Some(epoch) = machine.activity.idle_epoch().filter(|&epoch| self.quiet_epoch == Some(epoch)) else {
                self.quiet_epoch = machine.activity.idle_epoch();
                park_timeout(QUIET_PERIOD);
                continue;
            };
            // A model that has left since would be loaded again for this, into memory that another has taken.
            if let TargetData::Model(Workload { model: Some(key), .. }) = &target.data
                && !device.has_model(*key)
            {
                return Ok(());
            }
            let fault = match self.attempt(device, target, trials, epoch) {
                Ok(None) => continue,
                Ok(Some(measurement)) => match adopt(machine, device, target.work, target.threads, &measurement) {
                    Ok(()) => return Ok(()),
                    Err(fault) => fault,
                },
                Err(AttemptError::Meter(fault)) => {
                    self.quiet_epoch = None;
                    fault.to_string()
                }
                Err(AttemptError::Run(RunError::Fabric(FabricError::OutOfMemory(_)))) => return Ok(()),
                Err(AttemptError::Run(error)) => {
                    health::note_failure(machine, device, &error);
                    return Err(error.to_string());
                }
            };
            faults += 1;
            if faults == MAX_FAULTS {
                return Err(fault);
            }
        }
        Ok(())
    }

    /// `None` if a job ended the idle epoch first.
    fn attempt(
        &self,
        device: &Device,
        target: &CalibrationTarget,
        trials: usize,
        epoch: u64,
    ) -> Result<Option<Measurement>, AttemptError> {
        let activity = &self.machine.activity;
        if trials > 0 {
            match device.meter.wait_for_baseline(|| activity.idle_epoch() != Some(epoch)) {
                Ok(_) => {}
                Err(MeterError::Interrupted) => return Ok(None),
                Err(fault) => return Err(AttemptError::Meter(fault)),
            }
        }
        let _not_idle = self.machine.host.domain.hold();
        let workload = match &target.data {
            TargetData::Seeded(sample) => sample.workload().map_err(|refusal| AttemptError::Run(refusal.into()))?,
            TargetData::Model(workload) => workload.clone(),
        };
        let plan = TrialPlan {
            isolation: Isolation::WhileIdle(epoch),
            threads: target.threads,
            trials,
            duration: Duration::ZERO,
            purpose: TrialPurpose::Calibration,
        };
        repeat(activity, device, &workload, plan).map_err(AttemptError::Run)
    }
}

/// The resident models, and then the affordable samples down to the smallest, which is always among them.
fn targets_from_largest(device: &Device, operation: Operation, threads: u32) -> Vec<CalibrationTarget> {
    let mut targets = model_targets(device, operation, threads);
    let samples: Vec<_> = timing::samples(device, operation).collect();
    for (index, &sample) in samples.iter().enumerate().rev() {
        if index == 0 || timing::is_affordable(device, sample, threads) {
            targets.push(CalibrationTarget::seeded(sample, threads));
        }
    }
    targets
}

/// Steps of the models that are already on the fabric. Nothing is loaded for the sake of calibration.
fn model_targets(device: &Device, operation: Operation, threads: u32) -> Vec<CalibrationTarget> {
    let rows = match operation {
        Operation::Decode => 1,
        Operation::Prefill => SAMPLE_ROWS,
        _ => return Vec::new(),
    };
    let steps =
        device.models().into_iter().map(|model| Workload::step(Some(model.key), Arc::clone(&model.plan), 0, rows));
    let short = steps.filter(|step| device.expected_ns(step.work, threads) <= MAX_MODEL_STEP_NS);
    short.map(|step| CalibrationTarget { work: step.work, threads, data: TargetData::Model(step) }).collect()
}
