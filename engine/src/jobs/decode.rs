//! A decode job: runs of steps, each routed anew, with the KV cache following the generation.

use std::collections::BTreeMap;
use std::sync::Arc;

use joulemux_kernels::decode::MAX_STEP_ROWS;
use joulemux_scheduler::{Candidate, Decision, Policy};
use serde::Serialize;
use serde_json::json;

use super::dispatch::{Dispatch, Item};
use super::request::DecodeTask;
use super::response::{Finished, Generated, Output};
use super::served::{Cache, ServedModel};
use crate::JobError;
use crate::fleet::workload::{load_work, move_work, step_work};
use crate::fleet::{Member, Station};
use crate::generation::{Generation, SharedGeneration};

/// The most steps between two routing decisions.
const MOST_STEPS_PER_RUN: u32 = 64;
/// KV rows travel in pieces, so that a long context needs little memory on the way.
const MOST_POSITIONS_PER_MOVE: u32 = 256;
const CHUNK_ROWS: u32 = MAX_STEP_ROWS as u32;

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
type Holding = (Arc<Cache>, u32);

pub(crate) struct DecodeJob {
    served: Arc<ServedModel>,
    generation: SharedGeneration,
    schedule: Vec<String>,
    /// Whose prefixes the job may use and add to, if any.
    caller: Option<String>,
    /// The generation's own cache on each fabric that it has visited.
    caches: BTreeMap<String, Holding>,
    /// The caller's earlier caches that hold a start of the prompt.
    prefixes: Vec<Holding>,
    itinerary: Itinerary,
    warnings: Vec<String>,
}

impl DecodeJob {
    pub(crate) fn new(task: DecodeTask, served: Arc<ServedModel>, caller: String) -> Result<Self, JobError> {
        let mut warnings = Vec::new();
        let generation = Generation::new(&task, Arc::clone(&served.model), &mut warnings)?;
        let caller = task.prefix_cache.then_some(caller);
        let prefixes = caller.as_ref().map(|caller| served.matching_prefixes(caller, generation.reusable_tokens()));
        Ok(Self {
            served,
            generation: SharedGeneration::new(generation),
            schedule: task.schedule,
            caller,
            caches: BTreeMap::new(),
            prefixes: prefixes.unwrap_or_default(),
            itinerary: Itinerary::default(),
            warnings,
        })
    }

    /// The tokens so far, the steps done, and the most steps left.
    fn progress(&self) -> (u32, u32, u32) {
        let generation = self.generation.lock();
        (generation.len(), generation.steps_done(), generation.steps_left())
    }

    /// Where the job would start.
    pub(crate) fn route(&self, dispatch: &Dispatch<'_>) -> Result<(Decision, Arc<Member>), JobError> {
        if self.schedule.is_empty() {
            self.decide(dispatch, dispatch.policy.clone())
        } else {
            self.route_schedule(dispatch)
        }
    }

    /// Checks every entry of the schedule, and prices the whole of it under its first.
    fn route_schedule(&self, dispatch: &Dispatch<'_>) -> Result<(Decision, Arc<Member>), JobError> {
        let pinned = |pin: &String| Policy { pin: Some(pin.clone()), ..dispatch.policy.clone() };
        let resolve = |pin| Ok(self.decide(dispatch, Policy { deadline_ms: None, ..pinned(pin) })?.1);
        let stops = self.schedule.iter().map(resolve).collect::<Result<Vec<_>, JobError>>()?;
        let ((len, _, steps), shape) = (self.progress(), self.served.shape());
        let mut held = BTreeMap::from([(&stops[0].id, len)]);
        let mut later = Vec::new();
        for (step, pair) in (1..steps).zip(stops.iter().cycle().zip(stops.iter().cycle().skip(1))) {
            let (source, member) = pair;
            let mut add =
                |member: &Arc<Member>, work| later.push(Item { elsewhere: Some(Arc::clone(member)), work, count: 1 });
            let held = held.insert(&member.id, len + step);
            if held.is_none() && !self.served.is_resident(member) {
                add(member, load_work(self.served.model.plan()));
            }
            if source.id != member.id {
                [source, member]
                    .into_iter()
                    .for_each(|end| add(end, move_work(shape, len + step - 1 - held.unwrap_or(0))));
            }
            add(member, step_work(shape, len + step - 1, 1));
        }
        let items = |member: &Member| [self.items(dispatch, member, 1), later.clone()].concat();
        let (mut decision, first) = dispatch.decide(&pinned(&stops[0].id), items)?;
        for other in
            decision.candidates.iter_mut().filter(|other| other.fabric != first.id && other.prediction.is_some())
        {
            let is_stop = stops.iter().any(|stop| stop.id == other.fabric);
            let reason = if is_stop {
                format!("its steps are priced under {}", first.id)
            } else {
                "it is not in fabric_schedule".into()
            };
            *other = Candidate::unusable(&other.fabric, reason);
        }
        Ok((decision, first))
    }

    fn pin(&self, dispatch: &Dispatch<'_>, step: u32) -> Option<String> {
        self.schedule.get(step as usize % self.schedule.len().max(1)).or(dispatch.policy.pin.as_ref()).cloned()
    }

    /// Prices all that is left on each fabric, which spreads the cost of moving there over it.
    fn decide(&self, dispatch: &Dispatch<'_>, policy: Policy) -> Result<(Decision, Arc<Member>), JobError> {
        let (_, _, steps_left) = self.progress();
        dispatch.decide(&policy, |member| self.items(dispatch, member, steps_left))
    }

    /// What `member` must do to make the next `steps_left` tokens.
    fn items(&self, dispatch: &Dispatch<'_>, member: &Member, steps_left: u32) -> Vec<Item> {
        let ((len, ..), shape) = (self.progress(), self.served.shape());
        let (source, cached) = self.source_for(dispatch, member).unzip();
        let (cached, later_steps) = (cached.unwrap_or(self.held(member)), steps_left - 1);
        let missing = cached - self.held(member);
        let moving = || Item::times(move_work(shape, missing), (missing > 0).into());
        let (whole_chunks, last_rows) = ((len - cached - 1) / CHUNK_ROWS, (len - cached - 1) % CHUNK_ROWS + 1);
        let middle_chunk = step_work(shape, (cached + len - last_rows).saturating_sub(CHUNK_ROWS) / 2, CHUNK_ROWS);
        // A step of a few rows still reads every weight once.
        let last_chunk = [1, last_rows].map(|rows| step_work(shape, len - rows, rows)).into_iter();
        let last_chunk = last_chunk.max_by_key(|&work| member.expected_time(work).map(|time| time.busy_ns));
        vec![
            Item::times(load_work(self.served.model.plan()), (!self.served.is_resident(member)).into()),
            Item { elsewhere: source.map(|cache| Arc::clone(&cache.member)), ..moving() },
            moving(),
            Item::times(middle_chunk, whole_chunks.into()),
            Item::times(last_chunk.expect("one of two"), 1),
            Item::times(step_work(shape, len + later_steps / 2, 1), later_steps.into()),
        ]
    }

    fn held(&self, member: &Member) -> u32 {
        self.caches.get(&member.id).map_or(0, |(_, held)| *held)
    }

    /// The sound cache that holds the most of what `member` lacks. An earlier job's counts only on
    /// its own fabric, so that a job never reports as computed on one fabric what came from another.
    fn source_for(&self, dispatch: &Dispatch<'_>, member: &Member) -> Option<Holding> {
        let prefixes = self.prefixes.iter().filter(|(cache, _)| cache.member.id == member.id);
        let sound = self.caches.values().chain(prefixes).filter(|(cache, _)| !dispatch.has_failed(&cache.member));
        sound.filter(|(_, held)| *held > self.held(member)).max_by_key(|(_, held)| *held).cloned()
    }

    pub(crate) fn run(mut self, dispatch: &mut Dispatch<'_>) -> Result<Finished, JobError> {
        let (route, mut member) = self.route(dispatch)?;
        loop {
            let (failures_before, (_, steps_before, _)) = (dispatch.failures.len(), self.progress());
            if self.served.load(dispatch, &member)? && self.bring_cache(dispatch, &member)? {
                if steps_before == 0 {
                    self.itinerary.cached_tokens = self.held(&member);
                }
                self.advance(dispatch, &member)?;
            }
            let (_, step, steps_left) = self.progress();
            self.itinerary.add_steps(&member.id, step - steps_before);
            if steps_before == 0 {
                self.itinerary.prefill_ns = dispatch.run_ns;
            }
            if steps_left == 0 {
                return self.finish(route);
            }

            let mut policy = dispatch.next_policy(failures_before);
            (policy.pin, policy.incumbent) = (self.pin(dispatch, step), Some(member.id.clone()));
            // A deadline does not end a job that has begun, but keeps it from moving to a slower fabric.
            if policy.deadline_ms.take().is_some() && policy.pin.is_none() && !policy.after_failure {
                policy.pin = Some(member.id.clone());
            }
            let (decision, next) = self.decide(dispatch, policy)?;
            if next.id != member.id && self.schedule.is_empty() {
                self.itinerary.reroutes.push(Reroute { step, decision });
            }
            member = next;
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
            let end = cached.min(first + MOST_POSITIONS_PER_MOVE);
            let (work, from) = (move_work(self.served.shape(), end - first), Arc::clone(&source));
            let read = move |station: &mut Station| station.sequences(&from.model_name).read_kv(from.slot, first..end);
            if let Some(rows) = dispatch.run(&source.member, work, read)?
                && dispatch.run(member, work, move |station| station.sequences(&name).write_kv(slot, &rows))?.is_some()
            {
                self.set_held(member, end);
            }
        }
        self.prefixes.clear();
        Ok(!dispatch.has_failed(member))
    }

    /// The prefill and its token, or one run of steps, in the fabric's batch.
    fn advance(&mut self, dispatch: &mut Dispatch<'_>, member: &Arc<Member>) -> Result<(), JobError> {
        let ((len, steps_done, _), held) = (self.progress(), self.held(member));
        let steps = if len - held > 1 || steps_done == 0 || !self.schedule.is_empty() { 1 } else { MOST_STEPS_PER_RUN };
        let work = step_work(self.served.shape(), held, (len - held).min(CHUNK_ROWS));
        let done = member.ride(work, &self.served.name, self.generation.clone(), steps);
        let succeeded = dispatch.account(member, work, done)?.is_some();
        self.set_held(member, if succeeded { self.progress().0 - 1 } else { 0 });
        Ok(())
    }

    fn finish(mut self, route: Decision) -> Result<Finished, JobError> {
        let generation = self.generation.lock();
        let transcript = generation.transcript()?;
        // A cache that came from another fabric is not kept, for the reason given at `source_for`.
        if self.caches.len() == 1
            && let (Some(caller), Some((_, (cache, 1..)))) = (self.caller, self.caches.pop_first())
        {
            self.served.keep_prefix(caller, generation.cached_tokens().into(), cache);
        }
        let mut claims = json!(self.itinerary);
        claims["op"] = "decode".into();
        claims["model"] = json!({"name": self.served.name, "sha256": self.served.model.digests()});
        claims["prompt_tokens"] = transcript.prompt.len().into();
        claims["fabric_schedule"] = self.schedule.into();
        let fabric = self.itinerary.busiest_fabric();
        let output = Output::Generated(Generated::new(transcript, self.itinerary));
        Ok(Finished { fabric, route, output, claims, warnings: self.warnings })
    }
}

impl Itinerary {
    fn add_steps(&mut self, fabric: &str, count: u32) {
        match self.steps.last_mut() {
            Some(run) if run.fabric == fabric => run.count += count,
            _ if count > 0 => self.steps.push(Run { fabric: fabric.into(), count }),
            _ => {}
        }
    }

    /// The first among those that ran the most steps.
    fn busiest_fabric(&self) -> String {
        let mut totals = BTreeMap::<&str, u32>::new();
        self.steps.iter().for_each(|run| *totals.entry(&run.fabric).or_default() += run.count);
        self.steps.iter().rev().max_by_key(|run| totals[&*run.fabric]).expect("a generation has a step").fabric.clone()
    }
}
