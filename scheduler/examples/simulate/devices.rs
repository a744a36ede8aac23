//! The devices as the engine meets them: noisy runs, queues, and what has been learned so far.

use joulemux_scheduler::{Basis, CostModel, Costs, Method, Observed, Offer, Power, Quote, Time};

use crate::jobs::{MODELS, Submission, calibration_tasks, items};
use crate::machines::{CPU, Conditions, DeviceThreads, MachineSpec};
use crate::random::Random;

const TIME_NOISE: f64 = 0.08;
/// Each calibrated power is off by its own lasting error of about this much.
const METER_ERROR: f64 = 0.04;
/// One run in this many is preempted. That costs time, but no energy.
const PREEMPTED_ONE_IN: u64 = 50;

#[derive(Clone, Default)]
pub(crate) struct DeviceState {
    costs: Costs,
    free_at_ns: f64,
    pub(crate) has_model: [bool; MODELS.len()],
    pub(crate) is_known_lost: bool,
}

/// One job's clock and energy.
#[derive(Default)]
pub(crate) struct JobUsage {
    pub(crate) now_ns: f64,
    pub(crate) waited_ns: f64,
    /// What the engine would charge, and what was really used.
    pub(crate) charged_uj: u64,
    pub(crate) true_uj: f64,
}

pub(crate) struct SimulatedDevices<'a> {
    pub(crate) machine: &'a MachineSpec,
    pub(crate) conditions: Conditions,
    pub(crate) states: Vec<DeviceState>,
    pub(crate) learns: bool,
    pub(crate) drifts: usize,
    host: Power,
    rated: Power,
    random: Random,
}

fn power(basis: Basis, method: Method, watts: f64, uncertainty_percent: u32) -> Power {
    let active_mw = (watts * 1e3) as u64;
    Power { domain: String::new(), basis, method, active_mw, idle_mw: 0, uncertainty_percent, calibration: None }
}

impl<'a> SimulatedDevices<'a> {
    pub(crate) fn calibrated(machine: &'a MachineSpec, mut random: Random) -> Self {
        let mut devices = Self {
            machine,
            conditions: Conditions::default(),
            states: vec![DeviceState::default(); machine.devices.len()],
            learns: true,
            drifts: 0,
            host: power(Basis::CpuTime, Method::Calibrated, machine.core_w() * random.noise(METER_ERROR), 7),
            rated: power(Basis::BusyTime, Method::Estimated, 200.0, 200),
            random,
        };
        for task in calibration_tasks() {
            for place in machine.places() {
                devices.calibrate(&task, place);
            }
        }
        devices
    }

    fn calibrate(&mut self, task: &Submission, place: DeviceThreads) {
        let trials = [(); 5].map(|()| self.noisy_time(task, place));
        let truth = self.machine.truth(task, place, self.conditions);
        let (basis, time_ns) =
            if place.0 == CPU { (Basis::CpuTime, truth.cpu_ns) } else { (Basis::BusyTime, truth.busy_ns) };
        let watts = 1e3 * truth.own_uj / time_ns * self.random.noise(METER_ERROR);
        let costs = &mut self.states[place.0].costs;
        costs.calibrate(task.work, place.1, &trials);
        costs.set_draw(task.work, place.1, power(basis, Method::Calibrated, watts, 7));
    }

    fn noisy_time(&mut self, task: &Submission, place: DeviceThreads) -> Time {
        let truth = self.machine.truth(task, place, self.conditions);
        let noise = self.random.noise(TIME_NOISE);
        let delay_ns = if self.random.one_in(PREEMPTED_ONE_IN) { self.random.log_uniform(1e5, 2e7) } else { 0.0 };
        Time { busy_ns: (truth.busy_ns * noise + delay_ns) as u64, cpu_ns: (truth.cpu_ns * noise) as u64 }
    }

    fn cost_model(&self, device: usize) -> CostModel<'_> {
        let costs = &self.states[device].costs;
        let threads = self.machine.devices[device].threads;
        CostModel { costs, host: &self.host, device: if device == CPU { None } else { Some(&self.rated) }, threads }
    }

    pub(crate) fn quote(&self, device: usize, tasks: &[(Submission, u64)]) -> Quote {
        self.cost_model(device).quote(&items(tasks)).expect("every operation is calibrated")
    }

    pub(crate) fn offer(&self, device: usize, tasks: &[(Submission, u64)], now_ns: f64) -> Offer {
        let id = self.machine.devices[device].id;
        let fabric = &self.states[device];
        if fabric.is_known_lost {
            return Offer::unusable(id, "the device is lost".into());
        }
        Offer::priced(id, self.quote(device, tasks), ((fabric.free_at_ns - now_ns) / 1e3) as u64)
    }

    pub(crate) fn place(&self, id: &str, threads: u32) -> DeviceThreads {
        (self.machine.devices.iter().position(|device| device.id == id).expect("it was offered"), threads)
    }

    /// Returns whether the device survived. A lost one wastes a run, and teaches nothing.
    pub(crate) fn run(&mut self, tasks: &[(Submission, u64)], place: DeviceThreads, usage: &mut JobUsage) -> bool {
        let (device, threads) = place;
        for task in tasks.iter().flat_map(|(task, count)| std::iter::repeat_n(task, *count as usize)) {
            let time = self.noisy_time(task, place);
            let charge_uj = |power: &Power| power.charge(power.time_ns(time)).above_idle_uj;
            usage.charged_uj += self.cost_model(device).draws(task.work, threads).map(charge_uj).sum::<u64>();
            usage.true_uj += self.machine.energy_uj(&[(*task, 1)], place, self.conditions);

            let fabric = &mut self.states[device];
            let wait_ns = (fabric.free_at_ns - usage.now_ns).max(0.0);
            usage.waited_ns += wait_ns;
            usage.now_ns += wait_ns + time.busy_ns as f64;
            fabric.free_at_ns = usage.now_ns;
            if !self.conditions.has(device) {
                fabric.is_known_lost = true;
                fabric.has_model = Default::default();
                return false;
            }
            if self.learns && fabric.costs.observe(task.work, threads, time) == Observed::Drifted {
                self.drifts += 1;
            }
        }
        true
    }
}
