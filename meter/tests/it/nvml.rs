//! GPU domains on the NVML of `tools/cuda-sim`, against the exact joules of each simulated kernel.

use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs, io};

use cudarc::driver::{CudaContext, DriverError, result};
use joulemux_meter::{Attribution, Domain, GpuIdentity, MeterError, MeterSource, Meters, Share, Span, now_us};
use tempfile::TempDir;

use crate::{Starved, Watts, assert_accurate, retry_if_starved, settle_repeats};

/// Runs `scenario` in a new process, because the simulator reads its options once.
fn simulate(options: &[(&str, &str)], scenario: fn(&Meters)) {
    if env::var_os("CUDASIM_PTXAS").is_none() {
        return joulemux_testing::skip("cuda", "the NVML tests need the simulator in tools/cuda-sim");
    }
    let folder = TempDir::new().unwrap();
    let is_isolated = crate::isolate(|child| {
        for (name, _) in env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("CUDASIM_")) {
            child.env_remove(name);
        }
        child
            .envs([("CUDASIM_PTXAS", ""), ("CUDASIM_MIN_KERNEL_US", "300000")])
            .env("CUDASIM_TRUTH_FILE", folder.path().join("truth.jsonl"))
            .env("CUDASIM_STATE_FILE", folder.path().join("state"))
            .envs(options.iter().map(|(name, value)| (format!("CUDASIM_{name}"), value)));
    });
    if is_isolated {
        scenario(&Meters::discover(folder.path()));
    }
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

/// Keeps a card busy for 0.3 s, and returns the joules above idle that this took.
fn run_kernel(context: &CudaContext) -> Result<f64, DriverError> {
    let ptx = c".version 7.0\n.target sm_52\n.address_size 64\n.visible .entry busy() { ret; }";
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

/// Settles uncalibrated kernels on the first card to `gpu`. Returns the share and the kernels' true energy.
fn measure(gpu: &Domain) -> Result<(Share, f64), MeterError> {
    let context = CudaContext::new(0).unwrap();
    let mut true_uj = 0.0;
    gpu.wait_for_baseline(|| false)?;
    let share = settle_repeats(gpu, Watts::Rated, || {
        true_uj += 1e6 * run_kernel(&context).unwrap_or(0.0);
        (0, 1_000_000)
    })?;
    Ok((share, true_uj))
}

fn assert_measured(gpu: &Domain) -> Result<(), Starved> {
    let (share, true_uj) = measure(gpu)?;
    assert_eq!((share.method, share.window.other_load_cpu_ns), (Attribution::Measured, 0));
    assert_accurate(&share, true_uj)
}

fn assert_estimate(gpu: &Domain, reason: &str) {
    assert_eq!((gpu.info().source, gpu.has_counter()), (MeterSource::Estimate, false));
    assert!(gpu.info().reason.as_ref().unwrap().contains(reason) && gpu.info().fix.is_some(), "{gpu:?}");
    assert!(gpu.rating().active_mw > 0 && gpu.rating().basis.contains("default"), "{gpu:?}");
    assert!(matches!(gpu.settle(1), Err(MeterError::NoCounter { .. })));
}

#[test]
fn each_card_is_charged_for_its_own_work() {
    simulate(&[("DEVICES", "2"), ("NVML_ORDER", "reverse")], |meters| {
        let busy = meters.gpu(&by_uuid(0));
        let idle = meters.gpu(&by_address(1));
        assert!(Arc::ptr_eq(&busy, &meters.gpu(&by_address(0))) && Arc::ptr_eq(&idle, &meters.gpu(&by_uuid(1))));
        assert_ne!(busy.info().domain, idle.info().domain);
        assert_eq!((busy.info().source, &busy.info().reason), (MeterSource::NvmlEnergy, &None));
        assert_eq!(busy.shortest_window(), Duration::from_secs(2));
        assert_eq!(busy.rating().active_mw + busy.rating().idle_mw, 300_000);

        retry_if_starved(|| assert_measured(&busy));
        let [busy, idle] = [busy, idle].map(|gpu| gpu.statement().unwrap());
        let mean_w =
            |statement: &joulemux_meter::MeterStatement| statement.energy_uj as f64 / statement.covered_us as f64;
        assert!(mean_w(&busy) > 80.0 && (mean_w(&idle) - 50.0).abs() < 2.5, "{busy:?} {idle:?}");
    });
}

#[test]
fn a_uuid_that_nvml_lacks_falls_back_to_the_address() {
    simulate(&[], |meters| {
        let slice = meters.gpu(&GpuIdentity { uuid: Some([7; 16]), ..by_address(0) });
        assert!(Arc::ptr_eq(&slice, &meters.gpu(&by_uuid(0))));
        assert_estimate(&meters.gpu(&by_address(1)), "cannot find");
    });
}

#[test]
fn without_a_counter_power_is_integrated() {
    simulate(&[("NVML", "no-energy")], |meters| {
        let gpu = meters.gpu(&by_uuid(0));
        assert_eq!(gpu.info().source, MeterSource::NvmlPower);
        assert!(gpu.info().reason.as_ref().unwrap().contains("no energy counter"));
        retry_if_starved(|| assert_measured(&gpu));
    });
}

#[test]
fn without_power_there_is_an_estimate() {
    simulate(&[("NVML", "no-power")], |meters| {
        assert_estimate(&meters.gpu(&by_uuid(0)), "neither energy nor power");
        assert!(Arc::ptr_eq(&meters.gpu(&by_uuid(0)), &meters.gpu(&by_address(0))));
    });
}

#[test]
fn without_nvml_there_is_an_estimate() {
    simulate(&[("NVML", "absent")], |meters| {
        assert_estimate(&meters.gpu(&by_uuid(0)), "NVML did not start");
    });
}

#[test]
fn a_lost_card_gives_an_error() {
    simulate(&[("LOST_AFTER", "0")], |meters| {
        let card = by_uuid(0);
        let gpu = meters.gpu(&card);
        assert!(matches!(measure(&gpu), Err(MeterError::Unreadable { .. })));
        assert!(Arc::ptr_eq(&gpu, &meters.gpu(&card)));
    });
}

#[test]
fn a_counter_that_stands_still_gives_an_error() {
    simulate(&[("ENERGY_STEP_MS", "3600000")], |meters| {
        assert!(matches!(meters.gpu(&by_uuid(0)).wait_for_tick(), Err(MeterError::Frozen { .. })));
    });
}

#[test]
fn a_kernel_shorter_than_a_tick_is_never_measured() {
    simulate(&[("MIN_KERNEL_US", "1000")], |meters| {
        let gpu = meters.gpu(&by_uuid(0));
        let context = CudaContext::new(0).unwrap();
        let expected_uj = (1e6 * run_kernel(&context).unwrap()) as u64;
        let owner = 1;
        let end_us = now_us();
        gpu.record(Span {
            owner,
            start_us: end_us - 1_000,
            end_us,
            cpu_ns: 0,
            expected_uj,
            expected_uncertainty_uj: 0,
            calibrated: true,
        });
        assert!(matches!(gpu.settle(owner), Err(MeterError::TooShort { .. })));
    });
}

#[test]
fn another_process_on_the_card_is_noticed() {
    const OTHER_PROCESS_VARIABLE: &str = "JOULEMUX_METER_TEST_OTHER_PROCESS";
    simulate(&[], |meters| {
        let _context = CudaContext::new(0).unwrap();
        if env::var_os(OTHER_PROCESS_VARIABLE).is_some() {
            // It holds the card until the test closes this pipe or ends.
            fs::write(env::var_os(OTHER_PROCESS_VARIABLE).unwrap(), "").unwrap();
            io::read_to_string(io::stdin()).unwrap();
            return;
        }
        let gpu = meters.gpu(&by_uuid(0));
        let folder = TempDir::new().unwrap();
        let ready = folder.path().join("ready");
        let mut other = crate::this_test();
        let mut other =
            other.env(OTHER_PROCESS_VARIABLE, &ready).stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
        crate::eventually(|| ready.exists());
        retry_if_starved(|| {
            let (share, true_uj) = measure(&gpu)?;
            assert!(share.method == Attribution::Apportioned && share.uncertainty_uj > share.above_idle_uj / 4);
            assert_accurate(&share, true_uj)
        });
        assert!(other.wait().unwrap().success());
    });
}
