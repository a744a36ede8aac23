//! The energy that may be spent on anything but answering jobs in the best way.

use serde::{Deserialize, Serialize};

use crate::energy::MAX_FIGURE;
use crate::routing::max_extra_uj;
use crate::{Chance, Decision};

/// What each purpose earns of the jobs' energy. Together they stay a tenth under 1%, which is for
/// runs that cost more than was asked for them.
const SHARE_PPM: u128 = 4500;

/// Earns a share of every job's energy, and pays for exploration and for sampled cross-checks. Each
/// has its own half, so neither can starve the other. An overrun is a debt that stops its purpose
/// until it is earned back.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExplorationBudget {
    jobs_uj: u64,
    /// By purpose, with what is reserved and not yet settled.
    spent_uj: [u64; 2],
}

#[derive(Clone, Copy, Debug)]
enum BudgetPurpose {
    Exploration,
    CrossCheck,
}

/// Energy that is set aside until [`ExplorationBudget::settle`]. If it is dropped, all of it stays spent.
#[derive(Debug)]
#[must_use]
pub struct Grant {
    purpose: BudgetPurpose,
    reserved_uj: u64,
    /// What would have been spent in any case.
    instead_of_uj: u64,
}

impl ExplorationBudget {
    /// Takes its share of a finished job's energy.
    pub fn earn(&mut self, above_idle_uj: u64) {
        self.jobs_uj = self.jobs_uj.saturating_add(above_idle_uj);
    }

    /// Lets a decision explore, with a uniformly `random` number.
    pub fn chance(&self, random: u32) -> Chance {
        Chance { draw: random, allowance_uj: self.left_uj(BudgetPurpose::Exploration) }
    }

    /// If the decision explores, sets aside what that may add to the job's energy.
    pub fn book(&mut self, decision: &Decision) -> Option<Grant> {
        let instead_of_uj = decision.instead_of_uj?;
        Some(self.reserve(
            BudgetPurpose::Exploration,
            max_extra_uj(decision.prediction()?, instead_of_uj),
            instead_of_uj,
        ))
    }

    /// Sets aside the most that a sampled cross-check should cost, if that much is left.
    pub fn ask_cross_check(&mut self, expected_uj: u64) -> Option<Grant> {
        let expected_uj = expected_uj.max(1);
        if expected_uj > self.left_uj(BudgetPurpose::CrossCheck) {
            return None;
        }
        Some(self.reserve(BudgetPurpose::CrossCheck, expected_uj, 0))
    }

    /// Replaces a reservation by what was used: the exploring job's whole energy, or the cross-check's.
    pub fn settle(&mut self, reservation: Grant, actual_above_idle_uj: u64) {
        let spent_uj = &mut self.spent_uj[reservation.purpose as usize];
        let extra_uj = actual_above_idle_uj.saturating_sub(reservation.instead_of_uj);
        *spent_uj = spent_uj.saturating_sub(reservation.reserved_uj).saturating_add(extra_uj);
    }

    /// What exploration has added to the jobs' energy.
    pub fn exploration_uj(&self) -> u64 {
        self.spent_uj[BudgetPurpose::Exploration as usize]
    }

    /// What sampled cross-checks have cost.
    pub fn cross_check_uj(&self) -> u64 {
        self.spent_uj[BudgetPurpose::CrossCheck as usize]
    }

    fn left_uj(&self, purpose: BudgetPurpose) -> u64 {
        let earned_uj = (u128::from(self.jobs_uj) * SHARE_PPM / 1_000_000) as u64;
        earned_uj.saturating_sub(self.spent_uj[purpose as usize]).min(MAX_FIGURE)
    }

    fn reserve(&mut self, purpose: BudgetPurpose, reserved_uj: u64, instead_of_uj: u64) -> Grant {
        self.spent_uj[purpose as usize] = self.spent_uj[purpose as usize].saturating_add(reserved_uj);
        Grant { purpose, reserved_uj, instead_of_uj }
    }
}
