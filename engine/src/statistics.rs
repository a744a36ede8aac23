//! Running totals since the engine started.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use joulemux_scheduler::Method;
use serde::Serialize;

use crate::Energy;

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
}

impl Tally {
    pub(crate) fn add_energy(&self, operation: &'static str, energy: &Energy, runs: u64) {
        let mut totals = self.energy.lock().unwrap();
        for part in &energy.parts {
            let (above_idle_uj, total_uj) = totals.entry((part.fabric.clone(), operation, part.method())).or_default();
            *above_idle_uj += runs * part.charge.above_idle_uj;
            *total_uj += runs * part.charge.total_uj;
        }
    }

    pub(crate) fn add_job(&self, operation: &'static str, status: &'static str) {
        *self.jobs.lock().unwrap().entry((operation, status)).or_default() += 1;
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
        Statistics {
            energy: self.energy.lock().unwrap().iter().map(total).collect(),
            jobs: self.jobs.lock().unwrap().iter().map(count).collect(),
            fabrics,
            mismatches: self.mismatches.load(Relaxed),
        }
    }
}
