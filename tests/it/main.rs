//! The real binary, driven as a user would drive it.

mod commands;
mod desk;
mod fabrics;
mod inputs;
mod log;
mod metering;
mod models;
mod openai;
mod operators;
mod receipts;
mod replay;
mod service;
mod support;
