//! A generation's way over the fabrics: runs of steps, each routed anew, with the KV cache following.

use std::collections::BTreeMap;
use std::sync::Arc;

use joulemux_kernels::decode::MAX_STEP_ROWS;
use joulemux_scheduler::{Decision, Reason, RoutingContext, absolute_id};
use serde::Serialize;

use super::dispatch::{Dispatch, Placement};
use super::served::{Cache, CacheOwner, ServedModel};
use crate::JobError;
use crate::fleet::work::{move_work, step_work};
use crate::fleet::{Member, Station};
use crate::generation::{Generation, SharedGeneration};

/// The most steps between two routing decisions.
const MAX_STEPS_PER_RUN: u32 = 64;
/// KV rows travel in pieces, so that a long context needs little memory on the way.
const MAX_POSITIONS_PER_MOVE: u32 = 256;
pub(super) const CHUNK_ROWS: u32 = MAX_STEP_ROWS as u32;

/// Where a generation's steps ran.
#[derive(Debug, Default, Serialize)]
pub(super) struct Itinerary {
    steps: Vec<Run>,
    reroutes: Vec<Reroute>,
    /// Prompt tokens whose rows came from an earlier job.
    cached_tokens: u32,
    #[serde(skip)]
    pub(super) prefill_ns: u64,
}

/// Consecutive steps on one fabric.
#[derive(Debug, Serialize)]
struct Run {
    fabric: String,
    count: u32,
}

/// A later decision that moved the generation.
#[derive(Debug, Serialize)]
struct Reroute {
    step: u32,
    #[serde(flatten)]
    decision: Decision,
}

/// A cache, and how many of the generation's positions it holds.
pub(super) type Holding = (Arc<Cache>, u32);

pub(super) struct Journey {
    pub(super) served: Arc<ServedModel>,
    pub(super) generation: SharedGeneration,
    pub(super) schedule: Vec<String>,
    /// The caller's earlier caches that hold a start of the prompt.
    pub(super) prefixes: Vec<Holding>,
    /// Whether its token limit is only the model's context, and says nothing of its length.
    pub(super) is_open_ended: bool,
    /// Whether fabrics without the model's weights are out of the running.
    pub(super) may_load: bool,
    pub(super) itinerary: Itinerary,
    /// The fabrics that were given steps.
    pub(super) authors: Vec<Arc<Member>>,
    /// The generation's own cache on each fabric that it has visited.
    caches: BTreeMap<String, Holding>,
}

impl Journey {
    pub(super) fn new(served: Arc<ServedModel>, generation: Generation) -> Self {
        Self {
            served,
            generation: SharedGeneration::new(generation),
            schedule: Vec::new(),
            prefixes: Vec::new(),
            is_open_ended: false,
            may_load: true,
            itinerary: Itinerary::default(),
            authors: Vec::new(),
            caches: BTreeMap::new(),
        }
    }

    /// The tokens so far, the steps done, and the most steps left.
    pub(super) fn progress(&self) -> (u32, u32, u32) {
        let generation = self.generation.lock();
        (generation.len(), generation.steps_done(), generation.steps_left())
    }

    pub(super) fn held(&self, member: &Member) -> u32 {
        self.caches.get(&member.id).map_or(0, |(_, held)| *held)
    }

    /// The sound cache that holds the most of what `member` lacks. An earlier job's counts only on
    /// its own fabric, so that a job never reports as computed on one fabric what came from another.
    pub(super) fn source_for(&self, dispatch: &Dispatch<'_>, member: &Member) -> Option<Holding> {
        let prefixes = self.prefixes.iter().filter(|(cache, _)| cache.member.id == member.id);
        let sound = self.caches.values().chain(prefixes).filter(|(cache, _)| !dispatch.has_failed(&cache.member));
        sound.filter(|(_, held)| *held > self.held(member)).max_by_key(|(_, held)| *held).cloned()
    }

    /// Runs the generation to its end, and returns the first decision.
    pub(super) fn travel(&mut self, dispatch: &mut Dispatch<'_>, first: RoutingContext) -> Result<Decision, JobError> {
        let mut placement = self.route(dispatch, first.clone())?;
        let route = placement.decision.clone();
        dispatch.follow(&route);
        self.served.rent.lock().unwrap().note(&route);
        loop {
            let (failures_before, (_, steps_before, _)) = (dispatch.failures.len(), self.progress());
            let member = Arc::clone(&placement.member);
            if self.served.load(dispatch, &member)? && self.bring_cache(dispatch, &member)? {
                if steps_before == 0 {
                    self.itinerary.cached_tokens = self.held(&member);
                }
                self.advance(dispatch, &placement)?;
            }
            let (_, step, steps_left) = self.progress();
            self.itinerary.add_steps(&member.id, step - steps_before);
            if steps_before == 0 {
                self.itinerary.prefill_ns = dispatch.run_ns;
            }
            if steps_left == 0 {
                return Ok(route);
            }
            let after_failure = dispatch.failures.len() > failures_before;
            // An exploration was paid for whole, and would learn nothing by leaving at once.
            if (dispatch.must_stay || placement.decision.reason == Reason::Exploring) && !after_failure {
                continue;
            }
            let later = dispatch.later_situation(&first, after_failure);
            let pin = self.schedule.get(step as usize % self.schedule.len().max(1)).cloned().or(later.pin);
            placement = self.reroute(dispatch, RoutingContext { pin, incumbent: Some(member.id.clone()), ..later })?;
            if placement.member.id != member.id && self.schedule.is_empty() {
                self.itinerary.reroutes.push(Reroute { step, decision: placement.decision.clone() });
            }
        }
    }

    fn set_held(&mut self, member: &Arc<Member>, held: u32) {
        let (slot, model_name) = (self.generation.lock().slot, self.served.name.clone());
        let cache = || (Arc::new(Cache { member: Arc::clone(member), slot, model_name }), 0);
        self.caches.entry(member.id.clone()).or_insert_with(cache).1 = held;
    }

    /// Brings `member` the KV rows that it lacks and another cache has. Returns whether it is still sound.
    fn bring_cache(&mut self, dispatch: &mut Dispatch<'_>, member: &Arc<Member>) -> Result<bool, JobError> {
        // The entry is made first, so that the slot is released whatever happens.
        self.set_held(member, self.held(member));
        // If the source fails, `member` computes the rest again from the tokens.
        while let Some((source, cached)) = self.source_for(dispatch, member).filter(|_| !dispatch.has_failed(member)) {
            let (first, slot, name) = (self.held(member), self.generation.lock().slot, self.served.name.clone());
            let end = cached.min(first + MAX_POSITIONS_PER_MOVE);
            let (work, from) = (move_work(self.served.shape(), end - first), Arc::clone(&source));
            let read = move |station: &mut Station| {
                let sequences = station.sequences(&from.model_name)?;
                // A fabric that has been emptied since has forgotten the rows.
                (sequences.held(from.slot) >= end).then(|| sequences.read_kv(from.slot, first..end)).transpose()
            };
            match dispatch.run(&source.member, work, read)? {
                Some(Some(rows)) => {
                    let write = move |station: &mut Station| station.sequences(&name)?.write_kv(slot, &rows);
                    if dispatch.run(member, work, write)?.is_some() {
                        self.set_held(member, end);
                    }
                }
                Some(None) => break,
                None => {}
            }
        }
        self.prefixes.clear();
        Ok(!dispatch.has_failed(member))
    }

    /// The prefill and its token, or one run of steps, in the fabric's batch.
    fn advance(
        &mut self,
        dispatch: &mut Dispatch<'_>,
        Placement { decision, member }: &Placement,
    ) -> Result<(), JobError> {
        let ((len, steps_done, _), held) = (self.progress(), self.held(member));
        let steps = if len - held > 1 || steps_done == 0 || !self.schedule.is_empty() { 1 } else { MAX_STEPS_PER_RUN };
        let work = step_work(self.served.shape(), held, (len - held).min(CHUNK_ROWS));
        self.generation.lock().set_fabric(&member.id);
        let ticket = dispatch.ticket(member, decision.threads);
        let done = member.ride(ticket, work, &self.served.name, self.generation.clone(), steps);
        let succeeded = dispatch.account(member, done)?.is_some();
        if (succeeded || self.progress().1 > steps_done) && !self.authors.iter().any(|author| author.id == member.id) {
            self.authors.push(Arc::clone(member));
        }
        let computed = self.generation.lock().cached_tokens().len() as u32;
        self.set_held(member, if succeeded { computed } else { 0 });
        Ok(())
    }

    /// The first among the fabrics that ran the most steps.
    pub(super) fn busiest(&self) -> Arc<Member> {
        let steps_on =
            |id: &str| self.itinerary.steps.iter().filter(|run| run.fabric == id).map(|run| run.count).sum::<u32>();
        let busiest = self.authors.iter().rev().max_by_key(|author| steps_on(&author.id));
        Arc::clone(busiest.expect("a generation ends on a fabric"))
    }

    /// Leaves the KV rows for the caller's next prompt. Those that came from another fabric are not
    /// kept, for the reason given at `source_for`.
    pub(super) fn keep_prefix(&mut self, owner: CacheOwner) {
        if self.caches.len() == 1
            && let Some((_, (cache, 1..))) = self.caches.pop_first()
        {
            self.served.keep_prefix(owner, self.generation.lock().cached_tokens().into(), cache);
        }
    }
}

impl Itinerary {
    pub(super) fn name_node(&mut self, node: &str) {
        self.steps.iter_mut().for_each(|run| run.fabric = absolute_id(node, &run.fabric));
        self.reroutes.iter_mut().for_each(|reroute| reroute.decision = reroute.decision.clone().made_on(node));
    }

    fn add_steps(&mut self, fabric: &str, count: u32) {
        match self.steps.last_mut() {
            Some(run) if run.fabric == fabric => run.count += count,
            _ if count > 0 => self.steps.push(Run { fabric: fabric.into(), count }),
            _ => {}
        }
    }
}
