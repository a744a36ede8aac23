//! What a meter saw in each period between two of its statements.
//!
//! A statement gives a process's totals so far, so a period is the difference of two.

use joulemux_meter::CounterValue;
use joulemux_protocol::{MeterEntry, Timestamp};
use joulemux_util::scale;
use rusqlite::{Result, Row, params};

use super::finding::{FindingKind, FindingList};
use super::temp_db::{TempDb, saturating_i64};
use crate::check::watts::PowerLimits;
use crate::untrusted::require;

pub(super) const TABLES: &str = "
    CREATE TABLE statements (domain, since_us, at_us, entry, energy_uj, covered_us, uncovered_us, position_uj,
                             signed_mw, absolute_mw)";

/// The time from one statement to the next.
pub(super) struct MeterPeriod {
    pub(super) domain: String,
    pub(super) process_start_us: u64,
    pub(super) end_us: u64,
    /// The statement that ends it.
    pub(super) entry: u64,
    pub(super) energy_uj: u64,
    /// For how long the counter did not work.
    pub(super) uncovered_us: u64,
    /// The most that the domain can have drawn in that time.
    pub(super) unknown_uj: u64,
}

/// The times of a sound statement are within the calendar. Its other figures may need all 64 bits.
pub(super) fn add_statement(db: &TempDb, entry: u64, meter: &MeterEntry) -> Result<()> {
    let statement = &meter.statement;
    let limits = PowerLimits::of_meter(meter);
    let row = params![
        statement.domain,
        saturating_i64(statement.since_us),
        saturating_i64(statement.at_us),
        entry,
        statement.energy_uj.cast_signed(),
        saturating_i64(statement.covered_us),
        saturating_i64(statement.uncovered_us),
        position_uj(&statement.counters).map(u128::to_le_bytes),
        limits.signed_mw.cast_signed(),
        limits.absolute_mw,
    ];
    db.execute("INSERT INTO statements VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row)?;
    Ok(())
}

/// Where the channels would stand together if they never wrapped.
fn position_uj(counters: &[CounterValue]) -> Option<u128> {
    let mut sum_uj: u128 = 0;
    for counter in counters {
        let value_uj: u64 = counter.value.as_deref()?.parse().ok()?;
        let range_uj: u64 = counter.range_uj.as_deref().unwrap_or("0").parse().ok()?;
        sum_uj = sum_uj.checked_add(u128::from(range_uj) * u128::from(counter.wraps) + u128::from(value_uj))?;
    }
    Some(sum_uj)
}

/// Visits each domain's periods in order. A statement that contradicts the one before it is reported, and left out.
pub(super) fn for_each(
    db: &TempDb,
    findings: &mut FindingList,
    mut visit: impl FnMut(MeterPeriod) -> Result<()>,
) -> Result<()> {
    let mut statements = db.prepare("SELECT * FROM statements ORDER BY domain, since_us, at_us, entry")?;
    let mut last: Option<StatedTotals> = None;
    for totals in statements.query_map([], StatedTotals::from_row)? {
        let totals = totals?;
        match totals.period_since(last.as_ref().filter(|last| last.domain == totals.domain)) {
            Ok(period) => {
                visit(period)?;
                last = Some(totals);
            }
            Err(detail) => findings.add(FindingKind::Unbalanced, totals.entry, &detail),
        }
    }
    Ok(())
}

/// A row of `statements`.
struct StatedTotals {
    domain: String,
    since_us: u64,
    at_us: u64,
    entry: u64,
    energy_uj: u64,
    covered_us: u64,
    uncovered_us: u64,
    position_uj: Option<u128>,
    signed_mw: u64,
    absolute_mw: u64,
}

impl StatedTotals {
    fn from_row(row: &Row<'_>) -> Result<Self> {
        Ok(Self {
            domain: row.get("domain")?,
            since_us: row.get("since_us")?,
            at_us: row.get("at_us")?,
            entry: row.get("entry")?,
            energy_uj: i64::cast_unsigned(row.get("energy_uj")?),
            covered_us: row.get("covered_us")?,
            uncovered_us: row.get("uncovered_us")?,
            position_uj: row.get::<_, Option<_>>("position_uj")?.map(u128::from_le_bytes),
            signed_mw: i64::cast_unsigned(row.get("signed_mw")?),
            absolute_mw: row.get("absolute_mw")?,
        })
    }

    /// `earlier` is the domain's statement before this one.
    fn period_since(&self, earlier: Option<&Self>) -> Result<MeterPeriod, String> {
        let Some(earlier) = earlier else { return Ok(self.period(self.energy_uj, self.uncovered_us)) };
        if earlier.since_us != self.since_us {
            require!(
                earlier.at_us <= self.since_us,
                "two processes state {} from {}, so its energy counts twice, or the clock was set back",
                self.domain,
                Timestamp::from_us(self.since_us)
            );
            return Ok(self.period(self.energy_uj, self.uncovered_us));
        }

        let energy_uj = growth("energy_uj", earlier.energy_uj, self.energy_uj)?;
        let uncovered_us = growth("uncovered_us", earlier.uncovered_us, self.uncovered_us)?;
        let covered_us = growth("covered_us", earlier.covered_us, self.covered_us)?;
        let limits = PowerLimits { domain: &self.domain, signed_mw: self.signed_mw, absolute_mw: self.absolute_mw };
        limits.check_reading(energy_uj, covered_us)?;
        let has_time_passed = self.at_us > earlier.at_us;
        if has_time_passed && uncovered_us == 0 {
            let moved_uj = self.position_uj.zip(earlier.position_uj).and_then(|(now, then)| now.checked_sub(then));
            require!(
                moved_uj == Some(energy_uj.into()),
                "its energy_uj grew by {energy_uj}, but its raw counters did not"
            );
        }
        require!(has_time_passed || energy_uj == 0, "its energy_uj grew while no time passed");
        Ok(self.period(energy_uj, uncovered_us))
    }

    fn period(&self, energy_uj: u64, uncovered_us: u64) -> MeterPeriod {
        MeterPeriod {
            domain: self.domain.clone(),
            process_start_us: self.since_us,
            end_us: self.at_us,
            entry: self.entry,
            energy_uj,
            uncovered_us,
            unknown_uj: scale(self.signed_mw, uncovered_us, 1000),
        }
    }
}

fn growth(name: &str, before: u64, now: u64) -> Result<u64, String> {
    now.checked_sub(before).ok_or_else(|| format!("its {name} is {now}, but had already reached {before}"))
}
