use joulemux_engine::{Config, Engine, Error, Request};
use serde_json::{Value, json};

use crate::{Rig, decode, with};

fn tensor(dtype: &str, shape: &[usize], data: Value) -> Value {
    json!({"dtype": dtype, "shape": shape, "data": data})
}

fn gemm(a: Value) -> Value {
    json!({"op": "gemm", "a": a, "b": tensor("int8", &[2, 2], json!([5, 6, 7, 8]))})
}

fn softmax(data: Value) -> Value {
    json!({"op": "softmax", "x": tensor("float32", &[2], data)})
}

#[test]
fn every_spelling_of_an_operand_gives_the_same_product() {
    let rig = Rig::new();
    for a in [
        tensor("int8", &[2, 2], json!([1, 2, 3, 4])),
        tensor("int64", &[2, 2], json!([[1, 2], [3.0, 4]])),
        tensor("int32", &[2, 2], json!([1, 2, 3, 4])),
        json!({"dtype": "int8", "shape": [2.0, 2.0], "data": [1, 2, 3, 4]}),
        json!({"dtype": "int8", "shape": [2, 2], "base64": "AQIDBA=="}),
        json!({"dtype": "int8", "shape": [2, 2], "base64": "AQID\r\nBA==\n"}),
    ] {
        let output = rig.run(gemm(a)).unwrap()["output"].take();
        let digest = "sha256:f155d0b726dcce07b4b2e03c0848789884110b67cfef125f9ca4e2e8d5ef3508";
        assert_eq!(output, json!({"dtype": "int32", "shape": [2, 2], "data": [19, 22, 43, 50], "digest": digest}));
    }
}

#[test]
fn an_output_in_any_form_is_the_next_jobs_input() {
    let rig = Rig::new();
    let digests = ["data", "base64", "ref"].map(|form| {
        let output = rig.run(with(softmax(json!([0.1, -3])), json!({"output": form}))).unwrap()["output"].take();
        assert!(output.get(form).is_some());
        rig.run(json!({"op": "softmax", "x": output})).unwrap()["output"]["digest"].take()
    });
    assert!(digests.iter().all(|digest| *digest == digests[0]));
    let large = json!({"op": "softmax", "x": tensor("float64", &[5000], json!(vec![1; 5000]))});
    let response = rig.run(large).unwrap();
    assert_eq!(response["output"]["ref"], response["output"]["digest"]);
    assert_eq!(response["warnings"], json!(["x: float64 was rounded to float32"]));
    let overflowing = rig.run(json!({"op": "softmax", "x": tensor("float16", &[2], json!([0, -1e5]))})).unwrap();
    assert_eq!(overflowing["warnings"], json!(["x: values that are too large to hold became infinite"]));
}

#[test]
fn bad_input_gets_its_code_and_names_its_cause() {
    let rig = Rig::new();
    let int8 = |data| gemm(tensor("int8", &[2, 2], data));
    let good = || int8(json!([1, 2, 3, 4]));
    let log_index = || -> u64 {
        let receipt = rig.run(good()).unwrap()["receipt"].take();
        receipt["verificationMaterial"]["tlogEntries"][0]["logIndex"].as_str().unwrap().parse().unwrap()
    };
    let index_before = log_index();
    for (job, code, cause) in [
        (int8(json!([1, 2, 3])), "shape_mismatch", "a: shape [2, 2] needs 4 values, but 3"),
        (int8(json!([1, 2, 3, 4, 5])), "shape_mismatch", "but 5"),
        (int8(json!([[1, 2, 3], [4]])), "shape_mismatch", "a list has 3 entries, not 2"),
        (int8(json!([1, [2, 3], 4])), "shape_mismatch", "a list stands where"),
        (int8(json!([1, 2, 3, 128])), "invalid", "[1, 1] is 128, which int8 cannot hold"),
        (int8(json!([1, 2.5, 3, 4])), "invalid", "[0, 1] is 2.5"),
        (int8(json!([1, null, 3, 4])), "invalid", "after 1 values"),
        (gemm(tensor("int32", &[1, 2], json!([1, 300]))), "unsupported_dtype", "a: the value at [0, 1] is 300"),
        (gemm(tensor("int8", &[1 << 40, 2], json!([1]))), "too_large", "a: shape [1099511627776, 2]"),
        (gemm(tensor("int8", &[1 << 40, 1 << 40, 2], json!([1]))), "too_large", "--max-tensor-mib"),
        (gemm(tensor("int8", &[1 << 28, 2], json!([1]))), "too_large", "the result: shape [268435456, 2]"),
        (gemm(json!({"dtype": "int8", "shape": [-1, 2], "data": [1, 2]})), "invalid", "a.shape: -1 is not a size"),
        (gemm(json!({"dtype": "int8", "shape": [1.5, 2], "data": [1, 2]})), "invalid", "1.5 is not a size"),
        (gemm(tensor("int8", &[1; 100], json!([1]))), "invalid", "over 64 axes"),
        (
            with(
                gemm(tensor("int8", &[16_384, 20_000], json!([1]))),
                json!({"b": tensor("int8", &[20_000, 16_384], json!([1]))}),
            ),
            "too_large",
            "5368709120000 multiply-adds",
        ),
        (gemm(tensor("int8", &[0, 2], json!([]))), "shape_mismatch", "zero dimension"),
        (
            gemm(tensor("int8", &[1, 3], json!([1, 2, 3]))),
            "shape_mismatch",
            "a has shape [1, 3] and b has shape [2, 2]",
        ),
        (gemm(tensor("float32", &[1, 2], json!([1, 2]))), "unsupported_dtype", "a is float32 and b is int8"),
        (gemm(tensor("bfloat16", &[1, 2], json!([1, 2]))), "unsupported_dtype", "bfloat16"),
        (gemm(json!({"dtype": "int8", "shape": [2, 2], "base64": "AQID"})), "shape_mismatch", "needs 4 bytes, but 3"),
        (gemm(json!({"dtype": "int8", "shape": [2, 2], "base64": "?"})), "invalid", "base64"),
        (gemm(json!({"dtype": "int8", "shape": [2, 2]})), "invalid", "a: a tensor is"),
        (gemm(json!({"ref": "sha256:../keys"})), "invalid", "64 hex digits"),
        (gemm(json!({"ref": format!("sha256:{}", "0".repeat(64))})), "not_found", "upload it"),
        (softmax(json!([0, "NaN"])), "non_finite", "x[1] is NaN"),
        (softmax(json!([0, "inf"])), "non_finite", "x[1] is inf"),
        (softmax(json!([0, 1e39])), "non_finite", "x[1] is inf"),
        (json!({"op": "softmax", "x": [1, 2]}), "invalid", "expected {dtype, shape, data}"),
        (json!({"op": "gemm"}), "invalid", "a is missing"),
        (json!({"op": "conv"}), "invalid", "unknown variant `conv`"),
        (with(good(), json!({"colour": 1})), "invalid", "unknown field `colour`"),
        (with(good(), json!({"max_tokens": 1})), "invalid", "max_tokens is not a field of this op"),
        (with(good(), json!({"exclude": ["cdua"]})), "invalid", "`cdua`"),
        (with(good(), json!({"exclude": ["reference"]})), "fabric_unavailable", "the job excludes it"),
        (with(good(), json!({"deadline_ms": 0})), "deadline_unreachable", "deadline_ms is 0"),
        (with(good(), json!({"max_slowdown": 0.5})), "invalid", "max_slowdown is 0.5"),
        (decode(json!({"model": "other"})), "not_found", "synthetic:tiny"),
        (decode(json!({"prompt": ""})), "invalid", "prompt is empty"),
        (decode(json!({"prompt": [1, 256]})), "invalid", "prompt[1] is 256"),
        (decode(json!({"max_tokens": 2044})), "context_length_exceeded", "maximum context length is 2048 tokens"),
        (decode(json!({"max_tokens": -1})), "invalid", "max_tokens"),
        (decode(json!({"temperature": -1})), "invalid", "temperature is -1"),
        (decode(json!({"top_p": 0})), "invalid", "top_p is 0"),
        (decode(json!({"seed": "x"})), "invalid", "seed"),
        (decode(json!({"stop": [""]})), "invalid", "stop"),
    ] {
        let error = rig.run(job.clone()).unwrap_err();
        assert!(error.code == code && error.detail.contains(cause), "{job}: {error:?}");
    }
    assert_eq!(log_index(), index_before + 1, "a refused job is not logged");
}

#[test]
fn what_is_not_json_is_malformed() {
    for body in [&b""[..], b"{\"op\": 7, ", b"{\"op\": \"gemm\"} x", b"{\"op\": \"decode\", \"model\": \"\xff\"}"] {
        assert_eq!(Request::parse(body).unwrap_err().code, "malformed", "{}", body.escape_ascii());
    }
    assert!(
        Request::parse(br#"{"op": "softmax", "x": {"data": [-Infinity]}}"#).unwrap_err().detail.contains("\"-inf\"")
    );
}

#[test]
fn a_drawn_seed_repeats_its_generation_under_a_fresh_salt() {
    let rig = Rig::new();
    let first = rig.run(decode(json!({"temperature": 1}))).unwrap();
    let again = rig.run(decode(json!({"temperature": 1, "seed": first["seed"]}))).unwrap();
    assert_eq!(first["output"], again["output"]);
    assert_ne!(first["salt"], again["salt"]);
    assert_ne!(first["output"]["tokens"], rig.run(decode(json!({"temperature": 1}))).unwrap()["output"]["tokens"]);
    assert_eq!(first["output"]["finish_reason"], "length");
    assert_eq!(first["steps"], json!([{"fabric": "reference", "count": 12}]));
}

#[test]
fn a_long_prompt_continues_as_the_generation_that_made_it() {
    let rig = Rig::new();
    let tokens =
        |job| -> Vec<u32> { serde_json::from_value(rig.run(decode(job)).unwrap()["output"]["tokens"].take()).unwrap() };
    let whole = tokens(json!({"prompt": [1], "max_tokens": 270, "temperature": 1, "seed": 5}));
    for fed in [127, 128, 260] {
        let prompt = [&[1], &whole[..fed]].concat();
        assert_eq!(
            tokens(json!({"prompt": prompt, "max_tokens": 8, "temperature": 1, "seed": 5})),
            whole[fed..fed + 8]
        );
    }
}

#[test]
fn a_stop_string_ends_the_text() {
    let (rig, settings) = (Rig::new(), json!({"max_tokens": 60, "temperature": 2, "seed": 1}));
    let whole = rig.run(decode(settings.clone())).unwrap()["output"]["text"].take();
    let whole = whole.as_str().unwrap();
    let stop = whole.chars().skip(10).find(char::is_ascii).unwrap();
    let output = rig.run(with(decode(settings), json!({"stop": [stop]}))).unwrap()["output"].take();
    assert_eq!(
        (&output["text"], &output["finish_reason"]),
        (&json!(whole[..whole.find(stop).unwrap()]), &json!("stop"))
    );
}

#[test]
fn one_engine_holds_a_data_folder() {
    let rig = Rig::new();
    assert!(matches!(Engine::start(Config::new(rig.folder.path())), Err(Error::Locked(_))));
}
