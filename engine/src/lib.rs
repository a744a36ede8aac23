//! Runs joulemux jobs on one machine: admission, calibration, routing, metering and receipts.
//!
//! An [`Engine`] owns a data folder and one thread per fabric. Its calls block, and may come from any number of threads.
//! It knows nothing of HTTP, queues or other machines. A job's way is [`Engine::prepare`], [`Engine::execute`] and
//! [`Engine::sign`], or [`Engine::run`] for all three.
//!
//! ```
//! use joulemux_engine::{Config, Engine, Job};
//! use joulemux_protocol::JobRequest;
//!
//! let folder = tempfile::tempdir()?;
//! let engine = Engine::start(Config { fabric: Some("cpu".into()), ..Config::new(folder.path()) })?;
//! let body = br#"{"op": "softmax", "x": {"dtype": "float32", "shape": [2], "data": [3, 3]}}"#;
//! let response = engine.run(Job::new("me", JobRequest::parse(body, 0)?)?)?;
//! assert_eq!(serde_json::to_value(response.output)?["data"], serde_json::json!([0.5, 0.5]));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

// What the rest is built on.
mod activity;
mod config;
mod error;
mod heap;
mod job;
mod journal;
mod random;
mod state;
mod statistics;
mod weights;
mod work;

// The fabrics: their threads, their trust and their costs.
mod admission;
mod calibration;
mod device;
mod health;
mod machine;
mod startup;
mod statements;
mod workload;

// Jobs.
mod cost;
mod execute;
mod models;

// The interface.
mod bench;
mod conformance;
mod engine;
#[cfg(feature = "webgpu")]
mod launch_lists;
mod report;

pub use activity::Activity;
pub use config::{Config, FabricSource, SystemFabrics};
pub use conformance::{ConformanceReport, check_conformance};
pub use cost::{FabricDescriptor, FabricQueue, JobCost, ModelDescriptor, StoredWeight};
pub use engine::Engine;
pub use error::{EngineError, log_error};
pub use execute::{
    ClaimedResult, ExecuteOptions, GenerationSize, OutsideChecker, PreparedJob, UnrunnableWork, UnsignedJob,
};
pub use job::{Cancel, Job, TokenSink};
pub use joulemux_kernels::cpu::Isa;
pub use joulemux_model::Progress;
#[cfg(feature = "webgpu")]
pub use launch_lists::{LaunchList, LaunchListIndex, LaunchLists};
pub use models::ModelName;
pub use random::{random_bytes, random_seed};
