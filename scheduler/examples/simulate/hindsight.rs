//! What the same jobs would have cost with the truth in hand.
//!
//! These baselines are given every advantage: the best thread count for each job, no queue or
//! deadline, no failed run, no cross-check, and weights that survive a lost device.

use crate::jobs::{MODELS, SimulatedJob};
use crate::machines::{CPU, Conditions, DeviceThreads, MachineSpec};

/// The energy of a job that starts at `first` and, if it is a generation, decodes at `then`.
pub(crate) fn job_uj(
    machine: &MachineSpec,
    job: SimulatedJob,
    first: DeviceThreads,
    then: DeviceThreads,
    conditions: Conditions,
) -> f64 {
    let generation = match job {
        SimulatedJob::Kernel(task) => return machine.energy_uj(&[(task, 1)], first, conditions),
        SimulatedJob::Generation(generation) => generation,
    };
    let model = MODELS[generation.model];
    let moving = (model.move_kv(generation.prompt), u64::from(first.0 != then.0));
    machine.energy_uj(&[model.prefill(generation.prompt), vec![moving]].concat(), first, conditions)
        + machine.energy_uj(&[moving, model.decode(generation.prompt, generation.steps)], then, conditions)
}

/// Sets of devices are bit masks.
pub(crate) struct Hindsight<'a> {
    machine: &'a MachineSpec,
    kernels_uj: f64,
    /// For each model, the least energy of its jobs for each set of devices that could have held it.
    generations_uj: [Vec<f64>; MODELS.len()],
    /// For each device, the energy of sending it every job that may run there, and the others to the CPU.
    fixed_uj: Vec<f64>,
}

impl<'a> Hindsight<'a> {
    pub(crate) fn new(machine: &'a MachineSpec) -> Self {
        let count = machine.devices.len();
        let load_uj = |model: usize, device: usize| {
            let loads = machine.places().filter(|place| place.0 == device);
            least(loads.map(|place| machine.energy_uj(&[(MODELS[model].load(), 1)], place, Conditions::default())))
        };
        let set_uj = |model, set: usize| (0..count).filter(|d| set >> d & 1 == 1).map(|d| load_uj(model, d)).sum();
        Self {
            machine,
            kernels_uj: 0.0,
            generations_uj: std::array::from_fn(|model| (0..1 << count).map(|set| set_uj(model, set)).collect()),
            fixed_uj: (0..count).map(|device| (0..MODELS.len()).map(|model| load_uj(model, device)).sum()).collect(),
        }
    }

    pub(crate) fn add(&mut self, job: SimulatedJob, allowed: usize, conditions: Conditions) {
        let machine = self.machine;
        let mut plans = Vec::new();
        for first in machine.places() {
            for then in machine.places().filter(|&then| then == first || matches!(job, SimulatedJob::Generation(_))) {
                plans.push((1 << first.0 | 1 << then.0, job_uj(machine, job, first, then, conditions)));
            }
        }
        let best_uj =
            |set: usize| least(plans.iter().filter(|(used, _)| used & !(set & allowed) == 0).map(|plan| plan.1));
        match job {
            SimulatedJob::Kernel(_) => self.kernels_uj += best_uj(allowed),
            SimulatedJob::Generation(generation) => {
                let totals = self.generations_uj[generation.model].iter_mut();
                for (set, total_uj) in totals.enumerate() {
                    *total_uj += best_uj(set);
                }
            }
        }
        for (device, total_uj) in self.fixed_uj.iter_mut().enumerate() {
            *total_uj += best_uj(1 << if allowed >> device & 1 == 1 { device } else { CPU });
        }
    }

    pub(crate) fn best_uj(&self) -> f64 {
        self.kernels_uj + self.generations_uj.iter().map(|totals| least(totals.iter().copied())).sum::<f64>()
    }

    pub(crate) fn fixed_uj(&self) -> Vec<f64> {
        self.fixed_uj.clone()
    }
}

pub(crate) fn least(values: impl Iterator<Item = f64>) -> f64 {
    values.fold(f64::INFINITY, f64::min)
}
