//! An executor that does what a test tells it.

use std::sync::{Arc, Condvar, Mutex, MutexGuard};

use joulemux_engine::{Engine, Job, PreparedJob, UnsignedJob};
use joulemux_jobs::{EndedJob, ExecuteError, Executor, FindTensor, JobMode, LocalExecutor, SignedJob};
use joulemux_protocol::{Decision, JobError};

type Callback = Box<dyn FnMut() + Send>;

/// Runs jobs on its own engine, unless its script says otherwise.
pub(crate) struct ScriptedExecutor {
    local: LocalExecutor,
    script: Mutex<Script>,
    resumed: Condvar,
}

#[derive(Default)]
pub(crate) struct Script {
    /// The engine of another machine, which then runs and signs every job.
    pub(crate) elsewhere: Option<Arc<Engine>>,
    pub(crate) hands_jobs_over: bool,
    pub(crate) before_signing: Option<Callback>,
    /// How many times a job has been prepared.
    pub(crate) preparations: usize,
    is_paused: bool,
}

/// No job is executed until this is dropped.
pub(crate) struct Pause<'a>(&'a ScriptedExecutor);

struct EndedHere<'a> {
    executor: &'a ScriptedExecutor,
    job: Box<dyn EndedJob + 'a>,
}

struct EndedElsewhere(SignedJob);

impl ScriptedExecutor {
    pub(crate) fn new(engine: Arc<Engine>) -> Self {
        Self { local: LocalExecutor(engine), script: Mutex::default(), resumed: Condvar::new() }
    }

    pub(crate) fn script(&self) -> MutexGuard<'_, Script> {
        self.script.lock().unwrap()
    }

    pub(crate) fn pause(&self) -> Pause<'_> {
        self.script().is_paused = true;
        Pause(self)
    }
}

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        self.0.script().is_paused = false;
        self.0.resumed.notify_all();
    }
}

impl Executor for ScriptedExecutor {
    fn prepare(&self, job: &mut Job, find: &FindTensor<'_>) -> Result<PreparedJob, JobError> {
        self.script().preparations += 1;
        self.local.prepare(job, find)
    }

    fn route(&self, job: &Job, prepared: &PreparedJob) -> Result<Decision, JobError> {
        self.local.route(job, prepared)
    }

    fn execute(&self, job: Job, prepared: PreparedJob, mode: JobMode) -> Result<Box<dyn EndedJob + '_>, ExecuteError> {
        let script = self.resumed.wait_while(self.script(), |script| script.is_paused).unwrap();
        if script.hands_jobs_over {
            return Err(ExecuteError::HandedOver);
        }
        if let Some(engine) = &script.elsewhere {
            return Ok(Box::new(EndedElsewhere(SignedJob::Elsewhere(engine.run(job)?))));
        }
        drop(script);
        Ok(Box::new(EndedHere { executor: self, job: self.local.execute(job, prepared, mode)? }))
    }
}

impl EndedJob for EndedHere<'_> {
    fn unsigned(&mut self) -> Option<&mut UnsignedJob> {
        self.job.unsigned()
    }

    fn sign(self: Box<Self>) -> Result<SignedJob, JobError> {
        if let Some(callback) = &mut self.executor.script().before_signing {
            callback();
        }
        self.job.sign()
    }
}

impl EndedJob for EndedElsewhere {
    fn unsigned(&mut self) -> Option<&mut UnsignedJob> {
        None
    }

    fn sign(self: Box<Self>) -> Result<SignedJob, JobError> {
        Ok(self.0)
    }
}
