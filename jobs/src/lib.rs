//! Jobs that outlive their request: the queue, polling, cancelling, retries, quotas and stored tensors.
//!
//! [`JobService::run`] shows a job's way. The service decides whether a job may run and what is stored of it, and an
//! [`Executor`] runs it. This crate knows nothing of HTTP, or of how nodes talk to each other.
//!
//! An unfinished job is among the active jobs, in memory. A finished one is in the job store, on disk.
//!
//! A job is *durable* if it is queued or has an idempotency key. Its answer is made durable just before its receipt, so
//! after a crash the log decides: with a receipt the stored answer stands, and without one the job has not happened
//! yet. No job gets two receipts, and no receipt lacks its answer. An answer from another machine has its receipt
//! already, and is stored whole.
//!
//! Whatever is read back from the disk is checked first, so damage gives an error and never a wrong result.
//!
//! ```no_run
//! use std::sync::Arc;
//!
//! use joulemux_engine::{Config, Engine, Job};
//! use joulemux_jobs::{JobApi, JobService, Limits};
//! use joulemux_protocol::JobRequest;
//!
//! let engine = Engine::start(Config::new(std::path::Path::new("data")))?;
//! let service = JobService::open_local(Arc::new(engine), Limits::default())?;
//! let json = br#"{"op": "softmax", "x": {"dtype": "float32", "shape": [2], "data": [3, 3]}}"#;
//! let answer = service.run(Job::new("ann", JobRequest::parse(json, 0)?)?, None)?;
//! assert!(service.job("ann", &answer.body.id)?.body.status().is_final());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod active;
mod answer;
mod api;
mod bundles;
mod direct;
mod error;
mod estimate;
mod executor;
mod key;
mod limits;
mod memory;
mod prepare;
mod queue;
mod record;
mod recorder;
mod registry;
mod run;
mod service;
mod spool;
mod store;
mod tensors;

pub use active::JobCounts;
pub use answer::{Answer, ReservedBytes};
pub use api::{JobApi, JobFilter, ListedJob};
pub use direct::run_directly;
pub use error::still_running;
pub use executor::{EndedJob, ExecuteError, Executor, FindTensor, JobMode, LocalExecutor, QueuedJob, SignedJob};
pub use key::IdempotencyKey;
pub use limits::Limits;
pub use prepare::JobResources;
pub use queue::Submission;
pub use service::{CheckedJob, JobService};
pub use tensors::{EarlyWrite, TensorStore};
