//! Finds a counter's energy that is billed twice, from the windows alone.

use rusqlite::Result;

use super::finding::{FindingKind::DoubleBilling, Findings};
use super::moment;
use super::scratch::Scratch;

/// Far more than the jobs that one node runs at once. It keeps a hostile log from taking quadratic time.
const MAX_OPEN: usize = 4096;

#[derive(Clone, Copy)]
struct Window {
    start_us: u64,
    end_us: u64,
    entry: u64,
    energy_uj: u64,
    /// The shares of this window, and of those that lie inside it.
    billed_uj: u64,
}

/// The windows of one domain that a later one may overlap.
#[derive(Default)]
struct Sweep {
    domain: String,
    open: Vec<Window>,
    /// The one that ends last.
    measured: Option<Window>,
}

pub(super) fn check(scratch: &Scratch, findings: &mut Findings) -> Result<()> {
    // In this order a window comes after all that contain it.
    let mut windows = scratch.0.prepare(
        "SELECT domain, start_us, end_us, entry, window_uj, total_uj, is_measured FROM charges
         WHERE window_uj IS NOT NULL ORDER BY domain, start_us, end_us DESC, entry",
    )?;
    let (mut rows, mut sweep) = (windows.query([])?, Sweep::default());
    while let Some(row) = rows.next()? {
        let (domain, start_us, end_us, entry, energy_uj, billed_uj, is_measured): (String, _, _, _, _, _, bool) =
            row.try_into()?;
        if domain != sweep.domain {
            sweep = Sweep { domain, ..Sweep::default() };
        }
        let window = Window { start_us, end_us, entry, energy_uj, billed_uj };
        if !is_measured || sweep.add_measured(window, findings) {
            sweep.add_share(window, findings);
        }
    }
    Ok(())
}

impl Sweep {
    /// Returns whether no other `measured` window has its time.
    fn add_measured(&mut self, window: Window, findings: &mut Findings) -> bool {
        let earlier = self.measured;
        self.measured = earlier.into_iter().chain([window]).max_by_key(|window| window.end_us);
        let Some(earlier) = earlier else { return true };
        // A window's ends reach past its work by a tick and the sensor's lag, at most a quarter of it.
        let shorter_us = (earlier.end_us - earlier.start_us).min(window.end_us - window.start_us);
        if earlier.end_us.min(window.end_us).saturating_sub(window.start_us) <= shorter_us / 4 {
            return true;
        }
        let (domain, at, other) = (&self.domain, moment(window.start_us), earlier.entry.min(window.entry));
        let detail = format!("both it and entry {other} claim to have had {domain} to themselves from {at}");
        findings.add(DoubleBilling, earlier.entry.max(window.entry), &detail);
        false
    }

    fn add_share(&mut self, window: Window, findings: &mut Findings) {
        let mut overdrawn = None;
        self.open.retain_mut(|outer| {
            if outer.end_us >= window.end_us {
                outer.billed_uj = outer.billed_uj.saturating_add(window.billed_uj);
            }
            if outer.billed_uj > outer.energy_uj {
                overdrawn.get_or_insert(*outer);
            }
            outer.billed_uj <= outer.energy_uj && outer.end_us > window.start_us
        });
        if let Some(Window { entry, energy_uj, billed_uj, .. }) = overdrawn {
            let detail = format!(
                "with its share, {billed_uj} µJ are billed within the window of entry {entry} on {}, \
                 which holds {energy_uj} µJ",
                self.domain
            );
            findings.add(DoubleBilling, window.entry, &detail);
        }
        if self.open.len() < MAX_OPEN {
            self.open.push(window);
        }
    }
}
