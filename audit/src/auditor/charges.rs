//! The energy that one log bills against its meters, which both the windows and the balances are checked from.

use joulemux_meter::{Attribution, Share};
use joulemux_protocol::Timestamp;
use joulemux_scheduler::Charge;
use rusqlite::{Result, params};

use super::temp_db::{TempDb, saturating_i64};

/// `window_uj` is the energy of the whole window for a counter's share, and NULL for a calibrated charge.
pub(super) const TABLES: &str =
    "CREATE TABLE charges (domain, start_us, end_us, entry, total_uj, uncertainty_uj, window_uj, is_measured)";

pub(super) fn add_share(db: &TempDb, entry: u64, domain: &str, share: &Share) -> Result<()> {
    let row = params![
        domain,
        saturating_i64(share.window.start_us),
        saturating_i64(share.window.end_us),
        entry,
        saturating_i64(share.total_uj),
        saturating_i64(share.window.energy_uj),
        share.method == Attribution::Measured,
    ];
    db.execute("INSERT INTO charges VALUES (?, ?, ?, ?, ?, 0, ?, ?)", row)?;
    Ok(())
}

pub(super) fn add_calibrated(
    db: &TempDb,
    entry: u64,
    domain: &str,
    started: Timestamp,
    finished: Timestamp,
    charge: Charge,
) -> Result<()> {
    let row = params![domain, started.as_us(), finished.as_us(), entry, charge.total_uj, charge.uncertainty_uj];
    db.execute("INSERT INTO charges VALUES (?, ?, ?, ?, ?, ?, NULL, 0)", row)?;
    Ok(())
}
