//! The models that jobs may name, and the KV rows kept from their earlier jobs.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};

use joulemux_kernels::decode::{Plan, Shape, Slot};
use joulemux_model::{Folders, Model, Progress};
use joulemux_protocol::{ErrorCode, JobError, ModelIdentity};
use joulemux_scheduler::LoadCredit;
use joulemux_util::LruCache;

use crate::device::{Command, Device};
use crate::{EngineError, ModelDescriptor};

/// A shorter match saves less than copying it costs.
const MIN_SHARED_TOKENS: usize = 16;
/// By default, kept rows may take an eighth of the weights' size, or this if that is more.
const MIN_PREFIX_BUDGET_BYTES: u64 = 32 << 20;
/// A fabric allocates KV in pages of about this many positions.
const PAGE_POSITIONS: u64 = 64;

/// The configured models by name. Each is there once it has been loaded.
pub(crate) struct ServedModels(BTreeMap<String, OnceLock<Arc<ServedModel>>>);

impl ServedModels {
    pub(crate) fn new(names: &[String]) -> Self {
        Self(names.iter().map(|name| (name.clone(), OnceLock::new())).collect())
    }

    /// Downloads and converts those that are not loaded yet.
    pub(crate) fn load(
        &self,
        prefix_budget_bytes: Option<u64>,
        progress: &(dyn Fn(Progress<'_>) + Sync),
    ) -> Result<(), EngineError> {
        let folders = Folders::from_env();
        for (name, loaded) in self.0.iter().filter(|(_, loaded)| loaded.get().is_none()) {
            let model = Model::load(name, &folders, progress);
            let model = model.map_err(|error| EngineError::Model { name: name.clone(), error })?;
            loaded.get_or_init(|| Arc::new(ServedModel::new(name, model, prefix_budget_bytes)));
        }
        Ok(())
    }

    pub(crate) fn names(&self) -> Vec<String> {
        self.0.keys().cloned().collect()
    }

    pub(crate) fn loaded(&self) -> impl Iterator<Item = &Arc<ServedModel>> {
        self.0.values().filter_map(OnceLock::get)
    }

    pub(crate) fn get(&self, name: &str) -> Result<&Arc<ServedModel>, JobError> {
        let loaded = self.0.get(name).ok_or_else(|| self.not_served(name))?.get();
        loaded.ok_or_else(|| JobError::new(ErrorCode::Unavailable, format!("the model {name} is still being loaded")))
    }

    fn not_served(&self, name: &str) -> JobError {
        let served = self.names();
        let detail = format!("the model {name:?} is not served, only {served:?}; start the service with --model NAME");
        JobError::new(ErrorCode::NotFound, detail)
    }
}

pub(crate) struct ServedModel {
    pub(crate) name: String,
    pub(crate) model: Arc<Model>,
    /// What receipts say of it.
    pub(crate) identity: ModelIdentity,
    /// What has been lost because the weights were not on some fabric.
    pub(crate) load_credit: Mutex<LoadCredit>,
    pub(crate) prefixes: PrefixCache,
}

impl ServedModel {
    fn new(name: &str, model: Model, prefix_budget_bytes: Option<u64>) -> Self {
        let default_budget_bytes = (model.plan().weight_bytes() / 8).max(MIN_PREFIX_BUDGET_BYTES);
        Self {
            name: name.into(),
            identity: ModelIdentity {
                name: without_path(name),
                sha256: model.digests().to_signed(),
                weight_format: Some(model.weight_format().into()),
            },
            load_credit: Mutex::default(),
            prefixes: PrefixCache::new(prefix_budget_bytes.unwrap_or(default_budget_bytes), model.plan()),
            model: Arc::new(model),
        }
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

/// A local model is known by the last component of its path, since the rest may name a user or a project.
fn without_path(name: &str) -> String {
    let Ok(whole) = Path::new(name).canonicalize() else { return name.into() };
    // A path such as `..` has no last component as it is written.
    Path::new(name).file_name().or(whole.file_name()).map_or(name.into(), |last| last.to_string_lossy().into())
}

/// A generation's KV rows on one fabric, which are released when the last holder lets go.
pub(crate) struct KvSlot {
    pub(crate) device: Arc<Device>,
    pub(crate) model: String,
    pub(crate) slot: Slot,
}

impl Drop for KvSlot {
    fn drop(&mut self) {
        self.device.send(Command::Release { model: std::mem::take(&mut self.model), slot: self.slot });
    }
}

/// Such rows, and how many of some generation's positions they hold.
#[derive(Clone)]
pub(crate) struct HeldRows {
    pub(crate) kv: Arc<KvSlot>,
    pub(crate) positions: u32,
}

/// Who may use some kept rows. Anybody else could learn the prompt from how much of a guess was cached.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct PrefixOwner {
    pub(crate) caller: String,
    /// Tells apart the people behind one caller.
    pub(crate) salt: Option<String>,
}

/// The rows that finished generations left. A chat's next turn replaces its last, and so becomes the newest.
pub(crate) struct PrefixCache {
    /// By slot.
    prefixes: Mutex<LruCache<u64, Prefix>>,
    budget_bytes: u64,
    plan: Arc<Plan>,
}

struct Prefix {
    owner: PrefixOwner,
    tokens: Vec<u32>,
    kv: Arc<KvSlot>,
}

impl PrefixCache {
    fn new(budget_bytes: u64, plan: &Arc<Plan>) -> Self {
        let budget_bytes = budget_bytes.max(1);
        let prefixes = Mutex::new(LruCache::new(budget_bytes));
        Self { prefixes, budget_bytes, plan: Arc::clone(plan) }
    }

    /// The owner's kept rows that hold a start of `tokens`.
    pub(crate) fn matching(&self, owner: &PrefixOwner, tokens: &[u32]) -> Vec<HeldRows> {
        let mut matches = Vec::new();
        for (_, prefix) in self.prefixes.lock().unwrap().iter().filter(|(_, prefix)| prefix.owner == *owner) {
            let shared = prefix.tokens.iter().zip(tokens).take_while(|(kept, given)| kept == given).count();
            // Layers that slide have forgotten their early rows, and LongRoPE gives a long prompt rows of its own.
            let is_usable = shared as u32 >= self.plan.earliest_resume(prefix.tokens.len() as u32 + 1)
                && self.plan.takes_long_rope(prefix.tokens.len()) == self.plan.takes_long_rope(tokens.len() + 1);
            if shared >= MIN_SHARED_TOKENS && is_usable {
                matches.push(HeldRows { kv: Arc::clone(&prefix.kv), positions: shared as u32 });
            }
        }
        matches
    }

    /// Keeps rows in place of those that they extend. The newest are kept whatever their size.
    pub(crate) fn insert(&self, owner: PrefixOwner, tokens: Vec<u32>, kv: Arc<KvSlot>) {
        if tokens.len() < MIN_SHARED_TOKENS {
            return;
        }
        let size_bytes = self.plan.kv_bytes((tokens.len() as u64).next_multiple_of(PAGE_POSITIONS));
        let mut prefixes = self.prefixes.lock().unwrap();
        prefixes.retain(|_, old| {
            old.owner != owner || old.kv.device.id != kv.device.id || !tokens.starts_with(&old.tokens)
        });
        prefixes.insert(kv.slot.0, Prefix { owner, tokens, kv }, size_bytes.min(self.budget_bytes));
    }
}
