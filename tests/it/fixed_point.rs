//! Models that strain the decode step's fixed-point numbers: each gets the right answer, or an error with the cause.

use std::fs;
use std::process::Command;

use joulemux_testing::need;
use serde_json::{Value, json};

use crate::models::checkpoint::Checkpoint;
use crate::support::{Machine, Service, with};

/// The only token whose embedding has a first channel.
const LOUD_TOKEN: usize = 7;

/// For each bound, its message, and the weights that read that channel or follow from it.
const BOUNDS: [(&str, &[(&str, f32)]); 5] = [
    ("a query, key or value", &[("model.layers.0.self_attn.v_proj", 8192.0)]),
    ("an attention score", &[("model.layers.0.self_attn.q_proj", 512.0), ("model.layers.0.self_attn.k_proj", 512.0)]),
    ("an activation of the feed-forward block", &[("model.layers.0.mlp.gate_proj", 2048.0)]),
    (
        "the residual stream",
        &[
            ("model.layers.0.mlp.gate_proj", 4.0),
            ("model.layers.0.mlp.up_proj", 4.0),
            ("model.layers.0.mlp.down_proj", 8192.0),
        ],
    ),
    ("a logit", &[("lm_head", 8192.0)]),
];

fn write_model(machine: &Machine, name: &str, first_weights: &[(&str, f32)]) {
    let mut checkpoint = Checkpoint::new();
    checkpoint.config["max_position_embeddings"] = 1024.into();
    for (name, (shape, values)) in &mut checkpoint.tensors {
        if shape.len() == 1 {
            values[0] = 1.0;
        } else if name.contains("embed_tokens") {
            values.iter_mut().step_by(shape[1]).for_each(|value| *value = 0.0);
            values[LOUD_TOKEN * shape[1]] = 64.0;
        } else if name.contains("lm_head") {
            // So that no generation draws it.
            values[LOUD_TOKEN * shape[1]..][..shape[1]].fill(0.0);
        }
    }
    for (name, weight) in first_weights {
        checkpoint.tensors.get_mut(&format!("{name}.weight")).unwrap().1[0] = *weight;
    }
    fs::rename(checkpoint.write(), machine.path(name)).unwrap();
}

fn job(model: &str, prompt: &[usize], max_tokens: u32) -> Value {
    json!({"op": "decode", "model": model, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": true})
}

/// Returns the error's detail.
fn saturate(service: &Service, job: &Value) -> String {
    let (status, problem) = service.post("/v1/jobs", job.to_string().as_bytes());
    assert_eq!((status, &problem["code"]), (422, &json!("saturated")), "{job}: {problem}");
    problem["detail"].as_str().unwrap().to_owned()
}

#[test]
fn a_value_out_of_range_fails_the_job_with_its_cause_on_every_fabric() {
    let machine = Machine::new().with("JOULEMUX_CACHE", "cache");
    let names: Vec<String> = (0..BOUNDS.len()).map(|index| format!("model{index}")).collect();
    for (name, (_, weights)) in names.iter().zip(BOUNDS) {
        write_model(&machine, name, weights);
    }
    let service = machine.serve(&format!("--model {}", names.join(" --model ")));
    let is_admitted = |kind: &&str| need(kind, service.fabric(kind)["status"] == "admitted");
    let kinds: Vec<&str> = ["cpu", "cuda", "webgpu"].into_iter().filter(is_admitted).collect();
    for (name, (cause, _)) in names.iter().zip(BOUNDS) {
        let job = job(name, &[3, 9, LOUD_TOKEN], 1);
        let expected = saturate(&service, &with(&job, json!({"fabric": "reference"})));
        assert!(expected.contains(&format!("at position 2: {cause} reached")), "{expected}");
        for kind in &kinds {
            assert_eq!(saturate(&service, &with(&job, json!({"fabric": kind}))), expected, "{kind}");
        }
        assert_eq!(saturate(&service, &with(&job, json!({"cross_check": true}))), expected);
    }
    for kind in kinds {
        assert_eq!(service.fabric(kind)["status"], "admitted", "the fault is the model's");
    }
}

#[test]
fn a_generation_that_saturates_does_not_harm_the_others_in_its_batch() {
    let machine = Machine::without_drivers().with("JOULEMUX_CACHE", "cache");
    write_model(&machine, "model", BOUNDS[0].1);
    let service = machine.serve("--model model");
    let sound = with(&job("model", &[3, 9], 1000), json!({"fabric": "cpu"}));
    let loud = with(&job("model", &[3, LOUD_TOKEN], 1), json!({"fabric": "cpu"}));
    let expected = service.job(&sound)["output"].take();
    std::thread::scope(|scope| {
        let running = scope.spawn(|| service.job(&sound)["output"].take());
        while !running.is_finished() {
            saturate(&service, &loud);
        }
        assert_eq!(running.join().unwrap(), expected);
    });
}

#[test]
fn a_qwen2_head_with_real_biases_stays_right_at_32768_positions() {
    let machine = Machine::without_drivers();
    let has_modules = Command::new("python3").args(["-c", "import numpy, safetensors"]).output();
    if !need("transformers", has_modules.is_ok_and(|output| output.status.success())) {
        return;
    }
    let output = Command::new("python3")
        .args([concat!(env!("CARGO_MANIFEST_DIR"), "/tools/numerics/qwen_long.py"), env!("CARGO_BIN_EXE_joulemux")])
        .env("JOULEMUX_STATE", machine.path("state"))
        .env("JOULEMUX_CACHE", machine.path("cache"))
        .output()
        .unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    println!("{stdout}");
    assert!(output.status.success(), "{stdout}{stderr}");
}
