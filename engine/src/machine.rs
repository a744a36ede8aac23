//! The parts of an engine that its threads share. Each has its own methods, and this has none.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use joulemux_scheduler::ExplorationBudget;

use crate::Config;
use crate::activity::ActivityTracker;
use crate::device::{DevicePool, Host, ModelMemory};
use crate::journal::Journal;
use crate::state::StateStore;
use crate::statistics::RunningTotals;

pub(crate) struct Machine {
    pub(crate) config: Config,
    pub(crate) devices: DevicePool,
    pub(crate) host: Arc<Host>,
    pub(crate) model_memory: ModelMemory,
    /// Whether it has been given any model. Until then, no fabric is timed for their operations.
    pub(crate) serves_models: AtomicBool,
    pub(crate) state: StateStore,
    pub(crate) journal: Journal,
    pub(crate) activity: Arc<ActivityTracker>,
    pub(crate) totals: RunningTotals,
    /// What exploration and sampled cross-checks may still spend.
    pub(crate) budget: Mutex<ExplorationBudget>,
}
