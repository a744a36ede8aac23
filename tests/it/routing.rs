//! Where live jobs go, and how they share a fabric.

use serde_json::{Value, json};

use crate::counters::{FakeRapl, with_tested_cards};
use crate::support::{Machine, Service, gemm, need_program, need_simulator, tensor, with};

/// The least that the simulated card takes for a kernel.
const LAUNCH_US: u64 = 30_000;

/// Benchmarks a tiny and a large GEMM through a service, and returns where many of each then go.
fn routes_after_bench(core_watts: f64, card_watts: u64) -> Vec<Value> {
    let machine = with_tested_cards(Machine::quiet()).with("CUDASIM_IDLE_W", "0.1");
    let machine = machine.with("CUDASIM_ACTIVE_W", &card_watts.to_string());
    let machine = machine.with("CUDASIM_MIN_KERNEL_US", &LAUNCH_US.to_string());
    // The portable kernels are slow enough for the simulator to compete.
    let machine = machine.with("JOULEMUX_ISA", "portable");
    let _counters =
        FakeRapl::start(&machine, &format!("--core-watts {core_watts} --ignore-thread cudasim --pid-file pid"));
    let service = machine.serve("");
    std::fs::write(machine.path("pid"), service.child.id().to_string()).unwrap();
    let routes = [(4, 200), (200, 6)].map(|(side, count)| {
        machine.expect(0, &format!("bench gemm {side} {side} {side} --dtype float32 --repack"));
        let job = with(&gemm("float32", side, side, side), json!({"max_slowdown": 0}));
        // Exploring is a matter of chance, so such a job is replaced by another.
        let routes = (0..10 * count + 20).map(|_| service.job(&job)["route"].take());
        let routes: Vec<_> = routes.filter(|route| route["reason"] != "exploring").take(count).collect();
        assert_eq!(routes.len(), count, "too many jobs explored");
        routes
    });
    routes.concat()
}

fn candidate<'a>(route: &'a Value, fabric: &str) -> &'a Value {
    route["candidates"].as_array().unwrap().iter().find(|candidate| candidate["fabric"] == fabric).unwrap()
}

#[track_caller]
fn assert_on(route: &Value, fabric: &str) {
    assert_eq!((&route["fabric"], &route["reason"]), (&json!(fabric), &json!("cheapest")), "{route}");
    assert_eq!(candidate(route, fabric)["method"], "calibrated", "{route}");
}

/// Which fabric that is rests on real timings, so the engine's tests hold it with scripted clocks.
#[test]
fn beside_an_efficient_gpu_each_job_goes_where_the_counters_show_it_to_be_cheapest() {
    if need_program("python", "python3", "-V") && need_simulator() {
        // These watts are absurd, so that the slow simulator can be the cheaper fabric for a large job.
        for route in routes_after_bench(1500.0, 5) {
            let energy_uj = |fabric| candidate(&route, fabric)["energy_uj"].as_u64().unwrap();
            assert!(energy_uj("cuda:0") > 4 * LAUNCH_US, "a launch at 5 W has a cost of its own: {route}");
            assert_on(&route, if energy_uj("cpu") <= energy_uj("cuda:0") { "cpu" } else { "cuda:0" });
        }
    }
}

#[test]
fn every_job_stays_off_an_inefficient_gpu() {
    if need_program("python", "python3", "-V") && need_simulator() {
        // One launch costs as much as a core does in 90 s.
        for route in routes_after_bench(0.5, 1500) {
            assert_on(&route, "cpu");
        }
    }
}

#[test]
fn live_jobs_revise_the_costs_and_a_restart_keeps_them() {
    let machine = Machine::without_drivers().with("JOULEMUX_NO_IDLE_CALIBRATION", "true");
    let samples = |service: &Service| -> u64 {
        let costs = service.get_json("/v1/costs")["costs"].take();
        let own =
            costs.as_array().unwrap().iter().filter(|cost| cost["operation"] == "gemm_i8" && cost["fabric"] == "cpu");
        own.map(|cost| cost["samples"].as_u64().unwrap()).sum()
    };
    let service = machine.serve("");
    let before = samples(&service);
    for _ in 0..60 {
        service.job(&gemm("int8", 3, 700, 9));
    }
    let after = samples(&service);
    assert!(after > before + 5, "{before} samples, then {after}");
    service.stop();
    assert_eq!(samples(&machine.serve("")), after);
}

fn stored(service: &Service, rows: usize, cols: usize) -> Value {
    let identity = json!({"op": "softmax", "x": tensor("float32", rows, cols), "output": "ref"});
    json!({"ref": service.job(&identity)["output"]["ref"]})
}

#[test]
fn an_uploaded_weight_stays_packed_within_its_budget() {
    let machine = Machine::without_drivers().with("JOULEMUX_RESIDENT_WEIGHTS_MIB", "1");
    let service = machine.serve("");
    let multiply = |weight: &Value, depth| {
        let job = json!({"op": "gemm", "a": tensor("float32", 2, depth), "b": weight});
        (service.job(&job)["output"].take(), service.fabric("cpu")["resident_weights"].take())
    };
    // Two of these fit a mebibyte, and the last is too large for it.
    let weights = [400, 401, 402, 1100].map(|depth| (stored(&service, depth, 256), depth));
    let first = weights.each_ref().map(|(weight, depth)| multiply(weight, *depth));
    assert_eq!(first.each_ref().map(|(_, resident)| resident), [1, 2, 2, 2]);
    for ((weight, depth), (output, _)) in weights.iter().zip(&first).rev() {
        assert_eq!(multiply(weight, *depth).0, *output);
    }
}
