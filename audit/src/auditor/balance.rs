//! Holds what is billed against what the meters saw, in each period between two statements.
//!
//! A charge may span several periods, and nothing says how its energy lay among them. So a domain balances if
//! there is any way to cover each charge from the periods that it spans. Taking the periods in order, and in each
//! the charges that end first, finds a way whenever there is one.

use std::collections::BTreeMap;

use joulemux_protocol::Timestamp;
use rusqlite::{Result, Row, params};
use serde::Serialize;

use super::finding::{FindingKind, FindingList};
use super::periods;
use super::temp_db::{TempDb, saturating_i64};

pub(super) const TABLES: &str = "CREATE TABLE periods (domain, end_us, entry, energy_uj, unknown_uj, process_start_us)";

/// A charge is due by the end of the period that it ends in, if one process's statements cover it whole.
const CHARGES_IN_ORDER: &str = "
    SELECT start_us, total_uj, uncertainty_uj, window_uj IS NOT NULL,
           (SELECT iif(process_start_us <= charges.start_us, periods.end_us, NULL) FROM periods
            WHERE domain = ?1 AND periods.end_us >= charges.end_us ORDER BY periods.end_us LIMIT 1)
    FROM charges WHERE domain = ?1 ORDER BY start_us";
const PERIODS_IN_ORDER: &str =
    "SELECT end_us, entry, energy_uj, unknown_uj FROM periods WHERE domain = ? ORDER BY end_us";

/// What one domain's meter saw and what is billed against it, over the whole log. The figures include idle power.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Balance {
    /// The log that it is about, if several were audited.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub log: Option<String>,
    /// The meter's domain.
    pub domain: String,
    /// How many periods the statements give.
    pub periods: u64,
    /// What the meter saw in them.
    pub meter_uj: u64,
    /// For how long in them the counter did not work.
    pub uncovered_us: u64,
    /// What is billed in them as `measured` or `apportioned`.
    pub counted_uj: u64,
    /// What is billed in them as `calibrated`.
    pub calibrated_uj: u64,
    /// The stated uncertainty of that.
    pub calibrated_uncertainty_uj: u64,
    /// What is billed for times that no statement covers, as before a crash. It could not be balanced.
    pub unstated_uj: u64,
}

/// Returns the balance of each domain that has a statement or a charge.
pub(super) fn check(db: &TempDb, findings: &mut FindingList) -> Result<Vec<Balance>> {
    let mut balances = BTreeMap::new();
    periods::for_each(db, findings, |period| {
        let row = params![
            period.domain,
            period.end_us,
            period.entry,
            saturating_i64(period.energy_uj),
            saturating_i64(period.unknown_uj),
            period.process_start_us,
        ];
        db.execute("INSERT INTO periods VALUES (?, ?, ?, ?, ?, ?)", row)?;
        let balance = balance_of(&mut balances, period.domain);
        balance.periods += 1;
        balance.meter_uj = balance.meter_uj.saturating_add(period.energy_uj);
        balance.uncovered_us += period.uncovered_us;
        Ok(())
    })?;
    db.execute("CREATE INDEX periods_in_order ON periods (domain, end_us)", [])?;
    db.execute("CREATE INDEX charges_in_order ON charges (domain, start_us)", [])?;
    for domain in db.prepare("SELECT DISTINCT domain FROM charges")?.query_map([], |row| row.get(0))? {
        check_domain(db, balance_of(&mut balances, domain?), findings)?;
    }
    Ok(balances.into_values().collect())
}

fn balance_of(balances: &mut BTreeMap<String, Balance>, domain: String) -> &mut Balance {
    balances.entry(domain.clone()).or_insert_with(|| Balance { domain, ..Balance::default() })
}

fn check_domain(db: &TempDb, balance: &mut Balance, findings: &mut FindingList) -> Result<()> {
    let domain = balance.domain.clone();
    let mut charges = db.prepare(CHARGES_IN_ORDER)?;
    let mut periods = db.prepare(PERIODS_IN_ORDER)?;
    let mut periods = periods.query_map([&domain], PeriodRow::read)?;
    let mut open_period = periods.next().transpose()?;
    let mut pending = PendingCharges::default();

    for charge in charges.query_map([&domain], ChargeRow::read)? {
        let ChargeRow { start_us, total_uj, uncertainty_uj, is_counted, due_us } = charge?;
        let Some(due_us) = due_us else {
            balance.unstated_uj = balance.unstated_uj.saturating_add(total_uj);
            continue;
        };
        while let Some(past) = open_period.take_if(|period| period.end_us <= start_us && period.end_us < due_us) {
            pending.close_period(&past, &domain, findings);
            open_period = periods.next().transpose()?;
        }
        pending.all.add(due_us, total_uj.saturating_sub(uncertainty_uj));
        if is_counted {
            pending.counted.add(due_us, total_uj);
            balance.counted_uj = balance.counted_uj.saturating_add(total_uj);
        } else {
            balance.calibrated_uj = balance.calibrated_uj.saturating_add(total_uj);
            balance.calibrated_uncertainty_uj = balance.calibrated_uncertainty_uj.saturating_add(uncertainty_uj);
        }
    }
    while let Some(period) = open_period {
        pending.close_period(&period, &domain, findings);
        open_period = periods.next().transpose()?;
    }
    Ok(())
}

struct ChargeRow {
    start_us: u64,
    total_uj: u64,
    uncertainty_uj: u64,
    /// Whether it is a share of the counter, and not a calibrated charge.
    is_counted: bool,
    due_us: Option<u64>,
}

impl ChargeRow {
    fn read(row: &Row<'_>) -> Result<Self> {
        let (start_us, total_uj, uncertainty_uj, is_counted, due_us) = row.try_into()?;
        Ok(Self { start_us, total_uj, uncertainty_uj, is_counted, due_us })
    }
}

struct PeriodRow {
    end_us: u64,
    entry: u64,
    energy_uj: u64,
    unknown_uj: u64,
}

impl PeriodRow {
    fn read(row: &Row<'_>) -> Result<Self> {
        let (end_us, entry, energy_uj, unknown_uj) = row.try_into()?;
        Ok(Self { end_us, entry, energy_uj, unknown_uj })
    }
}

/// The charges that the periods so far have not covered.
#[derive(Default)]
struct PendingCharges {
    /// The shares of counters.
    counted: EnergyByDeadline,
    /// Those, and the calibrated charges less their uncertainties.
    all: EnergyByDeadline,
}

impl PendingCharges {
    fn close_period(&mut self, period: &PeriodRow, domain: &str, findings: &mut FindingList) {
        let PeriodRow { end_us, entry, energy_uj, unknown_uj } = *period;
        let counted_excess_uj = self.counted.cover(end_us, energy_uj);
        let all_excess_uj = self.all.cover(end_us, energy_uj.saturating_add(unknown_uj));
        let excess = if counted_excess_uj > 0 {
            format!("{counted_excess_uj} µJ more as measured or apportioned")
        } else if all_excess_uj > 0 {
            format!("{all_excess_uj} µJ more with calibrated energy, beyond its uncertainties")
        } else {
            return;
        };
        let end = Timestamp::from_us(end_us);
        let detail = format!("{domain} drew {energy_uj} µJ in the period up to {end}, but the log bills {excess}");
        findings.add(FindingKind::Unbalanced, entry, &detail);
    }
}

/// Energy that has yet to be covered, by the end of the last period that can cover it.
#[derive(Default)]
struct EnergyByDeadline(BTreeMap<u64, u64>);

impl EnergyByDeadline {
    fn add(&mut self, due_us: u64, energy_uj: u64) {
        let pending_uj = self.0.entry(due_us).or_default();
        *pending_uj = pending_uj.saturating_add(energy_uj);
    }

    /// Spends a period's energy, earliest deadline first. Returns what was due in it, but could not be covered.
    fn cover(&mut self, end_us: u64, mut available_uj: u64) -> u64 {
        let mut excess_uj: u64 = 0;
        while let Some(mut pending) = self.0.first_entry() {
            let covered_uj = available_uj.min(*pending.get());
            available_uj -= covered_uj;
            *pending.get_mut() -= covered_uj;
            if *pending.get() > 0 && *pending.key() > end_us {
                break;
            }
            excess_uj = excess_uj.saturating_add(pending.remove());
        }
        excess_uj
    }
}
