//! Plays the engine's part: prices each job, asks the router, runs the job and tells it the result.

use std::ops::Range;

use joulemux_scheduler::{
    Decision, ExplorationBudget, Later, LoadCredit, Offer, Policy, Reason, RoutingContext, route,
};

use crate::devices::{JobUsage, SimulatedDevices};
use crate::hindsight::{Hindsight, job_uj};
use crate::jobs::{GenerationSize, MODELS, SimulatedJob, Submission, Submissions};
use crate::machines::{CPU, Conditions, DeviceThreads, Drift, MachineSpec};
use crate::random::Random;

const STEPS_PER_RUN: u64 = 64;
const CROSS_CHECK_ONE_IN: u64 = 100;

pub(crate) struct Scenario {
    pub(crate) seed: u64,
    pub(crate) jobs: usize,
    pub(crate) policy: Policy,
    pub(crate) drift: Drift,
    /// How many times as often jobs arrive as is usual for the machine.
    pub(crate) load: f64,
    /// Whether the router explores, and revises its costs after calibration.
    pub(crate) learns: bool,
}

impl Scenario {
    pub(crate) fn usual(seed: u64) -> Self {
        Self { seed, jobs: 60_000, policy: Policy::default(), drift: Drift::Mild, load: 1.0, learns: true }
    }
}

/// Energies are true, not charged.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Results {
    /// With exploration, cross-checks and failed runs.
    pub(crate) router_uj: f64,
    pub(crate) hindsight_uj: f64,
    /// For each of the machine's devices.
    pub(crate) fixed_uj: Vec<f64>,
    /// What exploring added to the choice that would have been made.
    pub(crate) exploration_uj: f64,
    pub(crate) cross_check_uj: f64,
    pub(crate) waited_ns: f64,
    pub(crate) explorations: usize,
    pub(crate) drifts: usize,
    pub(crate) failovers: usize,
    pub(crate) kv_moves: usize,
    /// Predictions for kernels, and those whose interval held the truth.
    pub(crate) predictions: usize,
    pub(crate) predictions_held: usize,
}

impl Results {
    /// By what share the router's energy exceeds the best in hindsight.
    pub(crate) fn regret(&self) -> f64 {
        self.router_uj / self.hindsight_uj - 1.0
    }

    /// The share of the energy that went to exploration and cross-checks.
    pub(crate) fn overhead(&self) -> f64 {
        (self.exploration_uj + self.cross_check_uj) / self.router_uj
    }
}

/// How a device comes by a generation's KV rows.
enum KvSource {
    Copy,
    Prefill,
}

impl KvSource {
    /// `cache` is the device that holds them, if any does.
    fn given(cache: Option<usize>) -> Self {
        if cache.is_some() { Self::Copy } else { Self::Prefill }
    }
}

struct Simulation<'a> {
    devices: SimulatedDevices<'a>,
    budget: ExplorationBudget,
    load_credits: [LoadCredit; MODELS.len()],
    random: Random,
    results: Results,
}

pub(crate) fn simulate(machine: &MachineSpec, scenario: &Scenario) -> Results {
    // Jobs have a stream of their own, so that they do not depend on what the router does.
    let mut arrivals = Random(scenario.seed);
    let mut devices = SimulatedDevices::calibrated(machine, Random(arrivals.bits()));
    devices.learns = scenario.learns;
    let mut simulation = Simulation {
        devices,
        budget: ExplorationBudget::default(),
        load_credits: Default::default(),
        random: Random(arrivals.bits()),
        results: Results::default(),
    };
    let mut hindsight = Hindsight::new(machine);
    let mut now_ns = 0.0;

    for index in 0..scenario.jobs {
        let conditions = Conditions::at(100 * index / scenario.jobs, scenario.drift);
        let job = SimulatedJob::random(&mut arrivals);
        now_ns -= machine.gap_ns / scenario.load * arrivals.unit().ln();
        let mut policy = scenario.policy.clone();
        if arrivals.one_in(100) {
            policy.exclude = vec!["cuda".into(), "webgpu".into()];
        }
        let allowed = (0..machine.devices.len())
            .filter(|&device| conditions.has(device) && (device == CPU || policy.exclude.is_empty()));
        hindsight.add(job, allowed.map(|device| 1 << device).sum(), conditions);

        simulation.devices.conditions = conditions;
        for fabric in simulation.devices.states.iter_mut() {
            fabric.is_known_lost &= conditions.gpu_is_lost;
        }
        simulation.serve(job, &policy, now_ns);
    }
    let hindsight_uj = hindsight.best_uj();
    let fixed_uj = hindsight.fixed_uj();
    Results { hindsight_uj, fixed_uj, drifts: simulation.devices.drifts, ..simulation.results }
}

impl Simulation<'_> {
    fn serve(&mut self, job: SimulatedJob, policy: &Policy, now_ns: f64) {
        let random = self.random.bits() as u32;
        let chance = if self.devices.learns { Some(self.budget.chance(random)) } else { None };
        let decision =
            self.decide(self.first_offers(job, now_ns), policy, RoutingContext { chance, ..RoutingContext::default() });
        let reservation = self.budget.book(&decision);
        if decision.reason == Reason::Exploring {
            let unexplored = self.decide(self.first_offers(job, now_ns), policy, RoutingContext::default());
            self.results.exploration_uj += (self.true_uj(job, &decision) - self.true_uj(job, &unexplored)).max(0.0);
            self.results.explorations += 1;
        }
        let mut usage = JobUsage { now_ns, ..JobUsage::default() };
        match job {
            SimulatedJob::Kernel(task) => self.run_kernel(task, decision, policy, &mut usage),
            SimulatedJob::Generation(generation) => self.generate(generation, decision, policy, &mut usage),
        }
        if let Some(reservation) = reservation {
            self.budget.settle(reservation, usage.charged_uj);
        }
        self.budget.earn(usage.charged_uj);
        self.results.router_uj += usage.true_uj;
        self.results.waited_ns += usage.waited_ns;
    }

    fn decide(&mut self, offers: Vec<Offer>, policy: &Policy, context: RoutingContext) -> Decision {
        self.results.failovers += usize::from(context.after_failure);
        route(offers, policy, context).expect("the CPU can run any job")
    }

    fn place(&self, decision: &Decision) -> DeviceThreads {
        self.devices.place(&decision.fabric, decision.threads)
    }

    fn true_uj(&self, job: SimulatedJob, decision: &Decision) -> f64 {
        let first = self.place(decision);
        let then = decision.prediction().and_then(|prediction| prediction.then.as_ref());
        let then = then.map_or(first, |then| self.devices.place(&then.fabric, then.threads));
        job_uj(self.devices.machine, job, first, then, self.devices.conditions)
    }

    fn offers(&self, offer: impl Fn(usize) -> Offer) -> Vec<Offer> {
        (0..self.devices.states.len()).map(offer).collect()
    }

    fn first_offers(&self, job: SimulatedJob, now_ns: f64) -> Vec<Offer> {
        self.offers(|device| match job {
            SimulatedJob::Kernel(task) => self.devices.offer(device, &[(task, 1)], now_ns),
            SimulatedJob::Generation(generation) => {
                let model = MODELS[generation.model];
                let prompt = generation.prompt;
                let later = Later {
                    steps: self.devices.quote(device, &[model.decode(prompt, generation.max_steps)]),
                    leave: self.devices.quote(device, &[(model.move_kv(prompt), 1)]),
                    arrive: self.devices.quote(device, &self.arrival(generation, prompt, KvSource::Copy, device)),
                };
                let prefill = self.arrival(generation, prompt, KvSource::Prefill, device);
                Offer { later: Some(later), ..self.model_offer(generation, device, &prefill, now_ns) }
            }
        })
    }

    fn model_offer(
        &self,
        generation: GenerationSize,
        device: usize,
        tasks: &[(Submission, u64)],
        now_ns: f64,
    ) -> Offer {
        let offer = self.devices.offer(device, tasks, now_ns);
        Offer { load_credit_uj: self.load_credits[generation.model].paid_uj(&offer.fabric), ..offer }
    }

    /// What `device` must do to hold a generation's weights and its first `positions` KV rows.
    fn arrival(&self, generation: GenerationSize, positions: u64, source: KvSource, device: usize) -> Submissions {
        let model = MODELS[generation.model];
        let load = (model.load(), u64::from(!self.devices.states[device].has_model[generation.model]));
        match source {
            KvSource::Copy => vec![load, (model.move_kv(positions), 1)],
            KvSource::Prefill => [vec![load], model.prefill(positions)].concat(),
        }
    }

    fn run_kernel(&mut self, task: Submission, mut decision: Decision, policy: &Policy, usage: &mut JobUsage) {
        let predicted = decision.prediction().expect("the winner is priced");
        let error_uj = (predicted.energy_uj as f64 - self.true_uj(SimulatedJob::Kernel(task), &decision)).abs();
        self.results.predictions += 1;
        self.results.predictions_held += usize::from(error_uj <= predicted.uncertainty_uj as f64);

        while !self.devices.run(&[(task, 1)], self.place(&decision), usage) {
            let offers = self.first_offers(SimulatedJob::Kernel(task), usage.now_ns);
            decision = self.decide(offers, policy, RoutingContext { after_failure: true, ..RoutingContext::default() });
        }
        if self.random.one_in(CROSS_CHECK_ONE_IN) {
            self.cross_check(task, decision.fabric, usage.now_ns);
        }
    }

    fn cross_check(&mut self, task: Submission, first: String, now_ns: f64) {
        let policy = Policy { exclude: vec![first], ..Policy::default() };
        let Ok(second) =
            route(self.first_offers(SimulatedJob::Kernel(task), now_ns), &policy, RoutingContext::default())
        else {
            return;
        };
        let max_uj =
            second.prediction().map_or(u64::MAX, |prediction| prediction.energy_uj + prediction.uncertainty_uj);
        let Some(reservation) = self.budget.ask_cross_check(max_uj) else { return };
        let mut usage = JobUsage { now_ns, ..JobUsage::default() };
        self.devices.run(&[(task, 1)], self.place(&second), &mut usage);
        self.budget.settle(reservation, usage.charged_uj);
        self.results.cross_check_uj += usage.true_uj;
        self.results.router_uj += usage.true_uj;
    }

    /// The prefill, and then runs of steps, each routed anew.
    fn generate(&mut self, generation: GenerationSize, mut decision: Decision, policy: &Policy, usage: &mut JobUsage) {
        self.load_credits[generation.model].note(&decision);
        let model = MODELS[generation.model];
        let mut position = generation.prompt;
        let mut cache = None::<usize>;
        let end = position + generation.steps;
        let latest_end = position + generation.max_steps;
        loop {
            let place = self.place(&decision);
            let steps = if cache.is_some() { STEPS_PER_RUN.min(end - position) } else { 0 };
            let mut tasks = vec![model.decode(position, steps)];
            let mut survived = true;
            if let Some(source) = cache.filter(|&source| source != place.0) {
                let source = (source, self.devices.machine.devices[source].threads[0]);
                survived = self.devices.run(&[(model.move_kv(position), 1)], source, usage);
                self.results.kv_moves += 1;
            }
            if cache != Some(place.0) {
                tasks.splice(..0, self.arrival(generation, position, KvSource::given(cache), place.0));
            }
            survived = survived && self.devices.run(&tasks, place, usage);
            cache = if survived { Some(place.0) } else { None };
            if survived {
                self.devices.states[place.0].has_model[generation.model] = true;
                position += steps;
            }
            if position == end {
                return;
            }
            if survived && decision.reason == Reason::Exploring {
                continue;
            }
            let offers = self.later_offers(generation, position..latest_end, cache, usage.now_ns);
            let context = RoutingContext {
                incumbent: Some(decision.fabric),
                after_failure: !survived,
                ..RoutingContext::default()
            };
            decision = self.decide(offers, policy, context);
        }
    }

    fn later_offers(
        &self,
        generation: GenerationSize,
        left: Range<u64>,
        cache: Option<usize>,
        now_ns: f64,
    ) -> Vec<Offer> {
        let model = MODELS[generation.model];
        self.offers(|device| {
            let mut tasks = vec![model.decode(left.start, left.end - left.start)];
            if cache != Some(device) {
                tasks.extend(self.arrival(generation, left.start, KvSource::given(cache), device));
            }
            let offer = self.model_offer(generation, device, &tasks, now_ns);
            let Some(source) = cache.filter(|&source| source != device) else { return offer };
            let reading = self.devices.quote(source, &[(model.move_kv(left.start), 1)]);
            Offer { quote: offer.quote.map(|quote| quote.plus(&reading)), ..offer }
        })
    }
}
