//! The ledger, faults, wraps, bounds on memory, and what an auditor's check refuses.

use super::world::{Client, Fault, GPU, HOST, Machine, World};
use crate::sensor::Quantity;
use crate::{Attribution, MeterError, Share, Span};

const JOB: Client =
    Client { owner: 1, cores: 1.0, true_w: 15.0, expected_w: 15.0, calibrated: true, task_ms: 7, pause_ms: 0 };

/// The counter's change between two times, from the windows that begin or end there.
fn counted_uj(first: &Share, last: &Share) -> u64 {
    let number = |text: &str| text.parse::<u64>().unwrap();
    number(&last.window.readings[0].end).saturating_sub(number(&first.window.readings[0].start))
}

/// The weights are wrong by up to a hundredfold, so that owners do ask for each other's energy. The windows that lie
/// within any stretch of time must still not hold more than the counter showed in it.
#[test]
fn no_counted_joule_is_given_out_twice() {
    let (mut settled, mut cut) = (0, 0);
    for seed in 0..100 {
        let mut world = World::rested(if seed % 3 == 0 { GPU } else { HOST }, seed);
        let (mut running, mut shares) = (Vec::new(), Vec::new());
        for owner in 0..24 {
            let dice = &mut world.dice;
            let (true_w, expected_w) = (10f64.powf(dice.between(0.5, 2.5)), 10f64.powf(dice.between(0.0, 2.0)));
            let (task_ms, pause_ms, wait_ms) = (dice.whole(1, 900), dice.whole(0, 900), dice.whole(0, 900));
            world.start(Client { owner, true_w, expected_w, task_ms, pause_ms, calibrated: seed % 2 == 0, ..JOB });
            running.push(owner);
            world.run(wait_ms);
            while running.len() > if owner == 23 { 0 } else { 2 + seed as usize % 4 } {
                let leaving = running.swap_remove(world.dice.whole(0, running.len() as u64) as usize);
                world.stop(leaving);
                shares.extend(world.settle(leaving));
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
    assert!(settled > 500 && cut > 10, "{settled} shares, of which the ledger cut {cut}");
}

#[test]
fn a_fault_spoils_only_the_stretch_that_it_touches() {
    for (machine, fault) in [HOST, GPU]
        .into_iter()
        .flat_map(|machine| [Fault::Reset, Fault::Freeze, Fault::Vanish, Fault::Absurd].map(|fault| (machine, fault)))
    {
        let mut world = World::rested(Machine { noise: 0.0, ..machine }, 0);
        let baseline_mw = world.books.idle.baseline().unwrap().idle_mw;
        world.start(JOB);
        world.start(Client { owner: 2, ..JOB });
        world.run(2_500);
        world.stop(2);
        world.run(300);
        world.fault = Some(fault);
        world.run(1_000);
        assert!(fault == Fault::Reset || world.books.totals.recent_mw.is_none());
        world.fault = None;
        world.run(400);
        world.stop(1);

        let error = world.settle(1).unwrap_err();
        let is_named = match fault {
            Fault::Reset => matches!(error, MeterError::Reset { .. }),
            Fault::Freeze => matches!(error, MeterError::Frozen { .. }),
            Fault::Vanish => matches!(error, MeterError::Unreadable { .. }),
            Fault::Absurd => matches!(error, MeterError::Absurd { .. }),
        };
        assert!(is_named, "{fault:?} gave {error}");
        for (owner, share) in [(2, world.settle(2)), (3, world.job(Client { owner: 3, ..JOB }, 2_500))] {
            assert!((share.unwrap().above_idle_uj as f64 / world.owners_uj[&owner] - 1.0).abs() < 0.05, "{fault:?}");
        }

        let statement = world.statement();
        let fault_us = if fault == Fault::Reset { 1 } else { 1_000_000 };
        assert!((fault_us..fault_us + 400_000).contains(&statement.uncovered_us), "{fault:?}: {statement:?}");
        let missed_uj = (baseline_mw + 15_000) * statement.uncovered_us / 1_000;
        let error = (statement.energy_uj + missed_uj) as f64 / world.total_uj - 1.0;
        assert!(error.abs() < 0.02, "{fault:?} is off by {error}: {statement:?}");
    }
}

#[test]
fn a_freeze_just_before_the_end_is_noticed() {
    let mut world = World::rested(HOST, 0);
    world.start(JOB);
    world.run(1_200);
    world.fault = Some(Fault::Freeze);
    world.run(10);
    world.stop(1);
    assert!(matches!(world.settle(1), Err(MeterError::Frozen { .. })));
}

#[test]
fn a_small_range_is_followed_at_rest_and_a_real_one_is_left_in_peace() {
    for (range_uj, most_polls_per_second) in [(5_000_000, 50), (262_143_328_850, 10)] {
        let mut world = World::new(Machine { quantity: Quantity::Energy { range_uj: Some(range_uj) }, ..HOST }, 0);
        for other_cores in [0.0, 2.0, 0.0, 1.0, 2.0, 0.0] {
            world.other_cores = other_cores;
            world.run(5_000);
        }
        assert!(world.polls <= 30 * most_polls_per_second, "{} polls", world.polls);
        let share = world.job(Client { cores: 2.0, ..JOB }, 1_000).unwrap();
        assert!((share.above_idle_uj as f64 / world.owners_uj[&1] - 1.0).abs() < 0.05, "{share:#?}");
        let statement = world.statement();
        assert_eq!(statement.uncovered_us, 0);
        assert!((statement.energy_uj as f64 / world.total_uj - 1.0).abs() < 0.001, "{statement:?}");
    }
}

#[test]
fn work_that_cannot_be_settled_says_why() {
    let mut world = World::new(GPU, 0);
    assert_eq!(world.job(JOB, 2_000), Err(MeterError::Unrecorded));
    assert_eq!(world.job(JOB, 2_000), Err(MeterError::NoBaseline));
    world.run(3_000);
    // A 1 ms kernel on a 100 ms counter.
    assert!(matches!(world.job(JOB, 1), Err(MeterError::TooShort { .. })));
    assert_eq!(world.settle(1), Err(MeterError::NoSpans));
    assert_eq!(world.job(Client::rated(1, 0.0), 2_000), Err(MeterError::Unresolved));
}

#[test]
fn a_stored_baseline_serves_until_one_is_learned() {
    let stored = World::rested(Machine { idle_w: 10.2, ..HOST }, 1).books.idle.learned;
    let mut world = World::new(HOST, 0);
    world.books.idle.stored = stored.clone();
    world.run(50);
    assert_eq!(world.job(JOB, 1_000).unwrap().window.idle_mw / 200, stored.as_ref().unwrap().idle_mw / 200);
    world.run(2_000);
    assert_ne!(world.books.idle.baseline(), stored.as_ref());
}

#[test]
fn a_long_job_fits_in_bounded_memory() {
    let mut world = World::rested(HOST, 0);
    world.start(Client { owner: 2, task_ms: 3, pause_ms: 3, ..JOB });
    let share = world.job(JOB, 240_000).unwrap();
    assert!((share.above_idle_uj as f64 / world.owners_uj[&1] - 1.0).abs() < 0.02, "{share:#?}");
    assert!(world.books.timeline.len() < 2_500, "{}", world.books.timeline.len());
}

#[test]
fn senseless_spans_do_not_panic() {
    let mut world = World::rested(HOST, 0);
    let times_us = [0, world.now_us - 1_500_000, world.now_us - 400_000];
    for (owner, amount) in [0, 1, u64::MAX].into_iter().enumerate() {
        for (start_us, end_us) in times_us[1..].iter().flat_map(|&start_us| times_us.map(|end_us| (start_us, end_us))) {
            let (owner, cpu_ns, expected_uj, expected_uncertainty_uj) = (owner as u64, amount, amount, amount);
            world.books.record(Span {
                owner,
                start_us,
                end_us,
                cpu_ns,
                expected_uj,
                expected_uncertainty_uj,
                calibrated: true,
            });
        }
        let given_uj = world.settle(owner as u64).map_or(0, |share| share.total_uj);
        assert!(given_uj <= world.statement().energy_uj);
    }
}

#[test]
fn an_auditor_finds_any_figure_that_was_changed() {
    let mut world = World::rested(Machine { quantity: Quantity::Energy { range_uj: Some(5_000_000) }, ..HOST }, 0);
    world.start(Client { owner: 2, ..JOB });
    let share = world.job(JOB, 1_000).unwrap();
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
