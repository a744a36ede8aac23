//! The meters against hand-made sysfs trees, simulated RAPL counters and the simulated NVML.

#![cfg(target_os = "linux")]

mod discovery;
mod hwmon;
mod nvml;
mod rapl;

use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

use joulemux_meter::{Domain, MeterError, Share, Span, now_us};

const CHILD_VARIABLE: &str = "JOULEMUX_METER_TEST_CHILD";

/// Runs the calling test again in a process of its own. Returns whether this is that process.
fn isolate(prepare: impl FnOnce(&mut Command)) -> bool {
    if env::var_os(CHILD_VARIABLE).is_some() {
        return true;
    }
    let mut child = this_test();
    prepare(&mut child);
    let output = child.output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && stdout.contains("1 passed"), "{stdout}{stderr}");
    false
}

/// The harness names each test's thread after it.
fn this_test() -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap()]).env(CHILD_VARIABLE, "1");
    command
}

#[track_caller]
fn eventually(holds: impl Fn() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < Duration::from_secs(60), "it never happened");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Where the expected energy of spans comes from.
#[derive(Clone, Copy, PartialEq)]
enum Watts {
    Rated,
    Calibrated,
}

/// Repeats a task for a shortest window and settles it. The task returns its CPU time and its expected energy.
fn settle_repeats(domain: &Domain, watts: Watts, mut task: impl FnMut() -> (u64, u64)) -> Result<Share, MeterError> {
    let calibrated = watts == Watts::Calibrated;
    let _activity = domain.hold();
    domain.wait_for_tick()?;
    let mut first_us = None;
    loop {
        let _busy = domain.begin();
        let start_us = now_us();
        let (cpu_ns, expected_uj) = task();
        let end_us = now_us();
        let expected_uncertainty_uj = if calibrated { expected_uj / 15 } else { expected_uj };
        domain.record(Span { owner: 1, start_us, end_us, cpu_ns, expected_uj, expected_uncertainty_uj, calibrated });
        if Duration::from_micros(end_us - *first_us.get_or_insert(start_us)) >= domain.shortest_window() {
            break;
        }
    }
    domain.settle(1).inspect(|share| share.check().unwrap())
}

/// A busy machine starved a simulator or the test, so the attempt shows nothing either way.
#[derive(Debug)]
struct Starved(String);

impl From<MeterError> for Starved {
    fn from(error: MeterError) -> Self {
        assert!(
            matches!(error, MeterError::Frozen { .. } | MeterError::Gap { .. } | MeterError::Unresolved),
            "{error}"
        );
        Self(error.to_string())
    }
}

/// Runs a scenario again if it was starved. It fails unless an attempt runs to its end.
fn retry_if_starved(scenario: impl Fn() -> Result<(), Starved>) {
    let mut starved = Vec::new();
    while let Err(Starved(why)) = scenario() {
        starved.push(why);
        assert!(starved.len() < 6, "{starved:#?}");
    }
}

/// Asserts that a share is within 5% of the truth, unless its own uncertainty admits that it may not be.
fn assert_accurate(share: &Share, true_uj: f64) -> Result<(), Starved> {
    let error_uj = (share.above_idle_uj as f64 - true_uj).abs();
    if error_uj > 0.05 * true_uj && share.uncertainty_uj > share.above_idle_uj / 10 {
        return Err(Starved(format!("the truth is {true_uj} µJ: {share:?}")));
    }
    assert!(error_uj <= 0.05 * true_uj, "the truth is {true_uj} µJ: {share:#?}");
    Ok(())
}
