//! A model that jobs may name: its weights on fabrics, and the KV rows kept from its earlier jobs.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::{Arc, Mutex};

use joulemux_kernels::decode::{Shape, Slot};
use joulemux_model::Model;
use joulemux_scheduler::{Item, LoadCredit, Offer, Policy, RoutingContext};

use super::dispatch::Dispatch;
use crate::fleet::work::{load_work, step_work};
use crate::fleet::{Fleet, Member};
use crate::{Cancel, JobError};

/// A shorter match saves less than copying it costs.
const MIN_SHARED_TOKENS: usize = 16;
/// By default, kept rows may take an eighth of the weights' size, or this if that is more.
const MIN_PREFIX_BUDGET_BYTES: u64 = 32 << 20;
/// A fabric allocates KV in pages of about this many positions.
const PAGE_POSITIONS: u64 = 64;

pub(crate) struct ServedModel {
    pub(super) name: String,
    /// Its name in receipts.
    pub(super) signed_name: String,
    pub(crate) model: Arc<Model>,
    /// What has been lost because the weights were not on some fabric.
    pub(super) rent: Mutex<LoadCredit>,
    prefix_budget_bytes: u64,
    /// The oldest first. A chat's next turn replaces its last, and so becomes the newest.
    prefixes: Mutex<VecDeque<Prefix>>,
}

/// A slot on one fabric, which is released when the last holder lets go.
pub(super) struct Cache {
    pub(super) member: Arc<Member>,
    pub(super) slot: Slot,
    pub(super) model_name: String,
}

impl Drop for Cache {
    fn drop(&mut self) {
        let (name, slot) = (self.model_name.clone(), self.slot);
        self.member.post(move |station| drop(station.sequences(&name).map(|sequences| sequences.release(slot))));
    }
}

/// Who may use some kept rows. Anybody else could learn the prompt from how much of a guess was cached.
#[derive(PartialEq, Eq)]
pub(super) struct CacheOwner {
    pub(super) caller: String,
    /// Tells apart the people behind one caller.
    pub(super) salt: Option<String>,
}

/// The tokens whose rows a finished generation left in a cache.
struct Prefix {
    owner: CacheOwner,
    tokens: Vec<u32>,
    cache: Arc<Cache>,
}

impl ServedModel {
    pub(crate) fn new(name: &str, model: Model, prefix_budget_bytes: Option<u64>) -> Self {
        let prefix_budget_bytes =
            prefix_budget_bytes.unwrap_or((model.plan().weight_bytes() / 8).max(MIN_PREFIX_BUDGET_BYTES));
        Self {
            name: name.into(),
            signed_name: without_path(name),
            model: Arc::new(model),
            rent: Mutex::default(),
            prefix_budget_bytes,
            prefixes: Mutex::default(),
        }
    }

    pub(super) fn shape(&self) -> &Shape {
        self.model.plan().shape()
    }

    /// Puts the weights where a long generation would run, so that the first job need not wait for them.
    pub(crate) fn preload(&self, fleet: &Arc<Fleet>) -> Result<(), JobError> {
        let mut dispatch = Dispatch::new(fleet, String::new(), Policy::default(), Cancel::default());
        let steps = [Item::times(step_work(self.shape(), 0, 1), 256)];
        loop {
            let incumbent =
                fleet.admitted().iter().find(|member| member.has_model(&self.name)).map(|member| member.id.clone());
            let offer = |member: &Member| Some(Offer::priced(&member.id, member.quote(&steps)?, 0));
            let placement = dispatch.decide(RoutingContext { incumbent, ..RoutingContext::default() }, offer)?;
            if self.load(&mut dispatch, &placement.member)? {
                return Ok(());
            }
        }
    }

    /// Returns whether the weights are now on the fabric.
    pub(super) fn load(&self, dispatch: &mut Dispatch<'_>, member: &Arc<Member>) -> Result<bool, JobError> {
        if member.has_model(&self.name) {
            return Ok(true);
        }
        let (name, plan, own) = (self.name.clone(), Arc::clone(self.model.plan()), Arc::clone(member));
        Ok(dispatch.run(member, load_work(&plan), move |station| Ok(station.load(&own, &name, &plan)?))?.is_some())
    }

    /// The owner's kept caches that hold a start of `tokens`, with how many tokens each holds.
    pub(super) fn matching_prefixes(&self, owner: &CacheOwner, tokens: &[u32]) -> Vec<(Arc<Cache>, u32)> {
        let prefixes = self.prefixes.lock().unwrap();
        let own = prefixes.iter().filter(|prefix| prefix.owner == *owner);
        let matches = own.map(|prefix| (prefix, shared_len(&prefix.tokens, tokens)));
        let worthwhile = matches.filter(|&(_, shared)| shared >= MIN_SHARED_TOKENS);
        worthwhile.map(|(prefix, shared)| (Arc::clone(&prefix.cache), shared as u32)).collect()
    }

    /// Keeps a cache in place of those that it extends. The newest is kept whatever its size.
    pub(super) fn keep_prefix(&self, owner: CacheOwner, tokens: Vec<u32>, cache: Arc<Cache>) {
        if tokens.len() < MIN_SHARED_TOKENS {
            return;
        }
        let mut prefixes = self.prefixes.lock().unwrap();
        prefixes.retain(|old| {
            old.owner != owner || old.cache.member.id != cache.member.id || !tokens.starts_with(&old.tokens)
        });
        prefixes.push_back(Prefix { owner, tokens, cache });

        let positions = |prefix: &Prefix| (prefix.tokens.len() as u64).next_multiple_of(PAGE_POSITIONS);
        let most_positions = self.prefix_budget_bytes / self.shape().kv_bytes_per_position();
        while prefixes.len() > 1 && prefixes.iter().map(positions).sum::<u64>() > most_positions {
            prefixes.pop_front();
        }
    }
}

/// A local model is known by the last component of its path, since the rest may name a user or a project.
fn without_path(name: &str) -> String {
    let Ok(whole) = Path::new(name).canonicalize() else { return name.into() };
    // A path such as `..` has no last component as it is written.
    Path::new(name).file_name().or(whole.file_name()).map_or(name.into(), |last| last.to_string_lossy().into())
}

fn shared_len(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
