//! A decode job: runs of steps, each routed anew, with the KV cache following the generation.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use joulemux_kernels::decode::{MAX_STEP_ROWS, Shape, Slot};
use joulemux_model::Model;
use joulemux_scheduler::{Decision, Policy};
use serde::Serialize;
use serde_json::json;

use super::dispatch::{Dispatch, Item};
use super::generation::Generation;
use super::request::DecodeTask;
use super::response::{Finished, Generated, Output};
use crate::JobError;
use crate::fleet::Member;
use crate::fleet::workload::{load_work, move_work, step_work};

/// The most steps between two routing decisions.
const MOST_STEPS_PER_RUN: u32 = 32;
/// KV rows travel in pieces, so that a long context needs little memory on the way.
const MOST_POSITIONS_PER_MOVE: u32 = 512;
const CHUNK_ROWS: u32 = MAX_STEP_ROWS as u32;

/// A model under the name that jobs call it by.
#[derive(Clone)]
pub(crate) struct ServedModel {
    pub(crate) name: String,
    pub(crate) model: Arc<Model>,
}

/// Consecutive steps on one fabric.
#[derive(Debug, Serialize)]
pub(super) struct Run {
    fabric: String,
    count: u32,
}

/// A later decision that moved the generation.
#[derive(Debug, Serialize)]
pub(super) struct Reroute {
    step: u32,
    #[serde(flatten)]
    decision: Decision,
}

pub(crate) struct DecodeJob {
    served: ServedModel,
    generation: Arc<Mutex<Generation>>,
    slot: Slot,
    schedule: Vec<String>,
    /// How many positions of the generation each fabric holds.
    caches: BTreeMap<String, (Arc<Member>, u32)>,
    warnings: Vec<String>,
}

impl ServedModel {
    fn shape(&self) -> &Shape {
        self.model.plan().shape()
    }

    /// Puts the weights where a long generation would run, so that the first job need not wait for them.
    pub(crate) fn preload(&self, dispatch: &mut Dispatch<'_>) -> Result<(), JobError> {
        loop {
            let (_, member) =
                dispatch.decide(&Policy::default(), |_| vec![Item::times(step_work(self.shape(), 0, 1), 256)])?;
            if self.load(dispatch, &member)? {
                return Ok(());
            }
        }
    }

    /// Returns whether the weights are now on the fabric.
    fn load(&self, dispatch: &mut Dispatch<'_>, member: &Arc<Member>) -> Result<bool, JobError> {
        if !self.is_resident(member) {
            let Self { name, model } = self.clone();
            let work = (load_work(model.plan()), 1);
            if dispatch.run(member, work, move |station| Ok(station.model(&name, model.plan()).map(drop)?))?.is_some() {
                member.resident.lock().unwrap().insert(self.name.clone());
            }
        }
        Ok(self.is_resident(member))
    }

    fn is_resident(&self, member: &Member) -> bool {
        member.resident.lock().unwrap().contains(&self.name)
    }
}

impl DecodeJob {
    pub(crate) fn new(task: DecodeTask, served: ServedModel) -> Result<Self, JobError> {
        let mut warnings = Vec::new();
        let generation = Generation::new(&task, Arc::clone(&served.model), &mut warnings)?;
        let (slot, generation) = (generation.slot, Arc::new(Mutex::new(generation)));
        Ok(Self { served, generation, slot, schedule: task.schedule, caches: BTreeMap::new(), warnings })
    }

    /// A fabric that panicked in a step has left the tokens as they were, so they are still good.
    fn generation(generation: &Mutex<Generation>) -> std::sync::MutexGuard<'_, Generation> {
        generation.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    /// The tokens so far, the steps done, and the most steps left.
    fn progress(&self) -> (u32, u32, u32) {
        let generation = Self::generation(&self.generation);
        (generation.len(), generation.steps_done(), generation.steps_left())
    }

    /// Where the job would start. Every entry of a schedule is checked first.
    pub(crate) fn route(&self, dispatch: &Dispatch<'_>) -> Result<(Decision, Arc<Member>), JobError> {
        for pin in &self.schedule {
            self.decide(dispatch, Policy { pin: Some(pin.clone()), deadline_ms: None, ..dispatch.policy.clone() })?;
        }
        self.decide(dispatch, Policy { pin: self.pin(dispatch, 0), ..dispatch.policy.clone() })
    }

    fn pin(&self, dispatch: &Dispatch<'_>, step: u32) -> Option<String> {
        self.schedule.get(step as usize % self.schedule.len().max(1)).or(dispatch.policy.pin.as_ref()).cloned()
    }

    /// Prices all that is left on each fabric, which spreads the cost of moving there over it.
    fn decide(&self, dispatch: &Dispatch<'_>, policy: Policy) -> Result<(Decision, Arc<Member>), JobError> {
        let ((len, _, steps_left), shape) = (self.progress(), self.served.shape());
        let (source, cached) = self.fullest_cache(dispatch).unzip();
        let (cached, later_steps) = (cached.unwrap_or(0), steps_left - 1);
        let (whole_chunks, last_rows) = ((len - cached - 1) / CHUNK_ROWS, (len - cached - 1) % CHUNK_ROWS + 1);
        dispatch.decide(&policy, |member| {
            let missing = cached.saturating_sub(self.held(member));
            let moving = || Item::times(move_work(shape, missing), (missing > 0).into());
            // A step of a few rows still reads every weight once.
            let last_chunk = [1, last_rows].map(|rows| step_work(shape, len - rows, rows));
            let last_chunk =
                last_chunk.into_iter().max_by_key(|&work| member.expected_time(work).map(|time| time.busy_ns));
            vec![
                Item::times(load_work(self.served.model.plan()), (!self.served.is_resident(member)).into()),
                Item { elsewhere: source.clone(), ..moving() },
                moving(),
                Item::times(
                    step_work(shape, (cached + len - last_rows).saturating_sub(CHUNK_ROWS) / 2, CHUNK_ROWS),
                    whole_chunks.into(),
                ),
                Item::times(last_chunk.expect("one of two"), 1),
                Item::times(step_work(shape, len + later_steps / 2, 1), later_steps.into()),
            ]
        })
    }

    fn held(&self, member: &Member) -> u32 {
        self.caches.get(&member.id).map_or(0, |(_, held)| *held)
    }

    fn fullest_cache(&self, dispatch: &Dispatch<'_>) -> Option<(Arc<Member>, u32)> {
        let sound = self.caches.values().filter(|(member, _)| dispatch.failures.iter().all(|(id, _)| *id != member.id));
        sound.max_by_key(|(_, held)| *held).cloned()
    }

    pub(crate) fn run(mut self, dispatch: &mut Dispatch<'_>) -> Result<Finished, JobError> {
        let (route, mut member) = self.route(dispatch)?;
        let (mut runs, mut reroutes, mut prefill_ns) = (Vec::<Run>::new(), Vec::new(), 0);
        loop {
            let (failures_before, (_, steps_before, _)) = (dispatch.failures.len(), self.progress());
            if self.served.load(dispatch, &member)? && self.move_cache(dispatch, &member)? {
                self.advance(dispatch, &member)?;
            }
            let (_, step, steps_left) = self.progress();
            match runs.last_mut() {
                Some(run) if run.fabric == member.id => run.count += step - steps_before,
                _ if step > steps_before => runs.push(Run { fabric: member.id.clone(), count: step - steps_before }),
                _ => {}
            }
            if steps_before == 0 {
                prefill_ns = dispatch.run_ns;
            }
            if steps_left == 0 {
                return self.finish(route, runs, reroutes, prefill_ns);
            }
            // The deadline was a condition for starting. It does not end a job that has begun.
            let (pin, incumbent) = (self.pin(dispatch, step), Some(member.id.clone()));
            let mut policy = Policy { pin, incumbent, deadline_ms: None, ..dispatch.next_policy(failures_before) };
            if dispatch.policy.deadline_ms.is_some() && policy.pin.is_none() && !policy.after_failure {
                // Without the deadline a slower fabric might win, so the job stays where it was sent.
                policy.pin = Some(member.id.clone());
            }
            let (decision, next) = self.decide(dispatch, policy)?;
            if next.id != member.id && self.schedule.is_empty() {
                reroutes.push(Reroute { step, decision });
            }
            member = next;
        }
    }

    /// Brings `member` the KV rows that it lacks. Returns whether it is still sound.
    fn move_cache(&mut self, dispatch: &mut Dispatch<'_>, member: &Arc<Member>) -> Result<bool, JobError> {
        // If the source fails, `member` computes the rest again from the tokens.
        while let Some((source, cached)) =
            self.fullest_cache(dispatch).filter(|&(_, cached)| cached > self.held(member))
        {
            let (first, slot) = (self.held(member), self.slot);
            let end = cached.min(first + MOST_POSITIONS_PER_MOVE);
            let work = (move_work(self.served.shape(), end - first), 1);
            let ServedModel { name, model } = self.served.clone();
            let read = dispatch
                .run(&source, work, move |station| station.model(&name, model.plan())?.read_kv(slot, first..end))?;
            let Some(rows) = read else { continue };
            let ServedModel { name, model } = self.served.clone();
            if dispatch
                .run(member, work, move |station| station.model(&name, model.plan())?.write_kv(slot, &rows))?
                .is_none()
            {
                return Ok(false);
            }
            self.caches.insert(member.id.clone(), (Arc::clone(member), end));
        }
        Ok(true)
    }

    /// One chunk of prefill, or one run of steps.
    fn advance(&mut self, dispatch: &mut Dispatch<'_>, member: &Arc<Member>) -> Result<(), JobError> {
        let ((len, steps_done, steps_left), held) = (self.progress(), self.held(member));
        let rows = (len - held).min(CHUNK_ROWS);
        let alone = rows > 1 || steps_done == 0 || !self.schedule.is_empty();
        let most_steps = if alone { 1 } else { steps_left.min(MOST_STEPS_PER_RUN) };
        let (ServedModel { name, model }, generation) = (self.served.clone(), Arc::clone(&self.generation));
        // The entry is made first, so that the slot is released whatever happens.
        self.caches.insert(member.id.clone(), (Arc::clone(member), held));
        let held =
            dispatch.run(member, (step_work(self.served.shape(), held, rows), most_steps.into()), move |station| {
                let (sequences, mut generation) = (station.model(&name, model.plan())?, Self::generation(&generation));
                generation.advance(sequences, most_steps).map(|()| sequences.held(generation.slot))
            })?;
        self.caches.insert(member.id.clone(), (Arc::clone(member), held.unwrap_or(0)));
        Ok(())
    }

    fn finish(
        &mut self,
        route: Decision,
        steps: Vec<Run>,
        reroutes: Vec<Reroute>,
        prefill_ns: u64,
    ) -> Result<Finished, JobError> {
        let transcript = Self::generation(&self.generation).transcript()?;
        let total_steps = |id: &str| steps.iter().filter(|run| run.fabric == id).map(|run| run.count).sum::<u32>();
        let busiest = self.caches.keys().rev().max_by_key(|id| total_steps(id)).expect("a generation has a step");
        let claims = json!({
            "op": "decode",
            "model": {"name": self.served.name, "sha256": self.served.model.digests()},
            "prompt_tokens": transcript.prompt.len(),
            "fabric_schedule": self.schedule,
            "steps": steps,
            "reroutes": reroutes,
        });
        let (fabric, warnings) = (busiest.clone(), std::mem::take(&mut self.warnings));
        Ok(Finished {
            fabric,
            route,
            output: Output::Generated(Generated::new(transcript, steps, reroutes, prefill_ns)),
            claims,
            warnings,
        })
    }
}

impl Drop for DecodeJob {
    fn drop(&mut self) {
        for (member, _) in self.caches.values() {
            let (name, slot) = (self.served.name.clone(), self.slot);
            member
                .post(move |station| station.resident(&name).into_iter().for_each(|sequences| sequences.release(slot)));
        }
    }
}
