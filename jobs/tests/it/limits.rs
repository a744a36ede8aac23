//! The limits on one job, with a service and without.

use joulemux_engine::Engine;
use joulemux_jobs::{JobApi, Limits, run_directly};
use joulemux_protocol::{ErrorCode, JobError};
use serde_json::{Value, json};

use crate::harness::{Harness, config};
use crate::requests::{decode, gemm, new_job, parsed, softmax, tensor, with};

fn run_without_service(engine: &Engine, body: &Value) -> Result<Value, JobError> {
    Ok(json!(run_directly(engine, &Limits::default(), new_job("ann", body))?))
}

#[test]
fn an_output_in_any_form_is_the_next_jobs_input() {
    let harness = Harness::new();
    let engine = harness.service.engine();
    let digests = ["data", "base64", "ref"].map(|form| {
        let body = json!({"op": "softmax", "x": tensor("float32", &[2], json!([0.1, -3])), "output": form});
        let output = run_without_service(engine, &body).unwrap()["output"].take();
        assert!(output.get(form).is_some());
        run_without_service(engine, &json!({"op": "softmax", "x": output})).unwrap()["output"]["digest"].take()
    });
    assert!(digests.iter().all(|digest| *digest == digests[0]));

    let large = json!({"op": "softmax", "x": tensor("float64", &[5000], json!(vec![1; 5000]))});
    let response = run_without_service(engine, &large).unwrap();
    assert_eq!(response["output"]["ref"], response["output"]["digest"]);
    assert_eq!(response["warnings"], json!(["x: float64 was rounded to float32"]));
    let overflowing = json!({"op": "softmax", "x": tensor("float16", &[2], json!([0, -1e5]))});
    let response = run_without_service(engine, &overflowing).unwrap();
    assert_eq!(response["warnings"], json!(["x: values that are too large to hold became infinite"]));
}

#[test]
fn a_job_beyond_the_limits_is_refused_from_its_shapes_and_is_not_logged() {
    let harness = Harness::new();
    let log = harness.service.engine().log();
    let int8 = |shape: &[usize]| tensor("int8", shape, json!([1]));
    let times_square = |a: Value| gemm(&a, &tensor("int8", &[2, 2], json!([5, 6, 7, 8])));
    let absent = json!({"ref": format!("sha256:{}", "0".repeat(64))});
    let large_product = gemm(&int8(&[16_384, 20_000]), &int8(&[20_000, 16_384]));
    for (body, code, param, cause) in [
        (times_square(int8(&[1 << 40, 2])), ErrorCode::TooLarge, Some("a"), "a: shape [1099511627776, 2]"),
        (times_square(int8(&[1 << 40, 1 << 40, 2])), ErrorCode::TooLarge, Some("a"), "--max-tensor-mib"),
        (times_square(int8(&[1 << 28, 2])), ErrorCode::TooLarge, None, "the result: shape [268435456, 2]"),
        (large_product, ErrorCode::TooLarge, None, "5368709120000 multiply-adds"),
        (times_square(int8(&[1, 3])), ErrorCode::ShapeMismatch, Some("a"), "a has shape [1, 3] and b has shape [2, 2]"),
        (times_square(json!({"ref": "sha256:../keys"})), ErrorCode::Invalid, Some("a"), "64 hex digits"),
        (times_square(absent), ErrorCode::NotFound, Some("a"), "upload it"),
    ] {
        let job = new_job("ann", &body);
        let id = job.id.clone();
        let error = harness.service.run(job, None).unwrap_err();
        assert!(error.code == code && error.param.as_deref() == param && error.detail.contains(cause), "{error:?}");
        assert_eq!(log.bundle(&id).unwrap(), None);
        assert_eq!(run_without_service(harness.service.engine(), &body).unwrap_err(), error);
    }
}

#[test]
fn a_generation_is_shortened_or_refused_by_the_memory_of_its_kv_rows() {
    let position_bytes = Harness::new().service.engine().model("synthetic:tiny").unwrap().shape.kv_bytes_per_position();
    let harness = Harness::with_limits(|limits| limits.in_flight_bytes = 64 * position_bytes);
    let long = decode(json!({"max_tokens": 100, "ignore_eos": true}));
    let error = harness.run("ann", &long, None).unwrap_err();
    assert_eq!(error.code, ErrorCode::TooLarge);
    assert_eq!(error.param.as_deref(), Some("prompt"));

    let shortened = parsed(harness.run("ann", &with(long, json!({"fit_context": true})), None));
    assert_eq!(shortened["output"]["tokens"].as_array().unwrap().len(), 64 / 16);
}

#[test]
fn a_bad_cursor_or_store_field_is_named() {
    let harness = Harness::new();
    let unstored = decode(json!({"store": false}));
    assert_eq!(harness.enqueue("ann", &unstored, None).unwrap_err().param.as_deref(), Some("store"));
    assert_eq!(harness.service.jobs("ann", None, Some("x"), 9).unwrap_err().param.as_deref(), Some("cursor"));
    assert_eq!(harness.service.tensors("ann", Some("x"), 9).unwrap_err().param.as_deref(), Some("cursor"));
}

#[test]
fn a_job_without_a_service_starts_no_queued_one() {
    let harness = Harness::with_limits(|limits| limits.running_jobs = 1);
    let [id] = harness.stop_with_unfinished(&softmax());
    let folder = harness.stop();
    let engine = Engine::start(config(folder.path())).unwrap();
    run_without_service(&engine, &softmax()).unwrap();
    assert_eq!(engine.log().bundle(&id).unwrap(), None);
    drop(engine);
    assert_eq!(Harness::open(folder, Limits::default()).ended("ann", &id)["status"], "succeeded");
}
