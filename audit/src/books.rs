//! Holds what is billed against what the meters saw, in each period between two statements.
//!
//! A charge may span several periods, and nothing says how its energy lay among them. So the books balance if
//! there is any way to cover each charge from the periods that it spans. Taking the periods in order, and in each
//! the charges that end first, finds a way whenever there is one.

use std::collections::BTreeMap;

use joulemux_meter::{Attribution, CounterValue, MeterStatement, Share};
use joulemux_scheduler::Charge;
use rusqlite::{Result, params};
use serde::Serialize;

use super::claim::{Meter, parse};
use super::finding::{FindingKind::Unbalanced, Findings};
use super::scratch::{Scratch, stored};
use super::{moment, power, require, scale, sum};

/// One domain's books, over the whole log. The figures include idle power.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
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

struct Period {
    end_us: u64,
    entry: u64,
    energy_uj: u64,
    /// The most that the domain can have drawn while its counter did not work.
    unknown_uj: u64,
}

impl Scratch {
    pub(super) fn add_statement(&self, entry: u64, Meter { statement, .. }: &Meter, predicate: &str) -> Result<()> {
        let row = params![statement.domain, stored(statement.since_us), stored(statement.at_us), entry, predicate];
        self.execute("INSERT INTO statements VALUES (?, ?, ?, ?, ?)", row).map(drop)
    }

    pub(super) fn add_share(&self, entry: u64, domain: &str, share: &Share) -> Result<()> {
        let (window, is_measured) = (&share.window, share.method == Attribution::Measured);
        let [start_us, end_us, total_uj, window_uj] =
            [window.start_us, window.end_us, share.total_uj, window.energy_uj].map(stored);
        let row = params![domain, start_us, end_us, entry, total_uj, window_uj, is_measured];
        self.execute("INSERT INTO charges VALUES (?, ?, ?, ?, ?, 0, ?, ?)", row).map(drop)
    }

    pub(super) fn add_calibrated(&self, entry: u64, domain: &str, span_us: (u64, u64), charge: Charge) -> Result<()> {
        let row = params![domain, span_us.0, span_us.1, entry, charge.total_uj, charge.uncertainty_uj];
        self.execute("INSERT INTO charges VALUES (?, ?, ?, ?, ?, ?, NULL, 0)", row).map(drop)
    }
}

pub(super) fn balance(scratch: &Scratch, findings: &mut Findings) -> Result<Vec<Balance>> {
    let mut balances = BTreeMap::new();
    make_periods(scratch, &mut balances, findings)?;
    scratch.0.execute_batch(
        "CREATE INDEX periods_in_order ON periods (domain, end_us);
         CREATE INDEX charges_in_order ON charges (domain, start_us)",
    )?;
    for domain in scratch.0.prepare("SELECT DISTINCT domain FROM charges")?.query_map([], |row| row.get(0))? {
        balance_domain(scratch, balance_of(&mut balances, domain?), findings)?;
    }
    Ok(balances.into_values().collect())
}

fn balance_of(balances: &mut BTreeMap<String, Balance>, domain: String) -> &mut Balance {
    balances.entry(domain.clone()).or_insert_with(|| Balance { domain, ..Balance::default() })
}

/// A statement gives a process's totals so far, so a period is the difference of two.
fn make_periods(scratch: &Scratch, balances: &mut BTreeMap<String, Balance>, findings: &mut Findings) -> Result<()> {
    let mut statements =
        scratch.0.prepare("SELECT entry, predicate FROM statements ORDER BY domain, since_us, at_us, entry")?;
    let (mut rows, mut last) = (statements.query([])?, None::<Meter>);
    while let Some(row) = rows.next()? {
        let (entry, predicate): (u64, String) = row.try_into()?;
        let meter: Meter = parse(&predicate).expect("it was parsed before it was kept");
        let (statement, earlier) = (&meter.statement, last.as_ref());
        let earlier = earlier.filter(|earlier| earlier.statement.domain == statement.domain);
        let (energy_uj, uncovered_us) = match difference(earlier, &meter) {
            Ok(difference) => difference,
            Err(detail) => {
                findings.add(Unbalanced, entry, &detail);
                continue;
            }
        };
        let unknown_uj = stored(scale(meter.most_mw, uncovered_us, 1000));
        let (domain, end_us, since_us) = (&statement.domain, statement.at_us, statement.since_us);
        let row = params![domain, end_us, entry, stored(energy_uj), unknown_uj, since_us];
        scratch.execute("INSERT INTO periods VALUES (?, ?, ?, ?, ?, ?)", row)?;

        let balance = balance_of(balances, domain.clone());
        balance.periods += 1;
        balance.meter_uj = balance.meter_uj.saturating_add(energy_uj);
        balance.uncovered_us += uncovered_us;
        last = Some(meter);
    }
    Ok(())
}

/// The energy and the uncovered time since the domain's statement before.
fn difference(earlier: Option<&Meter>, meter: &Meter) -> Result<(u64, u64), String> {
    let now = &meter.statement;
    let Some(Meter { statement: before, .. }) = earlier else { return Ok((now.energy_uj, now.uncovered_us)) };
    if before.since_us != now.since_us {
        require!(
            before.at_us <= now.since_us,
            "two processes state {} from {}, so its energy counts twice, or the clock was set back",
            now.domain,
            moment(now.since_us)
        );
        return Ok((now.energy_uj, now.uncovered_us));
    }
    let growth = |name: &str, before: u64, now: u64| {
        now.checked_sub(before).ok_or_else(|| format!("its {name} is {now}, but had already reached {before}"))
    };
    let energy_uj = growth("energy_uj", before.energy_uj, now.energy_uj)?;
    let uncovered_us = growth("uncovered_us", before.uncovered_us, now.uncovered_us)?;
    power::check_meter(meter, energy_uj, growth("covered_us", before.covered_us, now.covered_us)?)?;
    if uncovered_us == 0 && now.at_us > before.at_us {
        let moved_uj = position_uj(now).zip(position_uj(before)).and_then(|(now, before)| now.checked_sub(before));
        require!(moved_uj == Some(energy_uj.into()), "its energy_uj grew by {energy_uj}, but its raw counters did not");
    }
    require!(now.at_us > before.at_us || energy_uj == 0, "its energy_uj grew while no time passed");
    Ok((energy_uj, uncovered_us))
}

/// Where the channels would stand together if they never wrapped.
fn position_uj(statement: &MeterStatement) -> Option<u128> {
    let number = |text: &str| text.parse::<u64>().ok().map(u128::from);
    statement.counters.iter().try_fold(0, |sum: u128, CounterValue { value, range_uj, wraps, .. }| {
        let wrapped_uj = number(range_uj.as_deref().unwrap_or("0"))? * u128::from(*wraps);
        sum.checked_add(wrapped_uj + number(value.as_deref()?)?)
    })
}

/// Energy that has yet to be covered, by the end of the last period that can cover it.
#[derive(Default)]
struct Debts(BTreeMap<u64, u64>);

impl Debts {
    fn add(&mut self, due_us: u64, energy_uj: u64) {
        let debt_uj = self.0.entry(due_us).or_default();
        *debt_uj = debt_uj.saturating_add(energy_uj);
    }

    /// Spends a period's energy, and returns what it was the last chance for but could not cover.
    fn pay(&mut self, end_us: u64, mut energy_uj: u64) -> u64 {
        let mut short_uj: u64 = 0;
        while let Some(mut debt) = self.0.first_entry() {
            let paid_uj = energy_uj.min(*debt.get());
            (energy_uj, *debt.get_mut()) = (energy_uj - paid_uj, debt.get() - paid_uj);
            if *debt.get() > 0 && *debt.key() > end_us {
                break;
            }
            short_uj = short_uj.saturating_add(debt.remove());
        }
        short_uj
    }
}

fn balance_domain(scratch: &Scratch, balance: &mut Balance, findings: &mut Findings) -> Result<()> {
    // A charge is due by the end of the period that it ends in, if one process's statements cover it whole.
    let mut charges = scratch.0.prepare(
        "SELECT start_us, total_uj, uncertainty_uj, window_uj IS NOT NULL,
                (SELECT iif(process_start_us <= charges.start_us, periods.end_us, NULL) FROM periods
                 WHERE domain = ?1 AND periods.end_us >= charges.end_us ORDER BY periods.end_us LIMIT 1)
         FROM charges WHERE domain = ?1 ORDER BY start_us",
    )?;
    let mut periods = scratch
        .0
        .prepare("SELECT end_us, entry, energy_uj, unknown_uj FROM periods WHERE domain = ? ORDER BY end_us")?;
    let domain = balance.domain.clone();
    let charges = charges.query_map([&domain], |row| <(u64, u64, u64, bool, Option<u64>)>::try_from(row))?;
    let mut periods = periods.query_map([&domain], |row| {
        row.try_into().map(|(end_us, entry, energy_uj, unknown_uj)| Period { end_us, entry, energy_uj, unknown_uj })
    })?;

    let (mut ledgers, mut period) = (Ledgers::default(), periods.next().transpose()?);
    for charge in charges {
        let (start_us, total_uj, uncertainty_uj, is_counted, due_us) = charge?;
        let Some(due_us) = due_us else {
            balance.unstated_uj = balance.unstated_uj.saturating_add(total_uj);
            continue;
        };
        while let Some(past) = period.take_if(|period| period.end_us <= start_us && period.end_us < due_us) {
            ledgers.close(&past, &domain, findings);
            period = periods.next().transpose()?;
        }
        ledgers.all.add(due_us, total_uj.saturating_sub(uncertainty_uj));
        if is_counted {
            ledgers.counted.add(due_us, total_uj);
            balance.counted_uj = balance.counted_uj.saturating_add(total_uj);
        } else {
            balance.calibrated_uj = balance.calibrated_uj.saturating_add(total_uj);
            balance.calibrated_uncertainty_uj = balance.calibrated_uncertainty_uj.saturating_add(uncertainty_uj);
        }
    }
    period.map(Ok).into_iter().chain(periods).try_for_each(|period| {
        ledgers.close(&period?, &domain, findings);
        Ok(())
    })
}

#[derive(Default)]
struct Ledgers {
    /// The shares of counters.
    counted: Debts,
    /// Those, and the calibrated charges less their uncertainties.
    all: Debts,
}

impl Ledgers {
    fn close(
        &mut self,
        &Period { end_us, entry, energy_uj, unknown_uj }: &Period,
        domain: &str,
        findings: &mut Findings,
    ) {
        let short_uj = (self.counted.pay(end_us, energy_uj), self.all.pay(end_us, sum([energy_uj, unknown_uj])));
        let excess = match short_uj {
            (0, 0) => return,
            (0, short_uj) => format!("{short_uj} µJ more with calibrated energy, beyond its uncertainties"),
            (short_uj, _) => format!("{short_uj} µJ more as measured or apportioned"),
        };
        let end = moment(end_us);
        let detail = format!("{domain} drew {energy_uj} µJ in the period up to {end}, but the log bills {excess}");
        findings.add(Unbalanced, entry, &detail);
    }
}
