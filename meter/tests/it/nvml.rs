//! GPU domains on the NVML of `tools/cuda-sim`, against the exact joules of each simulated kernel.

use std::process::Command;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs, thread};

use cudarc::driver::{CudaContext, DriverError, result};
use joulemux_meter::{Domain, GpuIdentity, MeterError, Meters, Reading, Source};
use tempfile::TempDir;

const CHILD_MARK: &str = "JOULEMUX_METER_TEST_CHILD";
const IDLE_W: f64 = 50.0;

/// Runs `scenario` in a new process, because the simulator reads its options once. `test` is the caller's name.
fn simulate(test: &str, options: &[(&str, &str)], scenario: fn(&Meters)) {
    if env::var_os("CUDASIM_PTXAS").is_none() {
        return crate::skip("cuda", "the NVML tests need the simulator in tools/cuda-sim");
    }
    let folder = TempDir::new().unwrap();
    if env::var_os(CHILD_MARK).is_some() {
        return scenario(&Meters::discover(folder.path()));
    }
    let mut child = Command::new(env::current_exe().unwrap());
    for (name, _) in env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("CUDASIM_")) {
        child.env_remove(name);
    }
    let output = child
        .args(["--exact", &format!("nvml::{test}")])
        .envs([(CHILD_MARK, "1"), ("CUDASIM_PTXAS", ""), ("CUDASIM_MIN_KERNEL_US", "1500000")])
        .env("CUDASIM_TRUTH_FILE", folder.path().join("truth.jsonl"))
        .envs(options.iter().map(|(name, value)| (format!("CUDASIM_{name}"), value)))
        .output()
        .unwrap();
    let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && stdout.contains("1 passed"), "{stdout}{stderr}");
}

fn by_uuid(ordinal: usize) -> GpuIdentity {
    let uuid = CudaContext::new(ordinal).unwrap().uuid().unwrap().bytes.map(|byte| byte as u8);
    GpuIdentity { name: "Simulated CUDA device".to_owned(), uuid: Some(uuid), ..GpuIdentity::default() }
}

/// The simulator puts its first two cards on these buses.
fn by_address(ordinal: usize) -> GpuIdentity {
    let address = ["0000:1a:00.0", "00000000:3B:00.0"][ordinal];
    GpuIdentity { pci_address: Some(address.to_owned()), ..GpuIdentity::default() }
}

/// Keeps a card busy for 1.5 s, and returns the joules above idle that this took.
fn run_kernel(ordinal: usize) -> Result<f64, DriverError> {
    let ptx = c".version 7.0\n.target sm_52\n.address_size 64\n.visible .entry busy() { ret; }";
    let context = CudaContext::new(ordinal)?;
    context.bind_to_thread()?;
    // SAFETY: the PTX ends in a NUL, its kernel takes no arguments, and the module lives as long as the context.
    unsafe {
        let function = result::module::get_function(result::module::load_data(ptx.as_ptr().cast())?, c"busy".into())?;
        result::launch_kernel(function, (1, 1, 1), (1, 1, 1), 0, result::stream::null(), &mut [])?;
    }
    context.synchronize()?;
    let truth = fs::read_to_string(env::var_os("CUDASIM_TRUTH_FILE").unwrap()).unwrap();
    let kernel: serde_json::Value = serde_json::from_str(truth.lines().last().unwrap()).unwrap();
    Ok(kernel["active_joules"].as_f64().unwrap())
}

/// Measures `domains` together while a kernel runs on one card. Returns their readings and the kernel's joules.
fn measure<const N: usize>(domains: [&Domain; N], busy_ordinal: usize) -> ([Reading; N], f64) {
    let windows = domains.map(|domain| domain.start_window().unwrap());
    let active_joules = run_kernel(busy_ordinal).unwrap();
    thread::sleep(Duration::from_millis(500));
    (windows.map(|window| window.finish().unwrap()), active_joules)
}

fn assert_true_energy(reading: Reading, active_joules: f64) {
    let true_uj = (1e6 * active_joules + IDLE_W * reading.duration_ns as f64 / 1e3) as u64;
    assert!(reading.energy_uj.abs_diff(true_uj) <= reading.uncertainty_uj, "{reading:?} misses {true_uj}");
    assert!(reading.uncertainty_uj < true_uj / 4, "{reading:?} says little about {true_uj}");
    assert_eq!(reading.other_load_cpu_ns, 0);
}

fn assert_estimate(gpu: &Domain, reason: &str) {
    assert_eq!((gpu.info().source, gpu.has_counter()), (Source::Estimate, false));
    assert!(gpu.info().reason.as_ref().unwrap().contains(reason) && gpu.info().fix.is_some(), "{gpu:?}");
    assert!(gpu.rating().active_mw > 0 && gpu.rating().basis.contains("default"), "{gpu:?}");
    assert!(matches!(gpu.start_window(), Err(MeterError::NoCounter { .. })));
}

#[test]
fn each_card_is_charged_for_its_own_work() {
    simulate("each_card_is_charged_for_its_own_work", &[("DEVICES", "2"), ("NVML_ORDER", "reverse")], |meters| {
        let (busy, idle) = (meters.gpu(&by_uuid(0)), meters.gpu(&by_address(1)));
        assert!(Arc::ptr_eq(&busy, &meters.gpu(&by_address(0))) && Arc::ptr_eq(&idle, &meters.gpu(&by_uuid(1))));
        assert_ne!(busy.info().domain, idle.info().domain);
        assert_eq!((busy.info().source, &busy.info().reason), (Source::NvmlEnergy, &None));
        assert_eq!(busy.shortest_window(), Duration::from_secs(2));
        assert_eq!(busy.rating().active_mw + busy.rating().idle_mw, 300_000);

        let ([busy_reading, idle_reading], active_joules) = measure([&busy, &idle], 0);
        assert_true_energy(busy_reading, active_joules);
        assert_true_energy(idle_reading, 0.0);
    });
}

#[test]
fn a_uuid_that_nvml_lacks_falls_back_to_the_address() {
    simulate("a_uuid_that_nvml_lacks_falls_back_to_the_address", &[], |meters| {
        let slice = meters.gpu(&GpuIdentity { uuid: Some([7; 16]), ..by_address(0) });
        assert!(Arc::ptr_eq(&slice, &meters.gpu(&by_uuid(0))));
        assert_estimate(&meters.gpu(&by_address(1)), "cannot find");
    });
}

#[test]
fn without_a_counter_power_is_integrated() {
    simulate("without_a_counter_power_is_integrated", &[("NVML", "no-energy")], |meters| {
        let gpu = meters.gpu(&by_uuid(0));
        assert_eq!(gpu.info().source, Source::NvmlPower);
        assert!(gpu.info().reason.as_ref().unwrap().contains("no energy counter"));
        let ([reading], active_joules) = measure([&gpu], 0);
        assert_true_energy(reading, active_joules);
    });
}

#[test]
fn without_power_there_is_an_estimate() {
    simulate("without_power_there_is_an_estimate", &[("NVML", "no-power")], |meters| {
        assert_estimate(&meters.gpu(&by_uuid(0)), "neither energy nor power");
        assert!(Arc::ptr_eq(&meters.gpu(&by_uuid(0)), &meters.gpu(&by_address(0))));
    });
}

#[test]
fn without_nvml_there_is_an_estimate() {
    simulate("without_nvml_there_is_an_estimate", &[("NVML", "absent")], |meters| {
        assert_estimate(&meters.gpu(&by_uuid(0)), "NVML did not start");
    });
}

#[test]
fn a_lost_card_gives_an_error() {
    simulate("a_lost_card_gives_an_error", &[("LOST_AFTER", "0")], |meters| {
        let card = by_uuid(0);
        let gpu = meters.gpu(&card);
        let window = gpu.start_window().unwrap();
        assert!(run_kernel(0).is_err());
        thread::sleep(gpu.shortest_window());
        assert!(matches!(window.finish(), Err(MeterError::Unreadable { .. })));
        assert!(Arc::ptr_eq(&gpu, &meters.gpu(&card)));
    });
}

#[test]
fn a_counter_that_stands_still_gives_an_error() {
    simulate("a_counter_that_stands_still_gives_an_error", &[("ENERGY_STEP_MS", "3600000")], |meters| {
        assert!(matches!(meters.gpu(&by_uuid(0)).start_window(), Err(MeterError::Frozen { .. })));
    });
}
