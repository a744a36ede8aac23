//! Whoever holds the data folder: a running service, or else an engine in this process. Both give the same types.

use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use joulemux_engine::{Config, Engine, EngineError, Job, ModelName, random_seed};
use joulemux_jobs::{Limits, run_directly};
use joulemux_model::{CachedModel, Folders};
use joulemux_protocol::{
    BenchRequest, BenchResult, FabricList, FabricReport, FabricStatus, JobBody, JobError, JobResponse,
    LoadModelRequest, ModelCard, ModelList,
};
use joulemux_receipts::PublicKeys;
use joulemux_storage::StorageError;

use super::client::ServiceClient;
use super::error::ApiError;
use super::progress;

const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(100);
const FABRIC_POLL_INTERVAL: Duration = Duration::from_millis(10);
/// A wait for the fabrics that lasts this long is explained.
const SLOW_START: Duration = Duration::from_secs(3);
/// The receipt of a job that came through no service names no caller.
const NO_CALLER: &str = "";

pub(super) enum Backend {
    Local(Box<Engine>),
    Service(ServiceClient),
}

impl Backend {
    /// Waits while another command holds the folder.
    pub(super) fn reach(config: &Config) -> Result<Self> {
        let mut is_announced = false;
        loop {
            match Engine::start(config.clone()) {
                Ok(engine) => return Ok(Self::Local(Box::new(engine))),
                Err(EngineError::Storage(StorageError::Locked(_))) => {}
                Err(error) => return Err(error.into()),
            }
            if let Some(client) = ServiceClient::find(&config.data_dir) {
                return Ok(Self::Service(client));
            }
            if !is_announced {
                eprintln!("waiting for the joulemux process that holds {}", config.data_dir.display());
                is_announced = true;
            }
            thread::sleep(LOCK_POLL_INTERVAL);
        }
    }

    /// Runs a job. A service has limits of its own.
    pub(super) fn run(&self, body: JobBody, limits: &Limits) -> Result<JobResponse> {
        match self {
            Self::Local(engine) => {
                let job = self.local_job(body)?;
                Ok(run_directly(engine, limits, job).map_err(ApiError)?)
            }
            Self::Service(client) => client.post("/v1/jobs", &body),
        }
    }

    /// Checks a job for an engine in this process, and waits until that is ready for it.
    pub(super) fn local_job(&self, body: JobBody) -> Result<Job> {
        let job = new_job(body).map_err(ApiError)?;
        self.load_models()?;
        // One job is worth the wait for every candidate: there is no next one to do better.
        self.fabrics()?;
        Ok(job)
    }

    /// A service has loaded its own.
    pub(super) fn load_models(&self) -> Result<()> {
        if let Self::Local(engine) = self {
            engine.load_models(&progress::reporter())?;
        }
        Ok(())
    }

    /// What jobs must call this model. A service is asked to load it, so that a name means what it does without one.
    pub(super) fn model_id(&self, name: &str) -> Result<String> {
        // An alias is not passed on, since it may be one that the service's other callers use.
        let ModelName { id, source } = ModelName::parse(name);
        let Self::Service(client) = self else { return Ok(id) };
        let served: ModelList = client.get("/v1/models")?;
        let is_ready = |model: &str| served.data.iter().any(|card| card.id == model && card.max_model_len.is_some());
        let is_served = is_ready(&source);
        // The service has a working folder of its own, and the files may have changed since it read them.
        let model = match Path::new(&source).canonicalize() {
            Ok(path) => path.to_str().context("the model's path is not UTF-8")?.into(),
            Err(_) if is_served => return Ok(source),
            Err(_) => {
                let kept = CachedModel::find(&source, &Folders::from_env()).filter(|model| model.commit.is_none());
                kept.map_or(source, |model| model.name)
            }
        };
        if !is_served && !is_ready(&model) {
            eprintln!("the service is loading {name}, and will go on serving it");
        }
        Ok(client.post::<ModelCard>("/v1/models", &LoadModelRequest { model })?.id)
    }

    /// Every fabric of this machine, once none is still starting.
    pub(super) fn fabrics(&self) -> Result<Vec<FabricReport>> {
        let mut fabrics = self.all_fabrics()?;
        fabrics.retain(|fabric| fabric.node.is_none());
        Ok(fabrics)
    }

    /// Those, and the fabrics of the other nodes.
    pub(super) fn all_fabrics(&self) -> Result<Vec<FabricReport>> {
        let started = Instant::now();
        let mut is_announced = false;
        loop {
            let fabrics = self.fabric_list()?.fabrics;
            if !fabrics.iter().any(|fabric| fabric.status == FabricStatus::Starting && fabric.node.is_none()) {
                return Ok(fabrics);
            }
            if !is_announced && started.elapsed() >= SLOW_START {
                eprintln!("testing and timing the fabrics; the results are kept for next time");
                is_announced = true;
            }
            thread::sleep(FABRIC_POLL_INTERVAL);
        }
    }

    /// The fabrics as they are at this moment.
    pub(super) fn fabric_list(&self) -> Result<FabricList> {
        match self {
            Self::Local(engine) => Ok(FabricList {
                fabrics: engine.fabrics(),
                calibration_faults: engine.calibration_faults(),
                cluster: None,
            }),
            Self::Service(client) => client.get("/v1/fabrics"),
        }
    }

    pub(super) fn readmit(&self, id: &str) -> Result<()> {
        match self {
            Self::Local(engine) => engine.readmit(id)?,
            Self::Service(client) => {
                client.post_empty::<FabricList>(&format!("/v1/fabrics/{id}/readmit"))?;
            }
        }
        Ok(())
    }

    /// Returns at once. A fabric's `calibrating` shows the progress.
    pub(super) fn start_calibration(&self) -> Result<()> {
        match self {
            Self::Local(engine) => engine.calibrate(),
            Self::Service(client) => {
                client.post_empty::<FabricList>("/v1/calibrate")?;
            }
        }
        Ok(())
    }

    pub(super) fn bench(&self, request: &BenchRequest) -> Result<BenchResult> {
        match self {
            Self::Local(engine) => Ok(engine.bench(request).map_err(ApiError)?),
            Self::Service(client) => client.post("/v1/bench", request),
        }
    }

    pub(super) fn rotate_keys(&self) -> Result<PublicKeys> {
        match self {
            Self::Local(engine) => Ok(engine.log().rotate()?.clone()),
            Self::Service(client) => client.post_empty("/v1/keys/rotate"),
        }
    }
}

fn new_job(body: JobBody) -> Result<Job, JobError> {
    Job::new(NO_CALLER, body.into_request(random_seed()?)?)
}
