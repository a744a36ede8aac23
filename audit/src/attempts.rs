//! Tells the attempt that gave a job's result from those whose energy was wasted.
//!
//! The attempts and the settlement may be in any of the logs, so the energy waits here until all are read.

use std::collections::BTreeMap;

use joulemux_scheduler::Charge;
use rusqlite::{Result, params};
use serde::Serialize;

use super::claim::{Receipt, Settlement};
use super::scratch::{Scratch, stored};
use super::totals::{Heading, Totals, WASTED};

const SETUP: &str = "
    CREATE TABLE attempts (serial INTEGER PRIMARY KEY, job, node, number, is_sent, status, finished_us);
    CREATE INDEX attempts_by_job ON attempts (job);
    CREATE TABLE lines (serial, heading, above_idle_uj, total_uj, uncertainty_uj);
    CREATE INDEX lines_by_attempt ON lines (serial);
    CREATE TABLE settled (job, node, number, is_sent, ending, is_in_range);
    CREATE INDEX settled_by_job ON settled (job)";

/// The result is the attempt that a settlement names. Without one, it is the first to succeed, or else the last.
const RESULTS: &str = "
    SELECT serial, status, finished_us, serial IS (
        SELECT serial FROM attempts AS rival WHERE job = own.job AND (
            NOT EXISTS (SELECT 1 FROM settled WHERE job = rival.job)
            OR (node, number, is_sent) = (SELECT node, number, is_sent FROM settled
                                          WHERE job = rival.job AND ending = 'chosen' ORDER BY number, node LIMIT 1))
        ORDER BY status <> 'succeeded', iif(status = 'succeeded', number, -number), serial LIMIT 1)
    FROM attempts AS own ORDER BY serial";

const UNRECEIPTED: &str = "
    SELECT count(*) FROM (SELECT job, node, number, is_sent FROM settled WHERE ending = 'lost' AND is_in_range
                          EXCEPT SELECT job, node, number, is_sent FROM attempts)";

/// The attempts that gave no job its result.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Wasted {
    /// Those with a receipt.
    pub attempts: u64,
    /// Those that were lost without one, as when their node was killed. Their energy is unknown.
    pub without_receipt: u64,
}

pub(super) struct Attempts {
    scratch: Scratch,
    headings: BTreeMap<Heading, usize>,
}

impl Attempts {
    pub(super) fn new() -> Result<Self> {
        Ok(Self { scratch: Scratch::with_tables(SETUP)?, headings: BTreeMap::new() })
    }

    pub(super) fn add(&self, serial: u64, receipt: &Receipt) -> Result<()> {
        let Receipt { id, node, attempt, sent_by, status, finished_us, .. } = receipt;
        let row = params![serial, id, node, attempt, sent_by.is_some(), status, stored(*finished_us)];
        self.scratch.execute("INSERT INTO attempts VALUES (?, ?, ?, ?, ?, ?, ?)", row).map(drop)
    }

    pub(super) fn charge(&mut self, serial: u64, heading: Heading, charge: Charge) -> Result<()> {
        let next = self.headings.len();
        let heading = *self.headings.entry(heading).or_insert(next);
        let [above_idle_uj, total_uj, uncertainty_uj] =
            [charge.above_idle_uj, charge.total_uj, charge.uncertainty_uj].map(stored);
        let row = params![serial, heading, above_idle_uj, total_uj, uncertainty_uj];
        self.scratch.execute("INSERT INTO lines VALUES (?, ?, ?, ?, ?)", row).map(drop)
    }

    pub(super) fn settle(&self, Settlement { job_id, attempts, .. }: &Settlement, is_in_range: bool) -> Result<()> {
        attempts.iter().try_for_each(|made| {
            let row = params![job_id, made.node, made.attempt, made.sent_by.is_some(), made.ending, is_in_range];
            self.scratch.execute("INSERT INTO settled VALUES (?, ?, ?, ?, ?, ?)", row).map(drop)
        })
    }

    /// Adds each attempt's energy to the totals, and counts each result among the `jobs`.
    pub(super) fn finish(self, totals: &mut Totals, jobs: &mut BTreeMap<String, u64>) -> Result<Wasted> {
        let (db, mut wasted) = (&self.scratch.0, Wasted::default());
        let headings: BTreeMap<_, _> = self.headings.into_iter().map(|(heading, index)| (index, heading)).collect();
        let (mut results, mut lines) = (db.prepare(RESULTS)?, db.prepare("SELECT * FROM lines WHERE serial = ?")?);
        for result in results.query_map([], |row| <(u64, String, u64, bool)>::try_from(row))? {
            let (serial, status, finished_us, is_result) = result?;
            if totals.covers(finished_us) {
                *(if is_result { jobs.entry(status).or_default() } else { &mut wasted.attempts }) += 1;
            }
            for line in lines.query_map([serial], |row| <(u64, usize, _, _, _)>::try_from(row))? {
                let (_, heading, above_idle_uj, total_uj, uncertainty_uj) = line?;
                let heading = headings[&heading].clone();
                let heading = if is_result { heading } else { Heading { account: WASTED, ..heading } };
                totals.add(serial, finished_us, heading, Charge { above_idle_uj, total_uj, uncertainty_uj });
            }
        }
        Ok(Wasted { without_receipt: db.query_one(UNRECEIPTED, [], |row| row.get(0))?, ..wasted })
    }
}
