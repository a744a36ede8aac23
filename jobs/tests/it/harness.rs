//! A service in a temporary folder.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use joulemux_engine::{Config, Engine, random_seed};
use joulemux_jobs::{Answer, JobApi, JobService, Limits, Submission, TensorStore};
use joulemux_protocol::{JobError, JobResponse};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::requests::{key_for, new_job, npy, parsed, seeded_job, softmax};
use crate::scripted::ScriptedExecutor;

/// Only a hung test waits this long.
const TIMEOUT: Duration = Duration::from_secs(300);

/// Makes each job one that a crash kept from getting its receipt. The checksum would show the new id.
pub(crate) const UNLOG: &str = "UPDATE jobs SET ended_us = NULL, id = 'unlogged', order_checksum = NULL";

pub(crate) struct Harness {
    pub(crate) service: JobService,
    pub(crate) executor: Arc<ScriptedExecutor>,
    limits: Limits,
    pub(crate) folder: TempDir,
}

impl Harness {
    pub(crate) fn new() -> Self {
        Self::with_limits(|_| ())
    }

    pub(crate) fn with_limits(set_limits: impl FnOnce(&mut Limits)) -> Self {
        let mut limits = Limits::default();
        set_limits(&mut limits);
        Self::open(TempDir::new().unwrap(), limits).loaded()
    }

    /// The model is not loaded yet, so queued generations wait.
    pub(crate) fn open(folder: TempDir, limits: Limits) -> Self {
        Self::open_with(config(folder.path()), folder, limits)
    }

    pub(crate) fn open_with(config: Config, folder: TempDir, limits: Limits) -> Self {
        let engine = Arc::new(Engine::start(config).unwrap());
        let tensors = Arc::new(TensorStore::open(folder.path(), &limits).unwrap());
        let executor = Arc::new(ScriptedExecutor::new(Arc::clone(&engine)));
        let service = JobService::open(engine, tensors, executor.clone(), limits.clone()).unwrap();
        Self { service, executor, limits, folder }
    }

    pub(crate) fn loaded(self) -> Self {
        self.service.engine().load_models(&|_| ()).unwrap();
        self
    }

    pub(crate) fn stop(self) -> TempDir {
        self.folder
    }

    /// Starts again, after `sql` has changed the job database.
    pub(crate) fn restart(self, sql: &str) -> Self {
        let limits = self.limits.clone();
        let folder = self.stop();
        let database = rusqlite::Connection::open(folder.path().join("jobs.db")).unwrap();
        database.execute_batch(&format!("PRAGMA secure_delete = ON; {sql}")).unwrap();
        drop(database);
        Self::open(folder, limits)
    }

    pub(crate) fn run(&self, caller: &str, body: &Value, key: Option<&str>) -> Result<Answer<JobResponse>, JobError> {
        self.service.run(new_job(caller, body), key.map(|key| key_for(key, body)))
    }

    pub(crate) fn enqueue(&self, caller: &str, body: &Value, key: Option<&str>) -> Result<String, JobError> {
        let seed = random_seed()?;
        let job = seeded_job(caller, body, seed);
        let key = key.map(|key| key_for(key, body));
        Ok(self.service.enqueue(Submission { job, json: body.to_string().as_bytes(), seed, key })?.id)
    }

    pub(crate) fn job(&self, caller: &str, id: &str) -> Value {
        parsed(self.service.job(caller, id))
    }

    pub(crate) fn ended(&self, caller: &str, id: &str) -> Value {
        eventually(|| self.service.job(caller, id).unwrap().body.status().is_final());
        self.job(caller, id)
    }

    pub(crate) fn has_receipt(&self, id: &str) -> bool {
        self.service.engine().log().bundle(id).unwrap().is_some()
    }

    /// Stores an int8 matrix of one value, and returns it as an operand.
    pub(crate) fn upload(&self, caller: &str, [rows, cols]: [usize; 2], value: u8) -> Result<Value, JobError> {
        let file = npy(1, "'|i1'", "False", &format!("({rows}, {cols})"), &vec![value; rows * cols]);
        Ok(json!({"ref": self.service.upload_tensor(caller, &file)?.tensor.r#ref}))
    }

    /// Queues a job of ann's several times, and drains the service before any ends. The lane must hold one job.
    pub(crate) fn stop_with_unfinished<const N: usize>(&self, body: &Value) -> [String; N] {
        thread::scope(|scope| {
            let _pause = self.executor.pause();
            let ids = [(); N].map(|()| self.enqueue("ann", body, None).unwrap());
            // Its cancellation shows that the drain has interrupted every job.
            let bystander = new_job("bob", &softmax());
            let cancel = bystander.cancel.clone();
            scope.spawn(|| self.service.run(bystander, None));
            eventually(|| self.service.counts().running == 2);
            scope.spawn(|| self.service.drain(Duration::ZERO));
            eventually(|| cancel.is_cancelled());
            ids
        })
    }

    /// No job is executed during `work`.
    pub(crate) fn while_paused<T>(&self, work: impl FnOnce() -> T) -> T {
        let _pause = self.executor.pause();
        work()
    }
}

pub(crate) fn config(folder: &Path) -> Config {
    let mut config = Config::new(folder);
    config.fabric = Some("reference".into());
    config.models = vec!["synthetic:tiny".into()];
    config.sysfs = folder.into();
    config
}

/// At any depth.
pub(crate) fn files_in(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect()
}

#[track_caller]
pub(crate) fn eventually(is_done: impl Fn() -> bool) {
    let started = Instant::now();
    while !is_done() {
        assert!(started.elapsed() < TIMEOUT, "gave up waiting");
        thread::sleep(Duration::from_millis(10));
    }
}
