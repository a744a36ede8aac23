//! One loaded model. Each job holds its own, so it outlasts its name for as long as any job needs it.

use std::path::Path;
use std::sync::{Arc, Mutex, Weak};

use joulemux_kernels::decode::Shape;
use joulemux_model::{Folders, Model, Progress};
use joulemux_protocol::ModelIdentity;
use joulemux_scheduler::LoadCredit;

use super::ModelName;
use super::prefix::PrefixCache;
use crate::machine::Machine;
use crate::weights::ModelWeights;
use crate::{EngineError, ModelDescriptor};

/// By default, kept rows may take an eighth of the weights' size, or this if that is more.
const MIN_PREFIX_BUDGET_BYTES: u64 = 32 << 20;

pub(crate) struct ServedModel {
    pub(crate) model: Arc<Model>,
    pub(crate) weights: Arc<ModelWeights>,
    /// What receipts say of it. An alias would tell their readers nothing.
    pub(crate) identity: ModelIdentity,
    /// What has been lost because the weights were not on some fabric.
    pub(crate) load_credit: Mutex<LoadCredit>,
    pub(crate) prefixes: PrefixCache,
    machine: Weak<Machine>,
}

impl ServedModel {
    /// Downloads and converts as needed, but puts nothing on a fabric.
    pub(crate) fn load(
        machine: &Arc<Machine>,
        name: &ModelName,
        progress: &(dyn Fn(Progress<'_>) + Sync),
    ) -> Result<Self, EngineError> {
        let config = &machine.config;
        let model = Model::load_within(&name.source, &Folders::from_env(), config.model_memory_bytes, progress);
        let model = model.map_err(|error| EngineError::Model { name: name.source.clone(), error })?;
        let default_budget_bytes = (model.plan().weight_bytes() / 8).max(MIN_PREFIX_BUDGET_BYTES);
        Ok(Self {
            weights: ModelWeights::new(&name.id, model.plan()),
            identity: ModelIdentity {
                name: without_path(&name.source, model.digests().commit.is_some()),
                sha256: model.digests().to_signed(),
                weight_format: Some(model.weight_format().into()),
            },
            load_credit: Mutex::default(),
            prefixes: PrefixCache::new(config.prefix_cache_bytes.unwrap_or(default_budget_bytes), model.plan()),
            model: Arc::new(model),
            machine: Arc::downgrade(machine),
        })
    }

    pub(crate) fn shape(&self) -> &Shape {
        self.model.plan().shape()
    }

    pub(crate) fn descriptor(&self) -> ModelDescriptor {
        let mut sha256 = self.identity.sha256.clone();
        sha256.remove("commit");
        ModelDescriptor { sha256, shape: *self.shape(), weight_bytes: self.model.plan().weight_bytes() }
    }
}

impl Drop for ServedModel {
    fn drop(&mut self) {
        let Some(machine) = self.machine.upgrade() else { return };
        for device in machine.devices.opened() {
            device.unload_if_idle(&self.weights);
        }
    }
}

/// A local model is known by the last component of its path, since the rest may name a user or a project.
fn without_path(name: &str, is_from_hub: bool) -> String {
    if is_from_hub {
        return name.into();
    }
    // A path such as `..` has no last component as it is written.
    let whole = Path::new(name).canonicalize().unwrap_or_default();
    Path::new(name).file_name().or(whole.file_name()).map_or(name.into(), |last| last.to_string_lossy().into())
}
