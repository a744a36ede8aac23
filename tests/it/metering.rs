//! Calibration and routing against simulated counters, whose true watts are known.

use std::fs;
use std::process::{Child, Command};

use serde_json::{Value, json};

use crate::support::{Machine, eventually, gemm, need_program, need_simulator, with};

/// `tools/fake_rapl.py`, charging the process whose id is written to `pid`.
struct FakeRapl(Child);

impl FakeRapl {
    fn start(machine: &Machine, core_watts: &str) -> Self {
        let mut command = Command::new("python3");
        command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tools/fake_rapl.py")).arg(machine.path("sys"));
        command.args(["--seconds", "600", "--core-watts", core_watts, "--ignore-thread", "cudasim", "--pid-file"]);
        let fake = Self(command.arg(machine.path("pid")).spawn().unwrap());
        eventually("the counters", || machine.path("sys/truth.json").exists().then_some(()));
        fake
    }
}

impl Drop for FakeRapl {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[track_caller]
fn assert_calibrated_at(part: &Value, true_mw: u64) {
    let (active_mw, time_ns) = (part["active_mw"].as_u64().unwrap(), part["time_ns"].as_u64().unwrap());
    assert!(part["method"] == "calibrated" && active_mw.abs_diff(true_mw) <= true_mw / 5, "{part}");
    assert_eq!(part["above_idle_uj"], (active_mw * time_ns).div_ceil(1_000_000));
}

#[test]
fn jobs_are_charged_and_routed_by_the_power_that_the_counters_saw() {
    if !need_program("python", "python3", "-V") || !need_simulator() {
        return;
    }
    // These watts are absurd, so that the slow simulator is truly the cheaper fabric for a large job.
    let machine = Machine::new().without_vulkan().with("CUDASIM_IDLE_W", "0.1").with("CUDASIM_ACTIVE_W", "0.5");
    let _counters = FakeRapl::start(&machine, "1500");
    // The portable kernels widen the margin, so that noise in the timing cannot close it.
    let machine = machine.with("JOULEMUX_ISA", "portable");
    machine.expect(0, "fabrics");
    // With its kernels stretched, the card is active for nearly all of its busy time, on a loaded host too.
    let machine = machine.with("CUDASIM_MIN_KERNEL_US", "100000");
    let measuring = machine.serve("");
    fs::write(machine.path("pid"), measuring.child.id().to_string()).unwrap();
    eventually("calibration", || (measuring.fabric("cuda")["power_measured"] == true).then_some(()));
    drop(measuring);

    let machine = machine.with("CUDASIM_MIN_KERNEL_US", "0");
    let service = machine.serve("");
    assert!(service.fabric("cpu")["power_measured"] == true && service.fabric("cuda")["power_measured"] == true);
    let large = with(&gemm("float32", 400, 400, 400), json!({"max_slowdown": 0}));
    let on_gpu = service.job(&large);
    assert_eq!(
        (&on_gpu["fabric"], &on_gpu["route"]["reason"]),
        (&json!("cuda:0"), &json!("cheapest")),
        "{}",
        on_gpu["route"]
    );
    assert_calibrated_at(&on_gpu["energy"]["parts"][0], 500);
    assert_calibrated_at(&on_gpu["energy"]["parts"][1], 1_500_000);

    let on_cpu = service.job(&with(&large, json!({"exclude": ["cuda"]})));
    assert_eq!(on_cpu["route"]["reason"], "constrained");
    assert_eq!((&on_cpu["fabric"], &on_cpu["energy"]["method"]), (&json!("cpu"), &json!("calibrated")));
    assert_calibrated_at(&on_cpu["energy"]["parts"][0], 1_500_000);
    assert_eq!(on_cpu["output"], on_gpu["output"]);
}

#[test]
fn an_idle_service_measures_its_power_and_estimates_until_then() {
    if !need_program("python", "python3", "-V") {
        return;
    }
    let machine = Machine::without_drivers();
    let _counters = FakeRapl::start(&machine, "15");
    let service = machine.serve("");
    fs::write(machine.path("pid"), service.child.id().to_string()).unwrap();
    assert_eq!(service.job(&gemm("int8", 2, 2, 2))["energy"]["method"], "estimated");
    eventually("calibration", || (service.fabric("cpu")["power_measured"] == true).then_some(()));
    assert_calibrated_at(&service.job(&gemm("int8", 128, 128, 128))["energy"]["parts"][0], 15_000);
}

#[test]
fn a_gpu_without_a_counter_is_estimated_and_never_free() {
    if need_simulator() {
        let machine = Machine::new().with("CUDASIM_NVML", "absent");
        let energy = machine.json("run decode --model synthetic:tiny hi --max-tokens 2 --fabric cuda")["energy"].take();
        let parts = energy["parts"].as_array().unwrap();
        assert_eq!(parts.iter().map(|part| &part["basis"]).collect::<Vec<_>>(), ["busy_time", "cpu_time"]);
        assert!(energy["method"] == "estimated" && parts[0]["active_mw"].as_u64() > Some(100_000), "{energy}");
    }
}
