//! A plain window on the timeline.

use std::sync::Arc;

use crate::gauge::Gauge;
use crate::{Hold, MeterError, Readings, now_us};

/// All the energy that a domain drew in a window, idle power and other processes included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reading {
    /// The energy. Never 0.
    pub energy_uj: u64,
    /// The time that `energy_uj` covers.
    pub duration_ns: u64,
    /// Half the width of a 90% interval.
    pub uncertainty_uj: u64,
    /// CPU time that other processes used meanwhile.
    pub other_load_cpu_ns: u64,
}

/// A measurement in progress.
pub struct Window {
    pub(crate) gauge: Arc<Gauge>,
    pub(crate) start_us: u64,
    pub(crate) _hold: Hold,
}

impl Window {
    /// Ends the window at the counter's next tick.
    pub fn finish(self) -> Result<Reading, MeterError> {
        let end_us = now_us();
        let window = self.gauge.books_past(end_us)?.timeline.bracket(self.start_us, end_us)?;
        let readings = Readings::between(&self.gauge.spec.channels, &window.first, &window.last);
        let energy_uj: u64 = readings.iter().map(|readings| readings.energy_uj).sum();
        Ok(Reading {
            energy_uj,
            duration_ns: (window.last.at_us - window.first.at_us) * 1_000,
            uncertainty_uj: energy_uj * self.gauge.spec.accuracy_percent / 100,
            other_load_cpu_ns: window.last.load.since(window.first.load).others_ns() as u64,
        })
    }
}
