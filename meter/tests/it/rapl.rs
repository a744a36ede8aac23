//! Windows on `tools/fake_rapl.py`, against the exact joules that it keeps.

use std::process::{Child, Command};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use joulemux_meter::{Domain, MeterError, Meters, Reading, Source};
use serde::Deserialize;
use tempfile::TempDir;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tools/fake_rapl.py");
const FAULT_S: f64 = 1.0;
const RECOVERY_S: f64 = 2.5;

struct Simulator {
    process: Child,
    root: TempDir,
}

#[derive(Clone, Copy, Deserialize)]
struct Truth {
    elapsed_s: f64,
    total_joules: f64,
}

/// A busy machine starved the simulator or the test, so the attempt shows nothing either way.
#[derive(Debug)]
struct Starved(String);

impl From<MeterError> for Starved {
    fn from(error: MeterError) -> Self {
        assert!(matches!(error, MeterError::Frozen { .. } | MeterError::Gap { .. }), "{error}");
        Self(error.to_string())
    }
}

/// Runs a scenario on a new simulator, and again if it was starved. It fails unless an attempt runs to its end.
fn simulate(options: &str, scenario: impl Fn(&Simulator) -> Result<(), Starved>) {
    let recent = Command::new("python3").args(["-c", "import sys; sys.exit(sys.version_info < (3, 10))"]).status();
    if !recent.is_ok_and(|status| status.success()) {
        return crate::skip("python", "the RAPL simulator needs python3, 3.10 or newer");
    }
    let mut starved = Vec::new();
    while let Err(Starved(why)) = scenario(&Simulator::start(options)) {
        starved.push(why);
        assert!(starved.len() < 6, "{options}: {starved:#?}");
    }
}

impl Simulator {
    fn start(options: &str) -> Self {
        let root = TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).unwrap();
        let process = Command::new("python3")
            .arg(SCRIPT)
            .arg(root.path())
            .args(["--seconds", "120", "--pid", &std::process::id().to_string()])
            .args(options.split_whitespace())
            .spawn()
            .unwrap();
        let simulator = Self { process, root };
        simulator.truth_after(0.0);
        simulator
    }

    fn host(&self) -> Arc<Domain> {
        Meters::discover(self.root.path()).host()
    }

    fn truth_after(&self, elapsed_s: f64) -> Truth {
        let began = Instant::now();
        loop {
            if let Ok(text) = fs::read_to_string(self.root.path().join("truth.json")) {
                let truth: Truth = serde_json::from_str(&text).unwrap();
                if truth.elapsed_s > elapsed_s {
                    return truth;
                }
            }
            assert!(began.elapsed() < Duration::from_secs(60), "the simulator has stopped");
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// A truth that no counter was behind when this returned.
    fn past_truth(&self) -> Truth {
        self.truth_after(0.0)
    }

    /// A truth that no counter was ahead of when this was called. The counters are written just before the truth.
    fn next_truth(&self) -> Truth {
        self.truth_after(self.past_truth().elapsed_s)
    }

    /// Measures one window. The truths just inside and just outside it bound the answer however slow the machine is.
    fn measure(&self, host: &Domain) -> Result<Reading, Starved> {
        let before = self.past_truth();
        let window = host.start_window()?;
        let first = self.next_truth();
        // A slow machine needs a longer window for the two bounds to lie close together.
        let long_enough_s = (40.0 * (first.elapsed_s - before.elapsed_s)).min(10.0);
        thread::sleep(host.shortest_window().max(Duration::from_secs_f64(long_enough_s)));
        let last = self.past_truth();
        let reading = window.finish()?;
        let after = self.next_truth();

        let (least, most) = (last.total_joules - first.total_joules, after.total_joules - before.total_joules);
        let joules = reading.energy_uj as f64 / 1e6;
        assert!(0.99 * least <= joules && joules <= 1.01 * most, "{joules} J is not in {least}..{most}: {host:?}");
        if most > 1.08 * least {
            return Err(Starved(format!("{least}..{most} J is too wide to show a missing zone")));
        }
        Ok(reading)
    }
}

impl Drop for Simulator {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }
}

#[test]
fn every_layout_gives_the_truth() {
    for (layout, scope) in [
        ("intel-desktop", "package-0 + dram"),
        ("server", "package-0 + dram + package-1 + dram"),
        ("amd", "package-0"),
        ("amd-multi-die", "package-0-die-0"),
    ] {
        simulate(&format!("--layout {layout}"), |simulator| {
            let host = simulator.host();
            let info = host.info();
            assert_eq!((info.source, info.scope.as_str(), &info.reason), (Source::Rapl, scope, &None));
            simulator.measure(&host).map(drop)
        });
    }
}

#[test]
fn many_wraps_in_one_window_give_the_truth() {
    simulate("--wrap-joules 5 --idle-watts 20 --core-watts 1", |simulator| {
        assert!(simulator.measure(&simulator.host())?.energy_uj > 3 * 5_000_000);
        Ok(())
    });
}

#[test]
fn energy_and_duration_agree_even_on_a_slow_counter() {
    simulate("--layout amd --tick-ms 100 --idle-watts 40 --core-watts 0", |simulator| {
        let host = simulator.host();
        let requested = Instant::now();
        let window = host.start_window()?;
        thread::sleep(host.shortest_window().saturating_sub(requested.elapsed()) + Duration::from_millis(1));
        let reading = window.finish()?;
        assert!(reading.duration_ns >= 1_000_000_000, "{reading:?}");
        let error_uj = reading.energy_uj.abs_diff(reading.duration_ns * 40 / 1_000);
        if error_uj > reading.uncertainty_uj || reading.uncertainty_uj > reading.energy_uj / 10 {
            // The simulator was held up between reading its clock and writing its counter, or the poller was.
            return Err(Starved(format!("{reading:?} is not 40 W")));
        }
        Ok(())
    });
}

#[test]
fn a_short_window_is_refused() {
    simulate("", |simulator| {
        let (host, began) = (simulator.host(), Instant::now());
        let result = host.start_window()?.finish();
        if began.elapsed() >= host.shortest_window() {
            return Err(Starved("the window was not short".to_owned()));
        }
        assert!(matches!(result, Err(MeterError::TooShort { .. })), "{result:?}");
        Ok(())
    });
}

#[test]
fn cpu_time_of_other_processes_is_reported() {
    simulate("--layout amd", |simulator| {
        let host = simulator.host();
        let window = host.start_window()?;
        let spin = "import time\nwhile time.process_time() < 0.4: pass";
        assert!(Command::new("python3").args(["-c", spin]).status().unwrap().success());
        thread::sleep(host.shortest_window());
        let reading = window.finish()?;
        assert!(reading.other_load_cpu_ns > 200_000_000, "{reading:?}");
        Ok(())
    });
}

/// A fault strikes one zone of four, in the middle of a window. That window fails and the next one is right.
fn fault_spoils_one_window(fault: &str, is_expected: fn(&MeterError) -> bool) {
    let options = format!("--layout server --fault-zone intel-rapl:1 --{fault}-after {FAULT_S}");
    simulate(&format!("{options} --recover-after {RECOVERY_S}"), |simulator| {
        let host = simulator.host();
        let window = host.start_window();
        if simulator.next_truth().elapsed_s >= FAULT_S {
            return Err(Starved("the fault came before the window".to_owned()));
        }
        let window = window?;
        simulator.truth_after(RECOVERY_S);
        let error = window.finish().expect_err("the fault went unnoticed");
        if !is_expected(&error) || !error.to_string().contains("intel-rapl:1/") {
            return Err(error.into());
        }
        simulator.measure(&host).map(drop)
    });
}

#[test]
fn a_reset_spoils_one_window() {
    fault_spoils_one_window("reset", |error| matches!(error, MeterError::Reset { .. }));
}

#[test]
fn a_freeze_spoils_one_window() {
    fault_spoils_one_window("freeze", |error| matches!(error, MeterError::Frozen { .. }));
}

#[test]
fn a_vanished_counter_spoils_one_window() {
    fault_spoils_one_window("vanish", |error| matches!(error, MeterError::Unreadable { .. }));
}

#[test]
fn a_freeze_just_before_the_end_is_noticed() {
    simulate("--layout amd --freeze-after 2", |simulator| {
        let host = simulator.host();
        let window = host.start_window()?;
        thread::sleep(host.shortest_window());
        simulator.truth_after(2.0);
        let result = window.finish();
        assert!(matches!(result, Err(MeterError::Frozen { .. })), "{result:?}");
        Ok(())
    });
}
