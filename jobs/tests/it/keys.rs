use std::thread;

use joulemux_engine::IdempotencyKey;
use proptest::prelude::*;
use serde_json::json;

use super::{Office, UNLOG, eventually, gemm, id_of, parsed, softmax};
use crate::{decode, seeded, with};

#[test]
fn a_repeat_gets_the_first_answer_byte_for_byte_even_after_a_restart() {
    let (office, job) = (Office::new(|_| ()), decode(json!({"temperature": 1})));
    let first = office.run("ann", &job, Some("k")).unwrap();
    assert_eq!(office.run("ann", &softmax(), Some("k")).unwrap_err().code, "invalid");
    assert!(!first.is_repeat() && !office.run("bob", &job, Some("k")).unwrap().is_repeat());

    let office = office.restart("");
    let again = office.run("ann", &job, Some("\"k\"")).unwrap();
    assert!(again.is_repeat() && again.as_ref() == first.as_ref());
    assert_eq!(office.enqueue("ann", &job, Some("k")).unwrap(), id_of(&parsed(Ok(first))));
}

#[test]
fn a_repeat_of_a_running_job_conflicts_and_one_of_a_queued_job_finds_it() {
    let office = Office::new(|_| ());
    thread::scope(|scope| {
        office.while_stalled(|| {
            scope.spawn(|| office.run("ann", &softmax(), Some("sync")).unwrap());
            eventually(|| office.desk.load().running == 1);
            let id = office.enqueue("ann", &softmax(), Some("async")).unwrap();
            assert_eq!(office.enqueue("ann", &softmax(), Some("async")).unwrap(), id);
            assert_eq!(office.enqueue("ann", &softmax(), Some("sync")).unwrap_err().code, "conflict");
            for key in ["sync", "async"] {
                assert_eq!(office.run("ann", &softmax(), Some(key)).unwrap_err().code, "conflict");
                assert_eq!(office.run("ann", &decode(json!({})), Some(key)).unwrap_err().code, "invalid");
            }
        });
    });
}

#[test]
fn of_many_requests_at_once_with_one_key_one_runs() {
    let office = Office::new(|_| ());
    let answers = thread::scope(|scope| {
        [(); 16].map(|()| scope.spawn(|| office.run("ann", &softmax(), Some("k")))).map(|sent| sent.join().unwrap())
    });
    assert_eq!(answers.iter().flatten().filter(|answer| !answer.is_repeat()).count(), 1);
    assert!(answers.iter().filter_map(|answer| answer.as_ref().err()).all(|error| error.code == ErrorCode::Conflict));
    assert_eq!(json!(office.desk.jobs("ann", None, None, 9).unwrap())["jobs"].as_array().unwrap().len(), 1);
}

#[test]
fn a_request_that_left_no_receipt_leaves_its_key_free() {
    let office = Office::new(|_| ());
    assert_eq!(office.run("ann", &decode(json!({"model": "other"})), Some("k")).unwrap_err().code, "not_found");
    office.run("ann", &softmax(), Some("k")).unwrap();

    let office = office.restart("UPDATE jobs SET ended_us = NULL");
    assert!(office.run("ann", &softmax(), Some("k")).unwrap().is_repeat(), "the crash came after the receipt");
    let office = office.restart(UNLOG);
    assert!(!office.run("ann", &softmax(), Some("k")).unwrap().is_repeat(), "the crash came before it");
}

#[test]
fn a_kept_jobs_large_result_comes_back_in_the_form_that_was_asked_for() {
    let office = Office::new(|_| ());
    let product = gemm(&office.upload("ann", [100, 1], 3).unwrap(), &office.upload("ann", [1, 100], 5).unwrap());
    for form in ["data", "base64", "ref"] {
        let job = with(product.clone(), json!({"output": form}));
        let plain = parsed(office.run("ann", &job, None))["output"].take();
        assert!(plain.get(form).is_some());
        for _ in 0..2 {
            assert_eq!(parsed(office.run("ann", &job, Some(form)))["output"], plain);
        }
        assert_eq!(office.ended("ann", &office.enqueue("ann", &job, None).unwrap())["output"], plain);
    }
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn a_key_is_the_same_bare_or_quoted_and_differs_from_any_other(key in r#"[!#-~]([ -~]{0,9}[!-~])?"#, other in "[a-z]{1,3}") {
        let read = |value: &str| IdempotencyKey::new(value.as_bytes(), "/", b"{}").unwrap();
        let quoted = format!(" \"{}\"", key.replace('\\', "\\\\").replace('"', "\\\""));
        prop_assert_eq!(read(&quoted), read(&key));
        prop_assert_eq!(read(&other) == read(&key), other == key);
    }

    #[test]
    fn an_unfit_key_is_malformed(value in r#"|""|"[a-z]*|"[a-z]*"[a-z]+|"\\[a-z]"|[a-z]{256}|a[\x00-\x1f\x7f-\xff]a"#) {
        prop_assert_eq!(IdempotencyKey::new(value.as_bytes(), "/", b"{}").unwrap_err().code, "malformed");
    }
}
