//! Overlapping windows, faults, wraps, bounds on memory, and what an auditor's check refuses.

use super::machine::{CounterFault, GPU, HOST, HardwareModel, SimulatedMachine, SimulatedOwner};
use crate::sensor::Quantity;
use crate::{Attribution, MeterError, Share, Span};

const JOB: SimulatedOwner =
    SimulatedOwner { owner: 1, cores: 1.0, true_w: 15.0, expected_w: 15.0, calibrated: true, task_ms: 7, pause_ms: 0 };

/// The counter's change between two times, from the windows that begin or end there.
fn counted_uj(first: &Share, last: &Share) -> u64 {
    let number = |text: &str| text.parse::<u64>().unwrap();
    number(&last.window.readings[0].end).saturating_sub(number(&first.window.readings[0].start))
}

/// The weights are wrong by up to a hundredfold, so that owners do ask for each other's energy. The windows that lie
/// within any stretch of time must still not hold more than the counter showed in it.
#[test]
fn no_counted_joule_is_given_out_twice() {
    let mut settled = 0;
    let mut cut = 0;
    for seed in 0..100 {
        let mut machine = SimulatedMachine::rested(if seed % 3 == 0 { GPU } else { HOST }, seed);
        let mut running = Vec::new();
        let mut shares = Vec::new();
        for owner in 0..24 {
            let rng = &mut machine.rng;
            let true_w = 10f64.powf(rng.between(0.5, 2.5));
            let expected_w = 10f64.powf(rng.between(0.0, 2.0));
            let task_ms = rng.whole(1, 900);
            let pause_ms = rng.whole(0, 900);
            let wait_ms = rng.whole(0, 900);
            machine.start(SimulatedOwner {
                owner,
                true_w,
                expected_w,
                task_ms,
                pause_ms,
                calibrated: seed % 2 == 0,
                ..JOB
            });
            running.push(owner);
            machine.run(wait_ms);
            while running.len() > if owner == 23 { 0 } else { 2 + seed as usize % 4 } {
                let leaving = running.swap_remove(machine.rng.whole(0, running.len() as u64) as usize);
                machine.stop(leaving);
                shares.extend(machine.settle(leaving));
            }
        }
        for (first, last) in shares.iter().flat_map(|first| shares.iter().map(move |last| (first, last))) {
            let is_within = |share: &&Share| {
                first.window.start_us <= share.window.start_us && share.window.end_us <= last.window.end_us
            };
            let given_uj: u64 = shares.iter().filter(is_within).map(|share| share.total_uj).sum();
            assert!(given_uj <= counted_uj(first, last), "seed {seed}: {given_uj} µJ of {}", counted_uj(first, last));
        }
        settled += shares.len();
        cut += shares.iter().filter(|share| share.above_idle_uj < share.window.entitlement_uj().0).count();
    }
    assert!(settled > 500 && cut > 10, "{settled} shares, of which {cut} were cut");
}

#[test]
fn a_fault_spoils_only_the_stretch_that_it_touches() {
    for (model, fault) in [HOST, GPU].into_iter().flat_map(|model| {
        [CounterFault::Reset, CounterFault::Freeze, CounterFault::Vanish, CounterFault::Absurd]
            .map(|fault| (model, fault))
    }) {
        let mut machine = SimulatedMachine::rested(HardwareModel { noise: 0.0, ..model }, 0);
        let baseline_mw = machine.history.idle.baseline().unwrap().idle_mw;
        machine.start(JOB);
        machine.start(SimulatedOwner { owner: 2, ..JOB });
        machine.run(2_500);
        machine.stop(2);
        machine.run(300);
        machine.fault = Some(fault);
        machine.run(1_000);
        assert!(fault == CounterFault::Reset || machine.history.totals.recent_mw.is_none());
        machine.fault = None;
        machine.run(400);
        machine.stop(1);

        let error = machine.settle(1).unwrap_err();
        let is_named = match fault {
            CounterFault::Reset => matches!(error, MeterError::Reset { .. }),
            CounterFault::Freeze => matches!(error, MeterError::Frozen { .. }),
            CounterFault::Vanish => matches!(error, MeterError::Unreadable { .. }),
            CounterFault::Absurd => matches!(error, MeterError::Absurd { .. }),
        };
        assert!(is_named, "{fault:?} gave {error}");
        for (owner, share) in [(2, machine.settle(2)), (3, machine.job(SimulatedOwner { owner: 3, ..JOB }, 2_500))] {
            assert!((share.unwrap().above_idle_uj as f64 / machine.owners_uj[&owner] - 1.0).abs() < 0.05, "{fault:?}");
        }

        let statement = machine.statement();
        let fault_us = if fault == CounterFault::Reset { 1 } else { 1_000_000 };
        assert!((fault_us..fault_us + 400_000).contains(&statement.uncovered_us), "{fault:?}: {statement:?}");
        let missed_uj = (baseline_mw + 15_000) * statement.uncovered_us / 1_000;
        let error = (statement.energy_uj + missed_uj) as f64 / machine.total_uj - 1.0;
        assert!(error.abs() < 0.02, "{fault:?} is off by {error}: {statement:?}");
    }
}

#[test]
fn a_freeze_just_before_the_end_is_noticed() {
    let mut machine = SimulatedMachine::rested(HOST, 0);
    machine.start(JOB);
    machine.run(1_200);
    machine.fault = Some(CounterFault::Freeze);
    machine.run(10);
    machine.stop(1);
    assert!(matches!(machine.settle(1), Err(MeterError::Frozen { .. })));
}

#[test]
fn a_small_range_is_followed_at_rest_and_a_real_one_is_seldom_read() {
    for (range_uj, max_polls_per_second) in [(5_000_000, 50), (262_143_328_850, 10)] {
        let mut machine =
            SimulatedMachine::new(HardwareModel { quantity: Quantity::Energy { range_uj: Some(range_uj) }, ..HOST }, 0);
        for other_cores in [0.0, 2.0, 0.0, 1.0, 2.0, 0.0] {
            machine.other_cores = other_cores;
            machine.run(5_000);
        }
        assert!(machine.polls <= 30 * max_polls_per_second, "{} polls", machine.polls);
        let share = machine.job(SimulatedOwner { cores: 2.0, ..JOB }, 1_000).unwrap();
        assert!((share.above_idle_uj as f64 / machine.owners_uj[&1] - 1.0).abs() < 0.05, "{share:#?}");
        let statement = machine.statement();
        assert_eq!(statement.uncovered_us, 0);
        assert!((statement.energy_uj as f64 / machine.total_uj - 1.0).abs() < 0.001, "{statement:?}");
    }
}

#[test]
fn work_that_cannot_be_settled_says_why() {
    let mut machine = SimulatedMachine::new(GPU, 0);
    assert_eq!(machine.job(JOB, 2_000), Err(MeterError::Unrecorded));
    assert_eq!(machine.job(JOB, 2_000), Err(MeterError::NoBaseline));
    machine.run(3_000);
    // A 1 ms kernel on a 100 ms counter.
    assert!(matches!(machine.job(JOB, 1), Err(MeterError::TooShort { .. })));
    assert_eq!(machine.settle(1), Err(MeterError::NoSpans));
    assert_eq!(machine.job(SimulatedOwner::rated(1, 0.0), 2_000), Err(MeterError::Unresolved));
}

#[test]
fn a_stored_baseline_serves_until_one_is_learned() {
    let stored = SimulatedMachine::rested(HardwareModel { idle_w: 10.2, ..HOST }, 1).history.idle.learned;
    let mut machine = SimulatedMachine::new(HOST, 0);
    machine.history.idle.stored = stored.clone();
    machine.run(50);
    assert_eq!(machine.job(JOB, 1_000).unwrap().window.idle_mw / 200, stored.as_ref().unwrap().idle_mw / 200);
    machine.run(2_000);
    assert_ne!(machine.history.idle.baseline(), stored.as_ref());
}

#[test]
fn a_long_job_fits_in_bounded_memory() {
    let mut machine = SimulatedMachine::rested(HOST, 0);
    machine.start(SimulatedOwner { owner: 2, task_ms: 3, pause_ms: 3, ..JOB });
    let share = machine.job(JOB, 240_000).unwrap();
    assert!((share.above_idle_uj as f64 / machine.owners_uj[&1] - 1.0).abs() < 0.02, "{share:#?}");
    assert!(machine.history.timeline.len() < 2_500, "{}", machine.history.timeline.len());
}

#[test]
fn senseless_spans_do_not_panic() {
    let mut machine = SimulatedMachine::rested(HOST, 0);
    let times_us = [0, machine.now_us - 1_500_000, machine.now_us - 400_000];
    for (owner, amount) in [0, 1, u64::MAX].into_iter().enumerate() {
        for (start_us, end_us) in times_us[1..].iter().flat_map(|&start_us| times_us.map(|end_us| (start_us, end_us))) {
            machine.history.record(Span {
                owner: owner as u64,
                start_us,
                end_us,
                cpu_ns: amount,
                expected_uj: amount,
                expected_uncertainty_uj: amount,
                calibrated: true,
            });
        }
        let given_uj = machine.settle(owner as u64).map_or(0, |share| share.total_uj);
        assert!(given_uj <= machine.statement().energy_uj);
    }
}

#[test]
fn an_auditor_finds_any_figure_that_was_changed() {
    let mut machine =
        SimulatedMachine::rested(HardwareModel { quantity: Quantity::Energy { range_uj: Some(5_000_000) }, ..HOST }, 0);
    machine.start(SimulatedOwner { owner: 2, ..JOB });
    let share = machine.job(JOB, 1_000).unwrap();
    assert_eq!(serde_json::from_str::<Share>(&serde_json::to_string(&share).unwrap()).unwrap(), share);
    let changes: [fn(&mut Share); 18] = [
        |share| share.method = Attribution::Measured,
        |share| share.above_idle_uj -= 1,
        |share| share.total_uj += 1,
        |share| share.uncertainty_uj = 0,
        |share| share.window.start_us += 100,
        |share| share.window.end_us = 0,
        |share| share.window.energy_uj += 1,
        |share| share.window.idle_mw += 1,
        |share| share.window.unexplained_uj += 1_000,
        |share| share.window.unexplained_uj = u64::MAX,
        |share| share.window.weight_uj = u64::MAX,
        |share| share.window.total_weight_uj = 0,
        |share| share.window.withheld_uj = u64::MAX,
        |share| share.window.readings.clear(),
        |share| share.window.readings.extend_from_within(..),
        |share| share.window.readings[0].wraps = u64::MAX,
        |share| share.window.readings[0].range_uj = None,
        |share| share.window.readings[0].end = "-1".to_owned(),
    ];
    for (index, change) in changes.iter().enumerate() {
        let mut changed = share.clone();
        change(&mut changed);
        assert!(changed.check().is_err(), "change {index} passed");
    }
}
