//! A machine with one fabric, whose disk outlives its processes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};

use joulemux_engine::{FabricDescriptor, FabricQueue, JobCost};
use joulemux_jobs::{IdempotencyKey, JobMode};
use joulemux_kernels::ARITHMETIC_VERSION;
use joulemux_protocol::{
    ErrorCode, FabricKind, FabricReport, FabricStatus, JobError, JobResponse, Method, Operation, SettledAttempt,
    TensorRef,
};
use joulemux_receipts::{SignedKeys, WitnessError};
use joulemux_scheduler::{Basis, Costs, Power, Time, Work};

use super::history::History;
use crate::descriptor::NodeDescriptor;
use crate::machine::{LocalMachine, MachineStatus, TensorRole};

pub(super) const FABRIC: &str = "cpu";
const WORK: Work = Work { operation: Operation::Softmax, size: 4096 };
/// Of every job.
pub(super) const COST: JobCost = JobCost::Tensor { work: WORK, moved_bytes: 0, weight: None };

pub(super) struct SimulatedMachine {
    pub(super) name: &'static str,
    history: Arc<Mutex<History>>,
    costs: Costs,
    host_power: Arc<Power>,
    disk: Mutex<Disk>,
}

#[derive(Default)]
pub(super) struct Disk {
    /// By id.
    pub(super) jobs: BTreeMap<String, StoredJob>,
    /// The ids of the log's entries.
    pub(super) log: BTreeSet<String>,
}

#[derive(Clone)]
pub(super) struct StoredJob {
    pub(super) key: Option<IdempotencyKey>,
    pub(super) mode: JobMode,
    pub(super) json: Vec<u8>,
    pub(super) accepted_by: String,
    pub(super) ending: Option<Result<JobResponse, JobError>>,
}

impl SimulatedMachine {
    pub(super) fn new(name: &'static str, history: &Arc<Mutex<History>>) -> Arc<Self> {
        let mut costs = Costs::default();
        costs.observe(WORK, 1, Time { busy_ns: 9000, cpu_ns: 9000 });
        let host_power = Arc::new(Power {
            domain: "host".into(),
            basis: Basis::CpuTime,
            method: Method::Estimated,
            active_mw: 3000,
            idle_mw: 700,
            uncertainty_percent: 100,
            calibration: None,
        });
        Arc::new(Self { name, history: Arc::clone(history), costs, host_power, disk: Mutex::default() })
    }

    pub(super) fn disk(&self) -> MutexGuard<'_, Disk> {
        self.disk.lock().unwrap()
    }
}

impl LocalMachine for SimulatedMachine {
    fn check_ready(&self) -> Result<(), JobError> {
        Ok(())
    }

    fn status(&self) -> MachineStatus {
        let queues = [(FABRIC.into(), FabricQueue::default())].into();
        MachineStatus { origin: self.name.into(), checkpoint: String::new(), queues }
    }

    fn describe(&self) -> NodeDescriptor {
        let report = FabricReport {
            id: FABRIC.into(),
            node: None,
            kind: FabricKind::Cpu,
            device: None,
            driver: None,
            status: FabricStatus::Admitted,
            reason: None,
            fix: None,
            meter: None,
            power_mw: None,
            power_measured: false,
            calibrating: false,
            models: Vec::new(),
            resident_weights: 0,
            compilations: None,
        };
        let fabric =
            FabricDescriptor { report, threads: vec![1], device: None, costs: self.costs.clone(), weights: Vec::new() };
        NodeDescriptor {
            keys: None,
            ready_since_start_us: None,
            arithmetic_version: ARITHMETIC_VERSION,
            host_power: Power::clone(&self.host_power),
            fabrics: vec![fabric],
            models: BTreeMap::new(),
        }
    }

    fn host_power(&self) -> Arc<Power> {
        Arc::clone(&self.host_power)
    }

    fn meet(&self, _keys: Option<&SignedKeys>) -> Result<(), WitnessError> {
        Ok(())
    }

    fn has_log_entry(&self, id: &str) -> Result<bool, JobError> {
        Ok(self.disk().log.contains(id))
    }

    fn log_settlement(&self, job_id: &str, _caller: &str, attempts: Vec<SettledAttempt>) -> Result<(), JobError> {
        self.history.lock().unwrap().record_settlement(job_id, attempts);
        Ok(())
    }

    fn has_tensor(&self, _caller: &str, _name: TensorRef) -> bool {
        false
    }

    fn read_tensor(&self, _caller: &str, _name: TensorRef) -> Result<Vec<u8>, JobError> {
        Err(no_tensor_store())
    }

    fn import_tensor(&self, _caller: &str, _file: &[u8], _role: TensorRole) -> Result<(), JobError> {
        Err(no_tensor_store())
    }
}

fn no_tensor_store() -> JobError {
    JobError::new(ErrorCode::Internal, "a simulated job has no stored tensor")
}
