use std::thread;

use joulemux_jobs::{IdempotencyKey, JobApi};
use joulemux_protocol::ErrorCode;
use joulemux_testing::proptest_config;
use proptest::prelude::*;
use serde_json::json;

use crate::harness::{Harness, UNLOG, eventually};
use crate::requests::{decode, gemm, parsed, softmax, with};

#[test]
fn a_repeat_gets_the_first_answer_byte_for_byte_even_after_a_restart() {
    let harness = Harness::new();
    let job = decode(json!({"temperature": 1}));
    let first = harness.run("ann", &job, Some("k")).unwrap();
    assert_eq!(harness.run("ann", &softmax(), Some("k")).unwrap_err().code, ErrorCode::Invalid);
    assert!(!first.is_repeat && !harness.run("bob", &job, Some("k")).unwrap().is_repeat);

    let harness = harness.restart("");
    let again = harness.run("ann", &job, Some("\"k\"")).unwrap();
    assert!(again.is_repeat);
    assert_eq!(harness.enqueue("ann", &job, Some("k")).unwrap(), first.body.id);
    assert_eq!(again.into_json().as_ref(), first.into_json().as_ref());
}

#[test]
fn a_repeat_of_a_running_job_conflicts_and_one_of_a_queued_job_finds_it() {
    let harness = Harness::new();
    thread::scope(|scope| {
        harness.while_paused(|| {
            scope.spawn(|| harness.run("ann", &softmax(), Some("sync")).unwrap());
            eventually(|| harness.service.counts().running == 1);
            let id = harness.enqueue("ann", &softmax(), Some("async")).unwrap();
            assert_eq!(harness.enqueue("ann", &softmax(), Some("async")).unwrap(), id);
            assert_eq!(harness.enqueue("ann", &softmax(), Some("sync")).unwrap_err().code, ErrorCode::Conflict);
            for key in ["sync", "async"] {
                assert_eq!(harness.run("ann", &softmax(), Some(key)).unwrap_err().code, ErrorCode::Conflict);
                assert_eq!(harness.run("ann", &decode(json!({})), Some(key)).unwrap_err().code, ErrorCode::Invalid);
            }
        });
    });
}

#[test]
fn of_many_requests_at_once_with_one_key_one_runs() {
    let harness = Harness::new();
    let answers = thread::scope(|scope| {
        [(); 16].map(|()| scope.spawn(|| harness.run("ann", &softmax(), Some("k")))).map(|sent| sent.join().unwrap())
    });
    assert_eq!(answers.iter().flatten().filter(|answer| !answer.is_repeat).count(), 1);
    assert!(answers.iter().filter_map(|answer| answer.as_ref().err()).all(|error| error.code == ErrorCode::Conflict));
    assert_eq!(json!(harness.service.jobs("ann", None, None, 9).unwrap())["jobs"].as_array().unwrap().len(), 1);
}

#[test]
fn a_request_that_left_no_receipt_leaves_its_key_free() {
    let harness = Harness::new();
    assert_eq!(
        harness.run("ann", &decode(json!({"model": "other"})), Some("k")).unwrap_err().code,
        ErrorCode::NotFound
    );
    harness.run("ann", &softmax(), Some("k")).unwrap();

    let harness = harness.restart("UPDATE jobs SET ended_us = NULL");
    assert!(harness.run("ann", &softmax(), Some("k")).unwrap().is_repeat, "the crash came after the receipt");
    let harness = harness.restart(UNLOG);
    assert!(!harness.run("ann", &softmax(), Some("k")).unwrap().is_repeat, "the crash came before it");
}

#[test]
fn a_durable_jobs_large_result_comes_back_in_the_form_that_was_asked_for() {
    let harness = Harness::new();
    let product = gemm(&harness.upload("ann", [100, 1], 3).unwrap(), &harness.upload("ann", [1, 100], 5).unwrap());
    for form in ["data", "base64", "ref"] {
        let job = with(product.clone(), json!({"output": form}));
        let plain = parsed(harness.run("ann", &job, None))["output"].take();
        assert!(plain.get(form).is_some());
        for _ in 0..2 {
            assert_eq!(parsed(harness.run("ann", &job, Some(form)))["output"], plain);
        }
        assert_eq!(harness.ended("ann", &harness.enqueue("ann", &job, None).unwrap())["output"], plain);
    }
}

proptest! {
    #![proptest_config(proptest_config(500))]

    #[test]
    fn a_key_is_the_same_bare_or_quoted_and_differs_from_any_other(key in r#"[!#-~]([ -~]{0,9}[!-~])?"#, other in "[a-z]{1,3}") {
        let read = |value: &str| IdempotencyKey::new(value.as_bytes(), "/", b"{}").unwrap();
        let quoted = format!(" \"{}\"", key.replace('\\', "\\\\").replace('"', "\\\""));
        prop_assert_eq!(read(&quoted), read(&key));
        prop_assert_eq!(read(&other) == read(&key), other == key);
    }

    #[test]
    fn a_bad_key_is_malformed(value in r#"|""|"[a-z]*|"[a-z]*"[a-z]+|"\\[a-z]"|[a-z]{256}|a[\x00-\x1f\x7f-\xff]a"#) {
        prop_assert_eq!(IdempotencyKey::new(value.as_bytes(), "/", b"{}").unwrap_err().code, ErrorCode::Malformed);
    }
}
