//! Every type that joulemux sends, stores or signs.
//!
//! The writer and the reader of a message share its type, and OpenAPI and the receipt schema are derived from it, so
//! the doc comments here are what users read. This crate does no I/O.
//!
//! ```
//! use joulemux_protocol::{JobRequest, Op};
//!
//! let json = br#"{"op": "softmax", "x": {"dtype": "float32", "shape": [2], "data": [3, 3]}, "fabric": "cpu"}"#;
//! let request = JobRequest::parse(json, 0)?;
//! assert_eq!(request.task.op(), Op::Softmax);
//! assert_eq!(request.policy.pin.as_deref(), Some("cpu"));
//! # Ok::<(), joulemux_protocol::JobError>(())
//! ```

mod bench;
mod energy;
mod error;
mod fabric;
mod jobs;
mod log;
mod models;
mod names;
mod problem;
mod request;
mod response;
mod statistics;
mod tensor;
mod timestamp;
mod transcript;

pub use bench::*;
pub use energy::*;
pub use error::*;
pub use fabric::*;
pub use jobs::*;
pub use joulemux_kernels::{Dtype, FabricKind, Logprob};
pub use joulemux_meter::MeterSource;
pub use joulemux_scheduler::{Decision, Method, Objective, Operation, Policy};
pub use log::*;
pub use models::*;
pub use names::*;
pub use problem::*;
pub use request::*;
pub use response::*;
pub use statistics::*;
pub use tensor::*;
pub use timestamp::*;
pub use transcript::*;
