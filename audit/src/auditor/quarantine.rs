//! The results that a quarantine puts in doubt.

use std::collections::BTreeSet;

use joulemux_protocol::{AdmissionEntry, AdmissionStatus, QuarantineEntry, Receipt, Timestamp};
use joulemux_scheduler::split_node;
use rusqlite::{Result, params};
use serde::Serialize;

use super::temp_db::{TempDb, saturating_i64};

pub(super) const TABLES: &str = "CREATE TABLE unchecked_results (fabric, started_us, finished_us, job_id)";

/// A report names this many jobs of a log. It counts the rest.
const MAX_NAMED_JOBS: usize = 10_000;

/// The jobs that a fabric answered unchecked, from when it was last seen to be right until it passed its tests again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct SuspectResults {
    /// The log that it is about, if several were audited.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub log: Option<String>,
    /// The quarantine's entry.
    pub entry: u64,
    /// The fabric that gave a wrong result.
    pub fabric: String,
    /// When it was last seen to be right.
    pub since: Timestamp,
    /// How many jobs are in doubt.
    pub count: u64,
    /// Those of them that are among the report's first 10,000.
    pub job_ids: Vec<String>,
}

/// Notes each fabric that worked on a result, unless a second one has checked it.
pub(super) fn add_result(db: &TempDb, receipt: &Receipt) -> Result<()> {
    if receipt.error.is_some() || receipt.cross_check.is_some() {
        return Ok(());
    }
    let of_steps = receipt.steps.iter().flatten().map(|run| &run.fabric);
    let fabrics: BTreeSet<_> = of_steps.chain(&receipt.fabric).map(|id| split_node(id).1).collect();
    for fabric in fabrics {
        let row = params![fabric, receipt.started_at.as_us(), receipt.finished_at.as_us(), receipt.id];
        db.execute("INSERT INTO unchecked_results VALUES (?, ?, ?, ?)", row)?;
    }
    Ok(())
}

/// The time for which a fabric's results are in doubt.
struct SuspectPeriod {
    entry: u64,
    fabric: String,
    since: Timestamp,
    until: Option<Timestamp>,
}

/// The quarantines of one log.
#[derive(Default)]
pub(super) struct SuspectPeriods(Vec<SuspectPeriod>);

impl SuspectPeriods {
    pub(super) fn add_quarantine(&mut self, entry: u64, quarantine: &QuarantineEntry) {
        let fabric = quarantine.fabric.clone();
        self.0.push(SuspectPeriod { entry, fabric, since: quarantine.in_doubt_since, until: None });
    }

    pub(super) fn add_admission(&mut self, admission: &AdmissionEntry) {
        if admission.status != AdmissionStatus::Admitted {
            return;
        }
        for period in &mut self.0 {
            if period.fabric == admission.fabric {
                period.until.get_or_insert(admission.header.finished_at);
            }
        }
    }

    /// This goes by time, because the jobs that a quarantine names are only those that the node remembered.
    pub(super) fn into_results(self, db: &TempDb) -> Result<Vec<SuspectResults>> {
        let mut results = db.prepare(
            "SELECT job_id FROM unchecked_results
             WHERE fabric = ? AND finished_us >= ? AND started_us <= ? ORDER BY rowid",
        )?;
        let mut suspects = Vec::new();
        let mut named_jobs = 0;
        for SuspectPeriod { entry, fabric, since, until } in self.0 {
            let until_us = saturating_i64(until.map_or(u64::MAX, Timestamp::as_us));
            let mut job_ids = Vec::new();
            let mut count = 0;
            for id in results.query_map(params![fabric, since.as_us(), until_us], |row| row.get(0))? {
                let id = id?;
                count += 1;
                if named_jobs < MAX_NAMED_JOBS {
                    named_jobs += 1;
                    job_ids.push(id);
                }
            }
            suspects.push(SuspectResults { log: None, entry, fabric, since, count, job_ids });
        }
        Ok(suspects)
    }
}
