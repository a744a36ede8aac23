//! The models that jobs may name, as they come and go.

mod name;
mod prefix;
mod served;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use joulemux_protocol::{ErrorCode, JobError};

pub use self::name::ModelName;
pub(crate) use self::prefix::{HeldRows, KvSlot, PrefixOwner};
pub(crate) use self::served::ServedModel;
use crate::EngineError;

/// By their ids.
pub(crate) struct ServedModels(Mutex<BTreeMap<String, Arc<Listing>>>);

/// A model that is loaded, is being loaded, or is among the configured ones and has failed to load.
#[derive(Default)]
struct Listing {
    source: String,
    served: OnceLock<Arc<ServedModel>>,
    /// Whoever asks for a model that is being loaded waits here.
    loading: Mutex<()>,
    has_failed: AtomicBool,
    is_withdrawn: AtomicBool,
}

impl Listing {
    fn new(name: &ModelName) -> Arc<Self> {
        Arc::new(Self { source: name.source.clone(), ..Self::default() })
    }
}

impl ServedModels {
    pub(crate) fn new(names: &[ModelName]) -> Self {
        Self(Mutex::new(names.iter().map(|name| (name.id.clone(), Listing::new(name))).collect()))
    }

    /// Serves what `load` makes, unless the id has that source already. If it has another, that serves meanwhile.
    pub(crate) fn add(
        &self,
        name: &ModelName,
        load: impl FnOnce() -> Result<ServedModel, EngineError>,
    ) -> Result<(), EngineError> {
        let mut listings = self.0.lock().unwrap();
        let is_new = !listings.contains_key(&name.id);
        let listed = listings.entry(name.id.clone()).or_insert_with(|| Listing::new(name));
        let listing = if listed.source == name.source { Arc::clone(listed) } else { Listing::new(name) };
        drop(listings);

        let _alone = listing.loading.lock().unwrap_or_else(PoisonError::into_inner);
        if listing.served.get().is_some() {
            return Ok(());
        }
        listing.has_failed.store(false, SeqCst);
        let loaded = load();
        let mut listings = self.0.lock().unwrap();
        let served = loaded.inspect_err(|_| {
            listing.has_failed.store(true, SeqCst);
            listings.retain(|_, listed| !(is_new && Arc::ptr_eq(listed, &listing)));
        })?;
        if listing.is_withdrawn.load(SeqCst) {
            return Err(EngineError::Withdrawn(name.id.clone()));
        }
        listing.served.get_or_init(|| Arc::new(served));
        if let Some(replaced) = listings.insert(name.id.clone(), Arc::clone(&listing)) {
            replaced.is_withdrawn.store(!Arc::ptr_eq(&replaced, &listing), SeqCst);
        }
        Ok(())
    }

    /// Jobs that have the model go on, and the last of them takes it off the fabrics.
    pub(crate) fn remove(&self, id: &str) -> Result<(), JobError> {
        let removed = self.0.lock().unwrap().remove(id).inspect(|listing| listing.is_withdrawn.store(true, SeqCst));
        removed
            .map(drop)
            .ok_or_else(|| JobError::new(ErrorCode::NotFound, format!("this machine has no model {id:?} to unload")))
    }

    /// Stops serving a model that no fabric takes.
    pub(crate) fn mark_failed(&self, id: &str) {
        if let Some(listing) = self.0.lock().unwrap().get_mut(id) {
            *listing =
                Arc::new(Listing { source: listing.source.clone(), has_failed: true.into(), ..Listing::default() });
        }
    }

    /// As [`ModelName::parse`], but an alias that is listed stands for its source.
    pub(crate) fn resolve(&self, text: &str) -> ModelName {
        match self.0.lock().unwrap().get(text) {
            Some(listing) => ModelName { id: text.into(), source: listing.source.clone() },
            None => ModelName::parse(text),
        }
    }

    /// Of those that are loaded or being loaded.
    pub(crate) fn ids(&self) -> Vec<String> {
        let listings = self.0.lock().unwrap();
        listings.iter().filter(|(_, listing)| !listing.has_failed.load(SeqCst)).map(|(id, _)| id.clone()).collect()
    }

    pub(crate) fn loaded(&self) -> Vec<Arc<ServedModel>> {
        self.0.lock().unwrap().values().filter_map(|listing| listing.served.get().cloned()).collect()
    }

    pub(crate) fn is_listed(&self, id: &str) -> bool {
        self.0.lock().unwrap().contains_key(id)
    }

    pub(crate) fn get(&self, id: &str) -> Result<Arc<ServedModel>, JobError> {
        let listing = self.0.lock().unwrap().get(id).cloned();
        let Some(listing) = listing else {
            let fix = "an operator can load it with POST /v1/models, or start the service with --model NAME";
            return Err(JobError::new(
                ErrorCode::NotFound,
                format!("the model {id:?} is not served, only {:?}; {fix}", self.ids()),
            ));
        };
        if listing.has_failed.load(SeqCst) {
            // The cause may name a path, which is not every caller's to see.
            let detail = format!("the model {id:?} could not be loaded; the service's log says why");
            return Err(JobError::new(ErrorCode::NotFound, detail));
        }
        let served = listing.served.get().cloned();
        served.ok_or_else(|| JobError::new(ErrorCode::Unavailable, format!("the model {id} is still being loaded")))
    }
}
