//! Language models for joulemux: finding and converting weights, and reading and writing text.
//!
//! A [`Model`] is a checked decode plan and the text handling around it. Conversion uses integers
//! only, so a checkpoint gives the same plan on every machine. This crate knows no device.
//!
//! ```
//! use joulemux_model::{Folders, Model};
//!
//! let model = Model::load("synthetic:tiny", &Folders::from_env(), &|_| ())?;
//! assert_eq!(model.encode("hi")?, [104, 105]);
//! # Ok::<(), joulemux_model::Error>(())
//! ```

mod catalog;
mod chat;
mod config;
mod convert;
mod detokenizer;
mod digests;
mod error;
mod files;
mod gguf;
mod hub;
mod model;
mod progress;
mod shards;
mod synthetic;
mod tensor;
mod tokenizer;

pub use catalog::{CachedModel, RemovedModel};
pub use chat::{DATE_SWITCH, Message};
pub use config::SamplingDefaults;
pub use convert::FloatModel;
pub use detokenizer::Detokenizer;
pub use digests::{Digests, SignedDigests};
pub use error::Error;
pub use hub::Folders;
pub use model::Model;
pub use progress::Progress;
