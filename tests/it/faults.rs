//! Devices that go wrong after they have been admitted.

use serde_json::{Value, json};

use crate::counters::{after_start, entries, kernels_run, predicate, with_tested_cards};
use crate::support::{Machine, Service, decode, eventually, gemm, need_simulator, tensor, with};

fn tested_machine() -> Machine {
    with_tested_cards(Machine::new().without_vulkan())
}

/// A tested machine whose card flips a bit in each kernel, from the `kernel`th after its start.
fn turning_bad_at(kernel: usize) -> Machine {
    tested_machine().with("CUDASIM_FLIP_FROM", &after_start(kernel))
}

/// Stops the service, and audits its log.
fn audit(machine: &Machine, service: Service) -> Value {
    service.stop();
    machine.expect(0, "keys export trust");
    machine.expect(0, "log export export");
    machine.json("audit export --trust trust")
}

fn on_card(job: &Value) -> Value {
    with(job, json!({"fabric": "cuda"}))
}

fn checked(job: &Value) -> Value {
    with(job, json!({"cross_check": true}))
}

fn truth(service: &Service, job: &Value) -> Value {
    service.job(&with(job, json!({"fabric": "reference"})))["output"].take()
}

#[test]
fn a_cross_check_runs_on_a_second_fabric_and_is_billed() {
    let machine = Machine::without_drivers();
    let service = machine.serve("--model synthetic:tiny");
    for job in [gemm("float32", 9, 300, 7), decode(12)] {
        let response = service.job(&checked(&job));
        assert_eq!(response["cross_check"], json!({"fabric": "reference", "agreed": true, "quarantined": []}));
        let billed: Vec<_> =
            response["energy"]["parts"].as_array().unwrap().iter().map(|part| &part["fabric"]).collect();
        assert_eq!(billed, ["cpu", "reference"]);
        assert_eq!(predicate(&service, response["id"].as_str().unwrap())["bit_identity"], "cross_check");
    }
    let (status, problem) =
        service.post("/v1/jobs", with(&checked(&decode(2)), json!({"exclude": "reference"})).to_string().as_bytes());
    assert!(status == 422 && problem["detail"].as_str().unwrap().contains("needs a second fabric"), "{problem}");
}

#[test]
fn a_flipped_bit_is_caught_and_its_fabric_is_quarantined_until_it_passes_again() {
    if !need_simulator() {
        return;
    }
    let machine = turning_bad_at(12);
    let service = machine.serve("");
    let job = gemm("float32", 5, 64, 16);
    let expected = truth(&service, &job);
    let sound = service.job(&checked(&on_card(&job)));
    assert_eq!((&sound["cross_check"]["agreed"], &sound["output"]), (&json!(true), &expected));
    let unchecked: Vec<Value> = (0..12).map(|_| service.job(&on_card(&job))).collect();
    assert_ne!(unchecked[11]["output"], expected, "the fault has begun");

    let caught = service.job(&checked(&on_card(&job)));
    assert_eq!((&caught["output"], &caught["fabric"]), (&expected, &json!("cpu")));
    assert_eq!(caught["cross_check"]["quarantined"], json!(["cuda:0"]));
    assert!(
        caught["route"]["reason"] == "failover" && caught["warnings"][0].as_str().unwrap().contains("wrong result")
    );
    let in_doubt = entries(&service, "quarantine")[0]["in_doubt"].take();
    assert!(unchecked.iter().all(|response| in_doubt.as_array().unwrap().contains(&response["id"])), "{in_doubt}");
    assert_eq!(service.post("/v1/jobs", on_card(&job).to_string().as_bytes()).1["code"], "fabric_unavailable");

    assert!(machine.expect(1, "fabrics readmit cuda:0").1.contains("stays quarantined"));
    drop(service);
    let repaired = machine.with("CUDASIM_FLIP_FROM", "4000000000");
    let service = repaired.serve("");
    assert_eq!(service.fabric("cuda")["status"], "quarantined", "a restart does not end it");
    repaired.expect(0, "fabrics readmit cuda:0");
    assert_eq!(service.job(&on_card(&job))["output"], expected);
    let readmissions = entries(&service, "admission").into_iter().filter(|entry| entry["readmission"] == true);
    assert_eq!(readmissions.map(|mut entry| entry["status"].take()).collect::<Vec<_>>(), ["admitted", "refused"]);
}

#[test]
fn the_reference_blames_a_wrong_second_fabric_and_not_the_first() {
    if !need_simulator() {
        return;
    }
    for dtype in ["float32", "int8"] {
        let machine = turning_bad_at(1);
        let service = machine.serve("");
        let job = gemm(dtype, 5, 64, 16);
        let response = service.job(&with(&checked(&job), json!({"fabric": "cpu"})));
        assert_eq!(response["cross_check"], json!({"fabric": "cuda:0", "agreed": false, "quarantined": ["cuda:0"]}));
        assert_eq!(
            (&response["output"], &service.fabric("cpu")["status"]),
            (&truth(&service, &job), &json!("admitted"))
        );
    }
}

#[test]
fn a_wrong_generation_is_made_again_elsewhere() {
    if need_simulator() {
        let machine = turning_bad_at(100);
        let service = machine.serve("--model synthetic:tiny");
        let response = service.job(&checked(&on_card(&decode(12))));
        assert_eq!((&response["output"], &response["fabric"]), (&truth(&service, &decode(12)), &json!("cpu")));
        assert_eq!(service.fabric("cuda")["status"], "quarantined");
    }
}

#[test]
fn a_sampled_check_is_billed_apart_and_loads_no_model() {
    if !need_simulator() {
        return;
    }
    let machine = turning_bad_at(1).with("JOULEMUX_CROSS_CHECK_RATE", "1");
    let service = machine.serve("--model synthetic:tiny");
    service.job(&with(&decode(4), json!({"fabric": "cpu"})));
    let wrong = service.job(&on_card(&gemm("float32", 5, 64, 16)));
    assert!(wrong["energy"]["parts"].as_array().unwrap().iter().all(|part| part["fabric"] == "cuda:0"));

    let checks = eventually("the check", || Some(entries(&service, "cross_check")).filter(|checks| !checks.is_empty()));
    assert_eq!((checks.len(), &checks[0]["job_id"], &checks[0]["status"]), (1, &wrong["id"], &json!("differed")));
    assert!(checks[0]["energy"]["above_idle_uj"].as_u64() > Some(0));
    assert_eq!(entries(&service, "quarantine")[0]["in_doubt"], json!([wrong["id"]]));
    assert_eq!(service.fabric("reference")["models"], json!([]));
}

#[test]
fn a_card_that_turned_bad_between_two_starts_signs_nothing() {
    if !need_simulator() {
        return;
    }
    let machine = tested_machine();
    let job = on_card(&gemm("float32", 5, 64, 16));
    let service = machine.serve("");
    let earlier = service.job(&job)["id"].take();
    service.stop();

    let machine = machine.with("CUDASIM_FLIP_FROM", "1");
    let service = machine.serve("");
    let (status, problem) = service.post("/v1/jobs", job.to_string().as_bytes());
    assert!(status == 422 && problem["detail"].as_str().unwrap().contains("failed"), "{problem}");
    assert_eq!(service.fabric("cuda")["status"], "quarantined");
    assert_eq!(entries(&service, "quarantine")[0]["in_doubt"], json!([earlier]));
    assert_eq!(audit(&machine, service)["in_doubt"][0]["job_ids"], json!([earlier]));

    let repaired = machine.with("CUDASIM_FLIP_FROM", "4000000000");
    assert_eq!(repaired.json("fabrics --fabric cuda")["fabrics"][1]["status"], "quarantined");
    repaired.expect(0, "fabrics readmit cuda:0");
}

#[test]
fn a_wrong_int8_product_is_never_signed() {
    if !need_simulator() {
        return;
    }
    let job = gemm("int8", 5, 64, 16);
    for (bit, is_cross_checked) in [("0", false), ("31", false), ("31", true)] {
        let machine = turning_bad_at(1).with("CUDASIM_FLIP_BIT", bit);
        let service = machine.serve("");
        let request = with(&on_card(&job), json!({"cross_check": is_cross_checked}));
        let (status, answer) = service.post("/v1/jobs", request.to_string().as_bytes());
        if is_cross_checked {
            assert_eq!((&answer["output"], &answer["fabric"]), (&truth(&service, &job), &json!("cpu")));
            assert_eq!(
                answer["cross_check"],
                json!({"fabric": "reference", "agreed": false, "quarantined": ["cuda:0"]})
            );
        } else {
            assert!(status == 422 && answer["detail"].as_str().unwrap().contains("int8 product failed"), "{answer}");
        }
        assert_eq!(service.fabric("cuda")["status"], "quarantined");
        assert_eq!(audit(&machine, service)["in_doubt"][0]["count"], 0);
    }
}

#[test]
fn a_job_that_may_move_is_computed_again_after_a_wrong_int8_product() {
    if need_simulator() {
        let machine = turning_bad_at(1).with("CUDASIM_DEVICES", "2").with("CUDASIM_FAULT_DEVICE", "first");
        let service = machine.serve("");
        let job = gemm("int8", 5, 64, 16);
        let moved = service.job(&on_card(&job));
        assert_eq!((&moved["route"]["reason"], &moved["output"]), (&json!("failover"), &truth(&service, &job)));
        assert!(moved["warnings"][0].as_str().unwrap().contains("wrong result"), "{moved}");
        let quarantine = entries(&service, "quarantine").remove(0);
        assert!(quarantine["job_id"] == moved["id"] && quarantine["fabric"] != moved["fabric"], "{quarantine}");
        audit(&machine, service);
    }
}

/// The bound must hold although no cross-check can run: the jobs exclude every second fabric.
#[test]
fn a_card_that_turns_bad_at_work_signs_only_until_its_next_scheduled_check() {
    if !need_simulator() {
        return;
    }
    let softmax = json!({"op": "softmax", "x": tensor("float32", 2, 40)});
    // The checks come at results 2, 4, 6, 8, 10, 12, 15 and 18.
    for (job, sound, expected_wrong) in [(gemm("float32", 5, 64, 16), 15, 2), (softmax, 0, 1), (decode(2), 2, 1)] {
        let request = with(&on_card(&job), json!({"exclude": ["cpu", "reference"]}));
        let serve = |machine: Machine| {
            let machine = machine.with("JOULEMUX_CROSS_CHECK_RATE", "0.000001").with("CUDASIM_TRUTH_FILE", "truth");
            let service = machine.serve("--model synthetic:tiny");
            for _ in 0..sound {
                service.job(&request);
            }
            (service, machine)
        };
        let (rehearsal, healthy) = serve(tested_machine());
        rehearsal.stop();
        let first_wrong_kernel = kernels_run(&healthy) + 1;
        let (service, machine) = serve(tested_machine().with("CUDASIM_FLIP_FROM", &first_wrong_kernel.to_string()));

        let expected = truth(&service, &job);
        let answers = (0..10).map(|_| service.post("/v1/jobs", request.to_string().as_bytes()));
        let signed: Vec<Value> = answers.filter(|(status, _)| *status == 200).map(|(_, answer)| answer).collect();
        assert_eq!(signed.len(), expected_wrong, "{job}");
        assert!(signed.iter().all(|answer| answer["output"] != expected), "the fault has begun: {job}");
        assert_eq!(service.fabric("cuda")["status"], "quarantined");
        let in_doubt = audit(&machine, service)["in_doubt"][0]["job_ids"].take();
        assert!(signed.iter().all(|answer| in_doubt.as_array().unwrap().contains(&answer["id"])), "{in_doubt}");
    }
}

#[test]
fn a_new_cards_results_are_cross_checked_although_the_budget_is_empty() {
    if need_simulator() {
        let machine = tested_machine().with("JOULEMUX_CROSS_CHECK_RATE", "0.000001");
        let service = machine.serve("");
        let ids: Vec<Value> = (0..4).map(|_| service.job(&on_card(&gemm("float32", 2, 8, 2)))["id"].take()).collect();
        for id in [&ids[1], &ids[3]] {
            let find = || entries(&service, "cross_check").into_iter().find(|check| check["job_id"] == *id);
            assert_eq!(eventually("its check", find)["status"], "agreed");
        }
    }
}

#[test]
fn a_failed_allocation_moves_a_job_and_a_job_that_cannot_move_leaves_a_receipt() {
    if !need_simulator() {
        return;
    }
    let machine = tested_machine().with("CUDASIM_DEVICES", "2");
    // Noise in the timing of two equal cards decides which is tried first, so the fault follows the job.
    let machine = machine.with("CUDASIM_OOM_ABOVE", "6000000").with("CUDASIM_FAULT_DEVICE", "first");
    let service = machine.serve("");
    let job = gemm("int8", 1, 1, 500_000);
    let moved = service.job(&on_card(&job));
    assert_eq!((&moved["route"]["reason"], &moved["output"]), (&json!("failover"), &truth(&service, &job)));

    let on_full_card = json!({"fabric": if moved["fabric"] == "cuda:0" { "cuda:1" } else { "cuda:0" }});
    let (status, problem) = service.post("/v1/jobs", with(&job, on_full_card.clone()).to_string().as_bytes());
    assert!(status == 422 && problem["detail"].as_str().unwrap().contains("out of memory"), "{problem}");
    let failed = entries(&service, "receipt").remove(0);
    assert_eq!((&failed["status"], &failed["error"]["code"]), (&json!("failed"), &json!("fabric_unavailable")));
    assert!(failed["energy"]["above_idle_uj"].as_u64() > Some(0));
    let fabrics = service.get_json("/v1/fabrics")["fabrics"].take();
    let full_card = fabrics.as_array().unwrap().iter().find(|fabric| fabric["id"] == on_full_card["fabric"]);
    assert_eq!(full_card.unwrap()["status"], "admitted", "smaller work may still fit");
}
