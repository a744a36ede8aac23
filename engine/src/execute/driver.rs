//! Takes a generation over the fabrics: runs of steps, each routed anew, with the KV cache following.

use std::collections::BTreeMap;
use std::sync::Arc;

use joulemux_generation::Generation;
use joulemux_protocol::{FabricFailure, JobError, Reroute, StepRun};
use joulemux_scheduler::{Reason, RoutingContext};

use super::computation::RunRules;
use super::execution::Execution;
use super::loading::load_for_job;
use super::pricing::Pricing;
use super::router::{Placement, has_failed};
use crate::device::{Device, SequenceTask, SharedGeneration, Worker};
use crate::models::{HeldRows, KvSlot, PrefixOwner, ServedModel};
use crate::weights::WeightsInUse;
use crate::work::{CHUNK_ROWS, expected_steps, move_work, step_work};
use crate::{Cancel, TokenSink};

/// The most steps between two routing decisions.
const MAX_STEPS_PER_RUN: u32 = 64;
/// KV rows travel in pieces, so that a long context needs little memory on the way.
const MAX_POSITIONS_PER_MOVE: u32 = 256;

pub(super) struct DecodeDriver {
    /// Declared first, so that the weights are idle if this is the last to hold the model.
    _in_use: WeightsInUse,
    pub(super) served: Arc<ServedModel>,
    pub(super) generation: SharedGeneration,
    pub(super) cancel: Cancel,
    pub(super) sink: Option<TokenSink>,
    pub(super) schedule: Vec<String>,
    pub(super) is_open_ended: bool,
    /// The caller's earlier rows that hold a start of the prompt.
    pub(super) prefixes: Vec<HeldRows>,
    /// The generation's own rows on each fabric that it has visited.
    own_rows: BTreeMap<String, HeldRows>,
    pub(super) placements: StepPlacements,
    /// The fabrics that were given steps.
    pub(super) authors: Vec<Arc<Device>>,
}

/// Where a generation's steps ran.
#[derive(Default)]
pub(super) struct StepPlacements {
    pub(super) steps: Vec<StepRun>,
    pub(super) reroutes: Vec<Reroute>,
    /// Prompt tokens whose rows came from an earlier job.
    pub(super) cached_tokens: u32,
    pub(super) prefill_us: u64,
}

impl StepPlacements {
    fn add_steps(&mut self, fabric: &str, count: u32) {
        match self.steps.last_mut() {
            Some(run) if run.fabric == fabric => run.count += count,
            _ if count > 0 => self.steps.push(StepRun { fabric: fabric.into(), count }),
            _ => {}
        }
    }

    fn steps_on(&self, fabric: &str) -> u32 {
        self.steps.iter().filter(|run| run.fabric == fabric).map(|run| run.count).sum()
    }
}

impl DecodeDriver {
    pub(super) fn new(served: Arc<ServedModel>, generation: Generation) -> Self {
        Self {
            _in_use: served.weights.hold(),
            served,
            generation: SharedGeneration::new(generation),
            cancel: Cancel::default(),
            sink: None,
            schedule: Vec::new(),
            is_open_ended: false,
            prefixes: Vec::new(),
            own_rows: BTreeMap::new(),
            placements: StepPlacements::default(),
            authors: Vec::new(),
        }
    }

    /// Prices what is left of the generation.
    pub(super) fn pricing<'a>(&'a self, failures: &'a [FabricFailure]) -> Pricing<'a> {
        let generation = self.generation.lock();
        Pricing {
            driver: self,
            failures,
            token_count: generation.token_count(),
            expected_steps: expected_steps(generation.steps_left(), self.is_open_ended),
        }
    }

    /// How many of the generation's positions are on `device`.
    pub(super) fn held(&self, device: &Device) -> u32 {
        self.own_rows.get(&device.id).map_or(0, |rows| rows.positions)
    }

    /// The sound rows that hold the most of what `device` lacks. An earlier job's count only on
    /// their own fabric, so that a job never reports as computed on one fabric what came from another.
    pub(super) fn source_for(&self, device: &Device, failures: &[FabricFailure]) -> Option<HeldRows> {
        let prefixes = self.prefixes.iter().filter(|rows| rows.kv.device.id == device.id);
        let sound = self.own_rows.values().chain(prefixes).filter(|rows| !has_failed(failures, &rows.kv.device));
        sound.filter(|rows| rows.positions > self.held(device)).max_by_key(|rows| rows.positions).cloned()
    }

    /// Runs the generation to its end.
    pub(super) fn run_with_failover(
        &mut self,
        execution: &mut Execution<'_>,
        rules: &RunRules<'_>,
        mut placement: Placement,
    ) -> Result<(), JobError> {
        self.served.load_credit.lock().unwrap().note(&placement.decision);
        loop {
            let failures_before = execution.failures.len();
            self.run_placed(execution, &placement)?;
            if self.generation.lock().steps_left() == 0 {
                return Ok(());
            }
            let after_failure = execution.failures.len() > failures_before;
            // An exploration was paid for whole, and would learn nothing by leaving at once.
            let stays = rules.must_stay || placement.decision.reason == Reason::Exploring;
            if after_failure || !stays {
                let context = RoutingContext { after_failure, ..rules.later_context(execution) };
                placement = self.reroute(execution, rules, context, &placement.device)?;
            }
        }
    }

    /// Brings the weights and the KV rows to the fabric, and makes one run of steps there.
    fn run_placed(&mut self, execution: &mut Execution<'_>, placement: &Placement) -> Result<(), JobError> {
        let device = &placement.device;
        let steps_before = self.steps_done();
        if load_for_job(execution, &self.served.weights, device)? && self.bring_rows(execution, device)? {
            if steps_before == 0 {
                self.placements.cached_tokens = self.held(device);
            }
            self.run_steps(execution, placement)?;
        }
        self.placements.add_steps(&device.id, self.steps_done() - steps_before);
        if steps_before == 0 {
            self.placements.prefill_us = execution.spent.timing().run_us;
        }
        Ok(())
    }

    fn reroute(
        &mut self,
        execution: &Execution<'_>,
        rules: &RunRules<'_>,
        mut context: RoutingContext,
        incumbent: &Device,
    ) -> Result<Placement, JobError> {
        let step = self.steps_done();
        context.incumbent = Some(incumbent.id.clone());
        if !self.schedule.is_empty() {
            context.pin = Some(self.schedule[step as usize % self.schedule.len()].clone());
        }
        let placement = self.pricing(&execution.failures).place_rest(&execution.router(rules.policy), context)?;
        if placement.device.id != incumbent.id && self.schedule.is_empty() {
            self.placements.reroutes.push(Reroute { step, decision: placement.decision.clone() });
        }
        Ok(placement)
    }

    fn steps_done(&self) -> u32 {
        self.generation.lock().steps_done()
    }

    fn set_held(&mut self, device: &Arc<Device>, positions: u32) {
        let rows = self.own_rows.entry(device.id.clone()).or_insert_with(|| {
            let slot = self.generation.lock().slot();
            let kv = KvSlot { device: Arc::clone(device), model: self.served.weights.key, slot };
            HeldRows { kv: Arc::new(kv), positions }
        });
        rows.positions = positions;
    }

    /// Brings `device` the KV rows that it lacks and another slot has. Returns whether it is still sound.
    fn bring_rows(&mut self, execution: &mut Execution<'_>, device: &Arc<Device>) -> Result<bool, JobError> {
        // The entry is made first, so that the slot is released whatever happens.
        self.set_held(device, self.held(device));
        let slot = self.generation.lock().slot();
        // If the source fails, `device` computes the rest again from the tokens.
        while !execution.has_failed(device)
            && let Some(source) = self.source_for(device, &execution.failures)
        {
            let first = self.held(device);
            let end = source.positions.min(first + MAX_POSITIONS_PER_MOVE);
            let work = move_work(self.served.shape(), end - first);
            let from = Arc::clone(&source.kv);
            let read = move |worker: &mut Worker| {
                let sequences = worker.sequences(from.model)?;
                // A fabric that has been cleared since has forgotten the rows.
                (sequences.held(from.slot) >= end).then(|| sequences.read_kv(from.slot, first..end)).transpose()
            };
            let Some(read) = execution.run(&source.kv.device, work, read)? else { continue };
            let Some(rows) = read else { break };
            let model = self.served.weights.key;
            let write = move |worker: &mut Worker| worker.sequences(model)?.write_kv(slot, &rows);
            if execution.run(device, work, write)?.is_some() {
                self.set_held(device, end);
            }
        }
        self.prefixes.clear();
        Ok(!execution.has_failed(device))
    }

    /// The prefill and its token, or one run of steps, in the fabric's batch.
    fn run_steps(&mut self, execution: &mut Execution<'_>, placement: &Placement) -> Result<(), JobError> {
        let Placement { decision, device } = placement;
        let steps_before = self.steps_done();
        let held = self.held(device);
        let missing = self.generation.lock().token_count() - held;
        let is_single = missing > 1 || steps_before == 0 || !self.schedule.is_empty();
        let task = SequenceTask {
            model: self.served.weights.key,
            generation: self.generation.clone(),
            steps: if is_single { 1 } else { MAX_STEPS_PER_RUN },
            step_work: step_work(self.served.shape(), held, missing.min(CHUNK_ROWS)),
            cancel: self.cancel.clone(),
            sink: self.sink.clone(),
        };
        let account = execution.spent.account(device);
        let has_succeeded = execution.charge(device, device.generate(account, decision.threads, task))?.is_some();
        let is_author = has_succeeded || self.steps_done() > steps_before;
        if is_author && !self.authors.iter().any(|author| author.id == device.id) {
            self.authors.push(Arc::clone(device));
        }
        let computed = self.generation.lock().cached_tokens().len() as u32;
        self.set_held(device, if has_succeeded { computed } else { 0 });
        Ok(())
    }

    /// The first among the fabrics that ran the most steps.
    pub(super) fn busiest(&self) -> Arc<Device> {
        let busiest = self.authors.iter().rev().max_by_key(|author| self.placements.steps_on(&author.id));
        Arc::clone(busiest.expect("a generation ends on a fabric"))
    }

    /// Leaves the KV rows for the caller's next prompt. Those that came from another fabric are not
    /// kept, for the reason given at `source_for`.
    pub(super) fn keep_prefix(&mut self, owner: PrefixOwner) {
        if self.own_rows.len() == 1
            && let Some((_, HeldRows { kv, positions: 1.. })) = self.own_rows.pop_first()
        {
            self.served.prefixes.insert(owner, self.generation.lock().cached_tokens().into(), kv);
        }
    }
}
