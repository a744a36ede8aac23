//! Takes the entries of one log after another, and reports on them together.

use std::collections::{BTreeMap, HashMap};

use joulemux_receipts::{AuditError, Entry};
use joulemux_scheduler::{Charge, Method, Power, absolute_id};
use rusqlite::params;
use serde::Serialize;

use super::attempts::{Attempts, Wasted};
use super::books::{self, Balance};
use super::claim::{Calibration, Claim, EntryKind, Receipt};
use super::doubt::{Doubt, Quarantines};
use super::finding::{Finding, FindingKind, Findings};
use super::scratch::Scratch;
use super::totals::{Heading, JOBS, Query, Sums, Total, Totals};
use super::windows;
use crate::Energy;
use crate::energy::{Evidence, counter_charge, counter_method};
use crate::statistics::{CALIBRATION, CROSS_CHECK};

/// Checks the content of logs whose entries [`joulemux_receipts::Audit`] has proven.
///
/// A fault does not stop it. An entry that fails its own checks is left out of the books and the totals.
pub struct Auditor {
    scratch: Scratch,
    /// By the digest that cites each.
    calibrations: HashMap<String, Power>,
    quarantines: Quarantines,
    // The rest is for all logs.
    /// Numbers the entries.
    serial: u64,
    books: Vec<Balance>,
    in_doubt: Vec<Doubt>,
    attempts: Attempts,
    totals: Totals,
    findings: Findings,
    jobs: BTreeMap<String, u64>,
    unknown_entries: u64,
}

/// What an [`Auditor`] found. The [`Query`] limits `jobs` and the totals, and nothing else.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Report {
    /// The first 100 faults. A sound log has none.
    pub faults: Vec<Finding>,
    /// How many there are in all.
    pub fault_count: u64,
    /// Entries of types that this version does not know, whose content was not checked.
    pub unknown_entries: u64,
    /// One for each domain with a counter.
    pub books: Vec<Balance>,
    /// One for each quarantine.
    pub in_doubt: Vec<Doubt>,
    /// How many jobs ended with each status.
    pub jobs: BTreeMap<String, u64>,
    /// The energy, by the query's dimensions.
    pub totals: Vec<Total>,
    /// The sums of the totals for jobs.
    pub job_energy: Sums,
    /// In a cluster, the attempts that gave no job its result.
    pub wasted: Wasted,
    /// The sums of the totals for those.
    pub wasted_energy: Sums,
}

/// Whose energy an entry bills, and when it was drawn.
struct Account<'a> {
    entry: u64,
    node: Option<&'a str>,
    caller: Option<&'a str>,
    span_us: (u64, u64),
    job: Option<&'a Receipt>,
}

impl Account<'_> {
    fn heading(&self, overhead: Option<&str>, fabric: &str, method: Method) -> Heading {
        Heading {
            account: if overhead.is_some() { "overhead" } else { JOBS },
            fabric: Some(self.node.map_or_else(|| fabric.into(), |node| absolute_id(node, fabric))),
            operation: overhead.or(self.job.map(|job| &*job.op)).map(String::from),
            model: self.job.and_then(|job| job.model.as_ref()).map(|model| model.name.clone()),
            caller: self.caller.map(String::from),
            method,
        }
    }
}

impl Auditor {
    /// Starts at the log's first entry.
    pub fn new(query: Query) -> Result<Self, AuditError> {
        Ok(Self {
            scratch: Scratch::new().map_err(no_room)?,
            calibrations: HashMap::new(),
            quarantines: Quarantines::default(),
            serial: 0,
            books: Vec::new(),
            in_doubt: Vec::new(),
            attempts: Attempts::new().map_err(no_room)?,
            totals: Totals::new(query),
            findings: Findings::default(),
            jobs: BTreeMap::new(),
            unknown_entries: 0,
        })
    }

    /// With several logs, call this before the first entry of each.
    pub fn begin_log(&mut self, origin: &str) -> Result<(), AuditError> {
        self.close_log().map_err(no_room)?;
        self.findings.log = Some(origin.into());
        Ok(())
    }

    /// Takes the next entry. An error means that the audit cannot go on, and says nothing about the log.
    pub fn add(&mut self, entry: &Entry) -> Result<(), AuditError> {
        let Some(kind) = EntryKind::of(&entry.predicate_type) else {
            self.unknown_entries += 1;
            return Ok(());
        };
        self.serial += 1;
        let checked = Claim::parse(kind, &entry.predicate)
            .and_then(|claim| claim.check(&entry.subject_sha256).map(|_checks| claim));
        match checked {
            Ok(claim) => self.file(entry, claim).map_err(no_room)?,
            Err(failed) => self.findings.add(FindingKind::FalseClaim, entry.index, &failed.to_string()),
        }
        Ok(())
    }

    /// Balances the books, once every entry has been added.
    pub fn finish(mut self) -> Result<Report, AuditError> {
        self.close_log().map_err(no_room)?;
        let wasted = self.attempts.finish(&mut self.totals, &mut self.jobs).map_err(no_room)?;
        let (totals, [job_energy, wasted_energy]) = self.totals.finish();
        Ok(Report {
            faults: self.findings.listed,
            fault_count: self.findings.count,
            unknown_entries: self.unknown_entries,
            books: self.books,
            in_doubt: self.in_doubt,
            jobs: self.jobs,
            totals,
            job_energy,
            wasted,
            wasted_energy,
        })
    }

    /// Meters, calibrations and quarantines hold within one log.
    fn close_log(&mut self) -> rusqlite::Result<()> {
        let (scratch, log) = (std::mem::replace(&mut self.scratch, Scratch::new()?), self.findings.log.clone());
        windows::check(&scratch, &mut self.findings)?;
        let books = books::balance(&scratch, &mut self.findings)?;
        self.books.extend(books.into_iter().map(|balance| Balance { log: log.clone(), ..balance }));
        let doubts = std::mem::take(&mut self.quarantines).doubts(&scratch)?;
        self.in_doubt.extend(doubts.into_iter().map(|doubt| Doubt { log: log.clone(), ..doubt }));
        self.calibrations.clear();
        Ok(())
    }

    fn file(&mut self, entry: &Entry, claim: Claim) -> rusqlite::Result<()> {
        match claim {
            Claim::Receipt(receipt) => self.file_receipt(entry.index, &receipt)?,
            Claim::CrossCheck(check) => {
                let (node, caller) = (check.node.as_deref(), check.caller.as_deref());
                let span_us = (check.started_us, check.finished_us);
                self.bill(&Account { entry: entry.index, node, caller, span_us, job: None }, &check.energy)?;
            }
            Claim::Calibration(calibration) => self.file_calibration(entry, calibration)?,
            Claim::Meter(meter) => self.scratch.add_statement(entry.index, &meter, &entry.predicate)?,
            Claim::Admission(admission) => self.quarantines.end(&admission),
            Claim::Quarantine(quarantine) => self.quarantines.begin(entry.index, quarantine),
            Claim::Settlement(entry) => self.attempts.settle(&entry, self.totals.covers(entry.finished_us))?,
            Claim::KeyRotation => {}
        }
        Ok(())
    }

    fn file_receipt(&mut self, entry: u64, receipt: &Receipt) -> rusqlite::Result<()> {
        // A node that is apart numbers its own attempts, and the job's new owner numbers those that it sends.
        let (id, attempt, is_sent) = (&receipt.id, receipt.attempt.unwrap_or(0), receipt.sent_by.is_some());
        let row = params![id, attempt, is_sent, entry];
        if self.scratch.execute("INSERT OR IGNORE INTO jobs VALUES (?, ?, ?, ?)", row)? == 0 {
            let first = "SELECT entry FROM jobs WHERE (id, attempt, is_sent) = (?, ?, ?)";
            let first: u64 = self.scratch.0.query_one(first, &row[..3], |row| row.get(0))?;
            self.findings.add(FindingKind::DoubleBilling, entry, &format!("entry {first} is for the job {id} too"));
            return Ok(());
        }
        if receipt.attempt.is_some() {
            self.attempts.add(self.serial, receipt)?;
        } else if self.totals.covers(receipt.finished_us) {
            *self.jobs.entry(receipt.status.clone()).or_default() += 1;
        }
        self.scratch.add_result(entry, receipt)?;
        let (node, span_us) = (receipt.node.as_deref(), (receipt.started_us, receipt.finished_us));
        let account = Account { entry, node, caller: Some(&receipt.caller), span_us, job: Some(receipt) };
        receipt.energy.iter().try_for_each(|energy| self.bill(&account, energy))
    }

    fn file_calibration(&mut self, entry: &Entry, calibration: Calibration) -> rusqlite::Result<()> {
        let Calibration { fabrics: (device,), draw, trials, finished_us, node } = calibration;
        let (node, span_us) = (node.as_deref(), (finished_us, finished_us));
        let account = Account { entry: entry.index, node, caller: None, span_us, job: None };
        for share in trials.iter().map(|trial| &trial.share) {
            self.scratch.add_share(entry.index, &draw.domain, share)?;
            let heading = account.heading(Some(CALIBRATION), &device.id, counter_method(share));
            self.totals.add(self.serial, finished_us, heading, counter_charge(share, 1));
        }
        let digest = format!("sha256:{}", hex::encode(entry.digest));
        self.calibrations.insert(digest.clone(), Power { calibration: Some(digest), ..draw });
        Ok(())
    }

    fn bill(&mut self, account: &Account<'_>, energy: &Energy) -> rusqlite::Result<()> {
        let Account { entry, span_us, job, .. } = *account;
        for part in &energy.parts {
            let heading = |overhead| account.heading(overhead, &part.fabric, part.method());
            match job.map(|job| job.attempt) {
                Some(Some(_)) => self.attempts.charge(self.serial, heading(None), part.charge)?,
                Some(None) => self.totals.add(self.serial, span_us.1, heading(None), part.charge),
                None => self.totals.add(self.serial, span_us.1, heading(Some(CROSS_CHECK)), part.charge),
            }
            match &part.evidence {
                Evidence::Counter { domain, share, repeats, .. } => {
                    self.scratch.add_share(entry, domain, share)?;
                    // The job is billed one run, and the counter saw them all.
                    let other_runs = Charge {
                        above_idle_uj: share.above_idle_uj - part.charge.above_idle_uj,
                        total_uj: share.total_uj - part.charge.total_uj,
                        uncertainty_uj: share.uncertainty_uj - part.charge.uncertainty_uj,
                    };
                    if *repeats > 1 {
                        self.totals.add(self.serial, span_us.1, heading(Some("measure")), other_runs);
                    }
                }
                Evidence::Power(draw @ Power { calibration: Some(digest), .. }) => {
                    self.check_citation(entry, draw, digest);
                    self.scratch.add_calibrated(entry, &draw.domain, span_us, part.charge)?;
                }
                Evidence::Power(_) => {}
            }
        }
        Ok(())
    }

    fn check_citation(&mut self, entry: u64, draw: &Power, digest: &str) {
        let figures = |Power { active_mw, idle_mw, uncertainty_percent, domain, basis, .. }: &Power| {
            format!("{active_mw} mW ± {uncertainty_percent}% above {idle_mw} mW on {domain} by {basis:?}")
        };
        let detail = match self.calibrations.get(digest) {
            Some(logged) if logged == draw => return,
            Some(logged) => format!("it charges {}, but {digest} has {}", figures(draw), figures(logged)),
            None => format!("it cites {digest}, but no sound calibration before it has that digest"),
        };
        self.findings.add(FindingKind::FalseCitation, entry, &detail);
    }
}

fn no_room(error: rusqlite::Error) -> AuditError {
    AuditError::Scratch { cause: error.to_string() }
}
