//! Whatever is read back from the disk is checked first.

use std::fs;
use std::path::Path;

use joulemux_jobs::{JobApi, Limits};
use joulemux_protocol::{ErrorCode, JobError};
use serde_json::json;

use crate::harness::{Harness, files_in};
use crate::requests::{decode, gemm, id_of, key_for, parsed, softmax, with};

#[track_caller]
fn assert_damaged<T: std::fmt::Debug>(result: Result<T, JobError>) {
    let error = result.unwrap_err();
    assert!(error.code == ErrorCode::Internal && error.detail.contains("damaged"), "{error}");
}

/// Changes the last byte of `text`, where it first occurs.
fn flip_a_bit(path: &Path, text: &[u8]) {
    let mut file = fs::read(path).unwrap();
    let start = file.windows(text.len()).position(|window| window == text).unwrap();
    file[start + text.len() - 1] ^= 1;
    fs::write(path, file).unwrap();
}

#[test]
fn a_damaged_answer_is_an_error_by_every_way_to_it() {
    let job = decode(json!({"stop": "a mark"}));
    for change in [
        "answer = replace(answer, 'a mark', 'a marj')",
        r#"answer = replace(answer, '"warnings"', '"warningr"')"#,
        "answer = CAST(x'7bff7d' AS TEXT)",
        "answer = NULL",
        "form = 'data'",
        // As in a row from before there were checksums.
        "answer = replace(answer, 'a mark', 'a marj'), ending_checksum = NULL",
    ] {
        let harness = Harness::new();
        let [first, other] = ["k", "other"].map(|key| parsed(harness.run("ann", &job, Some(key))));
        let harness = harness.restart(&format!("UPDATE jobs SET {change} WHERE id = '{}'", id_of(&first)));
        assert_damaged(harness.service.job("ann", id_of(&first)));
        assert_damaged(harness.service.transcript("ann", id_of(&first)));
        assert_damaged(harness.run("ann", &job, Some("k")));
        assert_eq!(harness.job("ann", id_of(&other)), other);
    }
}

#[test]
fn an_answer_without_a_checksum_is_believed_only_as_far_as_its_receipt_vouches_for_it() {
    let harness = Harness::new();
    let answers =
        [decode(json!({})), softmax()].map(|job| harness.ended("ann", &harness.enqueue("ann", &job, None).unwrap()));
    let harness = harness.restart("UPDATE jobs SET ending_checksum = NULL");
    for answer in &answers {
        assert_eq!(harness.job("ann", id_of(answer)), *answer);
    }
    let harness = harness.restart("UPDATE jobs SET answer = json_set(answer, '$.timing.run_us', 0)");
    for answer in &answers {
        assert_damaged(harness.service.job("ann", id_of(answer)));
    }
}

#[test]
fn damage_to_a_callers_name_gives_its_answer_to_nobody_else() {
    let harness = Harness::new();
    let job = parsed(harness.run("ann", &decode(json!({})), None));
    assert_damaged(harness.restart("UPDATE jobs SET caller = 'ano'").service.job("ano", id_of(&job)));
}

#[test]
fn an_answer_is_not_returned_without_its_receipt() {
    let harness = Harness::new();
    let job = parsed(harness.run("ann", &softmax(), Some("k")));
    let log = rusqlite::Connection::open(harness.folder.path().join("log.db")).unwrap();
    log.execute("UPDATE entries SET id = 'lost' WHERE id = ?1", [id_of(&job)]).unwrap();
    assert_damaged(harness.service.job("ann", id_of(&job)));
}

#[test]
fn a_queued_job_with_a_damaged_request_or_queue_entry_fails_alone_and_signs_nothing() {
    let harness = Harness::with_limits(|limits| limits.running_jobs = 1);
    let job = decode(json!({"temperature": 1}));
    let [request, entry, row, sound] = harness.stop_with_unfinished(&job);
    flip_a_bit(&harness.folder.path().join(format!("queue/{request}.json")), b"Hello");
    let harness = harness.restart(&format!(
        "UPDATE jobs SET queue_order = json_set(queue_order, '$.seed', 5) WHERE id = '{entry}';
         UPDATE jobs SET status = 'queuee' WHERE id = '{row}'"
    ));
    let harness = harness.loaded();
    assert_eq!(harness.ended("ann", &sound)["status"], "succeeded");
    for id in [&request, &entry] {
        let error = harness.ended("ann", id)["error"].take();
        assert!(error["code"] == "internal" && error["detail"].as_str().unwrap().contains("damaged"), "{error}");
    }
    assert!(harness.service.job("ann", &row).is_err());
    assert!([request, entry, row].iter().all(|id| !harness.has_receipt(id)));
}

#[test]
fn a_result_replaces_its_damaged_copy_and_a_damaged_shape_is_not_believed() {
    let harness = Harness::new();
    let tensors = harness.folder.path().join("tensors");
    let job = with(softmax(), json!({"output": "ref"}));
    let result = parsed(harness.run("ann", &job, None))["output"].take();
    let file = files_in(&tensors).remove(0);
    let sound = fs::read(&file).unwrap();
    flip_a_bit(&file, &0.5f32.to_le_bytes());
    harness.run("ann", &job, None).unwrap();
    assert_eq!(harness.service.tensor("ann", result["ref"].as_str().unwrap()).unwrap().as_ref(), sound);

    flip_a_bit(&file, b"'shape': (2");
    let harness = harness.restart("");
    let operand = json!({"ref": result["ref"]});
    assert_eq!(harness.run("ann", &gemm(&operand, &operand), None).unwrap_err().code, ErrorCode::NotFound);
}

#[test]
fn a_flipped_bit_in_any_copy_of_a_key_never_makes_a_second_job() {
    let name = key_for("k", &softmax()).name();
    for copy in 0..3 {
        let harness = Harness::new();
        let first = parsed(harness.run("ann", &softmax(), Some("k")));
        let folder = harness.stop();
        let path = folder.path().join("jobs.db");
        let mut file = fs::read(&path).unwrap();
        let starts: Vec<usize> = (0..file.len()).filter(|&start| file[start..].starts_with(&name)).collect();
        assert_eq!(starts.len(), 3, "the row and its two indexes");
        file[starts[copy] + 9] ^= 1;
        fs::write(&path, file).unwrap();

        let harness = Harness::open(folder, Limits::default());
        match harness.run("ann", &softmax(), Some("k")) {
            Ok(repeat) => assert_eq!(parsed(Ok(repeat)), first),
            refused => assert_damaged(refused),
        }
    }
}
