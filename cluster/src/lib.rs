//! Makes several job services one cluster. docs/cluster.md has the design, and what it promises.
//!
//! The node that accepts a job owns it. Its *coordinator* routes among its own fabrics and the others', and sends one
//! attempt at a time to a *remote worker*, until one has committed a result.
//!
//! The protocol sees the world through three seams: `Clock` for time and threads, `Transport` for the broker, and
//! `LocalMachine` with `LocalJobs` for the engine and the job service. `service` and `nats` fill them in for real, and the
//! tests' `simulation` does so in memory.

// The seams, and what passes through them.
mod clock;
mod descriptor;
mod locks;
mod machine;
mod message;
mod names;
mod transport;

// What a node knows of the others, and keeps on the broker.
mod context;
mod leftovers;
mod network;
mod ownership;
mod registry;
mod results;
mod transfers;

// A job's owner.
mod attempts;
mod coordinator;
mod follow;
mod idempotency;
mod lookup;
mod offers;

// What a node does for the others, and in the background.
mod adoption;
mod cleanup;
mod discovery;
mod node;
mod worker;

// The real world.
mod nats;
mod service;

#[cfg(test)]
mod simulation;

pub use nats::{NatsCredentials, NatsServers, NatsSettings};
pub use service::{Cluster, JoinError};
