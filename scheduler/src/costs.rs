//! What calibration learned about one fabric, and the time it implies for any size of work.

use std::collections::BTreeMap;
use std::ops::Add;

use serde::{Deserialize, Serialize};

use crate::Draw;

/// Something that a fabric spends time on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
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

/// An operation and its size, in the unit that the operation was calibrated in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

/// One calibrated size of one operation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Point {
    /// The time of one run.
    pub time: Time,
    /// The power that a counter saw while it was repeated, if one has yet.
    pub draw: Option<Draw>,
}

/// One fabric's calibrated points, by operation and size.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Costs(BTreeMap<Operation, BTreeMap<u64, Point>>);

impl Costs {
    /// Adds or replaces a point.
    pub fn insert(&mut self, work: Work, point: Point) {
        self.0.entry(work.operation).or_default().insert(work.size, point);
    }

    /// Every point, each operation's in order of size.
    pub fn points(&self) -> impl Iterator<Item = (Work, &Point)> {
        self.0
            .iter()
            .flat_map(|(&operation, points)| points.iter().map(move |(&size, point)| (Work { operation, size }, point)))
    }

    /// Whether the operation has been calibrated.
    pub fn covers(&self, operation: Operation) -> bool {
        self.0.contains_key(&operation)
    }

    /// The time of one run: linear between points, and at the last slope beyond them. An operation
    /// that was never calibrated has no time, and never a time of zero.
    pub fn time(&self, work: Work) -> Option<Time> {
        let points = self.0.get(&work.operation)?;
        let mut below = points.range(..=work.size).rev().map(|(&size, point)| (size, point.time));
        let above = points.range(work.size..).map(|(&size, point)| (size, point.time)).next();
        let (low, high) = match (below.next(), above) {
            (Some(low), Some(high)) => (low, high),
            (None, smallest) => return smallest.map(|(_, time)| time),
            (Some(largest), None) => (below.next().unwrap_or_default(), largest),
        };
        let along = |clock: fn(Time) -> u64| line((low.0, clock(low.1)), (high.0, clock(high.1)), work.size);
        Some(Time { busy_ns: along(|time| time.busy_ns), cpu_ns: along(|time| time.cpu_ns) })
    }

    /// The measured power of the nearest size of this operation, or else of any operation.
    pub fn draw(&self, work: Work) -> Option<&Draw> {
        let distance = |point: Work| {
            let ratio_log2 = point.size.max(1).ilog2().abs_diff(work.size.max(1).ilog2());
            (point.operation != work.operation, ratio_log2)
        };
        let measured = self.points().filter_map(|(point, Point { draw, .. })| Some((distance(point), draw.as_ref()?)));
        measured.min_by_key(|(distance, _)| *distance).map(|(_, draw)| draw)
    }
}

/// The height at `x >= low.0` of the line through two points.
fn line(mut low: (u64, u64), high: (u64, u64), x: u64) -> u64 {
    // Noise can make the last two points level or falling, which would make huge work free.
    if x > high.0 && high.1 <= low.1 {
        low = (0, 0);
    }
    let (rise, run) = (i128::from(high.1) - i128::from(low.1), i128::from(high.0 - low.0).max(1));
    let height = i128::from(low.1) + rise.saturating_mul((x - low.0).into()) / run;
    u64::try_from(height).unwrap_or(u64::MAX)
}
