//! The real binary, driven as a user would drive it.

mod audit;
mod bench;
mod bounds;
mod cluster;
mod commands;
mod counters;
mod data_folder;
mod desk;
mod fabrics;
mod faults;
mod golden;
mod inputs;
mod log;
mod metering;
mod models;
mod openai;
mod operators;
mod receipts;
mod replay;
mod routing;
mod service;
mod support;
mod turns;
