//! Measures one piece of work on one fabric, alone, and teaches the router what it found.

use std::sync::Arc;
use std::time::Duration;

use joulemux_fabrics::RunError;
use joulemux_kernels::decode::{MAX_STEP_ROWS, Plan};
use joulemux_model::{Folders, Model};
use joulemux_protocol::{BenchEnergy, BenchMode, BenchRequest, BenchResult, Benchmark, Energy, ErrorCode, JobError};
use joulemux_scheduler::Operation;

use crate::calibration::{self, Isolation, Measurement, Sizes, TrialPlan, TrialPurpose};
use crate::device::{Device, DevicePool};
use crate::health;
use crate::machine::Machine;
use crate::models::ServedModels;
use crate::weights::ModelKey;
use crate::work::Weight;
use crate::workload::{Workload, seeded_jobs, seeded_tensors};

const MAX_TRIAL_MS: u32 = 60_000;
/// A decode step is timed after this many tokens.
const DECODE_POSITION: u32 = 32;

pub(crate) fn bench(machine: &Machine, models: &ServedModels, request: &BenchRequest) -> Result<BenchResult, JobError> {
    if request.duration_ms > MAX_TRIAL_MS {
        let fault = format!("is {}; use at most {MAX_TRIAL_MS}", request.duration_ms);
        return Err(JobError::invalid_field("duration_ms", fault));
    }
    let device = admitted_device(&machine.devices, &request.fabric)?;
    let _paused = machine.activity.pause_calibration();
    calibration::learn_baselines(&machine.activity, std::slice::from_ref(&device));
    let _busy = machine.activity.begin();
    let failed = |error| run_failed(machine, &device, error);

    let (workload, tokens) = workload(&request.benchmark, request.mode, models)?;
    if tokens.is_some() {
        time_if_unknown(&device, workload.work.operation).map_err(failed)?;
    }
    check_time(&device, &workload, request.longest_run_ms)?;
    let has_counter = device.domains().any(|domain| domain.has_counter());
    let plan = TrialPlan {
        isolation: Isolation::Exclusive,
        threads: device.all_threads(),
        trials: if has_counter { calibration::trial_count(&device) } else { 1 },
        duration: Duration::from_millis(request.duration_ms.into()),
        purpose: TrialPurpose::Bench,
    };
    let measurement = calibration::repeat(&machine.activity, &device, &workload, plan).map_err(failed)?;
    let measurement = measurement.ok_or_else(|| JobError::new(ErrorCode::Unavailable, "the service is stopping"))?;

    let adopted = if request.mode == BenchMode::Job || tokens.is_some() {
        calibration::adopt(machine, &device, workload.work, plan.threads, &measurement)
    } else {
        // Hot operands and a reused buffer are not what a job has, so the router is taught from a job's runs.
        let (job, _) = self::workload(&request.benchmark, BenchMode::Job, models)?;
        check_time(&device, &job, request.longest_run_ms)?;
        let trials = if device.meter.has_counter() { plan.trials } else { 0 };
        let as_job = TrialPlan { trials, duration: Duration::ZERO, purpose: TrialPurpose::Calibration, ..plan };
        let taught = calibration::repeat(&machine.activity, &device, &job, as_job).map_err(failed)?;
        calibration::adopt(machine, &device, job.work, plan.threads, &taught.unwrap_or_default())
    };
    Ok(BenchResult { tokens, warnings: Vec::from_iter(adopted.err()), ..summarise(&device, measurement) })
}

fn admitted_device(devices: &DevicePool, id: &str) -> Result<Arc<Device>, JobError> {
    let entry = devices.wait_for_all().into_iter().find(|entry| entry.id == id);
    let reason = match &entry {
        Some(entry) if let Some(device) = entry.admitted() => return Ok(Arc::clone(device)),
        Some(entry) => entry.reason.as_deref().unwrap_or_default(),
        None => "there is no fabric with that id",
    };
    Err(JobError::new(ErrorCode::FabricUnavailable, format!("fabric is {id:?}, which cannot run: {reason}")))
}

fn run_failed(machine: &Machine, device: &Device, error: RunError) -> JobError {
    health::note_failure(machine, device, &error);
    match error {
        RunError::Refused(refusal) => refusal.into(),
        RunError::Fabric(error) => JobError::new(ErrorCode::FabricUnavailable, format!("{}: {error}", device.id)),
    }
}

/// Also returns the tokens of one run, if it is a model's.
fn workload(
    benchmark: &Benchmark,
    mode: BenchMode,
    models: &ServedModels,
) -> Result<(Workload, Option<u32>), JobError> {
    let (operation, sizes) = match benchmark {
        Benchmark::GemmI8(sizes) => (Operation::GemmI8, *sizes),
        Benchmark::GemmF32(sizes) => (Operation::GemmF32, *sizes),
        &Benchmark::Softmax([rows, cols]) => (Operation::Softmax, [rows, cols, cols]),
        Benchmark::Decode(name) => {
            let (key, plan) = model_plan(name, models)?;
            let position = DECODE_POSITION.min(plan.shape().context as u32 - 1);
            return Ok((Workload::step(key, plan, position, 1), Some(1)));
        }
        Benchmark::Prefill(name) => {
            let (key, plan) = model_plan(name, models)?;
            let rows = plan.shape().context.min(MAX_STEP_ROWS) as u32;
            return Ok((Workload::step(key, plan, 0, rows), Some(rows)));
        }
    };
    let workload = match mode {
        BenchMode::Job => seeded_jobs(operation, sizes)?,
        BenchMode::Kernel => Workload::kernel(seeded_tensors(operation, sizes, 0)?, Weight::Packed),
        BenchMode::Repack => Workload::kernel(seeded_tensors(operation, sizes, 0)?, Weight::Unpacked),
    };
    Ok((workload, None))
}

/// A synthetic model need not be served.
fn model_plan(name: &str, models: &ServedModels) -> Result<(Option<ModelKey>, Arc<Plan>), JobError> {
    match models.get(name) {
        Err(_) if name.starts_with("synthetic:") => {
            let model = Model::load(name, &Folders::from_env(), &|_| ());
            Ok((None, Arc::clone(model.map_err(|error| JobError::invalid(error.to_string()))?.plan())))
        }
        served => served.map(|served| (Some(served.weights.key), Arc::clone(served.model.plan()))),
    }
}

/// An engine without models has not timed their operations.
fn time_if_unknown(device: &Device, operation: Operation) -> Result<(), RunError> {
    let threads = device.all_threads();
    if device.read_costs(|learned| learned.costs.covers(operation, threads)) {
        return Ok(());
    }
    device
        .call(move |worker| calibration::time_sizes(&worker.device, &*worker.fabric, operation, threads, Sizes::Quick))
}

fn check_time(device: &Device, workload: &Workload, longest_run_ms: Option<u32>) -> Result<(), JobError> {
    let expected_ms = device.expected_ns(workload.work, device.all_threads()) / 1_000_000;
    if longest_run_ms.is_some_and(|longest_ms| expected_ms > longest_ms.into()) {
        return Err(JobError::new(
            ErrorCode::DeadlineUnreachable,
            format!("one run would take about {expected_ms} ms"),
        ));
    }
    Ok(())
}

fn summarise(device: &Device, Measurement { trials, mut times_ns, digest, device_ns, .. }: Measurement) -> BenchResult {
    times_ns.sort_unstable();
    let energies = || trials.iter().map(|trial| &trial.energy);
    let mean = |figure: fn(&Energy) -> u64| energies().map(figure).sum::<u64>().div_ceil(trials.len() as u64);
    let own_parts =
        energies().flat_map(|energy| &energy.parts).filter(|part| part.domain() == device.meter.info().domain);
    BenchResult {
        fabric: device.id.clone(),
        device: format!("{} ({})", device.info.device, device.info.driver),
        runs: trials.iter().map(|trial| trial.runs).sum(),
        median_ns: times_ns[times_ns.len() / 2],
        min_ns: times_ns[0],
        max_ns: times_ns[times_ns.len() - 1],
        device_ns,
        tokens: None,
        energy: BenchEnergy {
            method: energies().map(|energy| energy.method).max().expect("a benchmark has a trial"),
            device_method: own_parts.map(|part| part.method()).max().expect("a trial draws on its fabric's meter"),
            above_idle_uj: mean(|energy| energy.above_idle_uj),
            total_uj: mean(|energy| energy.total_uj),
            uncertainty_uj: mean(|energy| energy.uncertainty_uj),
            trials_uj: energies().map(|energy| energy.above_idle_uj).collect(),
        },
        digest: digest.expect("a benchmark has a result"),
        warnings: Vec::new(),
    }
}
