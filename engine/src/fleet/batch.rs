//! Continuous batching: the generations on a fabric share each pass over a model's weights.

use std::collections::VecDeque;
use std::sync::mpsc::SyncSender;
use std::time::Instant;

use joulemux_fabrics::{RunError, Sequences};
use joulemux_kernels::decode::{MAX_STEP_ROWS, Row};
use joulemux_scheduler::Time;

use super::member::Done;
use crate::generation::SharedGeneration;

/// A generation that has joined a batch for a run of steps.
pub(super) struct Rider {
    generation: SharedGeneration,
    last_step: u32,
    reply: SyncSender<Done<()>>,
    joined: Instant,
    /// Its rows' share of each step.
    time: Time,
    /// The whole of each step that it had rows in.
    run_ns: u64,
}

impl Rider {
    pub(super) fn new(generation: SharedGeneration, steps: u32, reply: SyncSender<Done<()>>) -> Self {
        let last_step = generation.lock().steps_done() + steps;
        Self { generation, last_step, reply, joined: Instant::now(), time: Time::default(), run_ns: 0 }
    }

    fn leave(self, result: Result<(), RunError>) {
        let queue_ns = (self.joined.elapsed().as_nanos() as u64).saturating_sub(self.run_ns);
        // The job waits for this, so the send cannot fail.
        let _ = self.reply.send(Done { result, time: self.time, run_ns: self.run_ns, queue_ns });
    }
}

/// A model's sequences on one fabric, and the generations that are waiting for their next step.
pub(super) struct Batch {
    pub(super) sequences: Sequences,
    pub(super) riders: VecDeque<Rider>,
}

/// The riders of one step, with their rows.
pub(super) struct Step(Vec<(Rider, Vec<Row>)>);

impl Batch {
    /// Takes one row from each generation that is decoding, and fills the step with prefill. A long
    /// prompt therefore slows the others down but never stops them. Prompts go in order of arrival.
    pub(super) fn next_step(&mut self) -> Step {
        let (mut step, mut room) = (Vec::new(), MAX_STEP_ROWS);
        for decoding_only in [true, false] {
            for _ in 0..self.riders.len() {
                let rider = self.riders.pop_front().expect("counted above");
                let rows = rider.generation.lock().next_rows(&self.sequences, if decoding_only { 2 } else { room });
                if room == 0 || (decoding_only && rows.len() > 1) {
                    self.riders.push_back(rider);
                } else {
                    room -= rows.len();
                    step.push((rider, rows));
                }
            }
        }
        Step(step)
    }

    /// Runs the step, and gives each generation its logits.
    pub(super) fn run(&mut self, Step(step): &Step) -> Result<(), RunError> {
        let rows: Vec<Row> = step.iter().flat_map(|(_, rows)| rows).copied().collect();
        let logits = self.sequences.step(&rows)?;
        let drawing: Vec<_> = step.iter().filter(|(_, rows)| rows.iter().any(|row| row.wants_logits)).collect();
        for ((rider, _), logits) in drawing.iter().zip(logits.chunks((logits.len() / drawing.len().max(1)).max(1))) {
            rider.generation.lock().push(logits);
        }
        Ok(())
    }

    /// Divides the step's time by rows, and answers the riders whose run has ended.
    pub(super) fn settle(&mut self, Step(step): Step, result: &Result<(), RunError>, time: Time) {
        let all_rows: u64 = step.iter().map(|(_, rows)| rows.len() as u64).sum();
        for (mut rider, rows) in step {
            let share = |ns: u64| ns * rows.len() as u64 / all_rows;
            rider.time = rider.time + Time { busy_ns: share(time.busy_ns), cpu_ns: share(time.cpu_ns) };
            rider.run_ns += time.busy_ns;
            let generation = rider.generation.lock();
            let is_over = generation.steps_left() == 0 || generation.steps_done() == rider.last_step;
            drop(generation);
            match rows.last() {
                _ if is_over || result.is_err() => rider.leave(result.clone()),
                Some(row) if !row.wants_logits => self.riders.push_front(rider),
                _ => self.riders.push_back(rider),
            }
        }
    }
}
