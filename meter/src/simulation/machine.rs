//! A machine whose true joules are known, with a simulated clock. It drives the real poller and history.

use std::collections::HashMap;

use crate::clock::MILLISECOND_US;
use crate::history::DomainHistory;
use crate::poller::{PollRate, Poller};
use crate::sensor::{Channel, ChannelSample, Hardware, LoadCounters, Quantity, SensorSpec};
use crate::{MeterError, MeterInfo, MeterSource, MeterStatement, Share, Span};

/// A linear congruential generator, of which only the high bits are used.
pub(super) struct SeededRng(u64);

impl SeededRng {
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
pub(super) struct HardwareModel {
    pub(super) hardware: Hardware,
    pub(super) quantity: Quantity,
    pub(super) tick_ms: u64,
    pub(super) idle_w: f64,
    /// What a core draws for other processes, and for this one outside its spans.
    pub(super) others_w: f64,
    pub(super) untracked_w: f64,
    /// How far the power wanders, and how far the counter is off, as shares.
    pub(super) noise: f64,
    pub(super) sensor_error: f64,
}

pub(super) const HOST: HardwareModel = HardwareModel {
    hardware: Hardware::Host { cores: 4 },
    quantity: Quantity::Energy { range_uj: Some(262_143_328_850) },
    tick_ms: 5,
    idle_w: 10.0,
    others_w: 15.0,
    untracked_w: 15.0,
    noise: 0.01,
    sensor_error: 0.0,
};

pub(super) const GPU: HardwareModel = HardwareModel {
    hardware: Hardware::Gpu,
    quantity: Quantity::Energy { range_uj: None },
    tick_ms: 100,
    idle_w: 50.0,
    others_w: 250.0,
    ..HOST
};

/// Runs one task after another, with pauses.
#[derive(Clone, Copy)]
pub(super) struct SimulatedOwner {
    pub(super) owner: u64,
    pub(super) cores: f64,
    /// Per core, or for the whole GPU.
    pub(super) true_w: f64,
    pub(super) expected_w: f64,
    pub(super) calibrated: bool,
    pub(super) task_ms: u64,
    pub(super) pause_ms: u64,
}

impl SimulatedOwner {
    pub(super) fn calibrated(owner: u64, true_w: f64, expected_w: f64) -> Self {
        Self { owner, cores: 1.0, true_w, expected_w, calibrated: true, task_ms: 7, pause_ms: 0 }
    }

    pub(super) fn rated(owner: u64, true_w: f64) -> Self {
        Self { calibrated: false, ..Self::calibrated(owner, true_w, 2.76) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CounterFault {
    Freeze,
    Vanish,
    Absurd,
    Reset,
}

/// Whether a thread waits for the next snapshot.
#[derive(PartialEq)]
enum Waiter {
    Present,
    Absent,
}

pub(super) struct SimulatedMachine {
    pub(super) model: HardwareModel,
    pub(super) rng: SeededRng,
    pub(super) history: DomainHistory,
    pub(super) now_us: u64,
    pub(super) other_cores: f64,
    pub(super) untracked_cores: f64,
    pub(super) fault: Option<CounterFault>,
    /// The truth: each owner's energy above idle, and the whole domain's.
    pub(super) owners_uj: HashMap<u64, f64>,
    pub(super) total_uj: f64,
    pub(super) polls: u64,
    /// Each with the start of its present or next task.
    clients: Vec<(SimulatedOwner, u64)>,
    poller: Poller,
    rate: PollRate,
    next_poll_us: u64,
    last_active_us: u64,
    wander: f64,
    shown: u64,
    zero_uj: f64,
    total_at_tick_uj: f64,
    load: LoadCounters,
}

impl SimulatedMachine {
    /// A quiet machine, which has not yet been watched.
    pub(super) fn new(model: HardwareModel, seed: u64) -> Self {
        let is_gpu = model.hardware == Hardware::Gpu;
        let spec = SensorSpec {
            channels: vec![Channel { name: "counter".to_owned(), quantity: model.quantity }],
            tick_us: if is_gpu { 100 } else { 1 } * MILLISECOND_US,
            accuracy_percent: if is_gpu { 6 } else { 5 },
            hardware: model.hardware,
        };
        let mut rng = SeededRng::new(seed);
        Self {
            model,
            now_us: rng.whole(1_000_000, 2_000_000) * MILLISECOND_US,
            rng,
            poller: Poller::new(&spec),
            history: DomainHistory::new(spec, 2_760),
            other_cores: if is_gpu { 0.0 } else { 0.1 },
            untracked_cores: 0.0,
            fault: None,
            owners_uj: HashMap::new(),
            total_uj: 0.0,
            polls: 0,
            clients: Vec::new(),
            rate: PollRate::Idle,
            next_poll_us: 0,
            last_active_us: 0,
            wander: 1.0,
            shown: 1_000,
            zero_uj: -1e9,
            total_at_tick_uj: 0.0,
            load: LoadCounters::default(),
        }
    }

    /// The same, after it has been idle for long enough to have a baseline.
    pub(super) fn rested(model: HardwareModel, seed: u64) -> Self {
        let mut machine = Self::new(model, seed);
        let rest_ms = machine.rng.whole(2_800, 3_500);
        machine.run(rest_ms);
        machine
    }

    pub(super) fn start(&mut self, client: SimulatedOwner) {
        self.clients.push((client, self.now_us));
        self.history.begin(self.now_us);
    }

    pub(super) fn stop(&mut self, owner: u64) {
        let index = self.clients.iter().position(|(client, _)| client.owner == owner).unwrap();
        let (client, since_us) = self.clients.remove(index);
        if since_us <= self.now_us {
            self.finish_task(client, since_us);
        }
    }

    /// Runs one client for a while, beside whatever else is running.
    pub(super) fn job(&mut self, client: SimulatedOwner, duration_ms: u64) -> Result<Share, MeterError> {
        self.start(client);
        self.run(duration_ms);
        self.stop(client.owner);
        self.settle(client.owner)
    }

    pub(super) fn settle(&mut self, owner: u64) -> Result<Share, MeterError> {
        let spans = self.history.take_spans(owner)?;
        while self.history.timeline.last().is_none_or(|snapshot| snapshot.earliest_us < spans.end_us()) {
            self.step(Waiter::Present);
        }
        self.history.settle(&spans).inspect(|share| share.check().unwrap())
    }

    pub(super) fn statement(&self) -> MeterStatement {
        let info = MeterInfo {
            domain: String::new(),
            source: MeterSource::Rapl,
            scope: String::new(),
            reason: None,
            fix: None,
        };
        self.history.statement(&info).unwrap()
    }

    pub(super) fn run(&mut self, duration_ms: u64) {
        for _ in 0..duration_ms {
            self.step(Waiter::Absent);
        }
    }

    fn step(&mut self, waiter: Waiter) {
        self.consume_for_a_millisecond();
        for index in 0..self.clients.len() {
            let (client, since_us) = self.clients[index];
            if self.now_us == since_us + client.task_ms * MILLISECOND_US {
                self.finish_task(client, since_us);
                self.clients[index].1 = self.now_us + client.pause_ms * MILLISECOND_US;
            }
            if self.now_us == self.clients[index].1 {
                self.history.begin(self.now_us);
            }
            self.last_active_us = self.now_us;
        }
        if self.now_us.is_multiple_of(self.model.tick_ms * MILLISECOND_US) {
            self.tick();
        }
        let working = if self.last_active_us == self.now_us { PollRate::Active } else { PollRate::Idle };
        let rate = if waiter == Waiter::Present { PollRate::Urgent } else { working };
        if std::mem::replace(&mut self.rate, rate) != rate || self.now_us >= self.next_poll_us {
            self.poll();
        }
    }

    fn consume_for_a_millisecond(&mut self) {
        if self.now_us.is_multiple_of(50 * MILLISECOND_US) {
            self.wander = self.rng.factor(self.model.noise);
        }
        let model = self.model;
        let uj_per_watt = 1e3 * self.wander;
        let mut own_cores = self.untracked_cores;
        for (client, _) in self.clients.iter().filter(|(_, since_us)| *since_us <= self.now_us) {
            let energy_uj = client.cores * client.true_w * uj_per_watt;
            *self.owners_uj.entry(client.owner).or_default() += energy_uj;
            self.total_uj += energy_uj;
            own_cores += client.cores;
        }
        // On a GPU, another process gets only the time that ours leaves.
        let is_gpu = model.hardware == Hardware::Gpu;
        let other_cores = if is_gpu && own_cores > 0.0 { 0.0 } else { self.other_cores };
        self.total_uj +=
            (model.idle_w + other_cores * model.others_w + self.untracked_cores * model.untracked_w) * uj_per_watt;
        if !is_gpu || self.other_cores > 0.0 {
            self.load.everyone_ns += ((own_cores + other_cores) * 1e6) as u64;
            self.load.own_ns += if is_gpu { 0 } else { (own_cores * 1e6) as u64 };
            self.load.shared_ns += if is_gpu { 1_000_000 } else { 0 };
        }
        self.now_us += MILLISECOND_US;
    }

    fn finish_task(&mut self, client: SimulatedOwner, since_us: u64) {
        let time_ns = client.cores * (self.now_us - since_us) as f64 * 1e3;
        let expected_uj = (time_ns * client.expected_w / 1e3) as u64;
        if since_us < self.now_us {
            self.history.record(Span {
                owner: client.owner,
                start_us: since_us,
                end_us: self.now_us,
                cpu_ns: if self.model.hardware == Hardware::Gpu { 0 } else { time_ns as u64 },
                expected_uj,
                expected_uncertainty_uj: if client.calibrated { expected_uj * 7 / 100 } else { 2 * expected_uj },
                calibrated: client.calibrated,
            });
        }
        self.history.end(since_us);
    }

    fn tick(&mut self) {
        let counted_uj = self.total_uj * (1.0 + self.model.sensor_error);
        let step_uj = counted_uj - std::mem::replace(&mut self.total_at_tick_uj, counted_uj);
        if self.fault.take_if(|fault| *fault == CounterFault::Reset).is_some() {
            self.zero_uj = counted_uj;
        }
        if self.fault != Some(CounterFault::Freeze) {
            self.shown = match self.model.quantity {
                Quantity::Energy { range_uj } => (counted_uj - self.zero_uj) as u64 % range_uj.unwrap_or(u64::MAX),
                Quantity::Power { .. } => step_uj as u64 / self.model.tick_ms,
            };
        }
    }

    fn poll(&mut self) {
        let sample = match self.fault {
            Some(CounterFault::Vanish) => Err(MeterError::Unreadable { counter: String::new(), cause: String::new() }),
            Some(CounterFault::Absurd) => Ok(4_294_967_295_000),
            _ => Ok(self.shown),
        };
        let sample = sample.map(|value| ChannelSample { value, earliest_us: self.now_us, latest_us: self.now_us });
        // The kernel counts everyone's CPU time in steps of 10 ms.
        let load = LoadCounters { everyone_ns: self.load.everyone_ns / 10_000_000 * 10_000_000, ..self.load };
        if let Some(snapshot) = self.poller.poll(vec![sample], self.now_us, self.rate, || Ok(load)) {
            self.history.add_snapshot(snapshot, self.last_active_us);
        }
        let lateness_us = self.rng.whole(0, 4) * MILLISECOND_US;
        self.next_poll_us = self.now_us + self.poller.wait_us(self.now_us, self.rate) + lateness_us;
        self.polls += 1;
    }
}
