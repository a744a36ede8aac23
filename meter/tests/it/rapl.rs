//! The host's domain on `tools/fake_rapl.py`, against the exact joules that it keeps.

use std::process::{Child, Command};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use joulemux_meter::{Attribution, Domain, MeterError, MeterSource, MeterStatement, Meters, Share, Span, now_us};
use rustix::time::{ClockId, clock_gettime};
use serde::Deserialize;
use tempfile::TempDir;

use crate::{Starved, Watts, assert_accurate, settle_repeats};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tools/fake_rapl.py");
const FAULT_S: f64 = 1.0;
const RECOVERY_S: f64 = 2.0;

struct RaplSimulator {
    process: Child,
    root: TempDir,
}

#[derive(Clone, Copy, Deserialize)]
struct TrueEnergy {
    elapsed_s: f64,
    total_joules: f64,
}

/// Runs a scenario on a new simulator, in a process with no other test's CPU time. `SELF` stands for its id.
fn simulate(options: &str, scenario: impl Fn(&RaplSimulator, Arc<Domain>) -> Result<(), Starved>) {
    let recent = Command::new("python3").args(["-c", "import sys; sys.exit(sys.version_info < (3, 10))"]).status();
    if !recent.is_ok_and(|status| status.success()) {
        return joulemux_testing::skip("python", "the RAPL simulator needs python3, 3.10 or newer");
    }
    if crate::isolate(|_| ()) {
        crate::retry_if_starved(|| {
            let simulator = RaplSimulator::start(&options.replace("SELF", &std::process::id().to_string()));
            let meters = Meters::discover(simulator.root.path());
            scenario(&simulator, meters.host())
        });
    }
}

impl RaplSimulator {
    fn start(options: &str) -> Self {
        let root = TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).unwrap();
        let process = Command::new("python3")
            .arg(SCRIPT)
            .arg(root.path())
            .args(["--seconds", "120"])
            .args(options.split_whitespace())
            .spawn()
            .unwrap();
        let simulator = Self { process, root };
        simulator.truth_after(0.0);
        simulator
    }

    fn truth_after(&self, elapsed_s: f64) -> TrueEnergy {
        let began = Instant::now();
        loop {
            if let Ok(text) = fs::read_to_string(self.root.path().join("truth.json")) {
                let truth: TrueEnergy = serde_json::from_str(&text).unwrap();
                if truth.elapsed_s > elapsed_s {
                    return truth;
                }
            }
            assert!(began.elapsed() < Duration::from_secs(60), "the simulator has stopped");
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// A truth that no counter was behind when this returned.
    fn past_truth(&self) -> TrueEnergy {
        self.truth_after(0.0)
    }

    /// A truth that no counter was ahead of when this was called. The counters are written just before the truth.
    fn next_truth(&self) -> TrueEnergy {
        self.truth_after(self.past_truth().elapsed_s)
    }

    /// Holds two statements against the truths just inside and just outside them, which bound the answer however
    /// slow the machine is. Nothing uses the domain in between. Returns the later one.
    fn assert_counted(&self, host: &Domain) -> Result<MeterStatement, Starved> {
        let before = self.past_truth();
        let earlier = host.statement().unwrap();
        let first = self.next_truth();
        // A slow machine needs longer for the two bounds to lie close together.
        thread::sleep(Duration::from_secs_f64((40.0 * (first.elapsed_s - before.elapsed_s)).clamp(1.0, 10.0)));
        let last = self.past_truth();
        let later = host.statement().unwrap();
        let after = self.next_truth();
        if later.uncovered_us > earlier.uncovered_us {
            return Err(Starved(format!("{later:?} has a new gap")));
        }

        let min = last.total_joules - first.total_joules;
        let max = after.total_joules - before.total_joules;
        let joules = (later.energy_uj - earlier.energy_uj) as f64 / 1e6;
        assert!(0.99 * min <= joules && joules <= 1.01 * max, "{joules} J is not in {min}..{max}: {host:?}");
        if max > 1.08 * min {
            return Err(Starved(format!("{min}..{max} J is too wide to show a missing zone")));
        }
        Ok(later)
    }
}

impl Drop for RaplSimulator {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }
}

fn thread_cpu_ns() -> u64 {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Spins for a window. Returns the share and the CPU time. With no `calibrated_w`, the spans have rated watts.
fn spin(host: &Domain, calibrated_w: Option<u64>) -> Result<(Share, f64), MeterError> {
    host.wait_for_baseline(|| false)?;
    let watts = if calibrated_w.is_some() { Watts::Calibrated } else { Watts::Rated };
    let mut all_ns = 0;
    let share = settle_repeats(host, watts, || {
        let began_ns = thread_cpu_ns();
        let began = Instant::now();
        while began.elapsed() < Duration::from_millis(10) {}
        let cpu_ns = thread_cpu_ns() - began_ns;
        all_ns += cpu_ns;
        (cpu_ns, cpu_ns * calibrated_w.unwrap_or(3) / 1_000)
    })?;
    Ok((share, all_ns as f64 / 1e3))
}

fn layout_gives_the_truth(layout: &str, scope: &str) {
    simulate(&format!("--pid SELF --layout {layout}"), |simulator, host| {
        let info = host.info();
        assert_eq!((info.source, info.scope.as_str(), &info.reason), (MeterSource::Rapl, scope, &None));
        simulator.assert_counted(&host)?;
        Ok(())
    });
}

#[test]
fn an_intel_desktop_gives_the_truth() {
    layout_gives_the_truth("intel-desktop", "package-0 + dram");
}

#[test]
fn a_server_gives_the_truth() {
    layout_gives_the_truth("server", "package-0 + dram + package-1 + dram");
}

#[test]
fn an_amd_socket_gives_the_truth() {
    layout_gives_the_truth("amd", "package-0");
}

#[test]
fn mirrored_dies_give_the_truth() {
    layout_gives_the_truth("amd-multi-die", "package-0-die-0");
}

#[test]
fn wraps_with_no_job_running_give_the_truth() {
    simulate("--pid SELF --wrap-joules 5 --idle-watts 20", |simulator, host| {
        assert!(simulator.assert_counted(&host)?.energy_uj > 3 * 5_000_000);
        Ok(())
    });
}

#[test]
fn an_uncalibrated_job_gets_its_true_energy_at_any_watts() {
    simulate("--pid SELF --core-watts 1500", |_, host| {
        let (share, cpu_us) = spin(&host, None)?;
        assert!(host.most_mw() > share.total_uj * 1_000 / (share.window.end_us - share.window.start_us));
        assert_accurate(&share, 1_500.0 * cpu_us)
    });
}

/// Without `--pid`, the simulated counter follows the whole machine.
#[test]
fn another_process_is_noticed_and_not_billed() {
    simulate("--layout amd", |_, host| {
        host.wait_for_baseline(|| false)?;
        let other = "import time\nend = time.monotonic() + 1.5\nwhile time.monotonic() < end: pass";
        let mut other = Command::new("python3").args(["-c", other]).spawn().unwrap();
        let result = spin(&host, Some(15));
        assert!(other.wait().unwrap().success());
        let (share, cpu_us) = result?;
        assert!(share.method == Attribution::Apportioned && share.window.other_load_cpu_ns > 0, "{share:#?}");
        assert_accurate(&share, 15.0 * cpu_us)
    });
}

/// A fault strikes one zone of four, in the middle of a job. That job is not settled, and the meter recovers.
fn fault_spoils_one_window(fault: &str, is_expected: fn(&MeterError) -> bool) {
    let options = format!("--pid SELF --layout server --fault-zone intel-rapl:1 --{fault}-after {FAULT_S}");
    simulate(&format!("{options} --recover-after {RECOVERY_S}"), |simulator, host| {
        let activity = host.hold();
        let ticked = host.wait_for_tick();
        let start_us = now_us();
        if simulator.next_truth().elapsed_s >= FAULT_S {
            return Err(Starved("the fault came before the job".to_owned()));
        }
        ticked?;
        simulator.truth_after(RECOVERY_S);
        let owner = 1;
        host.record(Span {
            owner,
            start_us,
            end_us: now_us(),
            cpu_ns: 1,
            expected_uj: 1,
            expected_uncertainty_uj: 1,
            calibrated: false,
        });
        let error = host.settle(owner).expect_err("the fault went unnoticed");
        if !is_expected(&error) || !error.to_string().contains("intel-rapl:1/") {
            return Err(error.into());
        }
        drop(activity);
        crate::eventually(|| host.wait_for_tick().is_ok());
        let statement = simulator.assert_counted(&host)?;
        let mean_w = statement.energy_uj / statement.covered_us;
        assert!(statement.uncovered_us > 0 && (9..15).contains(&mean_w), "{statement:?}");
        Ok(())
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
