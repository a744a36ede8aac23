//! A model's weights as fabrics know them, and whether any job is using them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use joulemux_kernels::decode::Plan;

/// Gives keys and the order of uses.
static TICKS: AtomicU64 = AtomicU64::new(0);

/// One load of a model. Its name will not do: that may go to other weights while jobs still run on these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ModelKey(u64);

pub(crate) struct ModelWeights {
    pub(crate) key: ModelKey,
    /// What jobs call the model.
    pub(crate) name: String,
    pub(crate) plan: Arc<Plan>,
    users: AtomicU64,
    last_used_tick: AtomicU64,
}

/// While one of these lives, the weights stay on every fabric that has them.
pub(crate) struct WeightsInUse(Arc<ModelWeights>);

impl ModelWeights {
    pub(crate) fn new(name: &str, plan: &Arc<Plan>) -> Arc<Self> {
        let key = ModelKey(TICKS.fetch_add(1, SeqCst));
        Arc::new(Self { key, name: name.into(), plan: Arc::clone(plan), users: 0.into(), last_used_tick: key.0.into() })
    }

    pub(crate) fn hold(self: &Arc<Self>) -> WeightsInUse {
        self.users.fetch_add(1, SeqCst);
        WeightsInUse(Arc::clone(self))
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.users.load(SeqCst) == 0
    }

    pub(crate) fn note_use(&self) {
        self.last_used_tick.store(TICKS.fetch_add(1, SeqCst), SeqCst);
    }

    /// The lowest is that of the model which has been idle for longest.
    pub(crate) fn last_used_tick(&self) -> u64 {
        self.last_used_tick.load(SeqCst)
    }
}

impl Drop for WeightsInUse {
    fn drop(&mut self) {
        self.0.users.fetch_sub(1, SeqCst);
    }
}
