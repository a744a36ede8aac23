//! What the router must achieve on the simulated machines.

use joulemux_scheduler::Policy;

use crate::hindsight::least;
use crate::machines::{Drift, MACHINES};
use crate::simulation::{Scenario, simulate};

#[test]
fn energy_is_close_to_the_best_in_hindsight_on_every_machine() {
    let mut kv_moves = 0;
    for machine in &MACHINES {
        let run = simulate(machine, &Scenario::usual(0));
        let best_fixed_uj = least(run.fixed_uj.iter().copied());
        let context = format!("{}: {run:?}", machine.name);
        assert!((0.0..=0.05).contains(&run.regret()), "{context}");
        assert!(run.router_uj <= 1.02 * best_fixed_uj, "{context}");
        assert!(run.hindsight_uj <= 0.85 * best_fixed_uj, "the choice does not matter on {context}");

        assert!(run.overhead() <= 0.01, "{context}");
        assert!(run.exploration_uj.min(run.cross_check_uj) > 0.001 * run.router_uj, "one starved on {context}");
        assert!(run.predictions_held >= run.predictions * 9 / 10, "{context}");
        assert!([run.explorations, run.drifts, run.failovers].iter().all(|&count| count > 0), "{context}");
        kv_moves += run.kv_moves;
    }
    assert!(kv_moves > 0, "no generation changed fabric");
}

#[test]
fn learning_pays_when_a_device_slows_severely() {
    let regret =
        |learns| simulate(&MACHINES[2], &Scenario { drift: Drift::Severe, learns, ..Scenario::usual(0) }).regret();
    let learning = regret(true);
    let frozen = regret(false);
    assert!(learning <= 0.05 && frozen > 0.05, "{learning} with learning, {frozen} without");
}

#[test]
fn max_slowdown_spends_energy_to_shorten_queues() {
    let busy = |max_slowdown_percent| {
        let policy = Policy { max_slowdown_percent, ..Policy::default() };
        simulate(&MACHINES[1], &Scenario { jobs: 4000, load: 20.0, policy, ..Scenario::usual(0) })
    };
    let capped = busy(200);
    let uncapped = busy(0);
    assert!(capped.waited_ns < uncapped.waited_ns / 2.0, "{capped:?} against {uncapped:?}");
    assert!(capped.router_uj > uncapped.router_uj, "{capped:?} against {uncapped:?}");
}

#[test]
fn a_seed_decides_the_whole_run() {
    let run = |seed| simulate(&MACHINES[0], &Scenario { jobs: 500, ..Scenario::usual(seed) });
    assert_eq!(run(1), run(1));
    assert_ne!(run(1), run(2));
}
