//! Running totals since the engine started.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use joulemux_meter::now_us;
use joulemux_protocol::{
    Energy, EnergyTotal, EnergyUse, FabricLoad, FixedFabricEnergy, JobCount, JobOutcome, Op, PredictedEnergy,
    Statistics, TotalsSample,
};
use joulemux_scheduler::{Decision, Method};

const HISTORY_US: u64 = 3_600_000_000;

#[derive(Default)]
pub(crate) struct RunningTotals {
    energy: Mutex<BTreeMap<(String, EnergyUse, Method), EnergyTotal>>,
    /// By [`EnergyUse`], whose order is that of the names.
    jobs: Mutex<BTreeMap<(EnergyUse, JobOutcome), JobCount>>,
    mismatches: AtomicU64,
    predicted: Mutex<PredictedEnergy>,
    history: Mutex<VecDeque<TotalsSample>>,
}

impl RunningTotals {
    pub(crate) fn add_energy(&self, operation: EnergyUse, energy: &Energy, runs: u64) {
        let mut totals = self.energy.lock().unwrap();
        for part in &energy.parts {
            let fabric = &part.fabric;
            let method = part.method();
            let empty = || EnergyTotal { fabric: fabric.into(), operation, method, above_idle_uj: 0, total_uj: 0 };
            let total = totals.entry((fabric.into(), operation, method)).or_insert_with(empty);
            total.above_idle_uj += runs * part.charge.above_idle_uj;
            total.total_uj += runs * part.charge.total_uj;
        }
    }

    pub(crate) fn add_job(&self, operation: Op, status: JobOutcome) {
        let mut jobs = self.jobs.lock().unwrap();
        jobs.entry((operation.into(), status)).or_insert(JobCount { operation, status, count: 0 }).count += 1;
    }

    /// Counts the first decision of a job that was not pinned.
    pub(crate) fn add_decision(&self, decision: &Decision) {
        let chosen_uj = decision.prediction().map_or(0, |won| won.energy_uj);
        let mut predicted = self.predicted.lock().unwrap();
        predicted.jobs += 1;
        predicted.chosen_uj += chosen_uj;
        for candidate in decision.candidates.iter().filter(|candidate| candidate.fabric != "reference") {
            let Some(prediction) = &candidate.prediction else { continue };
            let known = predicted.fixed.iter().position(|fixed| fixed.fabric == candidate.fabric);
            let index = known.unwrap_or(predicted.fixed.len());
            if known.is_none() {
                predicted.fixed.push(FixedFabricEnergy { fabric: candidate.fabric.clone(), ..Default::default() });
            }
            let fixed = &mut predicted.fixed[index];
            fixed.jobs += 1;
            fixed.energy_uj += prediction.energy_uj;
            fixed.chosen_uj += chosen_uj;
        }
    }

    pub(crate) fn add_mismatch(&self) {
        self.mismatches.fetch_add(1, Relaxed);
    }

    /// Adds the present totals to the history.
    pub(crate) fn sample(&self, power_mw: BTreeMap<String, u64>) {
        let at_us = now_us();
        let jobs = self.jobs.lock().unwrap().values().map(|jobs| jobs.count).sum();
        let mut sample = TotalsSample { at_us, jobs, above_idle_uj: 0, estimated_uj: 0, power_mw };
        for total in self.energy.lock().unwrap().values().filter(|total| total.operation.is_job()) {
            sample.above_idle_uj += total.above_idle_uj;
            if total.method == Method::Estimated {
                sample.estimated_uj += total.above_idle_uj;
            }
        }
        let mut history = self.history.lock().unwrap();
        history.retain(|old| at_us - old.at_us < HISTORY_US);
        history.push_back(sample);
    }

    pub(crate) fn read(&self, fabrics: Vec<FabricLoad>) -> Statistics {
        // One lock is held at a time.
        let energy = self.energy.lock().unwrap().values().cloned().collect();
        let jobs = self.jobs.lock().unwrap().values().cloned().collect();
        let predicted = self.predicted.lock().unwrap().clone();
        let history = self.history.lock().unwrap().iter().cloned().collect();
        Statistics { energy, jobs, fabrics, mismatches: self.mismatches.load(Relaxed), predicted, history }
    }
}
