//! The engine: the owner of a data folder, its fabrics and its models.

use std::collections::BTreeMap;
use std::fs::{DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use joulemux_model::{Folders, Model, Progress};
use joulemux_receipts::{Log, PublicKeys};
use joulemux_scheduler::{Decision, Policy};

use crate::fleet::{Entry, Fleet};
use crate::jobs::{DecodeJob, Dispatch, Finished, ServedModel, Task, TensorJob};
use crate::state::State;
use crate::tensors::Store;
use crate::{
    BenchOptions, BenchResult, Benchmark, Config, Error, FabricReport, JobError, Kind, Request, Response, Status,
};

/// Runs jobs. Dropping it waits for its threads.
pub struct Engine {
    pub(crate) fleet: Arc<Fleet>,
    log: Log,
    pub(crate) store: Store,
    models: BTreeMap<String, OnceLock<Arc<ServedModel>>>,
    models_placed: AtomicBool,
    prefix_cache_bytes: Option<u64>,
    /// Declared last, so that it is released after everything else is closed.
    _lock: File,
}

impl Engine {
    /// Takes the data folder, making it and its keys if need be. The fabrics start in the background.
    pub fn start(config: Config) -> Result<Self, Error> {
        let lock = lock(&config.data_dir)?;
        Ok(Self {
            log: Log::open(&config.data_dir)?,
            store: Store::open(&config)?,
            models: config.models.iter().map(|name| (name.clone(), OnceLock::new())).collect(),
            models_placed: AtomicBool::new(config.models.is_empty()),
            prefix_cache_bytes: config.prefix_cache_bytes,
            fleet: State::open(&config.data_dir).map(|state| Fleet::start(config, state))?,
            _lock: lock,
        })
    }

    /// Downloads and converts the configured models as needed. Jobs can name them afterwards.
    pub fn load_models(&self, progress: &(dyn Fn(Progress<'_>) + Sync)) -> Result<(), Error> {
        // Conversion would spoil the timing of the cpu fabric.
        self.fleet.entries_when_settled(Entry::is_host);
        let (_busy, folders) = (self.fleet.activity(), Folders::from_env());
        for (name, place) in self.models.iter().filter(|(_, place)| place.get().is_none()) {
            let model =
                Model::load(name, &folders, progress).map_err(|error| Error::Model { name: name.clone(), error })?;
            place.get_or_init(|| Arc::new(ServedModel::new(name, model, self.prefix_cache_bytes)));
        }
        Ok(())
    }

    /// Puts each loaded model's weights on the fabric where it would run.
    pub fn place_models(&self) -> Result<(), JobError> {
        self.wait_for_fabrics();
        let _busy = self.fleet.activity();
        let place = |name: &String| self.model(name)?.preload(&mut Dispatch::new(&self.fleet, Policy::default()));
        let placed = self.models.keys().try_for_each(place);
        self.models_placed.store(true, Ordering::SeqCst);
        placed
    }

    /// Returns when no fabric is still starting.
    pub fn wait_for_fabrics(&self) {
        self.fleet.entries_when_settled(|_| true);
    }

    /// Measures, from the counters, the power of whatever has only been timed so far. It waits for
    /// an idle machine, and returns a line for each fabric whose counter gave no reading.
    pub fn measure_power(&self) -> Vec<String> {
        self.fleet.measure_power()
    }

    /// [`Engine::measure_power`] on a thread of its own.
    pub fn measure_power_when_idle(&self) {
        self.fleet.measure_power_when_idle();
    }

    /// Succeeds once the fabrics have been tested, one is admitted, and the models are loaded.
    pub fn check_ready(&self) -> Result<(), JobError> {
        let entries = self.fleet.entries();
        let is_usable = |entry: &Entry| {
            entry.admitted().is_some() && (entry.kind != Kind::Reference || self.fleet.default_pin().is_some())
        };
        let cause = match entries.iter().find(|entry| entry.status == Status::Starting) {
            Some(entry) => format!("{} is still being tested", entry.id),
            None if !entries.iter().any(is_usable) => "no fabric but the reference is admitted".into(),
            None if !self.models_placed.load(Ordering::SeqCst) => "the models are still being loaded".into(),
            None => return Ok(()),
        };
        Err(JobError::new("unavailable", format!("not ready: {cause}")))
    }

    /// Runs a job on the fabric that the router picks, and logs its receipt.
    pub fn run(&self, Request { id, task, policy, nonce, caller, .. }: Request) -> Result<Response, JobError> {
        let (_busy, mut dispatch) = (self.fleet.activity(), Dispatch::new(&self.fleet, policy));
        let finished: Finished = match task {
            Task::Tensor(task) => TensorJob::new(task, &self.store, &caller)?.run(&mut dispatch, &self.store)?,
            Task::Decode(task) => {
                self.model(&task.model).and_then(|model| DecodeJob::new(task, model, caller))?.run(&mut dispatch)?
            }
        };
        finished.sign(id, &dispatch, nonce, &self.log)
    }

    /// Where a job would run now.
    pub fn route(&self, Request { task, policy, caller, .. }: Request) -> Result<Decision, JobError> {
        let (_busy, dispatch) = (self.fleet.activity(), Dispatch::new(&self.fleet, policy));
        let (decision, _) = match task {
            Task::Tensor(task) => TensorJob::new(task, &self.store, &caller)?.route(&dispatch)?,
            Task::Decode(task) => {
                self.model(&task.model).and_then(|model| DecodeJob::new(task, model, caller))?.route(&dispatch)?
            }
        };
        Ok(decision)
    }

    /// Times a kernel on each admitted fabric. It leaves no receipt.
    pub fn bench(&self, benchmark: Benchmark, options: BenchOptions) -> Result<Vec<BenchResult>, JobError> {
        let _busy = self.fleet.activity();
        benchmark.run(&self.fleet, options)
    }

    /// The log of receipts and other signed entries.
    pub fn log(&self) -> &Log {
        &self.log
    }

    /// The bundle of a job, as JSON.
    pub fn receipt(&self, job_id: &str) -> Result<String, JobError> {
        self.log.bundle(job_id)?.ok_or_else(|| JobError::new("not_found", format!("no job here has the id {job_id:?}")))
    }

    /// The keys that receipts are checked with.
    pub fn public_keys(&self) -> &PublicKeys {
        self.log.public_keys()
    }

    /// Every fabric, and every kind that has none.
    pub fn fabrics(&self) -> Vec<FabricReport> {
        self.fleet.reports()
    }

    pub(crate) fn model(&self, name: &str) -> Result<Arc<ServedModel>, JobError> {
        let Some(place) = self.models.get(name) else {
            let served: Vec<&str> = self.models.keys().map(String::as_str).collect();
            let detail =
                format!("the model {name:?} is not served, only {served:?}; start the service with --model NAME");
            return Err(JobError::new("not_found", detail));
        };
        let model = place
            .get()
            .ok_or_else(|| JobError::new("unavailable", format!("the model {name} is still being loaded")))?;
        Ok(Arc::clone(model))
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.fleet.stop();
    }
}

/// One process owns a data folder, so that two never bill one counter. The lock ends with the process.
fn lock(data_dir: &Path) -> Result<File, Error> {
    DirBuilder::new().recursive(true).mode(0o700).create(data_dir).map_err(Error::file(data_dir))?;
    let path = data_dir.join("lock");
    let file = File::create(&path).map_err(Error::file(&path))?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(Error::Locked(data_dir.into())),
        Err(TryLockError::Error(error)) => Err(Error::file(&path)(error)),
    }
}
