//! Continuous batching: the generations on a fabric share each pass over a model's weights.

use std::collections::VecDeque;
use std::sync::mpsc::SyncSender;
use std::time::Instant;

use joulemux_fabrics::{Fabric, RunError, Sequences};
use joulemux_kernels::decode::{MAX_STEP_ROWS, Row, Shape};

use super::Member;
use super::member::Done;
use super::tab::{Lap, Ticket};
use super::work::batch_work;
use super::worker::guarded;
use crate::energy::Bill;
use crate::generation::SharedGeneration;

/// A generation that has joined a batch for a run of steps.
pub(super) struct Rider {
    ticket: Ticket,
    generation: SharedGeneration,
    last_step: u32,
    reply: SyncSender<Done<()>>,
    joined: Instant,
    /// Its rows' share of each step.
    bill: Bill,
    /// The whole of each step that it had rows in.
    run_ns: u64,
}

impl Rider {
    pub(super) fn new(ticket: Ticket, generation: SharedGeneration, steps: u32, reply: SyncSender<Done<()>>) -> Self {
        let last_step = generation.lock().steps_done() + steps;
        Self { ticket, generation, last_step, reply, joined: Instant::now(), bill: Bill::default(), run_ns: 0 }
    }

    fn has_arrived(&self) -> bool {
        let generation = self.generation.lock();
        generation.steps_left() == 0 || generation.steps_done() == self.last_step
    }

    pub(super) fn leave(self, result: Result<(), RunError>) {
        let queue_ns = (self.joined.elapsed().as_nanos() as u64).saturating_sub(self.run_ns);
        // The job waits for this, so the send cannot fail.
        let _ = self.reply.send(Done { result, bill: self.bill, run_ns: self.run_ns, queue_ns });
    }
}

/// A model's sequences on one fabric, and the generations that are waiting for their next step.
pub(super) struct Batch {
    pub(super) sequences: Sequences,
    shape: Shape,
    riders: VecDeque<Rider>,
}

impl Batch {
    pub(super) fn new(sequences: Sequences, shape: Shape) -> Self {
        Self { sequences, shape, riders: VecDeque::new() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.riders.is_empty()
    }

    pub(super) fn board(&mut self, rider: Rider) {
        self.riders.push_back(rider);
    }

    pub(super) fn fail(self, error: &RunError) {
        self.riders.into_iter().for_each(|rider| rider.leave(Err(error.clone())));
    }

    /// Runs one step, divides its cost by rows, and answers the riders whose run has ended.
    pub(super) fn step(&mut self, member: &Member, fabric: &dyn Fabric) {
        let step = self.next_step();
        let rows: Vec<Row> = step.iter().flat_map(|(_, rows)| rows).copied().collect();
        let shares: Vec<_> = step.iter().map(|(rider, rows)| (rider.ticket, rows.len() as u64)).collect();
        // Each generation chose its threads as if it were alone, and a shared step is heavier.
        let threads = if let [(alone, _)] = shares[..] { alone.threads } else { member.thread_counts[0] };
        let (work, lap) = (batch_work(&self.shape, &rows), Lap::begin(member, fabric, threads));
        let result = guarded(|| self.run(&step, &rows));
        let (time, bills) = lap.end_shared(fabric, work, &shares);
        if result.is_ok() {
            member.observe(work, threads, time);
        }
        for ((mut rider, _), bill) in step.into_iter().zip(bills) {
            rider.bill.add(&bill);
            rider.run_ns += time.busy_ns;
            if result.is_err() || rider.has_arrived() {
                rider.leave(result.clone());
            } else {
                self.riders.push_back(rider);
            }
        }
    }

    /// Gives each generation an equal share of the step's rows, and what one cannot use to the rest.
    /// A long prompt therefore slows the others down but never stops them. If there are more
    /// generations than rows, they take turns.
    fn next_step(&mut self) -> Vec<(Rider, Vec<Row>)> {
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
        step
    }

    /// Gives each generation the logits of its rows.
    fn run(&mut self, step: &[(Rider, Vec<Row>)], rows: &[Row]) -> Result<(), RunError> {
        let logits = self.sequences.step(rows)?;
        let mut rest = &logits[..];
        for (rider, rows) in step {
            let len = rows.iter().filter(|row| row.wants_logits).count() * self.shape.vocabulary;
            let own = rest.split_off(..len).expect("a row of logits for each row that wants one");
            rider.generation.lock().take(rows, own);
        }
        Ok(())
    }
}
