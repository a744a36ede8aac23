//! What a fabric is asked to do, and the time that it takes.

use std::ops::Add;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Something that a fabric spends time on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    /// An int8 GEMM, with packing and transfers.
    GemmI8,
    /// An f32 GEMM, with packing and transfers.
    GemmF32,
    /// A softmax, with transfers.
    Softmax,
    /// A decode step of many rows.
    Prefill,
    /// A decode step of one row.
    Decode,
    /// Putting a model's weights on the fabric.
    LoadWeights,
    /// Reading KV rows from the fabric, or writing them to it.
    MoveKv,
}

/// An operation and its size, in any unit that its time grows in proportion to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[expect(missing_docs, reason = "described above")]
pub struct Work {
    pub operation: Operation,
    pub size: u64,
}

/// The two clocks that energy is charged by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Time {
    /// Wall time on the fabric.
    pub busy_ns: u64,
    /// Host CPU time, over all threads that worked for it.
    pub cpu_ns: u64,
}

impl Time {
    /// The time of `count` such runs.
    pub fn times(self, count: u64) -> Self {
        Self { busy_ns: self.busy_ns.saturating_mul(count), cpu_ns: self.cpu_ns.saturating_mul(count) }
    }
}

impl Add for Time {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { busy_ns: self.busy_ns.saturating_add(other.busy_ns), cpu_ns: self.cpu_ns.saturating_add(other.cpu_ns) }
    }
}
