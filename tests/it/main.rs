//! The real binary, driven as a user would drive it.

mod async_jobs;
mod audit;
mod bench;
mod bounds;
mod client;
#[cfg(feature = "cluster")]
mod cluster;
mod commands;
mod counters;
mod data_folder;
mod fabrics;
mod faults;
mod fixed_point;
mod gguf;
mod golden;
mod inputs;
mod layers;
mod log;
mod machine_lock;
mod management;
mod metering;
mod model_check;
mod models;
mod openai;
mod operators;
mod receipts;
mod replay;
mod routing;
mod service;
mod support;
