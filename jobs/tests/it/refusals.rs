//! Bad input gets its code and a message that names the cause.

use joulemux_engine::Job;
use joulemux_protocol::{ErrorCode, JobError, JobRequest};
use serde_json::{Value, json};

use crate::harness::Harness;
use crate::requests::{decode, gemm, parsed, tensor, with};

fn times_square(a: Value) -> Value {
    gemm(&a, &tensor("int8", &[2, 2], json!([5, 6, 7, 8])))
}

fn softmax(data: Value) -> Value {
    json!({"op": "softmax", "x": tensor("float32", &[2], data)})
}

fn run(harness: &Harness, body: &Value) -> Result<(), JobError> {
    let request = JobRequest::parse(body.to_string().as_bytes(), 0)?;
    harness.service.run(Job::new("ann", request)?, None).map(drop)
}

#[test]
fn bad_input_gets_its_code_and_names_its_cause() {
    use ErrorCode::*;

    let harness = Harness::new();
    let int8 = |data| times_square(tensor("int8", &[2, 2], data));
    let good = || int8(json!([1, 2, 3, 4]));
    let log_index = || -> u64 {
        let receipt = parsed(harness.run("ann", &good(), None))["receipt"].take();
        receipt["verificationMaterial"]["tlogEntries"][0]["logIndex"].as_str().unwrap().parse().unwrap()
    };
    let index_before = log_index();
    for (body, code, cause) in [
        (int8(json!([1, 2, 3])), ShapeMismatch, "a: shape [2, 2] needs 4 values, but 3"),
        (int8(json!([1, 2, 3, 4, 5])), ShapeMismatch, "but 5"),
        (int8(json!([[1, 2, 3], [4]])), ShapeMismatch, "a list has 3 entries, not 2"),
        (int8(json!([1, [2, 3], 4])), ShapeMismatch, "a list stands where"),
        (int8(json!([1, 2, 3, 128])), Invalid, "[1, 1] is 128, which int8 cannot hold"),
        (int8(json!([1, 2.5, 3, 4])), Invalid, "[0, 1] is 2.5"),
        (int8(json!([1, null, 3, 4])), Invalid, "after 1 values"),
        (times_square(tensor("int32", &[1, 2], json!([1, 300]))), UnsupportedDtype, "a: the value at [0, 1] is 300"),
        (times_square(tensor("int8", &[1 << 40, 2], json!([1]))), TooLarge, "a: shape [1099511627776, 2]"),
        (times_square(tensor("int8", &[1 << 40, 1 << 40, 2], json!([1]))), TooLarge, "--max-tensor-mib"),
        (times_square(tensor("int8", &[1 << 28, 2], json!([1]))), TooLarge, "the result: shape [268435456, 2]"),
        (
            times_square(json!({"dtype": "int8", "shape": [-1, 2], "data": [1, 2]})),
            Invalid,
            "a.shape: -1 is not a size",
        ),
        (times_square(json!({"dtype": "int8", "shape": [1.5, 2], "data": [1, 2]})), Invalid, "1.5 is not a size"),
        (times_square(tensor("int8", &[1; 100], json!([1]))), Invalid, "over 64 axes"),
        (
            with(
                times_square(tensor("int8", &[16_384, 20_000], json!([1]))),
                json!({"b": tensor("int8", &[20_000, 16_384], json!([1]))}),
            ),
            TooLarge,
            "5368709120000 multiply-adds",
        ),
        (times_square(tensor("int8", &[0, 2], json!([]))), ShapeMismatch, "zero dimension"),
        (
            times_square(tensor("int8", &[1, 3], json!([1, 2, 3]))),
            ShapeMismatch,
            "a has shape [1, 3] and b has shape [2, 2]",
        ),
        (times_square(tensor("float32", &[1, 2], json!([1, 2]))), UnsupportedDtype, "a is float32 and b is int8"),
        (times_square(tensor("bfloat16", &[1, 2], json!([1, 2]))), UnsupportedDtype, "bfloat16"),
        (
            times_square(json!({"dtype": "int8", "shape": [2, 2], "base64": "AQID"})),
            ShapeMismatch,
            "needs 4 bytes, but 3",
        ),
        (times_square(json!({"dtype": "int8", "shape": [2, 2], "base64": "?"})), Invalid, "base64"),
        (times_square(json!({"dtype": "int8", "shape": [2, 2]})), Invalid, "a: a tensor is"),
        (times_square(json!({"ref": "sha256:../keys"})), Invalid, "64 hex digits"),
        (times_square(json!({"ref": format!("sha256:{}", "0".repeat(64))})), NotFound, "upload it"),
        (softmax(json!([0, "NaN"])), NonFinite, "x[1] is NaN"),
        (softmax(json!([0, "inf"])), NonFinite, "x[1] is inf"),
        (softmax(json!([0, 1e39])), NonFinite, "x[1] is inf"),
        (json!({"op": "softmax", "x": [1, 2]}), Invalid, "expected {dtype, shape, data}"),
        (json!({"op": "gemm"}), Invalid, "a is missing"),
        (json!({"op": "conv"}), Invalid, "unknown variant `conv`"),
        (with(good(), json!({"colour": 1})), Invalid, "unknown field `colour`"),
        (with(good(), json!({"max_tokens": 1})), Invalid, "max_tokens is not a field of this op"),
        (with(good(), json!({"exclude": ["cdua"]})), Invalid, "`cdua`"),
        (with(good(), json!({"exclude": ["reference"]})), FabricUnavailable, "the job excludes it"),
        (with(good(), json!({"deadline_ms": 0})), DeadlineUnreachable, "deadline_ms is 0"),
        (with(good(), json!({"max_slowdown": 0.5})), Invalid, "max_slowdown is 0.5"),
        (decode(json!({"model": "other"})), NotFound, "synthetic:tiny"),
        (decode(json!({"prompt": ""})), Invalid, "prompt is empty"),
        (decode(json!({"prompt": [1, 256]})), Invalid, "prompt[1] is 256"),
        (decode(json!({"max_tokens": 2044})), ContextLengthExceeded, "maximum context length is 2048 tokens"),
        (decode(json!({"max_tokens": -1})), Invalid, "max_tokens"),
        (decode(json!({"temperature": -1})), Invalid, "temperature is -1"),
        (decode(json!({"top_p": 0})), Invalid, "top_p is 0"),
        (decode(json!({"seed": "x"})), Invalid, "seed"),
        (decode(json!({"stop": [""]})), Invalid, "stop"),
    ] {
        let error = run(&harness, &body).unwrap_err();
        assert!(error.code == code && error.detail.contains(cause), "{body}: {error:?}");
    }
    assert_eq!(log_index(), index_before + 1, "a refused job is not logged");
}

#[test]
fn what_is_not_json_is_malformed() {
    for body in [&b""[..], b"{\"op\": 7, ", b"{\"op\": \"gemm\"} x", b"{\"op\": \"decode\", \"model\": \"\xff\"}"] {
        assert_eq!(JobRequest::parse(body, 0).unwrap_err().code, ErrorCode::Malformed, "{}", body.escape_ascii());
    }
    let bare_infinity = JobRequest::parse(br#"{"op": "softmax", "x": {"data": [-Infinity]}}"#, 0);
    assert!(bare_infinity.unwrap_err().detail.contains("\"-inf\""));
}
