//! Learns each fabric's times and powers by repeating sample work, while the machine is idle.

mod power;
mod queue;
mod round;
mod timing;
mod trial;

pub(crate) use power::{adopt, is_power_measured};
pub(crate) use queue::{CalibrationQueue, Scope};
pub(crate) use timing::{Sizes, time_at_start, time_sizes, time_what_is_unknown};
pub(crate) use trial::{Isolation, Measurement, Trial, TrialPlan, TrialPurpose, learn_baselines, repeat, trial_count};
