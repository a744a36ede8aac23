//! Finds a counter's energy that is billed twice, from the windows alone.

use joulemux_protocol::Timestamp;
use rusqlite::Result;

use super::finding::{FindingKind, FindingList};
use super::temp_db::TempDb;

/// Far more than the jobs that one node runs at once. It keeps a hostile log from taking quadratic time.
const MAX_OPEN_WINDOWS: usize = 4096;

/// In this order a window comes after all that contain it.
const WINDOWS_IN_ORDER: &str = "
    SELECT domain, start_us, end_us, entry, window_uj, total_uj, is_measured FROM charges
    WHERE window_uj IS NOT NULL ORDER BY domain, start_us, end_us DESC, entry";

pub(super) fn check(db: &TempDb, findings: &mut FindingList) -> Result<()> {
    let mut windows = db.prepare(WINDOWS_IN_ORDER)?;
    let mut rows = windows.query([])?;
    let mut open = OpenWindows::default();
    while let Some(row) = rows.next()? {
        let (domain, start_us, end_us, entry, energy_uj, billed_uj, is_measured): (String, _, _, _, _, _, bool) =
            row.try_into()?;
        if domain != open.domain {
            open = OpenWindows { domain, ..OpenWindows::default() };
        }
        let window = BilledWindow { start_us, end_us, entry, energy_uj, billed_uj };
        if !is_measured || open.add_measured(window, findings) {
            open.add_share(window, findings);
        }
    }
    Ok(())
}

#[derive(Clone, Copy)]
struct BilledWindow {
    start_us: u64,
    end_us: u64,
    entry: u64,
    energy_uj: u64,
    /// The shares of this window, and of those that lie inside it.
    billed_uj: u64,
}

/// The windows of one domain that a later one may overlap.
#[derive(Default)]
struct OpenWindows {
    domain: String,
    windows: Vec<BilledWindow>,
    /// The `measured` one that ends last.
    last_measured: Option<BilledWindow>,
}

impl OpenWindows {
    /// Returns whether no other `measured` window has its time.
    fn add_measured(&mut self, window: BilledWindow, findings: &mut FindingList) -> bool {
        let earlier = self.last_measured;
        if earlier.is_none_or(|earlier| earlier.end_us <= window.end_us) {
            self.last_measured = Some(window);
        }
        let Some(earlier) = earlier else { return true };
        // A window's ends reach past its work by a tick and the sensor's lag, at most a quarter of it.
        let shorter_us = (earlier.end_us - earlier.start_us).min(window.end_us - window.start_us);
        let overlap_us = earlier.end_us.min(window.end_us).saturating_sub(window.start_us);
        if overlap_us <= shorter_us / 4 {
            return true;
        }
        let detail = format!(
            "both it and entry {} claim to have had {} to themselves from {}",
            earlier.entry.min(window.entry),
            self.domain,
            Timestamp::from_us(window.start_us)
        );
        findings.add(FindingKind::DoubleBilling, earlier.entry.max(window.entry), &detail);
        false
    }

    fn add_share(&mut self, window: BilledWindow, findings: &mut FindingList) {
        for outer in &mut self.windows {
            if outer.end_us >= window.end_us {
                outer.billed_uj = outer.billed_uj.saturating_add(window.billed_uj);
            }
        }
        if let Some(overdrawn) = self.windows.iter().find(|outer| outer.billed_uj > outer.energy_uj) {
            let BilledWindow { entry, energy_uj, billed_uj, .. } = overdrawn;
            let detail = format!(
                "with its share, {billed_uj} µJ are billed within the window of entry {entry} on {}, \
                 which holds {energy_uj} µJ",
                self.domain
            );
            findings.add(FindingKind::DoubleBilling, window.entry, &detail);
        }
        self.windows.retain(|outer| outer.billed_uj <= outer.energy_uj && outer.end_us > window.start_us);
        if self.windows.len() < MAX_OPEN_WINDOWS {
            self.windows.push(window);
        }
    }
}
