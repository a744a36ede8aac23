//! Measures one piece of work on one fabric, alone, and teaches the router what it found.

use std::sync::Arc;
use std::time::Duration;

use joulemux_fabrics::{Fabric, RunError};
use joulemux_kernels::decode::MAX_STEP_ROWS;

use joulemux_model::{Folders, Model};
use joulemux_scheduler::{Method, Operation};
use serde::{Deserialize, Serialize};

use crate::calibration::{self, Lease, Measurement, Protocol, Purpose, Workload};
use crate::fleet::Member;

use crate::{Engine, JobError};

const LONGEST_TRIAL_MS: u32 = 60_000;
/// A decode step is timed after this many tokens.
const DECODE_POSITION: u32 = 32;

/// Work with seeded operands.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Benchmark {
    /// M, K and N of an int8 GEMM.
    GemmI8([usize; 3]),
    /// M, K and N of an f32 GEMM.
    GemmF32([usize; 3]),
    /// Rows and columns.
    Softmax([usize; 2]),
    /// One token of a served or synthetic model.
    Decode(String),
    /// A prompt of 128 tokens.
    Prefill(String),
}

/// How much of a tensor job each run does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum BenchMode {
    /// All that a job does on its fabric, with cold operands.
    #[default]
    Job,
    /// The kernel and its transfers, with the weight resident and the output buffer reused.
    Kernel,
    /// The same, but the weight is packed in every run.
    Repack,
}

/// The body of `POST /v1/bench`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BenchRequest {
    /// A fabric's id.
    pub fabric: String,
    /// What to run.
    pub benchmark: Benchmark,
    /// It makes no difference to a model.
    #[serde(default)]
    pub mode: BenchMode,
    /// The least that a trial lasts. A counter may need longer.
    #[serde(default)]
    pub duration_ms: u32,
    /// Refuses with `deadline_unreachable` if one run is expected to take longer.
    pub longest_run_ms: Option<u32>,
}

/// How one fabric did.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BenchResult {
    /// The fabric's id.
    pub fabric: String,
    /// The device and its driver.
    pub device: String,
    /// Timed runs, after the warm-up.
    pub runs: u64,
    /// The median run, with the transfers of its input and its result.
    pub median_ns: u64,
    /// The quickest run.
    pub min_ns: u64,
    /// The slowest run.
    pub max_ns: u64,
    /// The mean run on the device's own clock, with input and output resident. Only CUDA has one.
    pub device_ns: Option<u64>,
    /// The tokens of one run of a model.
    pub tokens: Option<u32>,
    /// The energy of one run.
    pub energy: BenchEnergy,
    /// The output's digest, which must be the same on every fabric.
    pub digest: String,
    /// Why a counter gave no reading.
    pub warnings: Vec<String>,
}

/// One run's energy, host and device together, over several trials.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BenchEnergy {
    /// The weakest method of any part of any trial.
    pub method: Method,
    /// The same, of the parts on the fabric's own meter. A GPU may have a counter where its host has none.
    pub device_method: Method,
    /// The mean of the trials.
    pub above_idle_uj: u64,
    /// With the share of idle power.
    pub total_uj: u64,
    /// The half-width of a 90% interval around `above_idle_uj`.
    pub uncertainty_uj: u64,
    /// Each trial's `above_idle_uj`.
    pub trials_uj: Vec<u64>,
}

impl Engine {
    /// Repeats some work alone on one fabric. Jobs wait for each trial. It leaves no receipt, but
    /// with a counter it leaves a calibration.
    pub fn bench(&self, request: &BenchRequest) -> Result<BenchResult, JobError> {
        if request.duration_ms > LONGEST_TRIAL_MS {
            return Err(JobError::invalid(format!(
                "duration_ms is {}; use at most {LONGEST_TRIAL_MS}",
                request.duration_ms
            )));
        }
        let (fleet, member) = (&self.fleet, self.admitted_member(&request.fabric)?);
        let _quiet = fleet.hush();
        fleet.learn_baselines(std::slice::from_ref(&member));
        let _busy = fleet.activity();
        let failed = |error: RunError| {
            fleet.note_failure(&member, &error);
            match error {
                RunError::Refused(refusal) => refusal.into(),
                RunError::Fabric(error) => JobError::new(ErrorCode::FabricUnavailable, format!("{}: {error}", member.id)),
            }
        };
        let (workload, tokens) = self.bench_workload(request, &member, &failed)?;
        let protocol = Protocol {
            lease: Lease::Exclusive,
            threads: member.thread_counts[0],
            trials: if member.domains().any(|domain| domain.has_counter()) { calibration::trials(&member) } else { 1 },
            duration: Duration::from_millis(request.duration_ms.into()),
            purpose: Purpose::Bench,
        };
        let measurement = fleet.repeat(&member, &workload, protocol).map_err(failed)?;
        let measurement = measurement.ok_or_else(|| JobError::new(ErrorCode::Unavailable, "the service is stopping"))?;
        let adopted = if request.mode == BenchMode::Job || tokens.is_some() {
            fleet.adopt(&member, workload.work, protocol.threads, &measurement)
        } else {
            // Hot operands and a reused buffer are not what a job has, so the router is taught from a job's runs.
            let (job, _) =
                self.bench_workload(&BenchRequest { mode: BenchMode::Job, ..request.clone() }, &member, &failed)?;
            let trials = if member.meter.has_counter() { protocol.trials } else { 0 };
            let as_job = Protocol { trials, duration: Duration::ZERO, purpose: Purpose::Calibration, ..protocol };
            let taught = fleet.repeat(&member, &job, as_job).map_err(failed)?.unwrap_or_default();
            fleet.adopt(&member, job.work, protocol.threads, &taught)
        };
        let warnings = adopted.err().into_iter().collect();
        Ok(BenchResult { tokens, warnings, ..summarise(&member, measurement) })
    }

    fn admitted_member(&self, id: &str) -> Result<Arc<Member>, JobError> {
        let entries = self.fleet.entries_when_settled(|_| true);
        let entry = entries.iter().find(|entry| entry.id == id);
        entry.and_then(|entry| entry.admitted()).cloned().ok_or_else(|| {
            let reason = entry.and_then(|entry| entry.reason.as_deref()).unwrap_or("there is no fabric with that id");
            JobError::new(ErrorCode::FabricUnavailable, format!("fabric is {id:?}, which cannot run: {reason}"))
        })
    }

    fn bench_workload(
        &self,
        request: &BenchRequest,
        member: &Arc<Member>,
        failed: &dyn Fn(RunError) -> JobError,
    ) -> Result<(Workload, Option<u32>), JobError> {
        let check_time = |work| {
            let expected_ms = member.expected_ns(work, member.thread_counts[0]) / 1_000_000;
            match request.longest_run_ms.filter(|&longest_ms| expected_ms > longest_ms.into()) {
                Some(_) => {
                    Err(JobError::new(ErrorCode::DeadlineUnreachable, format!("one run would take about {expected_ms} ms")))
                }
                None => Ok(()),
            }
        };
        let (operation, sizes) = match request.benchmark {
            Benchmark::GemmI8(sizes) => (Operation::GemmI8, sizes),
            Benchmark::GemmF32(sizes) => (Operation::GemmF32, sizes),
            Benchmark::Softmax([rows, cols]) => (Operation::Softmax, [rows, cols, cols]),
            Benchmark::Decode(ref name) | Benchmark::Prefill(ref name) => {
                let plan = match self.model(name) {
                    Err(_) if name.starts_with("synthetic:") => {
                        Model::load(name, &Folders::from_env(), &|_| ())?.plan().clone()
                    }
                    served => served?.model.plan().clone(),
                };
                let context = plan.shape().context as u32;
                let (position, rows) = match request.benchmark {
                    Benchmark::Decode(_) => (DECODE_POSITION.min(context - 1), 1),
                    _ => (0, context.min(MAX_STEP_ROWS as u32)),
                };
                let workload = Workload::step(Some(name.clone()), plan, position, rows);
                let (own, operation) = (Arc::clone(member), workload.work.operation);
                if !member.recall(|learned| learned.costs.covers(operation, own.thread_counts[0])) {
                    let time = move |fabric: &dyn Fabric| {
                        calibration::time_sizes(&own, fabric, operation, own.thread_counts[0], true)
                    };
                    member.call(move |station| time(&*station.fabric)).map_err(failed)?;
                }
                return check_time(workload.work).map(|()| (workload, Some(rows)));
            }
        };
        let workload = match request.mode {
            BenchMode::Job => calibration::seeded_jobs(operation, sizes)?,
            mode => Workload::kernel(calibration::seeded_tensors(operation, sizes, 0)?, mode == BenchMode::Repack),
        };
        check_time(workload.work).map(|()| (workload, None))
    }
}

fn summarise(member: &Member, Measurement { trials, mut times_ns, digest, device_ns, .. }: Measurement) -> BenchResult {
    times_ns.sort_unstable();
    let energies = || trials.iter().map(|trial| &trial.energy);
    let mean = |figure: fn(&crate::Energy) -> u64| energies().map(figure).sum::<u64>().div_ceil(trials.len() as u64);
    let own_parts =
        energies().flat_map(|energy| &energy.parts).filter(|part| part.domain() == member.meter.info().domain);
    BenchResult {
        fabric: member.id.clone(),
        device: format!("{} ({})", member.info.device, member.info.driver),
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
