use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use joulemux_jobs::JobApi;
use joulemux_protocol::{ErrorCode, JobError};
use serde_json::{Value, json};

use crate::harness::{Harness, UNLOG, eventually, files_in};
use crate::requests::{decode, gemm, id_of, parsed, softmax, with};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

fn name(operand: &Value) -> &str {
    operand["ref"].as_str().unwrap()
}

impl Harness {
    fn tensor_files(&self) -> Vec<PathBuf> {
        files_in(&self.folder.path().join("tensors"))
    }

    fn age_tensors(&self, age: Duration) {
        for file in self.tensor_files().into_iter().map(|path| File::open(path).unwrap()) {
            file.set_modified(file.metadata().unwrap().modified().unwrap() - age).unwrap();
        }
    }

    fn tensors(&self, caller: &str) -> Value {
        json!(self.service.tensors(caller, None, 100).unwrap())
    }

    fn files_holding(&self, text: &str) -> Vec<PathBuf> {
        let mut files = files_in(self.folder.path());
        files.retain(|path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).contains(text));
        files
    }
}

fn bobs_refusals(harness: &Harness, operand: &Value) -> [JobError; 3] {
    [
        harness.run("bob", &gemm(operand, operand), None).unwrap_err(),
        harness.service.tensor("bob", name(operand)).unwrap_err(),
        harness.service.delete_tensor("bob", name(operand)).unwrap_err(),
    ]
}

#[test]
fn a_caller_learns_nothing_of_anothers_tensors() {
    let harness = Harness::new();
    let weight = harness.upload("ann", [2, 2], 1).unwrap();
    harness.run("ann", &gemm(&weight, &weight), None).unwrap();
    let while_ann_has_it = bobs_refusals(&harness, &weight);
    assert!(while_ann_has_it.iter().all(|refusal| refusal.code == ErrorCode::NotFound));
    assert_eq!(harness.tensors("bob")["tensors"], json!([]));

    harness.upload("bob", [2, 2], 1).unwrap();
    assert_eq!(harness.tensors("bob")["used_bytes"], harness.tensors("ann")["used_bytes"]);
    harness.service.delete_tensor("bob", name(&weight)).unwrap();
    harness.service.tensor("ann", name(&weight)).unwrap();
    harness.service.delete_tensor("ann", name(&weight)).unwrap();
    assert_eq!(bobs_refusals(&harness, &weight), while_ann_has_it);
    assert_eq!(harness.run("ann", &gemm(&weight, &weight), None).unwrap_err().code, ErrorCode::NotFound);
}

#[test]
fn the_quota_is_met_before_a_job_runs_and_never_after() {
    // Two operands, at 64 KiB each, and one result.
    let harness = Harness::with_limits(|limits| limits.stored_bytes = (128 + 256) << 10);
    let [a, b] = [[256, 1], [1, 256]].map(|shape| harness.upload("ann", shape, 1).unwrap());
    let id = harness.while_paused(|| {
        let id = harness.enqueue("ann", &gemm(&a, &b), None).unwrap();
        assert_eq!(
            harness.upload("ann", [1, 1], 1).unwrap_err().code,
            ErrorCode::TooLarge,
            "the result's room is kept"
        );
        assert_eq!(harness.enqueue("ann", &gemm(&a, &b), None).unwrap_err().code, ErrorCode::TooLarge);
        assert_eq!(harness.service.delete_tensor("ann", name(&a)).unwrap_err().code, ErrorCode::Conflict);
        harness.upload("ann", [256, 1], 1).unwrap();
        harness.upload("bob", [1, 1], 1).unwrap();
        id
    });
    let result = harness.ended("ann", &id)["output"].take();

    let harness = harness.restart("");
    assert!(harness.run("ann", &gemm(&a, &b), None).unwrap_err().detail.contains("DELETE /v1/tensors"));
    harness.run("ann", &with(gemm(&a, &b), json!({"output": "base64"})), None).unwrap();
    harness.service.delete_tensor("ann", name(&result)).unwrap();
    assert_eq!(parsed(harness.run("ann", &gemm(&a, &b), None))["output"], result);
}

#[test]
fn a_tensor_expires_unless_it_is_used() {
    let harness = Harness::new();
    let [used, _] = [1, 2].map(|value| harness.upload("ann", [2, 2], value).unwrap());
    harness.age_tensors(DAY * 2 / 3);
    let harness = harness.restart("");
    harness.run("ann", &gemm(&used, &used), None).unwrap();
    harness.age_tensors(DAY * 2 / 3);
    fs::write(harness.tensor_files()[0].with_file_name(".tmp-half-written"), "x").unwrap();

    let harness = harness.restart("");
    assert_eq!(harness.tensor_files().len(), 1);
    assert_eq!(harness.tensors("ann")["tensors"][0]["ref"], used["ref"]);
}

#[test]
fn an_unfinished_jobs_operands_do_not_expire_under_it_even_across_a_restart() {
    let harness = Harness::new();
    let [needed, _] = [1, 2].map(|value| harness.upload("ann", [2, 2], value).unwrap());
    let job = gemm(&needed, &needed);
    harness.ended("ann", &harness.enqueue("ann", &job, None).unwrap());
    fs::write(harness.folder.path().join("queue/unlogged.json"), job.to_string()).unwrap();
    harness.age_tensors(DAY * 2);

    let harness = harness.restart(UNLOG);
    assert_eq!(harness.tensor_files().len(), 1);
    assert_eq!(harness.ended("ann", "unlogged")["output"]["data"], json!([2, 2, 2, 2]));
    assert!(fs::metadata(&harness.tensor_files()[0]).unwrap().modified().unwrap() > SystemTime::now() - DAY);
}

#[test]
fn a_stored_weight_is_read_once() {
    let harness = Harness::new();
    let weight = harness.upload("ann", [2, 2], 3).unwrap();
    let first = parsed(harness.run("ann", &gemm(&weight, &weight), None));
    fs::write(&harness.tensor_files()[0], "reading this would fail").unwrap();
    assert_eq!(parsed(harness.run("ann", &gemm(&weight, &weight), None))["output"], first["output"]);
}

#[test]
fn results_in_flight_are_bounded_and_a_queued_job_waits_for_room() {
    let harness = Harness::with_limits(|limits| limits.in_flight_bytes = 1 << 20);
    let [a, b] = [[300, 1], [1, 300]].map(|shape| harness.upload("ann", shape, 1).unwrap());
    let job = with(gemm(&a, &b), json!({"output": "base64"}));
    let being_sent = harness.run("ann", &job, None).unwrap();
    harness.run("bob", &softmax(), None).unwrap();
    assert_eq!(harness.run("ann", &job, None).unwrap_err().code, ErrorCode::Overloaded);

    let [a, b] = [[400, 1], [1, 400]].map(|shape| harness.upload("ann", shape, 1).unwrap());
    let id = harness.enqueue("ann", &gemm(&a, &b), None).unwrap();
    harness.run("bob", &decode(json!({})), None).unwrap();
    assert!(!harness.has_receipt(&id));
    drop(being_sent);
    assert_eq!(harness.ended("ann", &id)["status"], "succeeded");
}

#[test]
fn synchronous_jobs_can_be_fetched_by_their_caller_after_a_restart() {
    let harness = Harness::new();
    let [generation, tensor] = [decode(json!({})), softmax()].map(|job| parsed(harness.run("ann", &job, None)));
    let harness = harness.restart("");
    assert_eq!(harness.job("ann", id_of(&generation)), generation);
    assert_eq!(harness.service.transcript("ann", id_of(&generation)).unwrap().as_str(), generation["transcript"]);
    let polled = harness.job("ann", id_of(&tensor));
    for field in ["id", "status", "fabric", "route", "energy", "timing", "receipt"] {
        assert_eq!(polled[field], tensor[field], "{field}");
    }
    assert_eq!(polled["output"]["digest"], tensor["output"]["digest"]);

    assert_eq!(harness.service.transcript("ann", id_of(&tensor)).unwrap_err().code, ErrorCode::NotFound);
    for id in [id_of(&generation), id_of(&tensor)] {
        assert_eq!(harness.service.job("bob", id).unwrap_err().code, ErrorCode::NotFound);
        assert_eq!(harness.service.transcript("bob", id).unwrap_err().code, ErrorCode::NotFound);
    }
}

#[track_caller]
fn assert_private(harness: &Harness, secret: &str) {
    let files = harness.files_holding(secret);
    assert!(!files.is_empty());
    assert!(files.iter().all(|path| path.metadata().unwrap().permissions().mode() & 0o77 == 0));
}

/// A stop string appears as it is, in the request and in the transcript.
fn job_holding(secret: &str) -> Value {
    decode(json!({"stop": secret, "max_tokens": 1}))
}

#[test]
fn prompts_are_private_and_no_byte_of_them_outlives_its_job() {
    let harness = Harness::new();
    let queued = harness.while_paused(|| {
        let id = harness.enqueue("ann", &job_holding("old secret"), Some("k")).unwrap();
        assert_private(&harness, "old secret");
        id
    });
    harness.ended("ann", &queued);
    for secret in ["old secret", "new secret"].into_iter().cycle().take(40) {
        harness.run(&secret[..3], &job_holding(secret), None).unwrap();
    }
    assert_private(&harness, "old secret");

    let harness = harness.restart("UPDATE jobs SET ended_us = 0 WHERE caller = 'ann' OR caller = 'old'");
    assert_eq!(harness.files_holding("old secret"), [] as [PathBuf; 0]);
    assert_private(&harness, "new secret");
    assert_eq!(harness.service.transcript("ann", &queued).unwrap_err().code, ErrorCode::NotFound);
    assert!(harness.has_receipt(&queued) && !harness.run("ann", &softmax(), Some("k")).unwrap().is_repeat);
}

#[test]
fn with_store_false_only_the_receipt_is_kept() {
    let harness = Harness::new();
    let job = decode(json!({"stop": "a secret", "store": false}));
    for key in [None, Some("k")] {
        let answer = parsed(harness.run("ann", &job, key));
        assert!(answer["transcript"].as_str().unwrap().contains("a secret") && answer["receipt"].is_object());
        let polled = harness.job("ann", id_of(&answer));
        assert_eq!(polled["receipt"], answer["receipt"]);
        assert_eq!(polled["output"]["text"], Value::Null);
        assert!(harness.service.transcript("ann", id_of(&answer)).unwrap_err().detail.contains("store: false"));
    }
    assert_eq!(harness.enqueue("ann", &job, None).unwrap_err().code, ErrorCode::Invalid);
    assert_eq!(harness.files_holding("a secret"), [] as [PathBuf; 0]);

    let harness = harness.restart("").loaded();
    assert_eq!(harness.run("ann", &job, Some("k")).unwrap_err().code, ErrorCode::Conflict);
    let guess = decode(json!({"stop": "a guess", "store": false}));
    assert_eq!(harness.run("ann", &guess, Some("k")).unwrap_err().code, ErrorCode::Conflict, "a guess gets no hint");
    assert_eq!(json!(harness.service.jobs("ann", None, None, 9).unwrap())["jobs"].as_array().unwrap().len(), 2);
}

#[test]
fn a_backup_that_is_reading_delays_the_wipe_but_not_the_jobs() {
    let harness = Harness::with_limits(|limits| limits.job_lifetime_s = 1);
    let reader = rusqlite::Connection::open(harness.folder.path().join("jobs.db")).unwrap();
    reader.execute_batch("BEGIN; SELECT 1 FROM jobs").unwrap();
    let job = parsed(harness.run("ann", &decode(json!({"stop": "a secret"})), None));
    eventually(|| harness.service.job("ann", id_of(&job)).is_err());
    harness.run("ann", &softmax(), Some("k")).unwrap();
    assert!(!harness.files_holding("a secret").is_empty());
    reader.execute_batch("COMMIT").unwrap();
    eventually(|| harness.files_holding("a secret").is_empty());
}

#[test]
fn a_running_service_deletes_what_expires() {
    let harness = Harness::with_limits(|limits| {
        limits.job_lifetime_s = 1;
        limits.tensor_lifetime_s = 1;
    });
    harness.upload("ann", [2, 2], 1).unwrap();
    let job = parsed(harness.run("ann", &decode(json!({"stop": "a secret"})), None));
    eventually(|| harness.tensor_files().is_empty() && harness.files_holding("a secret").is_empty());
    assert_eq!(harness.service.job("ann", id_of(&job)).unwrap_err().code, ErrorCode::NotFound);
}

#[test]
fn a_result_that_is_written_while_it_is_hashed_is_stored_once_and_whole() {
    let harness = Harness::new();
    let a = harness.upload("ann", [512, 1], 3).unwrap();
    let b = harness.upload("ann", [1, 512], 5).unwrap();
    let run = || parsed(harness.run("ann", &gemm(&a, &b), None))["output"].take();
    let check = |output: &Value| {
        let file = harness.service.tensor("ann", name(output)).unwrap();
        assert!(file.as_ref().ends_with(&15i32.to_le_bytes().repeat(512 * 512)));
        assert_eq!(harness.tensor_files().len(), 3);
    };
    let output = run();
    check(&output);
    check(&run());
    harness.service.delete_tensor("ann", name(&output)).unwrap();
    check(&run());

    // The next process has not seen the result, so it writes a second file, and finds the first.
    let harness = harness.restart("");
    harness.run("ann", &gemm(&a, &b), None).unwrap();
    assert_eq!(harness.tensor_files().len(), 3);
}
