//! Running totals since the engine started.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use joulemux_meter::now_us;
use joulemux_scheduler::{Decision, Method, split_node};
use serde::Serialize;

use crate::Energy;

/// What is counted as these operations is spent on no job.
pub(crate) const CALIBRATION: &str = "calibration";
pub(crate) const CROSS_CHECK: &str = "cross_check";
const HISTORY_US: u64 = 3_600_000_000;

/// What an engine has done since it started.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Statistics {
    /// The energy of jobs, and apart from them that of `cross_check` and `calibration`.
    pub energy: Vec<EnergyTotal>,
    /// Receipts.
    pub jobs: Vec<JobCount>,
    /// The admitted fabrics.
    pub fabrics: Vec<FabricLoad>,
    /// Cross-checks that found a difference.
    pub mismatches: u64,
    /// What routing is expected to have saved. These are the router's predictions, and no measurement.
    pub predicted: Predicted,
    /// The totals at intervals over the last hour, the oldest first.
    pub history: Vec<Snapshot>,
}

/// The predicted energy of the jobs that were free to go to any fabric.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Predicted {
    jobs: u64,
    /// Where they went.
    chosen_uj: u64,
    /// Had they all gone to one fabric.
    fixed: Vec<Fixed>,
}

/// One fabric, over the jobs that it could have run.
#[derive(Clone, Debug, Default, Serialize)]
struct Fixed {
    fabric: String,
    jobs: u64,
    energy_uj: u64,
    chosen_uj: u64,
}

/// The running totals at one time.
#[derive(Clone, Debug, Serialize)]
pub struct Snapshot {
    at_us: u64,
    jobs: u64,
    /// Of the jobs alone.
    above_idle_uj: u64,
    /// The part of that which no counter stands behind.
    estimated_uj: u64,
    /// The whole power of each domain that has a reading.
    power_mw: BTreeMap<String, u64>,
}

/// The energy of one fabric, operation and method.
#[derive(Clone, Debug, Serialize)]
#[expect(missing_docs, reason = "named as in a receipt")]
pub struct EnergyTotal {
    pub fabric: String,
    pub operation: &'static str,
    pub method: String,
    pub above_idle_uj: u64,
    pub total_uj: u64,
}

/// The jobs of one operation that ended in one way.
#[derive(Clone, Debug, Serialize)]
#[expect(missing_docs, reason = "named as in a receipt")]
pub struct JobCount {
    pub operation: &'static str,
    pub status: &'static str,
    pub count: u64,
}

/// What a fabric is holding now.
#[derive(Clone, Debug, Serialize)]
pub struct FabricLoad {
    /// The fabric's id.
    pub fabric: String,
    /// Jobs that are waiting or running there.
    pub queue_depth: u64,
    /// Positions in its KV caches.
    pub kv_tokens: u64,
}

type EnergyKey = (String, &'static str, Method);

#[derive(Default)]
pub(crate) struct Tally {
    energy: Mutex<BTreeMap<EnergyKey, (u64, u64)>>,
    jobs: Mutex<BTreeMap<(&'static str, &'static str), u64>>,
    mismatches: AtomicU64,
    predicted: Mutex<Predicted>,
    history: Mutex<VecDeque<Snapshot>>,
}

impl Tally {
    pub(crate) fn add_energy(&self, operation: &'static str, energy: &Energy, runs: u64) {
        let mut totals = self.energy.lock().unwrap();
        for part in &energy.parts {
            let (above_idle_uj, total_uj) =
                totals.entry((split_node(&part.fabric).1.into(), operation, part.method())).or_default();
            *above_idle_uj += runs * part.charge.above_idle_uj;
            *total_uj += runs * part.charge.total_uj;
        }
    }

    pub(crate) fn add_job(&self, operation: &'static str, status: &'static str) {
        *self.jobs.lock().unwrap().entry((operation, status)).or_default() += 1;
    }

    /// Counts the first decision of a job that was not pinned.
    pub(crate) fn add_decision(&self, decision: &Decision) {
        let (mut predicted, chosen_uj) =
            (self.predicted.lock().unwrap(), decision.prediction().map_or(0, |won| won.energy_uj));
        predicted.jobs += 1;
        predicted.chosen_uj += chosen_uj;
        for candidate in decision.candidates.iter().filter(|candidate| candidate.fabric != "reference") {
            let Some(prediction) = &candidate.prediction else { continue };
            let index =
                predicted.fixed.iter().position(|fixed| fixed.fabric == candidate.fabric).unwrap_or_else(|| {
                    predicted.fixed.push(Fixed { fabric: candidate.fabric.clone(), ..Fixed::default() });
                    predicted.fixed.len() - 1
                });
            let fixed = &mut predicted.fixed[index];
            fixed.jobs += 1;
            fixed.energy_uj += prediction.energy_uj;
            fixed.chosen_uj += chosen_uj;
        }
    }

    pub(crate) fn take_snapshot(&self, power_mw: BTreeMap<String, u64>) {
        let (at_us, jobs) = (now_us(), self.jobs.lock().unwrap().values().sum());
        let mut snapshot = Snapshot { at_us, jobs, above_idle_uj: 0, estimated_uj: 0, power_mw };
        for ((_, operation, method), (energy_uj, _)) in self.energy.lock().unwrap().iter() {
            if ![CALIBRATION, CROSS_CHECK].contains(operation) {
                snapshot.above_idle_uj += energy_uj;
                snapshot.estimated_uj += if *method == Method::Estimated { *energy_uj } else { 0 };
            }
        }
        let mut history = self.history.lock().unwrap();
        history.retain(|old| at_us - old.at_us < HISTORY_US);
        history.push_back(snapshot);
    }

    pub(crate) fn add_mismatch(&self) {
        self.mismatches.fetch_add(1, Relaxed);
    }

    pub(crate) fn read(&self, fabrics: Vec<FabricLoad>) -> Statistics {
        let total = |((fabric, operation, method), &(above_idle_uj, total_uj)): (&EnergyKey, _)| EnergyTotal {
            fabric: fabric.clone(),
            operation,
            method: serde_json::json!(method).as_str().unwrap_or_default().into(),
            above_idle_uj,
            total_uj,
        };
        let count = |(&(operation, status), &count)| JobCount { operation, status, count };
        let energy = self.energy.lock().unwrap().iter().map(total).collect();
        let jobs = self.jobs.lock().unwrap().iter().map(count).collect();
        let predicted = self.predicted.lock().unwrap().clone();
        let history = self.history.lock().unwrap().iter().cloned().collect();
        Statistics { energy, jobs, fabrics, mismatches: self.mismatches.load(Relaxed), predicted, history }
    }
}
