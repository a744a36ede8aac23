//! The real binary, driven as a user would drive it.

mod commands;
mod fabrics;
mod metering;
mod receipts;
mod service;
mod support;
