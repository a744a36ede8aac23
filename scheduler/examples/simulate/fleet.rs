//! The devices as the engine meets them: noisy runs, queues, and what has been learned so far.

use joulemux_scheduler::{Basis, CostModel, Costs, Method, Observed, Offer, Power, Quote, Time};

use crate::jobs::{MODELS, Task, calibration_tasks, items};
use crate::machines::{CPU, Machine, Place, Weather};
use crate::random::Random;

const TIME_NOISE: f64 = 0.08;
/// Each calibrated power is off by its own lasting error of about this much.
const METER_ERROR: f64 = 0.04;
/// One run in this many is preempted. That costs time, but no energy.
const PREEMPTED_ONE_IN: u64 = 50;

#[derive(Clone, Default)]
pub(crate) struct Fabric {
    costs: Costs,
    free_at_ns: f64,
    pub(crate) holds: [bool; MODELS.len()],
    pub(crate) is_known_lost: bool,
}

/// One job's clock and energy.
#[derive(Default)]
pub(crate) struct Account {
    pub(crate) now_ns: f64,
    pub(crate) waited_ns: f64,
    /// What the engine would bill, and what was really used.
    pub(crate) billed_uj: u64,
    pub(crate) true_uj: f64,
}

pub(crate) struct Fleet<'a> {
    pub(crate) machine: &'a Machine,
    pub(crate) weather: Weather,
    pub(crate) fabrics: Vec<Fabric>,
    pub(crate) learns: bool,
    pub(crate) drifts: usize,
    host: Power,
    rated: Power,
    random: Random,
}

fn draw(basis: Basis, method: Method, watts: f64, uncertainty_percent: u32) -> Power {
    let active_mw = (watts * 1e3) as u64;
    Power { domain: String::new(), basis, method, active_mw, idle_mw: 0, uncertainty_percent, calibration: None }
}

impl<'a> Fleet<'a> {
    pub(crate) fn calibrated(machine: &'a Machine, mut random: Random) -> Self {
        let mut fleet = Self {
            machine,
            weather: Weather::default(),
            fabrics: vec![Fabric::default(); machine.devices.len()],
            learns: true,
            drifts: 0,
            host: draw(Basis::CpuTime, Method::Calibrated, machine.core_w() * random.noise(METER_ERROR), 7),
            rated: draw(Basis::BusyTime, Method::Estimated, 200.0, 200),
            random,
        };
        for task in calibration_tasks() {
            machine.places().for_each(|place| fleet.calibrate(&task, place));
        }
        fleet
    }

    fn calibrate(&mut self, task: &Task, place: Place) {
        let trials = [(); 5].map(|()| self.noisy_time(task, place));
        let truth = self.machine.truth(task, place, self.weather);
        let (basis, time_ns) =
            if place.0 == CPU { (Basis::CpuTime, truth.cpu_ns) } else { (Basis::BusyTime, truth.busy_ns) };
        let watts = 1e3 * truth.own_uj / time_ns * self.random.noise(METER_ERROR);
        let costs = &mut self.fabrics[place.0].costs;
        costs.calibrate(task.work, place.1, &trials);
        costs.set_draw(task.work, place.1, draw(basis, Method::Calibrated, watts, 7));
    }

    fn noisy_time(&mut self, task: &Task, place: Place) -> Time {
        let (truth, noise) = (self.machine.truth(task, place, self.weather), self.random.noise(TIME_NOISE));
        let delay_ns = if self.random.one_in(PREEMPTED_ONE_IN) { self.random.log_uniform(1e5, 2e7) } else { 0.0 };
        Time { busy_ns: (truth.busy_ns * noise + delay_ns) as u64, cpu_ns: (truth.cpu_ns * noise) as u64 }
    }

    fn cost_model(&self, device: usize) -> CostModel<'_> {
        let (costs, threads) = (&self.fabrics[device].costs, self.machine.devices[device].threads);
        CostModel { costs, host: &self.host, device: (device != CPU).then_some(&self.rated), threads }
    }

    pub(crate) fn quote(&self, device: usize, tasks: &[(Task, u64)]) -> Quote {
        self.cost_model(device).quote(&items(tasks)).expect("every operation is calibrated")
    }

    pub(crate) fn offer(&self, device: usize, tasks: &[(Task, u64)], now_ns: f64) -> Offer {
        let (id, fabric) = (self.machine.devices[device].id, &self.fabrics[device]);
        if fabric.is_known_lost {
            return Offer::unusable(id, "the device is lost".into());
        }
        Offer::priced(id, self.quote(device, tasks), ((fabric.free_at_ns - now_ns) / 1e3) as u64)
    }

    pub(crate) fn place(&self, id: &str, threads: u32) -> Place {
        (self.machine.devices.iter().position(|device| device.id == id).expect("it was offered"), threads)
    }

    /// Returns whether the device survived. A lost one wastes a run, and teaches nothing.
    pub(crate) fn run(&mut self, tasks: &[(Task, u64)], place: Place, account: &mut Account) -> bool {
        let (device, threads) = place;
        for task in tasks.iter().flat_map(|(task, count)| std::iter::repeat_n(task, *count as usize)) {
            let time = self.noisy_time(task, place);
            let bill = |draw: &Power| draw.charge(draw.time_ns(time)).above_idle_uj;
            account.billed_uj += self.cost_model(device).draws(task.work, threads).map(bill).sum::<u64>();
            account.true_uj += self.machine.energy_uj(&[(*task, 1)], place, self.weather);

            let fabric = &mut self.fabrics[device];
            let wait_ns = (fabric.free_at_ns - account.now_ns).max(0.0);
            account.waited_ns += wait_ns;
            account.now_ns += wait_ns + time.busy_ns as f64;
            fabric.free_at_ns = account.now_ns;
            if !self.weather.has(device) {
                (fabric.is_known_lost, fabric.holds) = (true, Default::default());
                return false;
            }
            if self.learns && fabric.costs.observe(task.work, threads, time) == Observed::Drifted {
                self.drifts += 1;
            }
        }
        true
    }
}
