//! The engine: the owner of a data folder, its fabrics and its models.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use joulemux_model::{Folders, Model, Progress};
use joulemux_receipts::Log;
use joulemux_scheduler::{Decision, RoutingContext};

use crate::fleet::{Entry, Fleet};
use crate::jobs::{Run, ServedModel, SpotChecks, random_bytes};
use crate::nodes::{Brief, Nodes};
use crate::state::State;
use crate::tensors::Store;
use crate::{Config, CostReport, Error, FabricKind, FabricReport, JobError, Request, Response, Statistics, Status};

/// Runs jobs. Dropping it waits for its threads.
pub struct Engine {
    pub(crate) fleet: Arc<Fleet>,
    pub(crate) store: Store,
    models: Arc<BTreeMap<String, OnceLock<Arc<ServedModel>>>>,
    models_placed: AtomicBool,
    pub(crate) spot_checks: SpotChecks,
    /// Declared last, so that it is released after everything else is closed.
    _lock: File,
}

impl Engine {
    /// Takes the data folder, making it and its keys if need be. The fabrics start in the background.
    pub fn start(config: Config) -> Result<Self, Error> {
        let lock = crate::data_folder::lock(&config.data_dir)?;
        let (log, store, state) = (Log::open(&config.data_dir)?, Store::open(&config)?, State::open(&config.data_dir)?);
        let models = Arc::new(config.models.iter().map(|name| (name.clone(), OnceLock::new())).collect());
        let models_placed = AtomicBool::new(config.models.is_empty());
        let nodes = config.node.as_ref().map(|name| Nodes::new(name, &log)).transpose()?;
        let fleet = Fleet::start(config, state, log, nodes);
        Ok(Self { spot_checks: SpotChecks::start(&fleet), fleet, store, models, models_placed, _lock: lock })
    }

    /// Downloads and converts the configured models as needed. Jobs can name them afterwards.
    pub fn load_models(&self, progress: &(dyn Fn(Progress<'_>) + Sync)) -> Result<(), Error> {
        // Conversion would spoil the timing of the cpu fabric.
        self.fleet.entries_when_settled(Entry::is_host);
        let (_busy, folders) = (self.fleet.activity(), Folders::from_env());
        for (name, place) in self.models.iter().filter(|(_, place)| place.get().is_none()) {
            let model =
                Model::load(name, &folders, progress).map_err(|error| Error::Model { name: name.clone(), error })?;
            place.get_or_init(|| Arc::new(ServedModel::new(name, model, self.fleet.config.prefix_cache_bytes)));
        }
        Ok(())
    }

    /// Puts each loaded model's weights on the fabric where it would run. With
    /// [`Config::calibrate_when_idle`], calibration starts after this.
    pub fn place_models(&self) -> Result<(), JobError> {
        self.wait_for_fabrics();
        let _busy = self.fleet.activity();
        crate::heap::trim();
        let placed = self.models.keys().try_for_each(|name| self.model(name)?.preload(&self.fleet));
        crate::heap::trim();
        self.models_placed.store(true, Ordering::SeqCst);
        if self.fleet.config.calibrate_when_idle {
            self.start_calibration(false);
        }
        placed
    }

    /// Returns when no fabric is still starting.
    pub fn wait_for_fabrics(&self) {
        self.fleet.entries_when_settled(|_| true);
    }

    /// Has every fabric timed and its power measured afresh, whenever the machine is idle. It
    /// returns at once, and [`FabricReport::calibrating`] shows the progress.
    pub fn calibrate(&self) {
        self.wait_for_fabrics();
        self.start_calibration(true);
    }

    fn start_calibration(&self, afresh: bool) {
        let models = Arc::clone(&self.models);
        // The first placement rested on a few small sizes. If this one fails, so will a job, and say why.
        let place_again = move |fleet: &Arc<Fleet>| {
            models.values().filter_map(OnceLock::get).for_each(|served| drop(served.preload(fleet)));
        };
        self.fleet.calibrate_in_background(afresh, place_again);
    }

    /// What the last round of calibration could not measure.
    pub fn calibration_faults(&self) -> Vec<String> {
        self.fleet.agenda.faults()
    }

    /// Succeeds while a job could run and get its receipt. It never waits for the disk.
    pub fn check_ready(&self) -> Result<(), JobError> {
        self.check_started()?;
        match self.log().write_fault() {
            Some(cause) => Err(JobError::new(ErrorCode::Unavailable, format!("not ready: the log takes no receipts: {cause}"))),
            None => Ok(()),
        }
    }

    /// Succeeds once the fabrics have been tested, one is admitted, and the models are loaded.
    pub fn check_started(&self) -> Result<(), JobError> {
        let entries = self.fleet.entries();
        let is_usable = |entry: &Entry| {
            entry.admitted().is_some() && (entry.kind != FabricKind::Reference || self.fleet.default_pin().is_some())
        };
        let cause = match entries.iter().find(|entry| entry.status == Status::Starting) {
            Some(entry) => format!("{} is still being tested", entry.id),
            None if !entries.iter().any(is_usable) => "no fabric but the reference is admitted".into(),
            None if !self.models_placed.load(Ordering::SeqCst) => "the models are still being loaded".into(),
            None => return Ok(()),
        };
        Err(JobError::new(ErrorCode::Unavailable, format!("not ready: {cause}")))
    }

    /// Reads a job from JSON. Only a job that is read here may be sent to another node.
    pub fn parse(&self, json: &[u8]) -> Result<Request, JobError> {
        self.parse_seeded(json, u64::from_le_bytes(random_bytes()?))
    }

    pub(crate) fn parse_seeded(&self, json: &[u8], seed: u64) -> Result<Request, JobError> {
        let request = Request::parse_seeded(json, seed)?;
        Ok(Request { brief: self.fleet.nodes.as_ref().map(|_| Brief { json: json.into(), seed }), ..request })
    }

    /// Runs a job on the fabric of this machine that the router picks, and logs its receipt.
    pub fn run(&self, request: Request) -> Result<Response, JobError> {
        Run::new(self, request)?.finish(&mut |_| Ok(()))
    }

    /// Where a job would run now.
    pub fn route(&self, request: Request) -> Result<Decision, JobError> {
        let request_bytes = request.brief.as_ref().map(|brief| brief.json.len() as u64);
        let run = Run::new(self, request)?;
        let abroad = self.fleet.nodes.as_ref().zip(request_bytes).map(|(nodes, request_bytes)| {
            nodes.offers(&self.fleet.host.draw(), &run.demand(), request_bytes, |_| None)
        });
        run.choose(abroad.unwrap_or_default(), RoutingContext::default())
    }

    /// The log of receipts and other signed entries.
    pub fn log(&self) -> &Log {
        &self.fleet.log
    }

    /// Every fabric of this machine, and every kind that has none.
    pub fn fabrics(&self) -> Vec<FabricReport> {
        self.fleet.reports()
    }

    /// Tests a quarantined fabric again, and gives it work if it passes.
    pub fn readmit(&self, id: &str) -> Result<(), JobError> {
        self.fleet.readmit(id)?;
        if self.fleet.config.calibrate_when_idle {
            self.start_calibration(false);
        }
        Ok(())
    }

    /// What the router has learned.
    pub fn costs(&self) -> Vec<CostReport> {
        self.fleet.costs()
    }

    /// Totals since the start.
    pub fn statistics(&self) -> Statistics {
        self.fleet.tally.read(self.fleet.loads())
    }

    /// The models that this machine serves.
    pub fn model_names(&self) -> Vec<String> {
        self.models.keys().cloned().collect()
    }

    /// Logs the meters' totals and stores what has been learned, as dropping the engine does.
    pub fn close(&self) {
        self.fleet.close_books();
    }

    pub(crate) fn model(&self, name: &str) -> Result<Arc<ServedModel>, JobError> {
        let place = self.models.get(name).ok_or_else(|| self.not_served(name))?;
        let model = place
            .get()
            .ok_or_else(|| JobError::new(ErrorCode::Unavailable, format!("the model {name} is still being loaded")))?;
        Ok(Arc::clone(model))
    }

    pub(crate) fn not_served(&self, name: &str) -> JobError {
        let served = self.model_names();
        let detail = format!("the model {name:?} is not served, only {served:?}; start the service with --model NAME");
        JobError::new(ErrorCode::NotFound, detail)
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.spot_checks.stop();
        self.fleet.stop();
    }
}
