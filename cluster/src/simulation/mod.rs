//! Runs the production protocol on a simulated clock, broker and job service, with faults that a seed picks.
//!
//! `JOULEMUX_TEST_SEEDS=FIRST..END` runs other seeds. One that fails prints its events, and does the same every time.

mod broker;
mod clock;
mod history;
mod machine;
mod scenario;
mod service;

use std::ops::Range;

use self::broker::Defect;
use self::history::{History, Violation};
use self::scenario::simulate;
use crate::transport::Table;

const DEFAULT_SEEDS: Range<u64> = 0..1000;

fn chosen_seeds() -> Option<Range<u64>> {
    let range = std::env::var("JOULEMUX_TEST_SEEDS").ok()?;
    let (first, end) = range.split_once("..").expect("JOULEMUX_TEST_SEEDS is FIRST..END");
    Some(first.parse().unwrap()..end.parse().unwrap())
}

fn describe(history: &History) -> String {
    let events = history.events.iter().map(|(time, event)| format!("{time:>9.3?} {event}\n"));
    let executions =
        history.executions.iter().enumerate().map(|(number, execution)| format!("{number}: {execution:?}\n"));
    events.chain(executions).collect()
}

/// The first violation under this defect.
fn first_violation(defect: Defect) -> Option<Violation> {
    DEFAULT_SEEDS.into_iter().find_map(|seed| simulate(seed, Some(defect)).violations.pop())
}

#[test]
fn each_job_has_one_result_whatever_the_faults() {
    let mut answered_jobs = 0;
    let mut later_attempts = 0;
    let mut adoptions = 0;
    let mut handovers = 0;
    let mut excused_jobs = 0;
    for seed in chosen_seeds().unwrap_or(DEFAULT_SEEDS) {
        let history = simulate(seed, None);
        assert_eq!(history.violations, [], "with the seed {seed}:\n{}", describe(&history));
        answered_jobs += history.answers.len();
        later_attempts += history.executions.iter().filter(|execution| !execution.is_first).count();
        adoptions += history.adoptions;
        handovers += history.handovers;
        excused_jobs += history.excused_jobs;
    }
    println!(
        "{answered_jobs} jobs, {later_attempts} later attempts, {adoptions} adoptions, {handovers} handovers, {excused_jobs} excused"
    );
    if chosen_seeds().is_none() {
        // The faults must bite, and the exceptions must stay exceptions.
        assert!(answered_jobs > 4000 && later_attempts > 500 && adoptions > 100 && handovers > 50);
        assert!(excused_jobs < answered_jobs / 50);
    }
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..10 {
        assert_eq!(simulate(seed, None), simulate(seed, None));
    }
    assert_ne!(simulate(0, None), simulate(1, None));
}

#[test]
fn a_commit_without_compare_and_set_is_caught() {
    let violation = first_violation(Defect::IgnoresRevisions(Table::Results));
    assert!(
        matches!(violation, Some(Violation::TwoAnswers { .. } | Violation::TwoChosenAttempts { .. })),
        "{violation:?}"
    );
}

#[test]
fn a_key_claim_without_compare_and_set_is_caught() {
    let violation = first_violation(Defect::IgnoresRevisions(Table::Keys));
    assert!(matches!(violation, Some(Violation::TwoJobs { .. })), "{violation:?}");
}
