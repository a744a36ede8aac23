//! What users are told about the fabrics.

use std::sync::atomic::Ordering::Relaxed;

use joulemux_fabrics::FabricKind;
use joulemux_meter::MeterInfo;
use joulemux_scheduler::{Charge, Method, Operation, Work};
use serde::{Deserialize, Serialize};

use super::{Entry, Fleet, Member};
use crate::calibration;
use crate::statistics::FabricLoad;

/// Whether a fabric is given work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Status {
    /// It is being opened, tested or timed.
    Starting,
    /// It passed the conformance cases.
    Admitted,
    /// It failed one.
    Refused,
    /// It gave a wrong result after it was admitted.
    Quarantined,
    /// It cannot be opened, or was lost.
    Unavailable,
}

/// One entry of `GET /v1/fabrics`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FabricReport {
    /// Such as `cuda:0`. A kind without devices goes by the kind's name.
    pub id: String,
    /// The node that has it, if that is another. The id then begins with its name and a slash.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// The kind of fabric.
    pub kind: FabricKind,
    /// The device's name, once it is open.
    pub device: Option<String>,
    /// The driver; on the CPU, the instruction set and the threads.
    pub driver: Option<String>,
    /// Whether it is given work.
    pub status: Status,
    /// Why it is not admitted, or why not with its preferred kernels.
    pub reason: Option<String>,
    /// What to do about that.
    pub fix: Option<String>,
    /// The meter of the silicon that it computes on.
    pub meter: Option<MeterInfo>,
    /// The whole of that meter's power over the last second or so, if it has a counter.
    pub power_mw: Option<u64>,
    /// Whether a counter has measured its power for every operation.
    pub power_measured: bool,
    /// Whether it has calibration left to do, which waits for an idle machine.
    pub calibrating: bool,
    /// The models whose weights are on it.
    pub models: Vec<String>,
    /// How many uploaded weights are packed on it.
    pub resident_weights: usize,
    /// Modules and pipelines compiled in this process.
    pub compilations: Option<u64>,
}

/// What the router expects of one size of one operation on one fabric.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CostReport {
    /// The fabric's id.
    pub fabric: String,
    /// What is done.
    pub operation: Operation,
    /// Multiply-adds and values moved; for a softmax, values; for a load or a move, bytes.
    pub size: u64,
    /// Host threads.
    pub threads: u32,
    /// The mean time of a run.
    pub duration_ns: u64,
    /// How much that time varies.
    pub spread_percent: u32,
    /// How many runs it rests on.
    pub samples: u32,
    /// Above idle, host and device together.
    pub energy_uj: u64,
    /// The half-width of a 90% interval, from the power alone.
    pub uncertainty_uj: u64,
    /// Where the power comes from.
    pub method: Method,
}

impl Fleet {
    pub(crate) fn reports(&self) -> Vec<FabricReport> {
        let report = |Entry { id, kind, status, reason, fix, member }| {
            let member: Option<&Member> = Option::as_deref(&member);
            let admitted = member.filter(|_| status == Status::Admitted);
            FabricReport {
                node: None,
                kind,
                device: member.map(|member| member.info.device.clone()),
                driver: member.map(|member| member.info.driver.clone()),
                status,
                reason,
                fix,
                meter: member.map(|member| member.meter.info().clone()),
                power_mw: member.and_then(|member| member.meter.recent_mw()),
                power_measured: admitted.is_some_and(|member| calibration::is_power_measured(self, member)),
                calibrating: self.agenda.includes(&id),
                models: member.map_or(Vec::new(), |member| member.models.lock().unwrap().keys().cloned().collect()),
                resident_weights: member.map_or(0, |member| member.weights.lock().unwrap().len()),
                compilations: member.map(|member| member.load.compilations.load(Relaxed)),
                id,
            }
        };
        self.entries().into_iter().map(report).collect()
    }

    pub(crate) fn costs(&self) -> Vec<CostReport> {
        let mut reports = Vec::new();
        for member in self.admitted() {
            member.with_cost_model(|cost_model| {
                reports.extend(cost_model.costs.cells().map(|cell| {
                    let work = Work { operation: cell.operation, size: cell.size };
                    let draws = || cost_model.draws(work, cell.threads);
                    let charge: Charge = draws().map(|draw| draw.charge(draw.time_ns(cell.time))).sum();
                    CostReport {
                        fabric: member.id.clone(),
                        operation: cell.operation,
                        size: cell.size,
                        threads: cell.threads,
                        duration_ns: cell.time.busy_ns,
                        spread_percent: cell.spread_percent,
                        samples: cell.samples,
                        energy_uj: charge.above_idle_uj,
                        uncertainty_uj: charge.uncertainty_uj,
                        method: draws().map(|draw| draw.method).max().unwrap_or(Method::Estimated),
                    }
                }));
            });
        }
        reports
    }

    pub(crate) fn loads(&self) -> Vec<FabricLoad> {
        let load = |member: &Member| FabricLoad {
            fabric: member.id.clone(),
            queue_depth: member.load.jobs.load(Relaxed),
            kv_tokens: member.load.kv_tokens.load(Relaxed),
        };
        self.admitted().iter().map(|member| load(member)).collect()
    }
}
