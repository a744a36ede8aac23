//! The simulated counters, and their ground truth.

use std::fs;
use std::process::{Child, Command};

use serde_json::{Value, json};

use crate::support::{Machine, Service, eventually};

/// `tools/fake_rapl.py`, in a machine's sysfs.
pub(crate) struct FakeRapl(Child);

impl FakeRapl {
    pub(crate) fn start(machine: &Machine, options: &str) -> Self {
        let mut command = Command::new("python3");
        command.current_dir(machine.path("")).arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tools/fake_rapl.py"));
        command.args(["sys", "--seconds", "900", "--layout", "amd", "--tick-ms", "10"]);
        let fake = Self(command.args(options.split_whitespace()).spawn().unwrap());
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

/// The CPU time of the `cpu` fabric's threads, as the kernel has counted it.
pub(crate) fn fabric_cpu_ns(service: &Service) -> u64 {
    let threads = fs::read_dir(format!("/proc/{}/task", service.child.id())).unwrap().map(|task| task.unwrap().path());
    let own =
        threads.filter(|task| fs::read_to_string(task.join("comm")).is_ok_and(|name| name.starts_with("jmx-cpu")));
    own.map(|task| {
        fs::read_to_string(task.join("schedstat")).unwrap().split(' ').next().unwrap().parse::<u64>().unwrap()
    })
    .sum()
}

/// The energy of all the kernels that a simulated card has run, from `CUDASIM_TRUTH_FILE=truth`.
pub(crate) fn card_uj(machine: &Machine, device: u64) -> f64 {
    let lines = fs::read_to_string(machine.path("truth")).unwrap();
    let kernels = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    kernels
        .filter(|kernel| kernel["device"] == device)
        .map(|kernel| kernel["active_joules"].as_f64().unwrap() * 1e6)
        .sum()
}

/// Calibrates one size on one fabric.
#[track_caller]
pub(crate) fn bench(service: &Service, fabric: &str, benchmark: Value) -> Value {
    let (status, result) =
        service.post("/v1/bench", json!({"fabric": fabric, "benchmark": benchmark}).to_string().as_bytes());
    assert!(status == 200 && result["warnings"] == json!([]), "{result}");
    result
}

/// The predicates of the log's entries of one kind, the newest first.
pub(crate) fn entries(service: &Service, kind: &str) -> Vec<Value> {
    let listed = service.get_json(&format!("/v1/receipts?kind={kind}&limit=100"))["receipts"].take();
    listed.as_array().unwrap().iter().map(|entry| predicate(service, entry["id"].as_str().unwrap())).collect()
}

pub(crate) fn predicate(service: &Service, id: &str) -> Value {
    let statement = crate::support::statement(&service.get_json(&format!("/v1/receipts/{id}")));
    serde_json::from_str::<Value>(&statement).unwrap()["predicate"].take()
}
