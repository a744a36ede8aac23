//! Where live jobs go, and how they share a fabric.

use serde_json::{Value, json};

use crate::counters::{FakeRapl, with_tested_cards};
use crate::support::{Machine, Service, gemm, need_program, need_simulator, tensor, with};

/// Benchmarks a tiny and a large GEMM through a service, and returns where many of each then go.
fn routes_after_bench(core_watts: &str, card_watts: &str) -> [Vec<Value>; 2] {
    let machine =
        with_tested_cards(Machine::quiet()).with("CUDASIM_IDLE_W", "0.1").with("CUDASIM_ACTIVE_W", card_watts);
    // A launch has a cost of its own, which a tiny job cannot repay.
    let machine = machine.with("CUDASIM_MIN_KERNEL_US", "30000");
    // The portable kernels widen a large job's margin, so that noise in the timing cannot close it.
    let machine = machine.with("JOULEMUX_ISA", "portable");
    let _counters =
        FakeRapl::start(&machine, &format!("--core-watts {core_watts} --ignore-thread cudasim --pid-file pid"));
    let service = machine.serve("");
    std::fs::write(machine.path("pid"), service.child.id().to_string()).unwrap();
    [4, 200].map(|side| {
        machine.expect(0, &format!("bench gemm {side} {side} {side} --dtype float32 --repack"));
        let job = with(&gemm("float32", side, side, side), json!({"max_slowdown": 0}));
        // Exploring is a matter of chance, so such a job is replaced by another.
        let count = if side == 4 { 200 } else { 6 };
        let routes = (0..count + 20).map(|_| service.job(&job)["route"].take());
        let routes: Vec<_> = routes.filter(|route| route["reason"] != "exploring").take(count).collect();
        assert_eq!(routes.len(), count, "too many jobs explored");
        routes
    })
}

#[track_caller]
fn assert_all_on(routes: &[Value], fabric: &str) {
    for route in routes {
        assert_eq!((&route["fabric"], &route["reason"]), (&json!(fabric), &json!("cheapest")), "{route}");
        let winner = route["candidates"].as_array().unwrap().iter().find(|candidate| candidate["fabric"] == fabric);
        assert_eq!(winner.unwrap()["method"], "calibrated", "{route}");
    }
}

#[test]
fn large_jobs_go_to_an_efficient_gpu_and_tiny_ones_stay() {
    if need_program("python", "python3", "-V") && need_simulator() {
        // These watts are absurd, so that the slow simulator is truly the cheaper fabric for a large job.
        let [tiny, large] = routes_after_bench("1500", "5");
        assert_all_on(&tiny, "cpu");
        assert_all_on(&large, "cuda:0");
    }
}

#[test]
fn every_job_stays_off_an_inefficient_gpu() {
    if need_program("python", "python3", "-V") && need_simulator() {
        for routes in routes_after_bench("0.5", "1500") {
            assert_all_on(&routes, "cpu");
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

#[test]
fn short_jobs_pass_a_long_one_on_the_same_fabric() {
    let machine = Machine::without_drivers();
    let service = machine.serve("");
    let a = stored(&service, 1024, 640);
    let b = stored(&service, 640, 640);
    let long = json!({"op": "gemm", "a": a, "b": b, "fabric": "reference"});
    let short = with(&gemm("int8", 2, 2, 2), json!({"fabric": "reference"}));
    let mut waits_us = Vec::new();
    let sliced = std::thread::scope(|scope| {
        let running = scope.spawn(|| service.job(&long));
        while !running.is_finished() {
            waits_us.push(service.job(&short)["timing"]["queue_us"].as_u64().unwrap());
        }
        running.join().unwrap()
    });
    let long_us = sliced["timing"]["run_us"].as_u64().unwrap();
    assert!(!waits_us.is_empty());
    assert!(waits_us.iter().all(|&wait_us| wait_us < long_us * 3 / 4), "{waits_us:?} beside {long_us}");
    assert_eq!(sliced["output"], service.job(&with(&long, json!({"fabric": "cpu"})))["output"]);
}
