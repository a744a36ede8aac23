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
    /// Gives each generation an equal share of the step's rows, and what one cannot use to the rest.
    /// A long prompt therefore slows the others down but never stops them. If there are more
    /// generations than rows, they take turns.
    pub(super) fn next_step(&mut self) -> Step {
        let riders = self.riders.drain(..self.riders.len().min(MAX_STEP_ROWS));
        let with_rows = |rider: Rider| {
            let rows = rider.generation.lock().next_rows(&self.sequences);
            (rider, rows)
        };
        let mut step: Vec<(Rider, Vec<Row>)> = riders.map(with_rows).collect();
        step.sort_by_key(|(_, rows)| rows.len());
        let mut room = MAX_STEP_ROWS;
        for (sharing, (_, rows)) in (1..=step.len()).rev().zip(&mut step) {
            rows.truncate(room / sharing);
            room -= rows.len();
        }
        Step(step)
    }

    /// Runs the step, and gives each generation its logits.
    pub(super) fn run(&mut self, Step(step): &Step) -> Result<(), RunError> {
        let rows: Vec<Row> = step.iter().flat_map(|(_, rows)| rows).copied().collect();
        let logits = self.sequences.step(&rows)?;
        let wanting = |rows: &[Row]| rows.iter().filter(|row| row.wants_logits).count();
        let (vocabulary, mut rest) = (logits.len() / wanting(&rows).max(1), &logits[..]);
        for (rider, rows) in step {
            let own =
                rest.split_off(..wanting(rows) * vocabulary).expect("a row of logits for each row that wants one");
            rider.generation.lock().take(rows, own);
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
            if is_over || result.is_err() {
                rider.leave(result.clone());
            } else {
                self.riders.push_back(rider);
            }
        }
    }
}
