//! Takes the entries of one log after another, and reports on them together.

mod attempts;
mod balance;
mod charges;
mod finding;
mod periods;
mod quarantine;
mod temp_db;
mod totals;
mod windows;

use std::collections::HashMap;
use std::mem;

use joulemux_protocol::{
    CalibrationEntry, CrossCheckEntry, Energy, EnergyEvidence, EntryHeader, EntryKind, Receipt, Timestamp,
    counter_charge, counter_method,
};
use joulemux_receipts::{AuditError, AuditedEntry};
use joulemux_scheduler::{Charge, Method, Power, absolute_id};
use rusqlite::params;
use serde::Serialize;

use self::attempts::ClusterAttempts;
pub use self::attempts::WastedAttempts;
pub use self::balance::Balance;
use self::finding::FindingList;
pub use self::finding::{Finding, FindingKind};
use self::quarantine::SuspectPeriods;
pub use self::quarantine::SuspectResults;
use self::temp_db::TempDb;
use self::totals::TotalsBuilder;
pub use self::totals::{
    AuditTotals, Dimension, EnergyBySource, EnergyCategory, EnergySum, GroupKey, Total, TotalsQuery, parse_range_end,
    parse_range_start,
};
use crate::check::{check_entry, parse_entry};
use crate::entry::LogEntry;

/// A node that is cut off numbers its own attempts, and the job's new owner numbers those that it sends.
const RECEIPTS_TABLE: &str =
    "CREATE TABLE receipts (id TEXT, attempt, is_sent, entry, PRIMARY KEY (id, attempt, is_sent)) WITHOUT ROWID";

/// What an [`Auditor`] found. The [`TotalsQuery`] limits `totals` and `wasted`, and nothing else.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct AuditReport {
    /// The first 100 faults. A sound log has none.
    pub faults: Vec<Finding>,
    /// How many there are in all.
    pub fault_count: u64,
    /// Entries of types that this version does not know, whose content was not checked.
    pub unknown_entries: u64,
    /// One for each domain with a counter.
    #[serde(rename = "books")]
    pub balances: Vec<Balance>,
    /// One for each quarantine.
    pub in_doubt: Vec<SuspectResults>,
    /// The jobs and their energy.
    #[serde(flatten)]
    pub totals: AuditTotals,
    /// In a cluster, the attempts that gave no job its result.
    pub wasted: WastedAttempts,
}

/// Checks the content of logs whose entries [`joulemux_receipts::Audit`] has proven.
///
/// A fault does not stop it. An entry that fails its own checks is left out of the balances and the totals.
pub struct Auditor {
    log: CurrentLog,
    /// Numbers the entries of all logs.
    serial: u64,
    unknown_entries: u64,
    findings: FindingList,
    balances: Vec<Balance>,
    in_doubt: Vec<SuspectResults>,
    attempts: ClusterAttempts,
    totals: TotalsBuilder,
}

/// Meters, calibrations and quarantines hold within one log.
struct CurrentLog {
    db: TempDb,
    /// By the digest that cites each.
    calibrations: HashMap<String, Power>,
    quarantines: SuspectPeriods,
}

impl CurrentLog {
    fn new() -> rusqlite::Result<Self> {
        let tables = [RECEIPTS_TABLE, charges::TABLES, periods::TABLES, balance::TABLES, quarantine::TABLES];
        Ok(Self { db: TempDb::create(&tables)?, calibrations: HashMap::new(), quarantines: SuspectPeriods::default() })
    }

    /// Says what is wrong with a power that cites the calibration `digest`.
    fn check_citation(&self, power: &Power, digest: &str) -> Result<(), String> {
        match self.calibrations.get(digest) {
            Some(logged) if logged == power => Ok(()),
            Some(logged) => Err(format!("it charges {}, but {digest} has {}", describe(power), describe(logged))),
            None => Err(format!("it cites {digest}, but no sound calibration before it has that digest")),
        }
    }
}

impl Auditor {
    /// Starts at the log's first entry.
    pub fn new(query: TotalsQuery) -> Result<Self, AuditError> {
        Ok(Self {
            log: CurrentLog::new().map_err(temp_db_error)?,
            serial: 0,
            unknown_entries: 0,
            findings: FindingList::default(),
            balances: Vec::new(),
            in_doubt: Vec::new(),
            attempts: ClusterAttempts::new().map_err(temp_db_error)?,
            totals: TotalsBuilder::new(query),
        })
    }

    /// With several logs, call this before the first entry of each.
    pub fn begin_log(&mut self, origin: &str) -> Result<(), AuditError> {
        self.finish_log().map_err(temp_db_error)?;
        self.findings.log = Some(origin.into());
        Ok(())
    }

    /// Takes the next entry. An error means that the audit cannot go on, and says nothing about the log.
    pub fn add(&mut self, proven: &AuditedEntry) -> Result<(), AuditError> {
        let Some(kind) = EntryKind::of(&proven.predicate_type) else {
            self.unknown_entries += 1;
            return Ok(());
        };
        self.serial += 1;
        let checked = parse_entry(kind, &proven.predicate).and_then(|entry| {
            check_entry(&entry, proven.subject_sha256, &mut |_, _| {})?;
            Ok(entry)
        });
        match checked {
            Ok(entry) => self.add_sound_entry(proven, &entry).map_err(temp_db_error)?,
            Err(failed) => self.findings.add(FindingKind::FalseClaim, proven.index, &failed.to_string()),
        }
        Ok(())
    }

    /// Holds the charges against the meters, once every entry has been added.
    pub fn finish(mut self) -> Result<AuditReport, AuditError> {
        self.finish_log().map_err(temp_db_error)?;
        let wasted = self.attempts.finish(&mut self.totals).map_err(temp_db_error)?;
        Ok(AuditReport {
            faults: self.findings.listed,
            fault_count: self.findings.count,
            unknown_entries: self.unknown_entries,
            balances: self.balances,
            in_doubt: self.in_doubt,
            totals: self.totals.finish(),
            wasted,
        })
    }

    fn finish_log(&mut self) -> rusqlite::Result<()> {
        let CurrentLog { db, quarantines, .. } = mem::replace(&mut self.log, CurrentLog::new()?);
        windows::check(&db, &mut self.findings)?;
        for balance in balance::check(&db, &mut self.findings)? {
            self.balances.push(Balance { log: self.findings.log.clone(), ..balance });
        }
        for results in quarantines.into_results(&db)? {
            self.in_doubt.push(SuspectResults { log: self.findings.log.clone(), ..results });
        }
        Ok(())
    }

    fn add_sound_entry(&mut self, proven: &AuditedEntry, entry: &LogEntry) -> rusqlite::Result<()> {
        let index = proven.index;
        match entry {
            LogEntry::Receipt(receipt) => self.add_receipt(index, receipt)?,
            LogEntry::CrossCheck(check) => self.add_energy(index, &BilledWork::of_cross_check(check), &check.energy)?,
            LogEntry::Calibration(calibration) => self.add_calibration(proven, calibration)?,
            LogEntry::Meter(meter) => periods::add_statement(&self.log.db, index, meter)?,
            LogEntry::Admission(admission) => self.log.quarantines.add_admission(admission),
            LogEntry::Quarantine(quarantine) => self.log.quarantines.add_quarantine(index, quarantine),
            LogEntry::Settlement(settlement) => self.attempts.add_settlement(settlement, &self.totals)?,
            LogEntry::KeyRotation(_) => {}
        }
        Ok(())
    }

    fn add_receipt(&mut self, index: u64, receipt: &Receipt) -> rusqlite::Result<()> {
        let db = &self.log.db;
        let row = params![receipt.id, receipt.attempt.unwrap_or(0), receipt.sent_by.is_some(), index];
        if db.execute("INSERT OR IGNORE INTO receipts VALUES (?, ?, ?, ?)", row)? == 0 {
            let mut find = db.prepare("SELECT entry FROM receipts WHERE (id, attempt, is_sent) = (?, ?, ?)")?;
            let first: u64 = find.query_one(&row[..3], |row| row.get(0))?;
            let detail = format!("entry {first} is for the job {} too", receipt.id);
            self.findings.add(FindingKind::DoubleBilling, index, &detail);
            return Ok(());
        }
        quarantine::add_result(db, receipt)?;

        let work = BilledWork::of_receipt(receipt);
        if work.is_attempt {
            self.attempts.add_receipt(self.serial, receipt)?;
        } else {
            self.totals.add_job(receipt.finished_at, receipt.status);
        }
        if let Some(energy) = &receipt.energy {
            self.add_energy(index, &work, energy)?;
        }
        Ok(())
    }

    fn add_calibration(&mut self, proven: &AuditedEntry, calibration: &CalibrationEntry) -> rusqlite::Result<()> {
        let CalibrationEntry { fabrics: [fabric], power, trials, .. } = calibration;
        let work = BilledWork::of_calibration(calibration);
        for trial in trials {
            charges::add_share(&self.log.db, proven.index, &power.domain, &trial.share)?;
            let key = work.key(&fabric.id, counter_method(&trial.share));
            self.totals.add_charge(self.serial, work.finished, key, counter_charge(&trial.share, 1));
        }
        let digest = format!("sha256:{}", hex::encode(proven.digest));
        self.log.calibrations.insert(digest.clone(), Power { calibration: Some(digest), ..power.clone() });
        Ok(())
    }

    fn add_energy(&mut self, index: u64, work: &BilledWork<'_>, energy: &Energy) -> rusqlite::Result<()> {
        for part in &energy.parts {
            let key = work.key(&part.fabric, part.method());
            if work.is_attempt {
                self.attempts.add_charge(self.serial, key, part.charge)?;
            } else {
                self.totals.add_charge(self.serial, work.finished, key, part.charge);
            }
            match &part.evidence {
                EnergyEvidence::Counter { domain, share, repeats, method, .. } => {
                    charges::add_share(&self.log.db, index, domain, share)?;
                    // The job is billed one run, and the counter saw them all.
                    if *repeats > 1 {
                        let key = GroupKey {
                            category: EnergyCategory::Overhead,
                            operation: Some("measure".into()),
                            ..work.key(&part.fabric, *method)
                        };
                        let other_runs = Charge {
                            above_idle_uj: share.above_idle_uj - part.charge.above_idle_uj,
                            total_uj: share.total_uj - part.charge.total_uj,
                            uncertainty_uj: share.uncertainty_uj - part.charge.uncertainty_uj,
                        };
                        self.totals.add_charge(self.serial, work.finished, key, other_runs);
                    }
                }
                EnergyEvidence::Power(power) => {
                    let Some(digest) = &power.calibration else { continue };
                    if let Err(detail) = self.log.check_citation(power, digest) {
                        self.findings.add(FindingKind::FalseCitation, index, &detail);
                    }
                    let BilledWork { started, finished, .. } = *work;
                    charges::add_calibrated(&self.log.db, index, &power.domain, started, finished, part.charge)?;
                }
            }
        }
        Ok(())
    }
}

/// What an entry bills energy for, and when that was drawn.
struct BilledWork<'a> {
    category: EnergyCategory,
    operation: String,
    node: Option<&'a str>,
    model: Option<&'a str>,
    caller: Option<&'a str>,
    started: Timestamp,
    finished: Timestamp,
    /// Whether it is one of a job's attempts in a cluster, which may yet turn out to be wasted.
    is_attempt: bool,
}

impl<'a> BilledWork<'a> {
    fn of_receipt(receipt: &'a Receipt) -> Self {
        Self {
            category: EnergyCategory::Jobs,
            operation: receipt.op.to_string(),
            node: receipt.node.as_deref(),
            model: receipt.model.as_ref().map(|model| model.name.as_str()),
            caller: Some(&receipt.caller),
            started: receipt.started_at,
            finished: receipt.finished_at,
            is_attempt: receipt.attempt.is_some(),
        }
    }

    fn of_cross_check(check: &'a CrossCheckEntry) -> Self {
        let overhead = Self::overhead(EntryKind::CrossCheck, &check.header);
        Self { caller: check.caller.as_deref(), started: check.started_at, ..overhead }
    }

    fn of_calibration(calibration: &'a CalibrationEntry) -> Self {
        Self::overhead(EntryKind::Calibration, &calibration.header)
    }

    fn overhead(kind: EntryKind, header: &'a EntryHeader) -> Self {
        Self {
            category: EnergyCategory::Overhead,
            operation: kind.name().into(),
            node: header.node.as_deref(),
            model: None,
            caller: None,
            started: header.finished_at,
            finished: header.finished_at,
            is_attempt: false,
        }
    }

    fn key(&self, fabric: &str, method: Method) -> GroupKey {
        GroupKey {
            category: self.category,
            fabric: Some(self.node.map_or_else(|| fabric.into(), |node| absolute_id(node, fabric))),
            operation: Some(self.operation.clone()),
            model: self.model.map(String::from),
            caller: self.caller.map(String::from),
            method,
        }
    }
}

fn describe(power: &Power) -> String {
    let Power { active_mw, idle_mw, uncertainty_percent, domain, basis, .. } = power;
    format!("{active_mw} mW ± {uncertainty_percent}% above {idle_mw} mW on {domain} by {basis:?}")
}

fn temp_db_error(error: rusqlite::Error) -> AuditError {
    AuditError::Scratch { cause: error.to_string() }
}
