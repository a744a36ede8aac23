//! Continuous batching: the generations on a fabric share each pass over a model's weights.

use std::collections::VecDeque;
use std::sync::mpsc::SyncSender;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use joulemux_fabrics::{Fabric, RunError, Sequences};
use joulemux_generation::{GeneratedToken, Generation};
use joulemux_kernels::Refusal;
use joulemux_kernels::decode::{MAX_STEP_ROWS, Row, Shape};
use joulemux_protocol::TokenEvent;
use joulemux_scheduler::Work;

use super::{AccountId, Device, TaskResult, TimeAtPower, TimedSpan, catch_panic};
use crate::weights::ModelKey;
use crate::work::batch_work;
use crate::{Cancel, TokenSink};

/// A generation as its job and the fabric that is stepping it both hold it. They take turns.
#[derive(Clone)]
pub(crate) struct SharedGeneration(Arc<Mutex<Generation>>);

impl SharedGeneration {
    pub(crate) fn new(generation: Generation) -> Self {
        Self(Arc::new(Mutex::new(generation)))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Generation> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A run of a generation's steps.
pub(crate) struct SequenceTask {
    pub(crate) model: ModelKey,
    pub(crate) generation: SharedGeneration,
    pub(crate) steps: u32,
    /// The size of the first.
    pub(crate) step_work: Work,
    pub(crate) cancel: Cancel,
    pub(crate) sink: Option<TokenSink>,
}

/// A generation that is in a batch.
pub(crate) struct RunningSequence {
    task: SequenceTask,
    last_step: u32,
    fabric_id: Arc<str>,
    account: AccountId,
    threads: u32,
    queued: Instant,
    /// Its rows' share of each step.
    usage: TimeAtPower,
    /// The whole of each step that it had rows in.
    run_ns: u64,
    reply: SyncSender<TaskResult<()>>,
}

impl RunningSequence {
    pub(super) fn new(
        task: SequenceTask,
        fabric_id: &str,
        account: AccountId,
        threads: u32,
        reply: SyncSender<TaskResult<()>>,
    ) -> Self {
        let last_step = task.generation.lock().steps_done() + task.steps;
        Self {
            task,
            last_step,
            fabric_id: fabric_id.into(),
            account,
            threads,
            queued: Instant::now(),
            usage: TimeAtPower::default(),
            run_ns: 0,
            reply,
        }
    }

    pub(super) fn model(&self) -> ModelKey {
        self.task.model
    }

    fn accept_logits(&self, rows: &[Row], logits: &[i32]) {
        let mut generation = self.task.generation.lock();
        for GeneratedToken { token, text, logprob } in generation.accept_logits(rows, logits) {
            if let Some(sink) = &self.task.sink {
                sink.send(TokenEvent { token, text, fabric: Arc::clone(&self.fabric_id), logprob });
            }
        }
        if self.task.cancel.is_cancelled() {
            generation.cancel();
        }
    }

    fn is_done(&self) -> bool {
        let generation = self.task.generation.lock();
        generation.steps_left() == 0 || generation.steps_done() == self.last_step
    }

    pub(super) fn finish(self, result: Result<(), RunError>) {
        let queue_ns = (self.queued.elapsed().as_nanos() as u64).saturating_sub(self.run_ns);
        // The job waits for this, so the send cannot fail.
        _ = self.reply.send(TaskResult { result, usage: self.usage, run_ns: self.run_ns, queue_ns });
    }
}

/// A model's sequences on one fabric, and the generations that are waiting for their next step.
pub(super) struct Batch {
    pub(super) sequences: Sequences,
    shape: Shape,
    running: VecDeque<RunningSequence>,
}

/// The generations of one step, each with its rows.
type ScheduledStep = Vec<(RunningSequence, Vec<Row>)>;

impl Batch {
    pub(super) fn new(sequences: Sequences, shape: Shape) -> Self {
        Self { sequences, shape, running: VecDeque::new() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.running.is_empty()
    }

    pub(super) fn add(&mut self, sequence: RunningSequence) {
        self.running.push_back(sequence);
    }

    pub(super) fn fail(self, error: &RunError) {
        for sequence in self.running {
            sequence.finish(Err(error.clone()));
        }
    }

    /// Runs one step, divides its cost by rows, and answers the generations whose run has ended.
    pub(super) fn step(&mut self, device: &Device, fabric: &dyn Fabric) {
        let step = self.schedule();
        let rows: Vec<Row> = step.iter().flat_map(|(_, rows)| rows).copied().collect();
        let shares: Vec<_> = step.iter().map(|(sequence, rows)| (sequence.account, rows.len() as u64)).collect();
        // Each generation chose its threads as if it were alone, and a shared step is heavier.
        let threads = if let [(alone, _)] = &step[..] { alone.threads } else { device.all_threads() };
        let work = batch_work(&self.shape, &rows);

        let span = TimedSpan::begin(device, fabric, threads);
        let result = catch_panic(|| self.run(&step, &rows));
        let (time, usages) = span.end_shared(fabric, work, &shares);

        if result.is_ok() {
            device.observe(work, threads, time);
        }
        for (index, ((mut sequence, _), usage)) in step.into_iter().zip(usages).enumerate() {
            let result = match &result {
                Ok(results) => results[index].clone().map_err(RunError::from),
                Err(error) => Err(error.clone()),
            };
            sequence.usage.add(&usage);
            sequence.run_ns += time.busy_ns;
            if result.is_err() || sequence.is_done() {
                sequence.finish(result);
            } else {
                self.running.push_back(sequence);
            }
        }
    }

    /// Gives each generation an equal share of the step's rows, and what one cannot use to the rest.
    /// A long prompt therefore slows the others down but never stops them. If there are more
    /// generations than rows, they take turns.
    fn schedule(&mut self) -> ScheduledStep {
        let mut step = ScheduledStep::new();
        for sequence in self.running.drain(..self.running.len().min(MAX_STEP_ROWS)) {
            let generation = sequence.task.generation.lock();
            let rows = self.sequences.rows_to_run(generation.slot(), |held| generation.next_rows(held));
            drop(generation);
            step.push((sequence, rows));
        }
        step.sort_by_key(|(_, rows)| rows.len());
        let mut room = MAX_STEP_ROWS;
        for (sharing, (_, rows)) in (1..=step.len()).rev().zip(&mut step) {
            rows.truncate(room / sharing);
            room -= rows.len();
        }
        step
    }

    /// Gives each generation the logits of its rows. One that saturates fails alone.
    fn run(&mut self, step: &ScheduledStep, rows: &[Row]) -> Result<Vec<Result<(), Refusal>>, RunError> {
        let output = self.sequences.step_unchecked(rows)?;
        let mut logits = &output.logits[..];
        let mut flags = &output.flags[..];
        let mut results = Vec::new();
        for (sequence, rows) in step {
            let len = rows.iter().filter(|row| row.wants_logits).count() * self.shape.vocabulary;
            let own_logits = logits.split_off(..len).expect("a row of logits for each row that wants one");
            let own_flags = flags.split_off(..rows.len()).expect("flags for each row");
            let checked = self.sequences.check_range(rows, own_logits, own_flags);
            results.push(checked.map(|()| sequence.accept_logits(rows, own_logits)));
        }
        Ok(results)
    }
}
