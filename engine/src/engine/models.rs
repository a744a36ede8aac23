//! Loading and unloading an engine's models. Neither disturbs a job that has been prepared.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use joulemux_generation::Vocabulary;
use joulemux_model::Progress;
use joulemux_protocol::JobError;

use super::Engine;
use crate::calibration::{self, Scope};
use crate::device::{DeviceStatus, Eviction};
use crate::models::ServedModel;
use crate::{EngineError, ModelDescriptor, ModelName, execute, heap};

impl Engine {
    /// Downloads and converts the configured models as needed. Jobs can name them afterwards. One that cannot be
    /// loaded is logged and left out, and this fails only if that leaves none.
    pub fn load_models(&self, progress: &(dyn Fn(Progress<'_>) + Sync)) -> Result<(), EngineError> {
        // Conversion would spoil the timing of the cpu fabric.
        self.machine.devices.wait_for(DeviceStatus::is_host);
        let _busy = self.activity();
        let configured = self.configured_models.lock().unwrap();
        let load = |name| {
            self.models.add(name, |current| match current {
                Some(current) => Ok(current),
                None => ServedModel::load(&self.machine, name, progress).map(Arc::new),
            })
        };
        fail_if_all_failed(configured.iter().map(load).collect())
    }

    /// Puts each loaded model's weights on the fabric where it would run, as far as there is room. It fails as
    /// [`Self::load_models`] does. With [`crate::Config::calibrate_when_idle`], calibration starts after this.
    pub fn place_models(&self) -> Result<(), EngineError> {
        self.wait_for_fabrics();
        let _busy = self.activity();
        heap::trim();
        let place = |served: Arc<ServedModel>| {
            self.place(&served, Eviction::Forbidden).inspect_err(|_| self.models.mark_failed(&served.weights.name))
        };
        let outcomes = self.models.loaded().into_iter().map(place).collect();
        heap::trim();
        self.are_models_placed.store(true, SeqCst);
        self.calibrate_if_wanted();
        fail_if_all_failed(outcomes)
    }

    /// Serves one more model, `NAME` or `ALIAS=NAME`, and returns its id once it is ready. An id that is served
    /// already stays as it is, unless it is given another source, or its own files have changed.
    pub fn load_model(&self, name: &str, progress: &(dyn Fn(Progress<'_>) + Sync)) -> Result<String, EngineError> {
        let name = self.models.resolve(name);
        self.add_model(&name, progress)?;
        Ok(name.id)
    }

    /// New jobs can no longer name the model. Its memory is freed when the last job that has it ends.
    pub fn unload_model(&self, id: &str) -> Result<(), JobError> {
        self.models.remove(id)?;
        tracing::info!(model = id, "unloaded");
        Ok(())
    }

    /// Makes these the configured models: unloads those that no longer are, and loads those that are not served.
    /// One that cannot be loaded is logged. Those of [`Self::load_model`] stay.
    pub fn reload_models(&self, names: &[String], progress: &(dyn Fn(Progress<'_>) + Sync)) {
        let mut configured = self.configured_models.lock().unwrap();
        let earlier = std::mem::replace(&mut *configured, ModelName::parse_list(names));
        for dropped in earlier.iter().filter(|old| configured.iter().all(|new| new.id != old.id)) {
            // An operator may have unloaded it already.
            _ = self.unload_model(&dropped.id);
        }
        for name in configured.iter() {
            if let Err(error) = self.add_model(name, progress) {
                tracing::error!("{error}");
            }
        }
    }

    fn add_model(&self, name: &ModelName, progress: &(dyn Fn(Progress<'_>) + Sync)) -> Result<(), EngineError> {
        self.models.add(name, |current| {
            // A hub's model stays at its commit.
            if let Some(current) = current.clone().filter(|_| !Path::new(&name.source).exists()) {
                return Ok(current);
            }
            self.wait_for_fabrics();
            let _busy = self.activity();
            let served = ServedModel::load(&self.machine, name, progress)?;
            if let Some(current) = current.filter(|current| current.identity == served.identity) {
                return Ok(current);
            }
            // An engine that started with no model cannot price a decode step yet.
            self.machine.serves_models.store(true, SeqCst);
            calibration::time_what_is_unknown(&self.machine);
            self.place(&served, Eviction::Allowed)?;
            heap::trim();
            self.calibrate_if_wanted();
            tracing::info!(model = name.id, "loaded");
            Ok(Arc::new(served))
        })
    }

    fn place(&self, served: &ServedModel, eviction: Eviction) -> Result<(), EngineError> {
        let placed = execute::preload(&self.machine, served, eviction);
        placed.map_err(|error| EngineError::Placement { name: served.weights.name.clone(), error })
    }

    pub(super) fn calibrate_if_wanted(&self) {
        if self.machine.config.calibrate_when_idle {
            self.start_calibration(Scope::Missing);
        }
    }

    /// The ids of the models that it serves, or is loading.
    pub fn model_names(&self) -> Vec<String> {
        self.models.ids()
    }

    /// Fails if it does not serve the model, or has not loaded it yet.
    pub fn model(&self, name: &str) -> Result<ModelDescriptor, JobError> {
        Ok(self.models.get(name)?.descriptor())
    }

    /// Whether the model is served or may yet be: one that is configured counts even if it has failed to load.
    pub fn expects_model(&self, name: &str) -> bool {
        self.models.is_listed(name)
    }

    /// Fails as [`Self::model`] does.
    pub fn vocabulary(&self, name: &str) -> Result<Vocabulary, JobError> {
        Ok(Vocabulary::new(Arc::clone(&self.models.get(name)?.model)))
    }
}

/// Logs the errors that it does not return.
fn fail_if_all_failed(mut outcomes: Vec<Result<(), EngineError>>) -> Result<(), EngineError> {
    let fatal = if outcomes.iter().all(Result::is_err) { outcomes.pop() } else { None };
    for error in outcomes.into_iter().filter_map(Result::err) {
        tracing::error!("{error}");
    }
    fatal.unwrap_or(Ok(()))
}
