//! Learns what other processes' CPU time adds to the host's power.
//!
//! It compares short stretches in which this process was equally busy and the others were not. That needs no model of
//! this process's own work, and the median ignores the pairs in which that work did differ.

use std::collections::VecDeque;

use crate::clock::MILLISECOND_US;
use crate::poller::CounterSnapshot;

const BLOCK_US: u64 = 400 * MILLISECOND_US;
const MAX_KEPT: usize = 64;
/// The others' load must differ by this many cores, which is well above the error in reading it.
const MIN_CONTRAST: f64 = 0.3;
/// Our own load may differ by this share of that difference.
const MAX_MISMATCH: f64 = 0.1;
/// The error in a block's power, as a share of it.
const BLOCK_ERROR: f64 = 0.02;

/// What a busy core of other processes has been seen to draw.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CorePower {
    pub(crate) mean_mw: f64,
    pub(crate) deviation_mw: f64,
}

#[derive(Clone, Copy)]
struct LoadBlock {
    power_mw: f64,
    own_cores: f64,
    other_cores: f64,
}

#[derive(Default)]
pub(crate) struct OtherProcesses {
    /// The start of the block in progress, and its energy so far.
    open: Option<(CounterSnapshot, u64)>,
    /// Each is used once, so that one bad reading spoils one slope.
    unpaired: VecDeque<LoadBlock>,
    slopes: VecDeque<CorePower>,
}

impl OtherProcesses {
    pub(crate) fn add_snapshot(&mut self, snapshot: &CounterSnapshot) {
        if let (Some((first, energy_uj)), Ok(step_uj)) = (&mut self.open, &snapshot.energy_uj) {
            *energy_uj += step_uj;
            let length_us = snapshot.at_us - first.at_us;
            if length_us < BLOCK_US {
                return;
            }
            let load = snapshot.load.since(first.load);
            let length_ns = length_us as f64 * 1e3;
            let block = LoadBlock {
                power_mw: *energy_uj as f64 * 1e6 / length_ns,
                own_cores: load.own_ns as f64 / length_ns,
                other_cores: load.others_ns() / length_ns,
            };
            self.add_block(block);
        }
        self.open = Some((snapshot.clone(), 0));
    }

    pub(crate) fn core_power(&self) -> Option<CorePower> {
        let mean_mw = median(self.slopes.iter().map(|slope| slope.mean_mw))?;
        let scatter_mw = 1.5 * median(self.slopes.iter().map(|slope| (slope.mean_mw - mean_mw).abs()))?;
        let noise_mw = median(self.slopes.iter().map(|slope| slope.deviation_mw))?;
        Some(CorePower { mean_mw, deviation_mw: scatter_mw.hypot(noise_mw) / (self.slopes.len() as f64).sqrt() })
    }

    fn add_block(&mut self, block: LoadBlock) {
        let is_match = |earlier: &LoadBlock| {
            let contrast = (block.other_cores - earlier.other_cores).abs();
            contrast >= MIN_CONTRAST && (block.own_cores - earlier.own_cores).abs() <= MAX_MISMATCH * contrast
        };
        let Some(earlier) = self.unpaired.iter().rposition(is_match).and_then(|at| self.unpaired.remove(at)) else {
            push_bounded(&mut self.unpaired, block);
            return;
        };
        let contrast = block.other_cores - earlier.other_cores;
        let slope = CorePower {
            mean_mw: (block.power_mw - earlier.power_mw) / contrast,
            deviation_mw: BLOCK_ERROR * block.power_mw.hypot(earlier.power_mw) / contrast.abs(),
        };
        push_bounded(&mut self.slopes, slope);
    }
}

fn push_bounded<T>(queue: &mut VecDeque<T>, item: T) {
    if queue.len() == MAX_KEPT {
        queue.pop_front();
    }
    queue.push_back(item);
}

fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    Some((values.get(values.len() / 2)? + values[(values.len() - 1) / 2]) / 2.0)
}
