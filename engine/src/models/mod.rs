//! The models that jobs may name, as they come and go.

mod name;
mod prefix;
mod served;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use joulemux_protocol::{ErrorCode, JobError};

pub use self::name::ModelName;
pub(crate) use self::prefix::{HeldRows, KvSlot, PrefixOwner};
pub(crate) use self::served::ServedModel;
use crate::EngineError;

/// By their ids.
pub(crate) struct ServedModels(Mutex<BTreeMap<String, ModelEntry>>);

struct ModelEntry {
    load: Arc<ModelLoading>,
    /// That of the latest request, which may still be on its way. No slower load of another takes the id.
    wanted_source: String,
}

/// A model that is loaded, is being loaded, or is among the configured ones and has failed to load.
#[derive(Default)]
struct ModelLoading {
    source: String,
    served: OnceLock<Arc<ServedModel>>,
    /// Whoever asks for a model that is being loaded waits here.
    loading: Mutex<()>,
    has_failed: AtomicBool,
}

impl ModelLoading {
    fn new(source: &str) -> Arc<Self> {
        Arc::new(Self { source: source.into(), ..Self::default() })
    }
}

impl ModelEntry {
    fn new(source: &str) -> Self {
        Self { load: ModelLoading::new(source), wanted_source: source.into() }
    }
}

impl ServedModels {
    pub(crate) fn new(names: &[ModelName]) -> Self {
        Self(Mutex::new(names.iter().map(|name| (name.id.clone(), ModelEntry::new(&name.source))).collect()))
    }

    /// Serves what `load` makes. Whatever has the id serves meanwhile. If that is of the same source, `load` is given
    /// it, and may return it.
    pub(crate) fn add(
        &self,
        name: &ModelName,
        load: impl FnOnce(Option<Arc<ServedModel>>) -> Result<Arc<ServedModel>, EngineError>,
    ) -> Result<(), EngineError> {
        let mut entries = self.0.lock().unwrap();
        let is_new = !entries.contains_key(&name.id);
        let entry = entries.entry(name.id.clone()).or_insert_with(|| ModelEntry::new(&name.source));
        entry.wanted_source.clone_from(&name.source);
        let same = Some(&entry.load).filter(|listed| listed.source == name.source);
        let current = same.and_then(|listed| listed.served.get().cloned());
        let own = same.filter(|_| current.is_none()).map_or_else(|| ModelLoading::new(&name.source), Arc::clone);
        drop(entries);

        let _alone = own.loading.lock().unwrap_or_else(PoisonError::into_inner);
        if own.served.get().is_some() {
            return Ok(());
        }
        own.has_failed.store(false, SeqCst);
        let loaded = load(current);
        let mut entries = self.0.lock().unwrap();
        let entry = entries.get_mut(&name.id).filter(|entry| entry.wanted_source == name.source);
        let error = match (loaded, entry) {
            (Ok(served), Some(entry)) => {
                own.served.get_or_init(|| served);
                entry.load = Arc::clone(&own);
                return Ok(());
            }
            (Ok(_), None) => EngineError::Withdrawn(name.id.clone()),
            (Err(error), _) => error,
        };
        own.has_failed.store(true, SeqCst);
        let is_own = |entry: &ModelEntry| Arc::ptr_eq(&entry.load, &own) && entry.wanted_source == name.source;
        entries.retain(|_, entry| !(is_new && is_own(entry)));
        Err(error)
    }

    /// Jobs that have the model go on, and the last of them takes it off the fabrics.
    pub(crate) fn remove(&self, id: &str) -> Result<(), JobError> {
        let removed = self.0.lock().unwrap().remove(id);
        removed
            .map(drop)
            .ok_or_else(|| JobError::new(ErrorCode::NotFound, format!("this machine has no model {id:?} to unload")))
    }

    /// Stops serving a model that no fabric takes.
    pub(crate) fn mark_failed(&self, id: &str) {
        if let Some(entry) = self.0.lock().unwrap().get_mut(id) {
            entry.load = ModelLoading::new(&entry.load.source);
            entry.load.has_failed.store(true, SeqCst);
        }
    }

    /// As [`ModelName::parse`], but an alias that is listed stands for its source, and a folder or a file that is listed
    /// under another name keeps that.
    pub(crate) fn resolve(&self, text: &str) -> ModelName {
        let listed =
            |(id, entry): (&String, &ModelEntry)| ModelName { id: id.clone(), source: entry.load.source.clone() };
        let names: Vec<ModelName> = self.0.lock().unwrap().iter().map(listed).collect();
        let place = |source: &str| Path::new(source).canonicalize().ok();
        let is_same_place = |name: &&ModelName| place(text).is_some_and(|path| Some(path) == place(&name.source));
        let known = names.iter().find(|name| name.id == text).or_else(|| names.iter().find(is_same_place));
        known.cloned().unwrap_or_else(|| ModelName::parse(text))
    }

    /// Of those that are loaded or being loaded.
    pub(crate) fn ids(&self) -> Vec<String> {
        let entries = self.0.lock().unwrap();
        entries.iter().filter(|(_, entry)| !entry.load.has_failed.load(SeqCst)).map(|(id, _)| id.clone()).collect()
    }

    pub(crate) fn loaded(&self) -> Vec<Arc<ServedModel>> {
        self.0.lock().unwrap().values().filter_map(|entry| entry.load.served.get().cloned()).collect()
    }

    pub(crate) fn is_listed(&self, id: &str) -> bool {
        self.0.lock().unwrap().contains_key(id)
    }

    pub(crate) fn get(&self, id: &str) -> Result<Arc<ServedModel>, JobError> {
        let load = self.0.lock().unwrap().get(id).map(|entry| Arc::clone(&entry.load));
        let Some(load) = load else {
            let fix = "an operator can load it with POST /v1/models, or start the service with --model NAME";
            return Err(JobError::new(
                ErrorCode::NotFound,
                format!("the model {id:?} is not served, only {:?}; {fix}", self.ids()),
            ));
        };
        if load.has_failed.load(SeqCst) {
            // The cause may name a path, which is not every caller's to see.
            let detail = format!("the model {id:?} could not be loaded; the service's log says why");
            return Err(JobError::new(ErrorCode::NotFound, detail));
        }
        let served = load.served.get().cloned();
        served.ok_or_else(|| JobError::new(ErrorCode::Unavailable, format!("the model {id} is still being loaded")))
    }
}
