//! Jobs that outlive their request: polling, cancelling, retries and transcripts.
//!
//! An unfinished job is on the `roster`, in memory. A finished one is in the `ledger`, on disk.
//!
//! A job is *kept* if it is asynchronous or has an idempotency key. Its answer is made durable just
//! before its receipt, so after a crash the log decides: with a receipt the stored answer stands,
//! and without one the job has not happened yet. No job gets two receipts, and no receipt lacks its answer.
//! An answer from another node has its receipt already, and is stored whole.
//!
//! Whatever is read back from the disk is checked first, so damage gives an error and never a wrong result.

mod answers;
mod cluster;
mod key;
mod ledger;
mod queue;
mod record;
mod roster;
mod run;
mod spool;

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use joulemux_scheduler::Decision;

pub(crate) use answers::JobFilter;
pub use answers::{Answer, JobPage};
pub use key::IdempotencyKey;
use ledger::Ledger;
pub use record::{JobStatus, JobSummary};
pub use roster::Load;
use roster::Roster;
use spool::Spool;

use crate::data_folder::{JOBS_DB, QUEUE};
use crate::jobs::Task;
use crate::tensors::Needs;
use crate::{Engine, Error, JobError, Request};

/// How often deferred records are written, and what has expired is deleted.
const TIDY_PERIOD: Duration = Duration::from_secs(1);
/// How long a cancelled job is given to end. It needs one step, or the rest of one kernel.
const CANCEL_WAIT: Duration = Duration::from_secs(10);

/// Takes jobs for an [`Engine`] from callers that may leave, retry or come back later.
/// Its calls block, and may come from any number of threads.
pub struct Desk {
    shared: Arc<Shared>,
    /// Closing the channel ends the thread.
    tidier: Mutex<Option<(Sender<()>, JoinHandle<()>)>>,
}

struct Shared {
    roster: Roster,
    ledger: Ledger,
    spool: Spool,
    /// Held from looking a key up until its job is on the roster.
    key_turn: Mutex<()>,
    runners: Mutex<Vec<JoinHandle<()>>>,
    /// Declared last, because it holds the lock on the data folder.
    engine: Arc<Engine>,
}

impl Desk {
    /// Takes up the jobs that the last process left. Each starts once its model is loaded.
    pub fn open(engine: Arc<Engine>) -> Result<Self, Error> {
        let data_dir = engine.store.data_dir().to_owned();
        let path = data_dir.join(JOBS_DB);
        let unusable = |error: JobError| Error::File { path: path.clone(), detail: error.detail };
        let ledger = Ledger::open(&path).map_err(unusable)?;
        let shared = Arc::new(Shared {
            roster: Roster::new(ledger.last_created_us().map_err(unusable)?),
            ledger,
            spool: Spool::open(data_dir.join(QUEUE))?,
            key_turn: Mutex::default(),
            runners: Mutex::default(),
            engine,
        });
        // Queued jobs get their operands back before anything can expire.
        shared.recover().map_err(unusable)?;
        shared.tidy();

        let ((stop, stopped), own) = (mpsc::channel(), Arc::clone(&shared));
        let tidier = thread::Builder::new().name("desk".into()).spawn(move || {
            while stopped.recv_timeout(TIDY_PERIOD) == Err(RecvTimeoutError::Timeout) {
                own.tidy();
            }
        });
        Ok(Self { shared, tidier: Mutex::new(Some((stop, tidier.map_err(Error::file(&path))?))) })
    }

    /// The engine that runs the jobs.
    pub fn engine(&self) -> &Arc<Engine> {
        &self.shared.engine
    }

    /// [`Engine::route`], within the limit on memory.
    pub fn route(&self, mut request: Request) -> Result<Decision, JobError> {
        let _memory = self.engine().store.hold_memory(self.shared.needs(&mut request)?.read_bytes)?;
        self.engine().route(request)
    }

    /// How many jobs are unfinished.
    pub fn load(&self) -> Load {
        self.shared.roster.load()
    }

    /// Refuses new jobs, starts no queued one, and gives those that run `grace` to end. The rest are
    /// cancelled, except that a kept job leaves no receipt, so that it can run again after a restart.
    pub fn drain(&self, grace: Duration) {
        let roster = &self.shared.roster;
        roster.close();
        if !roster.wait_until_idle(grace) {
            roster.interrupt();
            roster.wait_until_idle(CANCEL_WAIT);
        }
        warn_of("write the last jobs", self.shared.ledger.flush());
    }

    /// Closes the databases, so that none leaves anything in a side file. It is for a process that
    /// ends without dropping the desk. To a job that still runs, this is a crash.
    pub fn close(&self) -> Result<(), Error> {
        self.shared.roster.close();
        self.stop_tidying();
        let (ledger, engine) = (&self.shared.ledger, self.engine());
        warn_of("write the last jobs", ledger.flush());
        // The ledger goes first, or it would record such a job as failed.
        let ledger_closed = ledger.close().map_err(Error::file(&engine.store.data_dir().join(JOBS_DB)));
        let log_closed = engine.log().close().map_err(Error::from);
        log_closed.and(ledger_closed).and(engine.fleet.state.close())
    }

    fn stop_tidying(&self) {
        if let Some((stop, thread)) = self.tidier.lock().unwrap().take() {
            drop(stop);
            // A panic there has already been printed.
            _ = thread.join();
        }
    }
}

impl Drop for Desk {
    fn drop(&mut self) {
        self.drain(Duration::ZERO);
        self.stop_tidying();
        let runners = std::mem::take(&mut *self.shared.runners.lock().unwrap());
        // A panic there has already been printed.
        runners.into_iter().for_each(|thread| _ = thread.join());
    }
}

impl Shared {
    fn needs(&self, request: &mut Request) -> Result<Needs, JobError> {
        let (engine, caller) = (&*self.engine, &request.caller);
        let mut needs = match &mut request.task {
            Task::Tensor(task) => {
                let fetch = |name| self.nodes().map_or(Ok(()), |nodes| nodes.fetch_tensor(engine, caller, name, false));
                task.operands.stored_names().try_for_each(fetch)?;
                Needs::of(task, &engine.store, caller)?
            }
            Task::Decode(task) => match (engine.fleet.activity(), engine.model(&task.model)) {
                (_busy, Ok(served)) => Needs::of_generation(task, &served.model, &engine.store.limits)?,
                (_, Err(error)) => {
                    request.remote_model = Some(engine.model_elsewhere(&task.model, error)?);
                    Needs::default()
                }
            },
        };
        needs.read_bytes += request.brief.as_ref().map_or(0, |brief| brief.json.len() as u64);
        Ok(needs)
    }

    fn has_receipt(&self, id: &str) -> Result<bool, JobError> {
        Ok(self.engine.log().bundle(id)?.is_some())
    }

    fn lifetime_us(&self) -> i64 {
        self.engine.store.limits.job_lifetime().as_micros() as i64
    }

    fn tidy(self: &Arc<Self>) {
        warn_of("write the latest jobs", self.ledger.flush());
        warn_of("delete expired jobs", self.ledger.expire(record::now_us() - self.lifetime_us()));
        warn_of("delete expired tensors", self.engine.store.sweep());
        self.start_queued();
    }
}

/// For faults of the disk that no caller waits to hear of.
fn warn_of(what: &str, result: Result<(), JobError>) {
    if let Err(error) = result {
        tracing::warn!(%error, "cannot {what}");
    }
}

/// `what` is the part of the job that no longer matches its checksum or its receipt.
fn damaged(what: &str, id: &str) -> JobError {
    tracing::error!(job_id = id, "a stored {what} is damaged; check the disk");
    JobError::new(ErrorCode::Internal, format!("the stored {what} of the job {id} is damaged; send the job again as a new one"))
}

fn stopping() -> JobError {
    JobError::new(ErrorCode::Unavailable, "the service is stopping; send the job again once it is back")
}

fn cancelled() -> JobError {
    JobError::new(ErrorCode::Cancelled, "the job was cancelled before it began")
}
