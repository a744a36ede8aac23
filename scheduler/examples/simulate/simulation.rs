//! Plays the engine's part: prices each job, asks the router, runs the job and tells it the result.

use std::ops::Range;

use joulemux_scheduler::{
    Decision, ExplorationBudget, Later, LoadCredit, Offer, Policy, Reason, RoutingContext, route,
};

use crate::fleet::{Account, Fleet};
use crate::hindsight::{Hindsight, job_uj};
use crate::jobs::{Generation, Job, MODELS, Task, Tasks};
use crate::machines::{CPU, Drift, Machine, Place, Weather};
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

/// Energies are true, not billed.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Outcome {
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

impl Outcome {
    /// By what share the router's energy exceeds the best in hindsight.
    pub(crate) fn regret(&self) -> f64 {
        self.router_uj / self.hindsight_uj - 1.0
    }

    /// The share of the energy that went to exploration and cross-checks.
    pub(crate) fn overhead(&self) -> f64 {
        (self.exploration_uj + self.cross_check_uj) / self.router_uj
    }
}

struct Simulation<'a> {
    fleet: Fleet<'a>,
    allowance: ExplorationBudget,
    rents: [LoadCredit; MODELS.len()],
    random: Random,
    outcome: Outcome,
}

pub(crate) fn simulate(machine: &Machine, scenario: &Scenario) -> Outcome {
    // Jobs have a stream of their own, so that they do not depend on what the router does.
    let mut arrivals = Random(scenario.seed);
    let mut fleet = Fleet::calibrated(machine, Random(arrivals.bits()));
    fleet.learns = scenario.learns;
    let (allowance, rents, outcome) = Default::default();
    let mut simulation = Simulation { fleet, allowance, rents, random: Random(arrivals.bits()), outcome };
    let (mut hindsight, mut now_ns) = (Hindsight::new(machine), 0.0);

    for index in 0..scenario.jobs {
        let (weather, job) = (Weather::at(100 * index / scenario.jobs, scenario.drift), Job::draw(&mut arrivals));
        now_ns -= machine.gap_ns / scenario.load * arrivals.unit().ln();
        let mut policy = scenario.policy.clone();
        if arrivals.one_in(100) {
            policy.exclude = vec!["cuda".into(), "webgpu".into()];
        }
        let devices = 0..machine.devices.len();
        let allowed = devices.filter(|&device| weather.has(device) && (device == CPU || policy.exclude.is_empty()));
        hindsight.add(job, allowed.map(|device| 1 << device).sum(), weather);

        simulation.fleet.weather = weather;
        simulation.fleet.fabrics.iter_mut().for_each(|fabric| fabric.is_known_lost &= weather.gpu_is_lost);
        simulation.serve(job, &policy, now_ns);
    }
    let (hindsight_uj, fixed_uj) = (hindsight.best_uj(), hindsight.fixed_uj());
    Outcome { hindsight_uj, fixed_uj, drifts: simulation.fleet.drifts, ..simulation.outcome }
}

impl Simulation<'_> {
    fn serve(&mut self, job: Job, policy: &Policy, now_ns: f64) {
        let chance = self.fleet.learns.then_some(self.allowance.chance(self.random.bits() as u32));
        let decision =
            self.decide(self.first_offers(job, now_ns), policy, RoutingContext { chance, ..RoutingContext::default() });
        let grant = self.allowance.book(&decision);
        if decision.reason == Reason::Exploring {
            let unexplored = self.decide(self.first_offers(job, now_ns), policy, RoutingContext::default());
            self.outcome.exploration_uj += (self.true_uj(job, &decision) - self.true_uj(job, &unexplored)).max(0.0);
            self.outcome.explorations += 1;
        }
        let mut account = Account { now_ns, ..Account::default() };
        match job {
            Job::Kernel(task) => self.run_kernel(task, decision, policy, &mut account),
            Job::Generation(generation) => self.generate(generation, decision, policy, &mut account),
        }
        if let Some(grant) = grant {
            self.allowance.settle(grant, account.billed_uj);
        }
        self.allowance.earn(account.billed_uj);
        self.outcome.router_uj += account.true_uj;
        self.outcome.waited_ns += account.waited_ns;
    }

    fn decide(&mut self, offers: Vec<Offer>, policy: &Policy, situation: RoutingContext) -> Decision {
        self.outcome.failovers += usize::from(situation.after_failure);
        route(offers, policy, situation).expect("the CPU can run any job")
    }

    fn place(&self, decision: &Decision) -> Place {
        self.fleet.place(&decision.fabric, decision.threads)
    }

    fn true_uj(&self, job: Job, decision: &Decision) -> f64 {
        let (first, then) = (self.place(decision), decision.prediction().and_then(|way| way.then.as_ref()));
        let then = then.map_or(first, |then| self.fleet.place(&then.fabric, then.threads));
        job_uj(self.fleet.machine, job, first, then, self.fleet.weather)
    }

    fn offers(&self, offer: impl Fn(usize) -> Offer) -> Vec<Offer> {
        (0..self.fleet.fabrics.len()).map(offer).collect()
    }

    fn first_offers(&self, job: Job, now_ns: f64) -> Vec<Offer> {
        self.offers(|device| match job {
            Job::Kernel(task) => self.fleet.offer(device, &[(task, 1)], now_ns),
            Job::Generation(generation) => {
                let (model, prompt) = (MODELS[generation.model], generation.prompt);
                let later = Later {
                    steps: self.fleet.quote(device, &[model.decode(prompt, generation.most_steps)]),
                    leave: self.fleet.quote(device, &[(model.move_kv(prompt), 1)]),
                    arrive: self.fleet.quote(device, &self.arrival(generation, prompt, true, device)),
                };
                let prefill = self.arrival(generation, prompt, false, device);
                Offer { later: Some(later), ..self.model_offer(generation, device, &prefill, now_ns) }
            }
        })
    }

    fn model_offer(&self, generation: Generation, device: usize, tasks: &[(Task, u64)], now_ns: f64) -> Offer {
        let offer = self.fleet.offer(device, tasks, now_ns);
        Offer { rent_uj: self.rents[generation.model].paid_uj(&offer.fabric), ..offer }
    }

    /// What `device` must do to hold a generation's weights and its first `positions` KV rows.
    fn arrival(&self, generation: Generation, positions: u64, is_copied: bool, device: usize) -> Tasks {
        let model = MODELS[generation.model];
        let load = (model.load(), u64::from(!self.fleet.fabrics[device].holds[generation.model]));
        [vec![load], if is_copied { vec![(model.move_kv(positions), 1)] } else { model.prefill(positions) }].concat()
    }

    fn run_kernel(&mut self, task: Task, mut decision: Decision, policy: &Policy, account: &mut Account) {
        let predicted = decision.prediction().expect("the winner is priced");
        let error_uj = (predicted.energy_uj as f64 - self.true_uj(Job::Kernel(task), &decision)).abs();
        self.outcome.predictions += 1;
        self.outcome.predictions_held += usize::from(error_uj <= predicted.uncertainty_uj as f64);

        while !self.fleet.run(&[(task, 1)], self.place(&decision), account) {
            let offers = self.first_offers(Job::Kernel(task), account.now_ns);
            decision = self.decide(offers, policy, RoutingContext { after_failure: true, ..RoutingContext::default() });
        }
        if self.random.one_in(CROSS_CHECK_ONE_IN) {
            self.cross_check(task, decision.fabric, account.now_ns);
        }
    }

    fn cross_check(&mut self, task: Task, first: String, now_ns: f64) {
        let policy = Policy { exclude: vec![first], ..Policy::default() };
        let Ok(second) = route(self.first_offers(Job::Kernel(task), now_ns), &policy, RoutingContext::default()) else {
            return;
        };
        let most_uj = second.prediction().map_or(u64::MAX, |way| way.energy_uj + way.uncertainty_uj);
        let Some(grant) = self.allowance.ask_cross_check(most_uj) else { return };
        let mut account = Account { now_ns, ..Account::default() };
        self.fleet.run(&[(task, 1)], self.place(&second), &mut account);
        self.allowance.settle(grant, account.billed_uj);
        self.outcome.cross_check_uj += account.true_uj;
        self.outcome.router_uj += account.true_uj;
    }

    /// The prefill, and then runs of steps, each routed anew.
    fn generate(&mut self, generation: Generation, mut decision: Decision, policy: &Policy, account: &mut Account) {
        self.rents[generation.model].note(&decision);
        let (model, mut position, mut cache) = (MODELS[generation.model], generation.prompt, None::<usize>);
        let (end, latest_end) = (position + generation.steps, position + generation.most_steps);
        loop {
            let place = self.place(&decision);
            let steps = if cache.is_some() { STEPS_PER_RUN.min(end - position) } else { 0 };
            let mut tasks = vec![model.decode(position, steps)];
            let mut survived = true;
            if let Some(source) = cache.filter(|&source| source != place.0) {
                let source = (source, self.fleet.machine.devices[source].threads[0]);
                survived = self.fleet.run(&[(model.move_kv(position), 1)], source, account);
                self.outcome.kv_moves += 1;
            }
            if cache != Some(place.0) {
                tasks.splice(..0, self.arrival(generation, position, cache.is_some(), place.0));
            }
            survived = survived && self.fleet.run(&tasks, place, account);
            cache = survived.then_some(place.0);
            if survived {
                self.fleet.fabrics[place.0].holds[generation.model] = true;
                position += steps;
            }
            if position == end {
                return;
            }
            if survived && decision.reason == Reason::Exploring {
                continue;
            }
            let offers = self.later_offers(generation, position..latest_end, cache, account.now_ns);
            let situation = RoutingContext {
                incumbent: Some(decision.fabric),
                after_failure: !survived,
                ..RoutingContext::default()
            };
            decision = self.decide(offers, policy, situation);
        }
    }

    fn later_offers(&self, generation: Generation, left: Range<u64>, cache: Option<usize>, now_ns: f64) -> Vec<Offer> {
        let model = MODELS[generation.model];
        self.offers(|device| {
            let mut tasks = vec![model.decode(left.start, left.end - left.start)];
            if cache != Some(device) {
                tasks.extend(self.arrival(generation, left.start, cache.is_some(), device));
            }
            let offer = self.model_offer(generation, device, &tasks, now_ns);
            let Some(source) = cache.filter(|&source| source != device) else { return offer };
            let reading = self.fleet.quote(source, &[(model.move_kv(left.start), 1)]);
            Offer { quote: offer.quote.map(|quote| quote.plus(&reading)), ..offer }
        })
    }
}
