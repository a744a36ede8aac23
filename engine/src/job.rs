//! A request, with who sent it and the means to follow and stop it.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

use joulemux_protocol::{JobError, JobRequest, TokenEvent};

use crate::random_bytes;

/// A request that is to be run.
#[derive(Debug)]
pub struct Job {
    /// The id of the job and of its receipt.
    pub id: String,
    /// Who sent it. Only jobs of the same caller share tensors and the KV rows of their prompts.
    pub caller: String,
    /// What was asked for.
    pub request: JobRequest,
    /// Stops it from any thread.
    pub cancel: Cancel,
    /// Is sent each token as it is made.
    pub sink: Option<TokenSink>,
}

impl Job {
    /// Gives a request a new id. It starts with the time, so that indexes of ids grow at their ends.
    pub fn new(caller: &str, request: JobRequest) -> Result<Self, JobError> {
        let id = format!("{:012x}{}", jiff::Timestamp::now().as_millisecond(), hex::encode(random_bytes::<10>()?));
        Ok(Self { id, caller: caller.into(), request, cancel: Cancel::default(), sink: None })
    }
}

/// Asks a job to stop. A job that has begun stops within a step, and still leaves a receipt.
#[derive(Clone, Debug, Default)]
pub struct Cancel(Arc<AtomicU8>);

impl Cancel {
    const WANTED: u8 = 0;
    const INTERRUPTED: u8 = 1;
    const WITHDRAWN: u8 = 2;

    /// Stops a job that its caller no longer wants. It does nothing to one that has ended.
    pub fn cancel(&self) {
        self.0.store(Self::WITHDRAWN, SeqCst);
    }

    /// Stops a job that its caller still wants, as when the service stops.
    pub fn interrupt(&self) {
        self.0.fetch_max(Self::INTERRUPTED, SeqCst);
    }

    /// Whether the job has been asked to stop, in either way.
    pub fn is_cancelled(&self) -> bool {
        self.0.load(SeqCst) != Self::WANTED
    }

    /// Whether it has been asked to stop, and is still wanted.
    pub fn is_interrupted(&self) -> bool {
        self.0.load(SeqCst) == Self::INTERRUPTED
    }
}

/// Where a generation's tokens go while it runs.
#[derive(Clone)]
pub struct TokenSink(Arc<dyn Fn(TokenEvent) + Send + Sync>);

impl TokenSink {
    /// `receive` is called on a fabric's thread, so it must not block.
    pub fn new(receive: impl Fn(TokenEvent) + Send + Sync + 'static) -> Self {
        Self(Arc::new(receive))
    }

    /// Passes a token on.
    pub fn send(&self, event: TokenEvent) {
        self.0(event);
    }
}

impl fmt::Debug for TokenSink {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("TokenSink")
    }
}
