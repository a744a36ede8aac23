//! Whatever the real binary logs must pass, and must fit the published schema.

use std::fs;

use serde_json::{Value, json};

use super::fixtures::assert_fits_schema;
use super::{exported_entries, number};
use crate::counters::{FakeRapl, after_start, entries, with_tested_cards};
use crate::support::{Machine, Service, decode, eventually, gemm, need_program, need_simulator, wait_until, with};

fn on_request_only(machine: Machine) -> Machine {
    machine.with("JOULEMUX_NO_IDLE_CALIBRATION", "true").with("JOULEMUX_CROSS_CHECK_RATE", "0")
}

#[track_caller]
fn audit(machine: &Machine) -> Value {
    machine.expect(0, "keys export trust");
    machine.expect(0, "log export export");
    assert_fits_schema(&exported_entries(&machine.path("")));
    machine.json("audit export --trust trust")
}

fn calibrate(service: &Service, fabric: &str) -> Value {
    let request = json!({"fabric": fabric, "benchmark": {"gemm_i8": [8, 8, 8]}}).to_string();
    eventually("a calibration", || {
        service.post("/v1/bench", request.as_bytes());
        entries(service, "calibration").pop()
    })
}

/// Runs generations side by side, each longer than the last, until one has a share of a counter.
fn run_long_jobs(service: &Service, job: &Value, mut max_tokens: u32) {
    wait_until("a job that a counter resolves", || {
        let job = with(job, json!({"max_tokens": max_tokens, "ignore_eos": true, "prefix_cache": false}));
        let responses = std::thread::scope(|scope| {
            [(); 3].map(|()| scope.spawn(|| service.job(&job))).map(|client| client.join().unwrap())
        });
        max_tokens = (2 * max_tokens).min(400);
        responses.iter().any(|response| response["energy"]["parts"][0]["share"].is_object())
    });
}

fn methods(report: &Value) -> Vec<&str> {
    let jobs = report["totals"].as_array().unwrap().iter().filter(|row| row["account"] == "jobs");
    jobs.map(|row| row["method"].as_str().unwrap()).collect()
}

#[test]
fn a_cool_and_a_hot_host_pass_across_a_crash() {
    if !need_program("python", "python3", "-V") {
        return;
    }
    for watts in ["--core-watts 0.5 --idle-watts 0.3 --wrap-joules 2", "--core-watts 1500"] {
        let machine = on_request_only(Machine::without_drivers());
        let counters = FakeRapl::start(&machine, &format!("{watts} --pid-file pid"));
        let service = machine.serve("--fabric cpu --threads 1 --model synthetic:135m");
        fs::write(machine.path("pid"), service.child.id().to_string()).unwrap();
        let small = gemm("int8", 8, 8, 8);
        service.job(&small);
        calibrate(&service, "cpu");
        service.job(&with(&small, json!({"measure": true})));
        run_long_jobs(&service, &with(&decode(1), json!({"model": "synthetic:135m"})), 16);
        for _ in 0..50 {
            service.job(&small);
        }
        service.stop();
        let balance = audit(&machine)["books"][0].take();
        assert!(balance["unstated_uj"] == 0 && number(&balance["counted_uj"]) > 0, "{balance}");

        // This process's counter has shown only idle power, and its job is charged at the stored calibration.
        let service = machine.serve("--fabric cpu --threads 1");
        assert_eq!(service.job(&small)["energy"]["method"], "calibrated");
        drop(service);
        drop(counters);
        let report = audit(&machine);
        assert!(["apportioned", "calibrated", "estimated"].iter().all(|method| methods(&report).contains(method)));
    }
}

#[test]
fn a_card_passes_on_its_energy_counter_and_on_its_power_sensor() {
    if !need_simulator() {
        return;
    }
    for (nvml, active_w) in [("full", "1450"), ("no-energy", "0.5")] {
        let machine = on_request_only(with_tested_cards(Machine::new().without_vulkan()));
        let machine = machine.with("CUDASIM_NVML", nvml).with("CUDASIM_ACTIVE_W", active_w).with("CUDASIM_IDLE_W", "1");
        let service = machine.serve("--fabric cuda --model synthetic:tiny");
        let small = with(&gemm("int8", 8, 8, 8), json!({"fabric": "cuda"}));
        if nvml == "full" {
            calibrate(&service, "cuda:0");
            run_long_jobs(&service, &with(&decode(1), json!({"fabric": "cuda"})), 8);
        }
        for measure in [false, true, false] {
            service.job(&with(&small, json!({"measure": measure})));
        }
        service.stop();
        let report = audit(&machine);
        assert!(methods(&report).contains(&"measured") && report["books"][0]["unstated_uj"] == 0, "{report}");
    }
}

#[test]
fn failovers_pass_and_a_quarantine_puts_unchecked_results_in_doubt() {
    if !need_simulator() {
        return;
    }
    let machine = on_request_only(with_tested_cards(Machine::new().without_vulkan()));
    let machine = machine.with("CUDASIM_FLIP_FROM", &after_start(1));
    let service = machine.serve("--model synthetic:tiny");
    let on_card = json!({"fabric": "cuda"});
    let product = with(&gemm("float32", 5, 64, 16), on_card.clone());
    let unchecked = [service.job(&product)["id"].take(), service.job(&product)["id"].take()];
    service.job(&with(&product, json!({"fabric": "cpu"})));
    let moved = service.job(&with(&product, json!({"cross_check": true})));
    assert_eq!(moved["route"]["reason"], "failover");
    service.stop();

    let machine = machine.with("CUDASIM_FLIP_FROM", "4000000000");
    machine.expect(0, "fabrics readmit cuda:0");
    let machine = machine.with("CUDASIM_LOST_AFTER", &after_start(60));
    let service = machine.serve("--model synthetic:tiny");
    service.job(&product);
    assert_ne!(service.post("/v1/jobs", with(&decode(40), on_card).to_string().as_bytes()).0, 200);
    service.stop();

    let report = audit(&machine);
    assert_eq!(report["in_doubt"][0]["job_ids"], json!(unchecked));
    assert_eq!(report["jobs"]["failed"], 1);
    assert!(machine.expect(0, "audit export --trust trust").0.contains("Results in doubt (2)"));
}
