//! The results that a quarantine puts in doubt.

use std::collections::BTreeSet;

use joulemux_scheduler::split_node;
use rusqlite::{Result, params};
use serde::Serialize;

use super::claim::{Admission, Quarantine, Receipt};
use super::moment;
use super::scratch::{Scratch, stored};

/// A report names this many jobs in all. It counts the rest.
const MAX_NAMED: usize = 10_000;

/// The jobs that a fabric answered unchecked, from when it was last seen to be right until it passed its tests again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Doubt {
    /// The log that it is about, if several were audited.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub log: Option<String>,
    /// The quarantine's entry.
    pub entry: u64,
    /// The fabric that gave a wrong result.
    pub fabric: String,
    /// When it was last seen to be right.
    pub since: String,
    /// How many jobs are in doubt.
    pub count: u64,
    /// Those of them that are among the report's first 10,000.
    pub job_ids: Vec<String>,
}

struct Spell {
    entry: u64,
    quarantine: Quarantine,
    until_us: Option<u64>,
}

#[derive(Default)]
pub(super) struct Quarantines(Vec<Spell>);

impl Scratch {
    pub(super) fn add_result(&self, entry: u64, receipt: &Receipt) -> Result<()> {
        if receipt.error.is_some() || receipt.cross_check.is_some() {
            return Ok(());
        }
        let runs = receipt.steps.iter().flatten().map(|run| &run.fabric);
        for author in runs.chain(&receipt.fabric).map(|id| split_node(id).1).collect::<BTreeSet<_>>() {
            let row = params![author, receipt.started_us, receipt.finished_us, entry, receipt.id];
            self.execute("INSERT INTO results VALUES (?, ?, ?, ?, ?)", row)?;
        }
        Ok(())
    }
}

impl Quarantines {
    pub(super) fn begin(&mut self, entry: u64, quarantine: Quarantine) {
        self.0.push(Spell { entry, quarantine, until_us: None });
    }

    pub(super) fn end(&mut self, admission: &Admission) {
        let is_ended =
            |spell: &&mut Spell| admission.status == "admitted" && spell.quarantine.fabric == admission.fabric;
        for spell in self.0.iter_mut().filter(is_ended) {
            spell.until_us.get_or_insert(admission.finished_us);
        }
    }

    /// This goes by time, because the jobs that a quarantine names are only those that the node remembered.
    pub(super) fn doubts(self, scratch: &Scratch) -> Result<Vec<Doubt>> {
        let mut results = scratch.0.prepare(
            "SELECT job_id FROM results WHERE fabric = ? AND finished_us >= ? AND started_us <= ? ORDER BY rowid",
        )?;
        let mut room = MAX_NAMED;
        let doubt = |Spell { entry, quarantine: Quarantine { fabric, since_us, .. }, until_us }| {
            let (mut job_ids, mut count) = (Vec::new(), 0);
            let span = params![fabric, since_us, stored(until_us.unwrap_or(u64::MAX))];
            for id in results.query_map(span, |row| row.get(0))? {
                count += 1;
                job_ids.extend(Some(id?).filter(|_| job_ids.len() < room));
            }
            room -= job_ids.len();
            Ok(Doubt { log: None, entry, fabric, since: moment(since_us), count, job_ids })
        };
        self.0.into_iter().map(doubt).collect()
    }
}
