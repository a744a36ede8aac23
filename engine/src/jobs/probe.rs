//! The scheduled probe of a GPU, which runs before the result that made it due is accepted.

use std::sync::Arc;

use joulemux_fabrics::conform::{self, Probe};
use joulemux_scheduler::{Operation, Policy, Work};

use super::dispatch::Dispatch;
use crate::Cancel;
use crate::fleet::Member;
use crate::statistics::CROSS_CHECK;

impl Dispatch<'_> {
    /// Counts the job's result for each of its authors, and probes those whose check is due.
    pub(super) fn probe_if_due(&mut self, authors: &[Arc<Member>]) {
        let Some(kind) = self.counted_as else { return };
        for author in authors.iter().filter(|author| author.count_result(kind)) {
            self.is_check_due = true;
            if self.fails_probe(author, kind) {
                self.caught.push(author.id.clone());
            }
        }
    }

    /// The probe has an account of its own, since the job did not ask for it.
    fn fails_probe(&self, member: &Arc<Member>, kind: Probe) -> bool {
        let mut account = Dispatch::new(self.fleet, self.id.clone(), Policy::default(), Cancel::default());
        let operation = match kind {
            Probe::GemmI8 => Operation::GemmI8,
            Probe::GemmF32 => Operation::GemmF32,
            Probe::Softmax => Operation::Softmax,
            Probe::Decode => Operation::Decode,
        };
        let work = Work { operation, size: 1 };
        // A failure is noted on the account. One that is no wrong result says nothing of the job's.
        let _ = account.run(member, work, move |station| Ok(conform::probe(&*station.fabric, kind)?));
        if let Some(energy) = account.settle() {
            self.fleet.tally.add_energy(CROSS_CHECK, &energy, 1);
        }
        !account.caught.is_empty()
    }
}
