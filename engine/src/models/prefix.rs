//! The KV rows that are kept from a model's earlier jobs.

use std::sync::{Arc, Mutex};

use joulemux_kernels::decode::{Plan, Slot};
use joulemux_util::LruCache;

use crate::device::{Command, Device};
use crate::weights::ModelKey;

/// A shorter match saves less than copying it costs.
const MIN_SHARED_TOKENS: usize = 16;
/// A fabric allocates KV in pages of about this many positions.
const PAGE_POSITIONS: u64 = 64;

/// A generation's KV rows on one fabric, which are released when the last holder lets go.
pub(crate) struct KvSlot {
    pub(crate) device: Arc<Device>,
    pub(crate) model: ModelKey,
    pub(crate) slot: Slot,
}

impl Drop for KvSlot {
    fn drop(&mut self) {
        self.device.send(Command::Release { model: self.model, slot: self.slot });
    }
}

/// Such rows, and how many of some generation's positions they hold.
#[derive(Clone)]
pub(crate) struct HeldRows {
    pub(crate) kv: Arc<KvSlot>,
    pub(crate) positions: u32,
}

/// Who may use some kept rows. Anybody else could learn the prompt from how much of a guess was cached.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct PrefixOwner {
    pub(crate) caller: String,
    /// Tells apart the people behind one caller.
    pub(crate) salt: Option<String>,
}

/// The rows that finished generations left. A chat's next turn replaces its last, and so becomes the newest.
pub(crate) struct PrefixCache {
    /// By slot.
    prefixes: Mutex<LruCache<u64, Prefix>>,
    budget_bytes: u64,
    plan: Arc<Plan>,
}

struct Prefix {
    owner: PrefixOwner,
    tokens: Vec<u32>,
    kv: Arc<KvSlot>,
}

impl PrefixCache {
    pub(super) fn new(budget_bytes: u64, plan: &Arc<Plan>) -> Self {
        let budget_bytes = budget_bytes.max(1);
        let prefixes = Mutex::new(LruCache::new(budget_bytes));
        Self { prefixes, budget_bytes, plan: Arc::clone(plan) }
    }

    /// The owner's kept rows that hold a start of `tokens`.
    pub(crate) fn matching(&self, owner: &PrefixOwner, tokens: &[u32]) -> Vec<HeldRows> {
        let mut matches = Vec::new();
        for (_, prefix) in self.prefixes.lock().unwrap().iter().filter(|(_, prefix)| prefix.owner == *owner) {
            let shared = prefix.tokens.iter().zip(tokens).take_while(|(kept, given)| kept == given).count();
            // Layers that slide have forgotten their early rows, and LongRoPE gives a long prompt rows of its own.
            let is_usable = shared as u32 >= self.plan.earliest_resume(prefix.tokens.len() as u32)
                && self.plan.takes_long_rope(prefix.tokens.len()) == self.plan.takes_long_rope(tokens.len() + 1);
            if shared >= MIN_SHARED_TOKENS && is_usable {
                matches.push(HeldRows { kv: Arc::clone(&prefix.kv), positions: shared as u32 });
            }
        }
        matches
    }

    /// Keeps rows in place of those that they extend. The newest are kept whatever their size.
    pub(crate) fn insert(&self, owner: PrefixOwner, tokens: Vec<u32>, kv: Arc<KvSlot>) {
        if tokens.len() < MIN_SHARED_TOKENS {
            return;
        }
        let size_bytes = self.plan.kv_bytes((tokens.len() as u64).next_multiple_of(PAGE_POSITIONS));
        let mut prefixes = self.prefixes.lock().unwrap();
        prefixes.retain(|_, old| {
            old.owner != owner || old.kv.device.id != kv.device.id || !tokens.starts_with(&old.tokens)
        });
        prefixes.insert(kv.slot.0, Prefix { owner, tokens, kv }, size_bytes.min(self.budget_bytes));
    }
}
