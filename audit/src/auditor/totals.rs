//! The jobs and the energy that logs bill, added up for a range of dates.

use std::collections::BTreeMap;
use std::str::FromStr;

use joulemux_protocol::{JobOutcome, Timestamp};
use joulemux_scheduler::{Charge, Method};
use serde::Serialize;

const DAY_US: u64 = 86_400_000_000;
const UJ_PER_KWH: f64 = 3.6e12;

/// What to add up, and how to group it.
#[derive(Clone, Debug, Default)]
pub struct TotalsQuery {
    /// Only entries that finished at this time or later.
    pub first: Option<Timestamp>,
    /// Only those that finished at this time or earlier.
    pub last: Option<Timestamp>,
    /// Totals are always by method too, so that an estimate is never added to a measurement.
    pub by: Vec<Dimension>,
    /// Grams of CO2e per kWh.
    pub grid_intensity: Option<f64>,
}

/// Something to group totals by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "they are the fields of a `GroupKey`")]
pub enum Dimension {
    Fabric,
    Operation,
    Model,
    Caller,
    Method,
}

impl FromStr for Dimension {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "fabric" => Ok(Self::Fabric),
            "operation" | "op" => Ok(Self::Operation),
            "model" => Ok(Self::Model),
            "caller" => Ok(Self::Caller),
            "method" => Ok(Self::Method),
            _ => Err("use fabric, operation, model, caller or method"),
        }
    }
}

/// A time in RFC 3339, or the start of a day in UTC.
pub fn parse_range_start(text: &str) -> Result<Timestamp, &'static str> {
    parse_day_us(text).or_else(|_| parse_time_us(text)).map(Timestamp::from_us)
}

/// The last µs before a time in RFC 3339, or the last of a day in UTC.
pub fn parse_range_end(text: &str) -> Result<Timestamp, &'static str> {
    let end_us = match parse_day_us(text) {
        Ok(midnight_us) => midnight_us + DAY_US,
        Err(_) => parse_time_us(text)?,
    };
    Ok(Timestamp::from_us(end_us.saturating_sub(1)))
}

fn parse_day_us(text: &str) -> Result<u64, &'static str> {
    parse_time_us(&format!("{text}T00:00:00Z"))
}

fn parse_time_us(text: &str) -> Result<u64, &'static str> {
    let time = text.parse::<jiff::Timestamp>().ok();
    let time_us = time.and_then(|time| u64::try_from(time.as_microsecond()).ok());
    time_us.ok_or("use a date such as 2026-01-31, or a time such as 2026-01-31T12:00:00Z")
}

/// What energy was spent on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum EnergyCategory {
    /// The work that callers asked for.
    Jobs,
    /// Calibrating, cross-checking and measuring.
    Overhead,
    /// In a cluster, the attempts that gave no job its result.
    Wasted,
}

/// What the parts of one total have in common. A field that the totals are not grouped by is `None`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct GroupKey {
    /// What the energy was spent on.
    #[serde(rename = "account")]
    pub category: EnergyCategory,
    /// The fabric's id, with its node's name in a cluster.
    pub fabric: Option<String>,
    /// A job's `op`, or the kind of overhead.
    pub operation: Option<String>,
    /// A generation's model.
    pub model: Option<String>,
    /// Who asked.
    pub caller: Option<String>,
    /// Where the figures come from.
    pub method: Method,
}

/// The energy of one group. It serializes as a flat object.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Total {
    /// Which group.
    #[serde(flatten)]
    pub key: GroupKey,
    /// Its energy.
    #[serde(flatten)]
    pub sum: EnergySum,
}

/// The energy of some parts of some entries.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct EnergySum {
    /// An entry whose parts fall in several groups counts in each.
    pub entries: u64,
    /// What the work added to the machine's draw.
    pub above_idle_uj: u64,
    /// Added whole, because entries that share a counter, a calibration or a rating err together.
    pub uncertainty_uj: u64,
    /// With the work's share of idle power.
    pub total_uj: u64,
    /// From `total_uj`, if the query has a grid intensity.
    pub co2e_g: Option<f64>,
    #[serde(skip)]
    last_serial: Option<u64>,
}

impl EnergySum {
    /// The parts of one entry arrive together.
    fn add(&mut self, serial: u64, charge: Charge) {
        if self.last_serial != Some(serial) {
            self.last_serial = Some(serial);
            self.entries += 1;
        }
        self.above_idle_uj = self.above_idle_uj.saturating_add(charge.above_idle_uj);
        self.uncertainty_uj = self.uncertainty_uj.saturating_add(charge.uncertainty_uj);
        self.total_uj = self.total_uj.saturating_add(charge.total_uj);
    }

    fn with_carbon(self, grid_intensity: Option<f64>) -> Self {
        let co2e_g = grid_intensity.map(|g_per_kwh| self.total_uj as f64 / UJ_PER_KWH * g_per_kwh);
        Self { co2e_g, ..self }
    }
}

/// A category's energy in two sums, which are never added to each other.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct EnergyBySource {
    /// `measured`, `apportioned` and `calibrated`.
    pub from_counters: EnergySum,
    /// From rated watts.
    pub estimated: EnergySum,
}

impl EnergyBySource {
    fn add(&mut self, serial: u64, method: Method, charge: Charge) {
        match method {
            Method::Estimated => self.estimated.add(serial, charge),
            _ => self.from_counters.add(serial, charge),
        }
    }

    fn with_carbon(self, grid_intensity: Option<f64>) -> Self {
        Self {
            from_counters: self.from_counters.with_carbon(grid_intensity),
            estimated: self.estimated.with_carbon(grid_intensity),
        }
    }
}

/// What lies in the query's range of dates.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct AuditTotals {
    /// How many jobs ended with each status.
    pub jobs: BTreeMap<JobOutcome, u64>,
    /// The energy, by the query's dimensions.
    #[serde(rename = "totals")]
    pub groups: Vec<Total>,
    /// The sums of the groups for jobs.
    pub job_energy: EnergyBySource,
    /// The sums of those for wasted attempts.
    pub wasted_energy: EnergyBySource,
}

#[derive(Default)]
pub(super) struct TotalsBuilder {
    query: TotalsQuery,
    jobs: BTreeMap<JobOutcome, u64>,
    groups: BTreeMap<GroupKey, EnergySum>,
    job_energy: EnergyBySource,
    wasted_energy: EnergyBySource,
}

impl TotalsBuilder {
    pub(super) fn new(query: TotalsQuery) -> Self {
        Self { query, ..Self::default() }
    }

    pub(super) fn is_in_range(&self, finished: Timestamp) -> bool {
        self.query.first.is_none_or(|first| first <= finished) && self.query.last.is_none_or(|last| finished <= last)
    }

    pub(super) fn add_job(&mut self, finished: Timestamp, status: JobOutcome) {
        if self.is_in_range(finished) {
            *self.jobs.entry(status).or_default() += 1;
        }
    }

    /// `serial` tells the entry from those of every log.
    pub(super) fn add_charge(&mut self, serial: u64, finished: Timestamp, key: GroupKey, charge: Charge) {
        if !self.is_in_range(finished) {
            return;
        }
        match key.category {
            EnergyCategory::Jobs => self.job_energy.add(serial, key.method, charge),
            EnergyCategory::Wasted => self.wasted_energy.add(serial, key.method, charge),
            EnergyCategory::Overhead => {}
        }
        let by = &self.query.by;
        let key = GroupKey {
            fabric: key.fabric.filter(|_| by.contains(&Dimension::Fabric)),
            operation: key.operation.filter(|_| by.contains(&Dimension::Operation)),
            model: key.model.filter(|_| by.contains(&Dimension::Model)),
            caller: key.caller.filter(|_| by.contains(&Dimension::Caller)),
            ..key
        };
        self.groups.entry(key).or_default().add(serial, charge);
    }

    pub(super) fn finish(self) -> AuditTotals {
        let grid_intensity = self.query.grid_intensity;
        let groups = self.groups.into_iter().map(|(key, sum)| Total { key, sum: sum.with_carbon(grid_intensity) });
        AuditTotals {
            jobs: self.jobs,
            groups: groups.collect(),
            job_energy: self.job_energy.with_carbon(grid_intensity),
            wasted_energy: self.wasted_energy.with_carbon(grid_intensity),
        }
    }
}
