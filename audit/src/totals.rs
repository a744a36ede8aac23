//! The energy that a log bills, added up for a range of dates.

use std::collections::BTreeMap;
use std::str::FromStr;

use jiff::Timestamp;
use joulemux_scheduler::{Charge, Method};
use serde::Serialize;

const DAY_US: u64 = 86_400 * super::SECOND_US;
const UJ_PER_KWH: f64 = 3.6e12;
pub(super) const JOBS: &str = "jobs";
pub(super) const WASTED: &str = "wasted";

/// What to add up, and how to group it.
#[derive(Clone, Debug, Default)]
pub struct Query {
    /// Only entries that finished at this time or later, in µs since 1970.
    pub first_us: Option<u64>,
    /// Only those that finished at this time or earlier.
    pub last_us: Option<u64>,
    /// Totals are always by method too, so that an estimate is never added to a measurement.
    pub by: Vec<Dimension>,
    /// Grams of CO2e per kWh.
    pub grid_intensity: Option<f64>,
}

/// Something to group totals by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "they are the fields of a `Total`")]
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
        Ok(match name {
            "fabric" => Self::Fabric,
            "operation" | "op" => Self::Operation,
            "model" => Self::Model,
            "caller" => Self::Caller,
            "method" => Self::Method,
            _ => return Err("use fabric, operation, model, caller or method"),
        })
    }
}

/// A time in RFC 3339, or the start of a day in UTC, in µs since 1970.
pub fn parse_first_moment(text: &str) -> Result<u64, &'static str> {
    parse_moments(text).map(|(first_us, _)| first_us)
}

/// The last µs before a time in RFC 3339, or the last of a day in UTC.
pub fn parse_last_moment(text: &str) -> Result<u64, &'static str> {
    parse_moments(text).map(|(_, end_us)| end_us.saturating_sub(1))
}

fn parse_moments(text: &str) -> Result<(u64, u64), &'static str> {
    let (start, length_us) = match format!("{text}T00:00:00Z").parse::<Timestamp>() {
        Ok(midnight) => (Ok(midnight), DAY_US),
        Err(_) => (text.parse(), 0),
    };
    let start_us = start.ok().and_then(|start| u64::try_from(start.as_microsecond()).ok());
    let start_us = start_us.ok_or("use a date such as 2026-01-31, or a time such as 2026-01-31T12:00:00Z")?;
    Ok((start_us, start_us + length_us))
}

/// What a part of some entry's energy is filed under.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(super) struct Heading {
    /// `jobs`; `wasted` for attempts that gave no result; or `overhead` for what a node spent on
    /// calibrating, cross-checking and measuring.
    pub(super) account: &'static str,
    pub(super) fabric: Option<String>,
    pub(super) operation: Option<String>,
    pub(super) model: Option<String>,
    pub(super) caller: Option<String>,
    pub(super) method: Method,
}

/// The energy under one heading. It serializes as a flat object, with `null` for what it is not grouped by.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Total {
    #[serde(flatten)]
    heading: Heading,
    #[serde(flatten)]
    amount: Amount,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub(super) struct Amount {
    /// An entry whose parts fall under several headings counts under each.
    entries: u64,
    above_idle_uj: u64,
    /// Added whole, because entries that share a counter, a calibration or a rating err together.
    uncertainty_uj: u64,
    total_uj: u64,
    /// From `total_uj`.
    co2e_g: Option<f64>,
    #[serde(skip)]
    last_entry: Option<u64>,
}

impl Amount {
    fn add(&mut self, entry: u64, charge: Charge) {
        self.entries += u64::from(self.last_entry.replace(entry) != Some(entry));
        self.above_idle_uj = self.above_idle_uj.saturating_add(charge.above_idle_uj);
        self.uncertainty_uj = self.uncertainty_uj.saturating_add(charge.uncertainty_uj);
        self.total_uj = self.total_uj.saturating_add(charge.total_uj);
    }
}

/// An account's energy in two sums, which are never added to each other.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Sums {
    /// `measured`, `apportioned` and `calibrated`.
    from_counters: Amount,
    estimated: Amount,
}

pub(super) struct Totals {
    query: Query,
    amounts: BTreeMap<Heading, Amount>,
    /// Of the jobs, and of what was wasted.
    sums: [Sums; 2],
}

impl Totals {
    pub(super) fn new(query: Query) -> Self {
        Self { query, amounts: BTreeMap::new(), sums: Default::default() }
    }

    pub(super) fn covers(&self, finished_us: u64) -> bool {
        (self.query.first_us.unwrap_or(0)..=self.query.last_us.unwrap_or(u64::MAX)).contains(&finished_us)
    }

    pub(super) fn add(&mut self, entry: u64, finished_us: u64, heading: Heading, charge: Charge) {
        if !self.covers(finished_us) {
            return;
        }
        if let Some(index) = [JOBS, WASTED].iter().position(|&account| account == heading.account) {
            let Sums { from_counters, estimated } = &mut self.sums[index];
            (if heading.method == Method::Estimated { estimated } else { from_counters }).add(entry, charge);
        }
        let by = |dimension, label: Option<String>| label.filter(|_| self.query.by.contains(&dimension));
        let heading = Heading {
            fabric: by(Dimension::Fabric, heading.fabric),
            operation: by(Dimension::Operation, heading.operation),
            model: by(Dimension::Model, heading.model),
            caller: by(Dimension::Caller, heading.caller),
            ..heading
        };
        self.amounts.entry(heading).or_default().add(entry, charge);
    }

    pub(super) fn finish(self) -> (Vec<Total>, [Sums; 2]) {
        let with_carbon = |amount: Amount| {
            let co2e_g = self.query.grid_intensity.map(|g_per_kwh| amount.total_uj as f64 / UJ_PER_KWH * g_per_kwh);
            Amount { co2e_g, ..amount }
        };
        let totals = self.amounts.into_iter().map(|(heading, amount)| Total { heading, amount: with_carbon(amount) });
        let sums = self.sums.map(|Sums { from_counters, estimated }| Sums {
            from_counters: with_carbon(from_counters),
            estimated: with_carbon(estimated),
        });
        (totals.collect(), sums)
    }
}
