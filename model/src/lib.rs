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

mod cache;
mod chat;
mod checkpoint;
mod config;
mod convert;
mod digests;
mod draft;
mod error;
mod files;
mod heads;
mod hub;
mod model;
mod quantize;
mod recipe;
mod shards;
mod synthetic;
mod text;
mod tokenizer;

pub use chat::{DATE_SWITCH, Message};
pub use config::SamplingDefaults;
pub use digests::{Digests, SignedDigests};
pub use error::Error;
pub use hub::Folders;
pub use model::{Model, Progress};
pub use text::Detokenizer;

/// The settings of this crate's property tests, which draw the same cases on every run.
#[cfg(test)]
fn seeded_cases() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases: 1024, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}
