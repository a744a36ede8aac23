//! Tells the attempt that gave a job's result from those whose energy was wasted.
//!
//! The attempts and the settlement may be in any of the logs, so the energy waits here until all are read.

use std::collections::BTreeMap;

use joulemux_protocol::{AttemptEnding, JobOutcome, Receipt, SettlementEntry, Timestamp};
use joulemux_scheduler::Charge;
use rusqlite::{Result, params};
use serde::de::value::{self, StringDeserializer};
use serde::{Deserialize, Serialize};

use super::temp_db::{TempDb, saturating_i64};
use super::totals::{EnergyCategory, GroupKey, TotalsBuilder};

const TABLES: &str = "
    CREATE TABLE attempts (serial INTEGER PRIMARY KEY, job, node, number, is_sent, status, finished_us);
    CREATE INDEX attempts_by_job ON attempts (job);
    CREATE TABLE parts (serial, key_id, above_idle_uj, total_uj, uncertainty_uj);
    CREATE INDEX parts_by_attempt ON parts (serial);
    CREATE TABLE settled (job, node, number, is_sent, is_chosen, is_lost_in_range);
    CREATE INDEX settled_by_job ON settled (job)";

/// The result is the attempt that a settlement names. Without one, it is the first to succeed, or else the last.
const ATTEMPTS_IN_ORDER: &str = "
    SELECT serial, status, finished_us, serial IS (
        SELECT serial FROM attempts AS rival WHERE job = own.job AND (
            NOT EXISTS (SELECT 1 FROM settled WHERE job = rival.job)
            OR (node, number, is_sent) = (SELECT node, number, is_sent FROM settled
                                          WHERE job = rival.job AND is_chosen ORDER BY number, node LIMIT 1))
        ORDER BY status <> 'succeeded', iif(status = 'succeeded', number, -number), serial LIMIT 1)
    FROM attempts AS own ORDER BY serial";
const PARTS_OF_ATTEMPT: &str = "SELECT key_id, above_idle_uj, total_uj, uncertainty_uj FROM parts WHERE serial = ?";
const COUNT_WITHOUT_RECEIPT: &str = "
    SELECT count(*) FROM (SELECT job, node, number, is_sent FROM settled WHERE is_lost_in_range
                          EXCEPT SELECT job, node, number, is_sent FROM attempts)";

/// The attempts that gave no job its result.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct WastedAttempts {
    /// Those with a receipt.
    #[serde(rename = "attempts")]
    pub with_receipt: u64,
    /// Those that were lost without one, as when their node was killed. Their energy is unknown.
    pub without_receipt: u64,
}

/// The attempts and the settlements of all logs.
pub(super) struct ClusterAttempts {
    db: TempDb,
    key_ids: BTreeMap<GroupKey, usize>,
}

impl ClusterAttempts {
    pub(super) fn new() -> Result<Self> {
        Ok(Self { db: TempDb::create(&[TABLES])?, key_ids: BTreeMap::new() })
    }

    pub(super) fn add_receipt(&self, serial: u64, receipt: &Receipt) -> Result<()> {
        let Receipt { id, node, attempt, sent_by, status, finished_at, .. } = receipt;
        let row = params![serial, id, node, attempt, sent_by.is_some(), status.to_string(), finished_at.as_us()];
        self.db.execute("INSERT INTO attempts VALUES (?, ?, ?, ?, ?, ?, ?)", row)?;
        Ok(())
    }

    pub(super) fn add_charge(&mut self, serial: u64, key: GroupKey, charge: Charge) -> Result<()> {
        let next_id = self.key_ids.len();
        let key_id = *self.key_ids.entry(key).or_insert(next_id);
        let row = params![
            serial,
            key_id,
            saturating_i64(charge.above_idle_uj),
            saturating_i64(charge.total_uj),
            saturating_i64(charge.uncertainty_uj),
        ];
        self.db.execute("INSERT INTO parts VALUES (?, ?, ?, ?, ?)", row)?;
        Ok(())
    }

    pub(super) fn add_settlement(&self, settlement: &SettlementEntry, totals: &TotalsBuilder) -> Result<()> {
        let is_in_range = totals.is_in_range(settlement.header.finished_at);
        for settled in &settlement.attempts {
            let row = params![
                settlement.job_id,
                settled.node,
                settled.attempt,
                settled.sent_by.is_some(),
                settled.ending == AttemptEnding::Chosen,
                settled.ending == AttemptEnding::Lost && is_in_range,
            ];
            self.db.execute("INSERT INTO settled VALUES (?, ?, ?, ?, ?, ?)", row)?;
        }
        Ok(())
    }

    /// Adds each result to the totals as a job, and each other attempt as waste.
    pub(super) fn finish(self, totals: &mut TotalsBuilder) -> Result<WastedAttempts> {
        let keys: BTreeMap<usize, GroupKey> = self.key_ids.into_iter().map(|(key, id)| (id, key)).collect();
        let mut attempts = self.db.prepare(ATTEMPTS_IN_ORDER)?;
        let mut parts = self.db.prepare(PARTS_OF_ATTEMPT)?;
        let mut with_receipt = 0;
        for attempt in attempts.query_map([], |row| row.try_into())? {
            let (serial, status, finished_us, is_result): (u64, String, u64, bool) = attempt?;
            let finished = Timestamp::from_us(finished_us);
            if is_result {
                totals.add_job(finished, parse_status(status));
            } else if totals.is_in_range(finished) {
                with_receipt += 1;
            }
            let category = if is_result { EnergyCategory::Jobs } else { EnergyCategory::Wasted };
            for part in parts.query_map([serial], |row| row.try_into())? {
                let (key_id, above_idle_uj, total_uj, uncertainty_uj): (usize, _, _, _) = part?;
                let key = GroupKey { category, ..keys[&key_id].clone() };
                totals.add_charge(serial, finished, key, Charge { above_idle_uj, total_uj, uncertainty_uj });
            }
        }
        let without_receipt = self.db.prepare(COUNT_WITHOUT_RECEIPT)?.query_one([], |row| row.get(0))?;
        Ok(WastedAttempts { with_receipt, without_receipt })
    }
}

fn parse_status(name: String) -> JobOutcome {
    JobOutcome::deserialize(StringDeserializer::<value::Error>::new(name)).expect("it was stored from this type")
}
