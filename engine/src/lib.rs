//! Runs joulemux jobs: admission, calibration, routing, metering and receipts.
//!
//! An [`Engine`] owns a data folder and one thread per fabric. Its calls block, and may come from
//! any number of threads. It knows nothing of HTTP.
//!
//! ```
//! use joulemux_engine::{Config, Engine, Request};
//!
//! let folder = tempfile::tempdir()?;
//! let engine = Engine::start(Config { fabric: Some("cpu".into()), ..Config::new(folder.path()) })?;
//! let job = br#"{"op": "softmax", "x": {"dtype": "float32", "shape": [2], "data": [3, 3]}}"#;
//! let response = serde_json::to_value(engine.run(Request::parse(job)?)?)?;
//! assert_eq!(response["output"]["data"], serde_json::json!([0.5, 0.5]));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod audit;
mod bench;
mod calibration;
mod cancel;
mod config;
mod conformance;
mod data_folder;
mod desk;
mod energy;
mod engine;
mod error;
mod fleet;
mod generation;
mod heap;
mod jobs;
#[cfg(feature = "webgpu")]
mod launch_lists;
mod limits;
mod nodes;
mod replay;
mod state;
mod statistics;
mod tensors;
mod transcript;
mod verification;

pub use audit::{
    Auditor, Balance, Check, Dimension, Doubt, EntryKind, FailedCheck, Finding, FindingKind, Query, Report, Sums,
    Total, Wasted, parse_first_moment, parse_last_moment,
};
pub use bench::{BenchEnergy, BenchMode, BenchRequest, BenchResult, Benchmark};
pub use cancel::Cancel;
pub use config::{Config, is_cluster_fabric_name, is_fabric_name};
pub use conformance::{ConformanceReport, check_conformance};
pub use data_folder::{Backup, TOKEN_FILE, URL_FILE, back_up};
pub use desk::*;
pub use energy::Energy;
pub use engine::Engine;
pub use error::{Error, JobError};
pub use fleet::{CostReport, FabricReport, Status};
pub use generation::*;
pub use jobs::*;
pub use joulemux_fabrics::FabricKind;
pub use joulemux_kernels::cpu::Isa;
pub use joulemux_model::Progress;
pub use joulemux_scheduler::{Method, Operation};
#[cfg(feature = "webgpu")]
pub use launch_lists::{LaunchList, LaunchLists};
pub use limits::Limits;
pub use nodes::{Bucket, EXPIRY, Membership, Network, Node, Row, Table, Ticket, Unreachable, is_node_name};
pub use replay::*;
pub use statistics::{EnergyTotal, FabricLoad, JobCount, Predicted, Snapshot, Statistics};
pub use tensors::*;
pub use verification::{CheckedReceipt, VerificationError, verify_receipt};
