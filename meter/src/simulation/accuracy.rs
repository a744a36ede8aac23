//! Shares against the truth, and the honesty of their uncertainty.

use super::machine::{GPU, HOST, HardwareModel, SeededRng, SimulatedMachine, SimulatedOwner};
use crate::sensor::Quantity;
use crate::{Attribution, MeterError, Share};

const SEEDS: u64 = 20;
/// Other processes draw what we do, or they draw nothing. `tools/fake_rapl.py` has both modes.
const HOSTS: [HardwareModel; 2] = [HOST, HardwareModel { others_w: 0.0, ..HOST }];

fn error(share: &Share, machine: &SimulatedMachine, owner: u64) -> f64 {
    share.above_idle_uj as f64 / machine.owners_uj[&owner] - 1.0
}

fn uncertainty(share: &Share) -> f64 {
    share.uncertainty_uj as f64 / share.above_idle_uj as f64
}

fn holds_the_truth(share: &Share, machine: &SimulatedMachine, owner: u64) -> bool {
    (share.above_idle_uj as f64 - machine.owners_uj[&owner]).abs() <= share.uncertainty_uj as f64
}

#[track_caller]
fn assert_accurate(share: &Share, machine: &SimulatedMachine, owner: u64, method: Attribution) {
    let error = error(share, machine, owner);
    assert!(error.abs() <= 0.05 && holds_the_truth(share, machine, owner), "off by {error:.3}: {share:#?}");
    assert_eq!(share.method, method, "{share:#?}");
}

/// Runs a scenario on each machine with each seed, once without a calibration and once with one that is a little off.
fn on_each_model(models: &[HardwareModel], scenario: impl Fn(SimulatedMachine, SimulatedOwner)) {
    for (model, seed) in models.iter().flat_map(|&model| (0..SEEDS).map(move |seed| (model, seed))) {
        let mut machine = SimulatedMachine::new(model, seed);
        let true_w = if model.idle_w == GPU.idle_w { 250.0 } else { 15.0 };
        let expected_w = true_w * machine.rng.factor(0.04);
        println!("seed {seed}, others at {} W", model.others_w);
        scenario(
            machine,
            if seed % 2 == 0 {
                SimulatedOwner::rated(1, true_w)
            } else {
                SimulatedOwner::calibrated(1, true_w, expected_w)
            },
        );
    }
}

#[test]
fn a_job_alone_is_measured() {
    let slow_host = HardwareModel { tick_ms: 100, ..HOST };
    let power_only = HardwareModel { quantity: Quantity::Power { lag_us: 200_000 }, ..GPU };
    on_each_model(&[HOSTS[0], HOSTS[1], slow_host, GPU, power_only], |mut machine, client| {
        machine.run(3_000);
        let share = machine.job(client, 2_000).unwrap();
        assert_accurate(&share, &machine, 1, Attribution::Measured);
        assert!(uncertainty(&share) <= 0.1, "{share:#?}");
        assert_eq!(share.total_uj + share.window.unexplained_uj, share.window.energy_uj);
    });
}

#[test]
fn the_counter_overrules_a_calibration_that_no_longer_holds() {
    for (seed, expected_w) in (0..SEEDS).zip([3.0, 12.0, 19.0, 60.0].into_iter().cycle()) {
        let mut machine = SimulatedMachine::rested(HOST, seed);
        let share = machine.job(SimulatedOwner::calibrated(1, 15.0, expected_w), 1_000).unwrap();
        assert_accurate(&share, &machine, 1, Attribution::Measured);
    }
}

#[test]
fn four_clients_each_get_their_own() {
    on_each_model(&HOSTS, |mut machine, client| {
        machine.run(1_500);
        machine.untracked_cores = 0.2;
        for owner in 1..=4 {
            let task_ms = machine.rng.whole(2, 400);
            let pause_ms = machine.rng.whole(0, 30);
            machine.start(SimulatedOwner { owner, task_ms, pause_ms, cores: 0.25 * owner as f64, ..client });
            machine.run(300);
        }
        for owner in 1..=4 {
            machine.run(400);
            machine.stop(owner);
            let share = machine.settle(owner).unwrap();
            assert_accurate(&share, &machine, owner, Attribution::Apportioned);
        }
    });
}

#[test]
fn a_task_that_is_still_running_is_not_billed_to_another_owner() {
    on_each_model(&[HOSTS[0], HOSTS[1], GPU], |mut machine, client| {
        machine.run(3_000);
        machine.start(client);
        machine.run(2_000);
        machine.stop(1);
        machine.start(SimulatedOwner { owner: 2, task_ms: 60_000, ..client });
        machine.run(1_500);
        // The owner's last span is a moment long, so its window holds all of the other's task so far.
        let share = machine.job(client, 1).unwrap();
        assert_accurate(&share, &machine, 1, Attribution::Apportioned);
    });
}

#[test]
fn other_processes_are_not_billed_and_widen_the_uncertainty() {
    on_each_model(&HOSTS, |mut machine, client| {
        machine.run(3_000);
        let alone = machine.job(SimulatedOwner { owner: 2, ..client }, 1_500).unwrap();
        machine.other_cores = machine.rng.between(0.8, 2.0);
        machine.run(1_500);
        let share = machine.job(client, 1_500).unwrap();
        assert_accurate(&share, &machine, 1, Attribution::Apportioned);
        assert!(
            share.window.other_load_cpu_ns > 900_000_000 && uncertainty(&share) > uncertainty(&alone),
            "{share:#?}"
        );
    });
}

#[test]
fn load_that_comes_with_the_job_is_told_apart_by_the_calibration_or_covered_by_the_uncertainty() {
    on_each_model(&HOSTS, |mut machine, client| {
        machine.run(3_000);
        machine.other_cores = 1.1;
        let share = machine.job(client, 1_500).unwrap();
        assert!(holds_the_truth(&share, &machine, 1), "{share:#?}");
        if client.calibrated || machine.model.others_w > 0.0 {
            assert_accurate(&share, &machine, 1, Attribution::Apportioned);
        }
    });
}

#[test]
fn threads_that_draw_nothing_take_nothing_from_a_calibrated_job() {
    for seed in 0..SEEDS {
        let mut machine = SimulatedMachine::rested(HardwareModel { untracked_w: 0.0, ..HOSTS[1] }, seed);
        machine.untracked_cores = 1.0;
        let share =
            machine.job(SimulatedOwner { cores: 0.2, ..SimulatedOwner::calibrated(1, 15.0, 15.3) }, 2_000).unwrap();
        assert_accurate(&share, &machine, 1, Attribution::Measured);
    }
}

#[test]
fn a_baseline_from_a_busy_time_is_corrected_and_then_replaced() {
    on_each_model(&HOSTS, |mut machine, client| {
        machine.other_cores = 1.5;
        machine.run(1_700);
        machine.other_cores = 0.1;
        machine.run(300);
        let share = machine.job(SimulatedOwner { cores: 3.0, ..client }, 1_500).unwrap();
        assert_accurate(&share, &machine, 1, Attribution::Measured);
        assert!(share.window.idle_mw < 13_500, "{share:#?}");

        machine.run(2_000);
        machine.other_cores = 1.5;
        machine.run(10_000);
        assert!(machine.history.idle.baseline().unwrap().background_millicores < 150);
    });
}

#[test]
fn a_job_that_only_displaces_other_load_is_not_given_a_made_up_figure() {
    on_each_model(&HOSTS, |mut machine, client| {
        machine.other_cores = 2.0;
        machine.run(2_000);
        machine.other_cores = 1.0;
        let result = machine.job(client, 1_500);
        if machine.model.others_w > 0.0 && !client.calibrated {
            assert_eq!(result, Err(MeterError::Unresolved));
        } else {
            assert_accurate(&result.unwrap(), &machine, 1, Attribution::Apportioned);
        }
    });
}

#[test]
fn another_process_on_a_gpu_is_not_billed() {
    for seed in 0..SEEDS {
        let mut machine = SimulatedMachine::rested(GPU, seed);
        machine.other_cores = machine.rng.between(0.2, 1.0);
        let share =
            machine.job(SimulatedOwner { pause_ms: 7, ..SimulatedOwner::calibrated(1, 250.0, 255.0) }, 2_500).unwrap();
        assert_accurate(&share, &machine, 1, Attribution::Apportioned);
        assert!(uncertainty(&share) > 0.2, "{share:#?}");
    }
}

/// Nothing here is as the model assumes: every load has its own watts, the power wanders and the counter is off.
#[test]
fn the_truth_is_inside_the_uncertainty_nine_times_in_ten() {
    let mut outcomes = [Vec::new(), Vec::new()];
    for seed in 0..400 {
        let mut rng = SeededRng::new(!seed);
        let others_w = 15.0 * rng.factor(0.5);
        let untracked_w = 15.0 * rng.factor(0.5);
        let model = HardwareModel { others_w, untracked_w, noise: 0.1, sensor_error: rng.between(-0.05, 0.05), ..HOST };
        let mut machine = SimulatedMachine::rested(model, seed);
        machine.untracked_cores = rng.between(0.0, 0.08);
        if seed % 2 == 1 {
            machine.other_cores = rng.between(0.0, 1.5);
            machine.start(SimulatedOwner {
                cores: rng.between(0.1, 1.0),
                ..SimulatedOwner::calibrated(2, 20.0, 20.0 * rng.factor(0.08))
            });
        }
        let is_rated = seed % 4 == 0;
        let client = if is_rated {
            SimulatedOwner::rated(1, 15.0)
        } else {
            SimulatedOwner::calibrated(1, 15.0, 15.0 * rng.factor(0.08))
        };
        let share =
            machine.job(SimulatedOwner { cores: rng.between(1.0, 2.0), ..client }, rng.whole(1_000, 2_000)).unwrap();
        outcomes[share.method as usize].push((uncertainty(&share), holds_the_truth(&share, &machine, 1)));
    }
    for (mut outcomes, max_median) in outcomes.into_iter().zip([0.1, 0.2]) {
        let held = outcomes.iter().filter(|(_, held)| *held).count();
        outcomes.sort_by(|a, b| a.0.total_cmp(&b.0));
        let median = outcomes[outcomes.len() / 2].0;
        println!("{held} of {} held, with a median uncertainty of {median:.3}", outcomes.len());
        assert!(outcomes.len() >= 150 && 10 * held >= 9 * outcomes.len() && median <= max_median);
    }
}
