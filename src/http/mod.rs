//! The HTTP API. Tokio only moves bytes here: whatever blocks or computes goes to a plain thread.
//!
//! A request passes `server` (connections, admission, the log line) and reaches a handler in `routes` or `openai`.
//! The other modules are what those share.

mod access;
mod cancel;
mod client;
mod limits;
mod memory;
mod metrics;
pub(crate) mod openai;
mod payload;
mod problem;
mod reply;
mod routes;
mod server;
mod service;

pub(crate) use access::{Access, Tls, Tokens};
pub(crate) use limits::Limits;
pub(crate) use server::{Server, bind};
pub(crate) use service::Service;
