//! Single jobs on the reference. The job service's tests have the inputs that are refused.

use joulemux_engine::{Engine, EngineError};
use joulemux_protocol::{DecodeOutput, FinishReason, StepRun};
use joulemux_storage::StorageError;
use serde_json::{Value, json};

use crate::{TestEngine, decode, with};

fn generated(machine: &TestEngine, body: &Value) -> DecodeOutput {
    machine.run(body).unwrap().transcript.unwrap().output.clone()
}

#[test]
fn every_spelling_of_an_operand_gives_the_same_product() {
    let machine = TestEngine::on("reference");
    for a in [
        json!({"dtype": "int8", "shape": [2, 2], "data": [1, 2, 3, 4]}),
        json!({"dtype": "int64", "shape": [2, 2], "data": [[1, 2], [3.0, 4]]}),
        json!({"dtype": "int32", "shape": [2, 2], "data": [1, 2, 3, 4]}),
        json!({"dtype": "int8", "shape": [2.0, 2.0], "data": [1, 2, 3, 4]}),
        json!({"dtype": "int8", "shape": [2, 2], "base64": "AQIDBA=="}),
        json!({"dtype": "int8", "shape": [2, 2], "base64": "AQID\r\nBA==\n"}),
    ] {
        let b = json!({"dtype": "int8", "shape": [2, 2], "data": [5, 6, 7, 8]});
        let output = machine.output(&json!({"op": "gemm", "a": a, "b": b}));
        let digest = "sha256:f155d0b726dcce07b4b2e03c0848789884110b67cfef125f9ca4e2e8d5ef3508";
        assert_eq!(output, json!({"dtype": "int32", "shape": [2, 2], "data": [19, 22, 43, 50], "digest": digest}));
    }
}

#[test]
fn a_drawn_seed_repeats_its_generation_under_a_fresh_salt() {
    let machine = TestEngine::on("reference");
    let first = machine.run(&decode(json!({"temperature": 1}))).unwrap();
    let again = machine.run(&decode(json!({"temperature": 1, "seed": first.seed}))).unwrap();
    assert_eq!(json!(first.output), json!(again.output));
    assert_ne!(first.salt, again.salt);
    assert_eq!(first.steps.unwrap(), [StepRun { fabric: "reference".into(), count: 12 }]);
    let output = &first.transcript.unwrap().output;
    assert_ne!(output.tokens, generated(&machine, &decode(json!({"temperature": 1}))).tokens);
    assert_eq!(output.finish_reason, FinishReason::Length);
}

#[test]
fn a_long_prompt_continues_as_the_generation_that_made_it() {
    let machine = TestEngine::on("reference");
    let sampled = decode(json!({"temperature": 1, "seed": 5}));
    let whole = generated(&machine, &with(&sampled, json!({"prompt": [1], "max_tokens": 270}))).tokens;
    for fed in [127, 128, 260] {
        let prompt = [&[1], &whole[..fed]].concat();
        let rest = generated(&machine, &with(&sampled, json!({"prompt": prompt, "max_tokens": 8}))).tokens;
        assert_eq!(rest, whole[fed..fed + 8]);
    }
}

#[test]
fn a_stop_string_ends_the_text() {
    let machine = TestEngine::on("reference");
    let body = decode(json!({"max_tokens": 60, "temperature": 2, "seed": 1}));
    let whole = generated(&machine, &body).text;
    let stop = whole.chars().skip(10).find(char::is_ascii).unwrap();
    let output = generated(&machine, &with(&body, json!({"stop": [stop]})));
    assert_eq!(output.text, whole[..whole.find(stop).unwrap()]);
    assert_eq!(output.finish_reason, FinishReason::Stop);
}

#[test]
fn one_engine_holds_a_data_folder() {
    let machine = TestEngine::on("reference");
    assert!(matches!(Engine::start(machine.config.clone()), Err(EngineError::Storage(StorageError::Locked(_)))));
}
