//! The simulated counters, and their ground truth.

use std::fs;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::LazyLock;

use serde_json::{Value, json};

use crate::support::{Machine, Service, wait_until};

/// `tools/fake_rapl.py`, in a machine's sysfs.
pub(crate) struct FakeRapl(Child);

impl FakeRapl {
    pub(crate) fn start(machine: &Machine, options: &str) -> Self {
        let mut command = Command::new("python3");
        command.current_dir(machine.path("")).arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tools/fake_rapl.py"));
        command.args(["sys", "--seconds", "900", "--layout", "amd", "--tick-ms", "10"]);
        let fake = Self(command.args(options.split_whitespace()).spawn().unwrap());
        wait_until("the counters", || machine.path("sys/truth.json").exists());
        fake
    }
}

impl Drop for FakeRapl {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A machine that has tested and timed two simulated cards.
struct TestedCards {
    files: Vec<(PathBuf, Vec<u8>)>,
    /// How many kernels each card runs at a later start.
    probe_kernels: usize,
}

static TESTED_CARDS: LazyLock<TestedCards> = LazyLock::new(|| {
    let first = in_foreground(Machine::new().without_vulkan()).with("CUDASIM_DEVICES", "2");
    first.serve("--model synthetic:tiny").stop();
    let paths = ["data", "data/keys"].into_iter().flat_map(|folder| fs::read_dir(first.path(folder)).unwrap());
    let paths = paths.map(|entry| entry.unwrap().path()).filter(|path| path.is_file());
    let files =
        paths.map(|path| (path.strip_prefix(first.path("")).unwrap().into(), fs::read(path).unwrap())).collect();

    let second = first.with("CUDASIM_DEVICES", "1").with("CUDASIM_TRUTH_FILE", "truth");
    second.serve("").stop();
    TestedCards { files, probe_kernels: kernels_run(&second) }
});

fn in_foreground(machine: Machine) -> Machine {
    machine.with("JOULEMUX_NO_IDLE_CALIBRATION", "true").with("JOULEMUX_CROSS_CHECK_RATE", "0")
}

/// How many kernels the simulator has written to `CUDASIM_TRUTH_FILE=truth`.
pub(crate) fn kernels_run(machine: &Machine) -> usize {
    fs::read_to_string(machine.path("truth")).unwrap().lines().count()
}

/// A number of kernels for one of the simulator's faults, counted from the end of a tested card's start.
pub(crate) fn after_start(kernels: usize) -> String {
    (TESTED_CARDS.probe_kernels + kernels).to_string()
}

/// Gives a machine the data folder of one that has tested and timed two simulated cards, so that it
/// runs only their probes before its first job. Nothing then runs in the background.
pub(crate) fn with_tested_cards(machine: Machine) -> Machine {
    fs::create_dir_all(machine.path("data/keys")).unwrap();
    for (path, bytes) in &TESTED_CARDS.files {
        let file = fs::File::options().write(true).create_new(true).mode(0o600).open(machine.path("").join(path));
        file.unwrap().write_all(bytes).unwrap();
    }
    in_foreground(machine)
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

/// The energy of the kernels that a simulated card has run since the last call, from `CUDASIM_TRUTH_FILE=truth`.
pub(crate) fn take_card_uj(machine: &Machine, device: u64) -> f64 {
    let lines = fs::read_to_string(machine.path("truth")).unwrap_or_default();
    fs::write(machine.path("truth"), "").unwrap();
    let kernels = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let own = kernels.filter(|kernel| kernel["device"] == device);
    own.map(|kernel| kernel["active_joules"].as_f64().unwrap() * 1e6).sum()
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
