//! A machine whose true joules are known, with a simulated clock. It drives the real poller and books.

use std::collections::HashMap;

use crate::books::Books;
use crate::clock::MILLISECOND_US;
use crate::poller::{Pace, Poller};
use crate::sensor::{Channel, Hardware, Load, Quantity, Sample, Spec};
use crate::{MeterError, MeterInfo, MeterSource, MeterStatement, Share, Span};

/// A linear congruential generator, of which only the high bits are used.
pub(super) struct Dice(u64);

impl Dice {
    pub(super) fn new(seed: u64) -> Self {
        Self(seed.wrapping_mul(0x2545_F491_4F6C_DD1D).rotate_left(29))
    }

    pub(super) fn between(&mut self, low: f64, high: f64) -> f64 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        low + (high - low) * (self.0 >> 11) as f64 / (1u64 << 53) as f64
    }

    /// A factor within `spread` of 1.
    pub(super) fn factor(&mut self, spread: f64) -> f64 {
        self.between(1.0 - spread, 1.0 + spread)
    }

    pub(super) fn whole(&mut self, low: u64, high: u64) -> u64 {
        self.between(low as f64, high as f64) as u64
    }
}

#[derive(Clone, Copy)]
pub(super) struct Machine {
    pub(super) hardware: Hardware,
    pub(super) quantity: Quantity,
    pub(super) tick_ms: u64,
    pub(super) idle_w: f64,
    /// What a core draws for other processes, and for this one outside its spans.
    pub(super) others_w: f64,
    pub(super) stray_w: f64,
    /// How far the power wanders, and how far the counter is off, as shares.
    pub(super) noise: f64,
    pub(super) sensor_error: f64,
}

pub(super) const HOST: Machine = Machine {
    hardware: Hardware::Host { cores: 4 },
    quantity: Quantity::Energy { range_uj: Some(262_143_328_850) },
    tick_ms: 5,
    idle_w: 10.0,
    others_w: 15.0,
    stray_w: 15.0,
    noise: 0.01,
    sensor_error: 0.0,
};

pub(super) const GPU: Machine = Machine {
    hardware: Hardware::Gpu,
    quantity: Quantity::Energy { range_uj: None },
    tick_ms: 100,
    idle_w: 50.0,
    others_w: 250.0,
    ..HOST
};

/// Runs one task after another, with pauses.
#[derive(Clone, Copy)]
pub(super) struct Client {
    pub(super) owner: u64,
    pub(super) cores: f64,
    /// Per core, or for the whole GPU.
    pub(super) true_w: f64,
    pub(super) expected_w: f64,
    pub(super) calibrated: bool,
    pub(super) task_ms: u64,
    pub(super) pause_ms: u64,
}

impl Client {
    pub(super) fn calibrated(owner: u64, true_w: f64, expected_w: f64) -> Self {
        Self { owner, cores: 1.0, true_w, expected_w, calibrated: true, task_ms: 7, pause_ms: 0 }
    }

    pub(super) fn rated(owner: u64, true_w: f64) -> Self {
        Self { calibrated: false, ..Self::calibrated(owner, true_w, 2.76) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    Freeze,
    Vanish,
    Absurd,
    Reset,
}

pub(super) struct World {
    pub(super) machine: Machine,
    pub(super) dice: Dice,
    pub(super) books: Books,
    pub(super) now_us: u64,
    pub(super) other_cores: f64,
    pub(super) stray_cores: f64,
    pub(super) fault: Option<Fault>,
    /// The truth: each owner's energy above idle, and the whole domain's.
    pub(super) owners_uj: HashMap<u64, f64>,
    pub(super) total_uj: f64,
    pub(super) polls: u64,
    /// Each with the start of its present or next task.
    clients: Vec<(Client, u64)>,
    poller: Poller,
    pace: Pace,
    next_poll_us: u64,
    last_held_us: u64,
    wander: f64,
    shown: u64,
    zero_uj: f64,
    total_at_tick_uj: f64,
    load: Load,
}

impl World {
    /// A quiet machine, which has not yet been watched.
    pub(super) fn new(machine: Machine, seed: u64) -> Self {
        let is_gpu = machine.hardware == Hardware::Gpu;
        let spec = Spec {
            channels: vec![Channel { name: "counter".to_owned(), quantity: machine.quantity }],
            tick_us: if is_gpu { 100 } else { 1 } * MILLISECOND_US,
            accuracy_percent: if is_gpu { 6 } else { 5 },
            hardware: machine.hardware,
        };
        let mut dice = Dice::new(seed);
        Self {
            machine,
            now_us: dice.whole(1_000_000, 2_000_000) * MILLISECOND_US,
            dice,
            poller: Poller::new(&spec),
            books: Books::new(spec, 2_760),
            other_cores: if is_gpu { 0.0 } else { 0.1 },
            stray_cores: 0.0,
            fault: None,
            owners_uj: HashMap::new(),
            total_uj: 0.0,
            polls: 0,
            clients: Vec::new(),
            pace: Pace::Resting,
            next_poll_us: 0,
            last_held_us: 0,
            wander: 1.0,
            shown: 1_000,
            zero_uj: -1e9,
            total_at_tick_uj: 0.0,
            load: Load::default(),
        }
    }

    /// The same, after it has been idle for long enough to have a baseline.
    pub(super) fn rested(machine: Machine, seed: u64) -> Self {
        let mut world = Self::new(machine, seed);
        let rest_ms = world.dice.whole(2_800, 3_500);
        world.run(rest_ms);
        world
    }

    pub(super) fn start(&mut self, client: Client) {
        self.clients.push((client, self.now_us));
        self.books.begin(self.now_us);
    }

    pub(super) fn stop(&mut self, owner: u64) {
        let index = self.clients.iter().position(|(client, _)| client.owner == owner).unwrap();
        let (client, since_us) = self.clients.remove(index);
        if since_us <= self.now_us {
            self.finish_task(client, since_us);
        }
    }

    /// Runs one client for a while, beside whatever else is running.
    pub(super) fn job(&mut self, client: Client, duration_ms: u64) -> Result<Share, MeterError> {
        self.start(client);
        self.run(duration_ms);
        self.stop(client.owner);
        self.settle(client.owner)
    }

    pub(super) fn settle(&mut self, owner: u64) -> Result<Share, MeterError> {
        let claim = self.books.claim(owner)?;
        while self.books.timeline.last().is_none_or(|mark| mark.earliest_us < claim.end_us()) {
            self.step(true);
        }
        self.books.settle(&claim).inspect(|share| share.check().unwrap())
    }

    pub(super) fn statement(&self) -> MeterStatement {
        let info = MeterInfo {
            domain: String::new(),
            source: MeterSource::Rapl,
            scope: String::new(),
            reason: None,
            fix: None,
        };
        self.books.statement(&info).unwrap()
    }

    pub(super) fn run(&mut self, duration_ms: u64) {
        (0..duration_ms).for_each(|_| self.step(false));
    }

    fn step(&mut self, is_awaited: bool) {
        self.draw_for_a_millisecond();
        for index in 0..self.clients.len() {
            let (client, since_us) = self.clients[index];
            if self.now_us == since_us + client.task_ms * MILLISECOND_US {
                self.finish_task(client, since_us);
                self.clients[index].1 = self.now_us + client.pause_ms * MILLISECOND_US;
            }
            if self.now_us == self.clients[index].1 {
                self.books.begin(self.now_us);
            }
            self.last_held_us = self.now_us;
        }
        if self.now_us.is_multiple_of(self.machine.tick_ms * MILLISECOND_US) {
            self.tick();
        }
        let working = if self.last_held_us == self.now_us { Pace::Working } else { Pace::Resting };
        let pace = if is_awaited { Pace::Urgent } else { working };
        if std::mem::replace(&mut self.pace, pace) != pace || self.now_us >= self.next_poll_us {
            self.poll();
        }
    }

    fn draw_for_a_millisecond(&mut self) {
        if self.now_us.is_multiple_of(50 * MILLISECOND_US) {
            self.wander = self.dice.factor(self.machine.noise);
        }
        let (machine, uj_per_watt) = (self.machine, 1e3 * self.wander);
        let mut own_cores = self.stray_cores;
        for (client, _) in self.clients.iter().filter(|(_, since_us)| *since_us <= self.now_us) {
            let energy_uj = client.cores * client.true_w * uj_per_watt;
            *self.owners_uj.entry(client.owner).or_default() += energy_uj;
            self.total_uj += energy_uj;
            own_cores += client.cores;
        }
        // On a GPU, another process gets only the time that ours leaves.
        let is_gpu = machine.hardware == Hardware::Gpu;
        let other_cores = if is_gpu && own_cores > 0.0 { 0.0 } else { self.other_cores };
        self.total_uj +=
            (machine.idle_w + other_cores * machine.others_w + self.stray_cores * machine.stray_w) * uj_per_watt;
        if !is_gpu || self.other_cores > 0.0 {
            self.load.everyone_ns += ((own_cores + other_cores) * 1e6) as u64;
            self.load.own_ns += if is_gpu { 0 } else { (own_cores * 1e6) as u64 };
            self.load.shared_ns += if is_gpu { 1_000_000 } else { 0 };
        }
        self.now_us += MILLISECOND_US;
    }

    fn finish_task(&mut self, client: Client, since_us: u64) {
        let time_ns = client.cores * (self.now_us - since_us) as f64 * 1e3;
        let expected_uj = (time_ns * client.expected_w / 1e3) as u64;
        if since_us < self.now_us {
            self.books.record(Span {
                owner: client.owner,
                start_us: since_us,
                end_us: self.now_us,
                cpu_ns: if self.machine.hardware == Hardware::Gpu { 0 } else { time_ns as u64 },
                expected_uj,
                expected_uncertainty_uj: if client.calibrated { expected_uj * 7 / 100 } else { 2 * expected_uj },
                calibrated: client.calibrated,
            });
        }
        self.books.end(since_us);
    }

    fn tick(&mut self) {
        let counted_uj = self.total_uj * (1.0 + self.machine.sensor_error);
        let step_uj = counted_uj - std::mem::replace(&mut self.total_at_tick_uj, counted_uj);
        if self.fault.take_if(|fault| *fault == Fault::Reset).is_some() {
            self.zero_uj = counted_uj;
        }
        if self.fault != Some(Fault::Freeze) {
            self.shown = match self.machine.quantity {
                Quantity::Energy { range_uj } => (counted_uj - self.zero_uj) as u64 % range_uj.unwrap_or(u64::MAX),
                Quantity::Power { .. } => step_uj as u64 / self.machine.tick_ms,
            };
        }
    }

    fn poll(&mut self) {
        let sample = match self.fault {
            Some(Fault::Vanish) => Err(MeterError::Unreadable { counter: String::new(), cause: String::new() }),
            Some(Fault::Absurd) => Ok(4_294_967_295_000),
            _ => Ok(self.shown),
        };
        let sample = sample.map(|value| Sample { value, earliest_us: self.now_us, latest_us: self.now_us });
        // The kernel counts everyone's CPU time in steps of 10 ms.
        let load = Load { everyone_ns: self.load.everyone_ns / 10_000_000 * 10_000_000, ..self.load };
        if let Some(mark) = self.poller.poll(vec![sample], self.now_us, self.pace, || Ok(load)) {
            self.books.add_mark(mark, self.last_held_us);
        }
        let lateness_us = self.dice.whole(0, 4) * MILLISECOND_US;
        self.next_poll_us = self.now_us + self.poller.wait_us(self.now_us, self.pace) + lateness_us;
        self.polls += 1;
    }
}
