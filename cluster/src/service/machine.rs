//! The protocol's [`Machine`], on a real engine and tensor store.

use std::collections::BTreeMap;
use std::sync::Arc;

use joulemux_engine::{Engine, ModelDescriptor, log_error};
use joulemux_jobs::TensorStore;
use joulemux_kernels::ARITHMETIC_VERSION;
use joulemux_meter::now_us;
use joulemux_protocol::{
    EntryHeader, FabricKind, JobError, SOFTWARE, SettledAttempt, SettlementEntry, TensorRef, Timestamp,
};
use joulemux_receipts::{SignedKeys, Witness, WitnessError};
use joulemux_scheduler::Power;
use sha2::{Digest, Sha256};

use crate::descriptor::NodeDescriptor;
use crate::machine::{LocalMachine, MachineStatus, TensorRole};

/// For each fabric of a descriptor.
const MAX_LISTED_WEIGHTS: usize = 256;

pub(super) struct EngineMachine {
    pub(super) engine: Arc<Engine>,
    pub(super) tensors: Arc<TensorStore>,
    pub(super) witness: Arc<Witness>,
}

pub(super) fn loaded_models(engine: &Engine) -> BTreeMap<String, ModelDescriptor> {
    engine.model_names().into_iter().filter_map(|name| engine.model(&name).ok().map(|model| (name, model))).collect()
}

impl LocalMachine for EngineMachine {
    fn check_ready(&self) -> Result<(), JobError> {
        self.engine.check_ready()
    }

    fn status(&self) -> MachineStatus {
        let log = self.engine.log();
        MachineStatus {
            origin: log.public_keys().origin().into(),
            checkpoint: log.reader().checkpoint().unwrap_or_default(),
            queues: self.engine.fabric_queues(),
        }
    }

    fn describe(&self) -> NodeDescriptor {
        let mut fabrics = self.engine.fabric_descriptors();
        fabrics.retain(|fabric| fabric.report.kind != FabricKind::Reference);
        for fabric in &mut fabrics {
            // What changes all the time would have the descriptor published every second.
            fabric.report.power_mw = None;
            fabric.report.calibrating = false;
            fabric.weights.sort_unstable();
            fabric.weights.truncate(MAX_LISTED_WEIGHTS);
        }
        NodeDescriptor {
            keys: Some(self.witness.introduce(self.engine.log().public_keys())),
            ready_since_start_us: None,
            arithmetic_version: ARITHMETIC_VERSION,
            host_power: Power::clone(&self.engine.host_power()),
            fabrics,
            models: loaded_models(&self.engine),
        }
    }

    fn host_power(&self) -> Arc<Power> {
        self.engine.host_power()
    }

    fn meet(&self, keys: Option<&SignedKeys>) -> Result<(), WitnessError> {
        self.witness.meet(keys.ok_or_else(|| WitnessError::Refused("it shows no keys".into()))?)
    }

    fn has_log_entry(&self, id: &str) -> Result<bool, JobError> {
        Ok(self.engine.log().bundle(id).map_err(log_error)?.is_some())
    }

    fn log_settlement(&self, job_id: &str, caller: &str, attempts: Vec<SettledAttempt>) -> Result<(), JobError> {
        let header = EntryHeader {
            id: format!("{job_id}.settlement"),
            software: SOFTWARE.into(),
            node: self.engine.machine_name().map(String::from),
            finished_at: Timestamp::from_us(now_us()),
        };
        let entry = SettlementEntry { header, job_id: job_id.into(), caller: caller.into(), attempts };
        self.engine.append(&entry.header.id, "job-id", Sha256::digest(job_id).into(), &entry)
    }

    fn has_tensor(&self, caller: &str, name: TensorRef) -> bool {
        self.tensors.has(caller, name)
    }

    fn read_tensor(&self, caller: &str, name: TensorRef) -> Result<Vec<u8>, JobError> {
        self.tensors.file(caller, name)
    }

    fn import_tensor(&self, caller: &str, file: &[u8], role: TensorRole) -> Result<(), JobError> {
        match role {
            TensorRole::Operand => {
                self.tensors.upload(caller, file)?;
                Ok(())
            }
            TensorRole::Result => self.tensors.import_result(caller, file),
        }
    }
}
