//! What it costs to have a job run on another node.

use crate::energy::{MAX_FIGURE, capped_sum};
use crate::{Method, Power, Prediction, Quote};

/// CPU time on the two nodes and the broker together, for any job. docs/cluster.md has the method.
const CPU_NS_PER_JOB: u64 = 2_000_000;
const CPU_NS_PER_BYTE: u64 = 17;
/// An assumption: two network cards and a switch port, for the way to the broker and the way from it.
const WIRE_NJ_PER_BYTE: u64 = 20;
/// To the broker and on to the node, the result's commit, and the way back.
const ROUND_TRIPS: u64 = 3;

/// The cost of reaching the other nodes.
#[derive(Clone, Copy, Debug)]
pub struct Link<'a> {
    /// The power of one of this node's cores, which stands for those of the other node and the broker too.
    pub host: &'a Power,
    /// To the broker and back.
    pub round_trip_us: u64,
}

impl Link<'_> {
    /// The price of sending a job and getting its result, which come to `bytes`. No counter stands behind it.
    pub fn quote(self, bytes: u64) -> Quote {
        let cpu_ns = capped_sum(CPU_NS_PER_JOB, bytes.saturating_mul(CPU_NS_PER_BYTE));
        let wire_uj = bytes.saturating_mul(WIRE_NJ_PER_BYTE) / 1000;
        let energy_uj = capped_sum(self.host.charge(cpu_ns).above_idle_uj, wire_uj);
        let duration_us = capped_sum(cpu_ns / 1000, self.round_trip_us.min(MAX_FIGURE) * ROUND_TRIPS);
        Prediction { uncertainty_uj: energy_uj, ..Prediction::new(energy_uj, duration_us, Method::Estimated) }.into()
    }
}
