//! What the service asks of its executor, and what it makes of the replies.

use std::sync::{Arc, mpsc};

use joulemux_jobs::JobApi;
use joulemux_protocol::{ErrorCode, JobState};
use serde_json::json;

use crate::harness::{Harness, eventually, files_in};
use crate::requests::{decode, gemm, id_of, key_for, new_job, parsed, softmax, with};

#[test]
fn a_prompt_is_tokenized_once_even_if_it_is_checked_first() {
    let harness = Harness::new();
    let body = decode(json!({"fit_context": true}));
    harness.run("ann", &body, Some("k")).unwrap();
    assert_eq!(harness.executor.script().preparations, 1);

    let checked = harness.service.check(new_job("ann", &body), Some(key_for("other", &body))).unwrap();
    assert_eq!(harness.service.jobs("ann", None, None, 9).unwrap().jobs.len(), 1, "a check leaves nothing");
    assert!(!harness.service.run_checked(checked).unwrap().is_repeat);
    assert_eq!(harness.executor.script().preparations, 2);

    let queued = harness.enqueue("ann", &body, None).unwrap();
    assert_eq!(harness.ended("ann", &queued)["status"], "succeeded");
    assert_eq!(harness.executor.script().preparations, 3);
}

#[test]
fn a_durable_jobs_answer_and_result_are_stored_before_its_receipt() {
    let harness = Harness::new();
    let folder = harness.folder.path().to_owned();
    let (sender, stored) = mpsc::channel();
    harness.executor.script().before_signing = Some(Box::new(move || {
        let database = rusqlite::Connection::open(folder.join("jobs.db")).unwrap();
        let query = "SELECT id FROM jobs WHERE answer IS NOT NULL AND ended_us IS NULL";
        let draft_id: Option<String> = database.query_row(query, [], |row| row.get(0)).ok();
        sender.send((draft_id, files_in(&folder.join("tensors")).len())).unwrap();
    }));

    let body = with(softmax(), json!({"output": "ref"}));
    let keyed = harness.run("ann", &body, Some("k")).unwrap().body.id;
    assert_eq!(stored.recv().unwrap(), (Some(keyed), 1));
    let queued = harness.enqueue("bob", &body, None).unwrap();
    assert_eq!(stored.recv().unwrap(), (Some(queued), 2));
}

#[test]
fn an_answer_from_elsewhere_is_stored_with_its_receipt() {
    let harness = Harness::new();
    let other = Harness::new();
    harness.executor.script().elsewhere = Some(Arc::clone(other.service.engine()));
    let body = decode(json!({}));
    let answers = [None, Some("k")].map(|key| parsed(harness.run("ann", &body, key)));

    let harness = harness.restart("");
    for answer in &answers {
        assert!(other.has_receipt(id_of(answer)) && !harness.has_receipt(id_of(answer)));
        assert_eq!(harness.job("ann", id_of(answer)), *answer);
    }
    assert_eq!(parsed(harness.run("ann", &body, Some("k"))), answers[1]);
}

#[test]
fn a_job_that_is_handed_over_is_forgotten() {
    let harness = Harness::new();
    harness.executor.script().hands_jobs_over = true;
    let id = harness.enqueue("ann", &softmax(), None).unwrap();
    eventually(|| harness.service.has_ended("ann", &id).is_none());
    assert_eq!(harness.service.job("ann", &id).unwrap_err().code, ErrorCode::NotFound);
    assert_eq!(files_in(&harness.folder.path().join("queue")).len(), 0);
}

#[test]
fn every_state_of_a_job_is_read_back_as_it_was_written() {
    let harness = Harness::new();
    let huge = json!({"dtype": "float32", "shape": [1, 1], "data": [1e30]});
    let answered = harness.run("ann", &softmax(), Some("k")).unwrap().body.id;
    let receipt_only = harness.run("ann", &softmax(), None).unwrap().body.id;
    let failed = harness.enqueue("ann", &gemm(&huge, &huge), None).unwrap();
    harness.ended("ann", &failed);
    let _pause = harness.executor.pause();
    let running = harness.enqueue("ann", &softmax(), None).unwrap();

    let states = [answered, receipt_only, failed, running].map(|id| {
        let json = serde_json::to_string(&harness.service.job("ann", &id).unwrap().body).unwrap();
        let state: JobState = serde_json::from_str(&json).unwrap();
        assert_eq!(serde_json::to_string(&state).unwrap(), json);
        state
    });
    assert!(matches!(
        states,
        [JobState::Response(_), JobState::ReceiptOnly(_), JobState::Failed(_), JobState::Summary(_)]
    ));
}
