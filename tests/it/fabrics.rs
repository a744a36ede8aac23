//! The same bits on every fabric, and what happens when one is wrong or fails.

use joulemux_testing::{is_required, need};
use serde_json::{Value, json};

use crate::counters::{after_start, with_tested_cards};
use crate::support::{Machine, Service, decode, gemm, need_simulator, tensor, with};

const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// The first fabric of each kind that is admitted here.
fn admitted(service: &Service) -> Vec<Value> {
    let fabrics = ["cpu", "webgpu", "cuda", "reference"].map(|kind| (kind, service.fabric(kind)));
    fabrics
        .into_iter()
        .filter(|(kind, fabric)| need(kind, fabric["status"] == "admitted"))
        .map(|(_, fabric)| fabric["id"].clone())
        .collect()
}

#[track_caller]
fn assert_hopping_changes_nothing(service: &Service, job: &Value, ids: &[Value]) {
    let staying = service.job(&with(job, json!({"fabric": "cpu"})));
    let hopping = service.job(&with(job, json!({"fabric_schedule": ids, "prefix_cache": false})));
    assert_eq!(hopping["output"], staying["output"]);
    let steps = ids.iter().cycle().take(staying["output"]["tokens"].as_array().unwrap().len());
    assert_eq!(hopping["steps"], steps.map(|id| json!({"fabric": id, "count": 1})).collect::<Value>());
}

#[test]
fn every_fabric_gives_one_digest() {
    let machine = Machine::new();
    let service = machine.serve("--model synthetic:tiny");
    let ids = admitted(&service);
    let softmax = json!({"op": "softmax", "x": tensor("float32", 6, 1500)});
    for job in [gemm("int8", 37, 300, 41), gemm("float32", 37, 300, 41), softmax, decode(12)] {
        let expected = service.job(&job)["output"].take();
        for id in &ids {
            let response = service.job(&with(&job, json!({"fabric": id})));
            assert_eq!(
                (&response["output"], &response["fabric"], &response["route"]["reason"]),
                (&expected, id, &json!("pinned"))
            );
        }
    }
    for temperature in [0, 1] {
        assert_hopping_changes_nothing(
            &service,
            &with(&decode(12), json!({"temperature": temperature, "prompt": "x".repeat(140)})),
            &ids,
        );
    }

    let compilations = || ["cuda", "webgpu"].map(|kind| service.fabric(kind)["compilations"].take());
    let before = compilations();
    for (size, id) in (1..40).zip(ids.iter().cycle()) {
        service.job(&with(&gemm("int8", size, 3 * size, 50 - size), json!({"fabric": id})));
    }
    assert_eq!(compilations(), before);
}

#[test]
fn smollm2_answers_a_question_and_hops_fabrics_at_every_token() {
    // The model is downloaded only on request.
    if !need("model", is_required("model")) {
        return;
    }
    let machine = Machine::new();
    let service = machine.serve(&format!("--model {SMOLLM2}"));
    let question = json!({"op": "decode", "model": SMOLLM2, "prompt": "What is the capital of France?", "chat": true, "max_tokens": 60});
    let output = service.job(&question)["output"].take();
    assert!(output["text"].as_str().unwrap().contains("Paris") && output["finish_reason"] == "stop", "{output}");
    for sampling in [json!({"max_tokens": 5}), json!({"max_tokens": 5, "temperature": 1.5, "top_p": 0.95, "seed": 3})] {
        assert_hopping_changes_nothing(&service, &with(&question, sampling), &admitted(&service));
    }
}

#[test]
fn a_wrong_bit_refuses_a_fabric_until_it_passes_again() {
    if !need_simulator() {
        return;
    }
    let status = |machine: &Machine| machine.json("fabrics --fabric cuda")["fabrics"][1]["status"].take();
    let machine = Machine::new().with("CUDASIM_FLIP_FROM", "1");
    assert!(machine.expect(1, "conform --fabric cuda").0.contains("FAILED"));
    assert_eq!(status(&machine), "refused");
    let (_, error) = machine.expect(1, "run decode --model synthetic:tiny hi --fabric cuda");
    assert!(error.contains("failed the conformance case") && error.contains("fabric_unavailable"), "{error}");

    let repaired = machine.with("CUDASIM_FLIP_FROM", "4000000000");
    assert_eq!(status(&repaired), "refused", "the verdict is kept");
    let new_driver = repaired.with("CUDASIM_DRIVER_VERSION", "12090");
    assert_eq!(status(&new_driver), "admitted", "but only for that driver");
    let old_driver = new_driver.with("CUDASIM_DRIVER_VERSION", "13000");
    old_driver.expect(0, "conform --fabric cuda");
    assert_eq!(status(&old_driver), "admitted");
}

#[test]
fn a_driver_older_than_the_ptx_leaves_the_rest_working() {
    if need_simulator() {
        let machine = Machine::new().without_vulkan().with("CUDASIM_DRIVER_VERSION", "11080");
        let service = machine.serve("");
        let cuda = service.fabric("cuda");
        assert!(cuda["status"] == "unavailable" && cuda["reason"].as_str().unwrap().contains("11.8"), "{cuda}");
        assert_eq!(service.job(&gemm("int8", 2, 2, 2))["fabric"], "cpu");
    }
}

#[test]
fn a_generation_survives_the_loss_of_its_device() {
    if !need_simulator() {
        return;
    }
    let machine = with_tested_cards(Machine::new().without_vulkan()).with("CUDASIM_DEVICES", "2");
    // Noise in the timing of two equal cards decides where the steps run, so the fault follows them.
    let machine = machine.with("CUDASIM_LOST_AFTER", &after_start(200)).with("CUDASIM_FAULT_DEVICE", "first");
    let service = machine.serve("--model synthetic:tiny");
    let job = with(&decode(40), json!({"fabric": "cuda", "max_slowdown": 0}));
    let moved = service.job(&job);
    assert_eq!(moved["output"], service.job(&with(&job, json!({"fabric": "cpu"})))["output"]);

    let [.., lost, survivor] = &moved["steps"].as_array().unwrap()[..] else { panic!("it never moved: {moved}") };
    assert!(lost["count"].as_u64() > Some(1), "the loss comes in mid-generation: {moved}");
    let last_move = moved["reroutes"].as_array().unwrap().last().unwrap();
    assert_eq!(
        [&last_move["incumbent"], &last_move["fabric"], &last_move["reason"]],
        [&lost["fabric"], &survivor["fabric"], &json!("failover")]
    );
    assert!(moved["warnings"][0].as_str().unwrap().contains("lost"));
    let pinned = with(&job, json!({"fabric": lost["fabric"]}));
    let (status, problem) = service.post("/v1/jobs", pinned.to_string().as_bytes());
    assert_eq!((status, &problem["code"]), (422, &json!("fabric_unavailable")));
}
