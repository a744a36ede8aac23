use std::fs;
use std::sync::Arc;

use joulemux_engine::Engine;
use joulemux_jobs::{JobApi, JobCounts, JobService, Limits};
use joulemux_protocol::{ErrorCode, JobStatus};
use serde_json::{Value, json};

use crate::harness::{Harness, UNLOG, config, files_in};
use crate::requests::{decode, gemm, id_of, parsed, softmax};

#[test]
fn a_full_queue_refuses_only_its_caller_and_a_cancelled_job_never_runs() {
    let harness = Harness::with_limits(|limits| {
        limits.queued_jobs = 2;
        limits.running_jobs = 1;
    });
    let (ids, others) = harness.while_paused(|| {
        let ids = [(); 3].map(|()| harness.enqueue("ann", &softmax(), None).unwrap());
        assert_eq!(ids.each_ref().map(|id| harness.job("ann", id)["status"].take()), ["running", "queued", "queued"]);
        assert_eq!(harness.enqueue("ann", &softmax(), None).unwrap_err().code, ErrorCode::Overloaded);
        let others = harness.enqueue("bob", &softmax(), None).unwrap();
        assert_eq!(harness.job("bob", &others)["status"], "running", "each caller has its own lanes");
        assert_eq!(harness.service.counts(), JobCounts { queued: 2, running: 2 });

        assert_eq!(harness.service.cancel("bob", &ids[1]).unwrap_err().code, ErrorCode::NotFound);
        harness.service.cancel("ann", &ids[1]).unwrap();
        assert_eq!(harness.ended("ann", &ids[1])["status"], "cancelled");
        let generation = harness.enqueue("ann", &decode(json!({})), None).unwrap();
        assert_eq!(harness.job("ann", &generation)["status"], "running", "and one for each operation");
        (ids, others)
    });
    for (caller, id) in [("ann", &ids[0]), ("ann", &ids[2]), ("bob", &others)] {
        assert_eq!(harness.ended(caller, id)["output"]["data"], json!([0.5, 0.5]));
    }
    assert!(!harness.has_receipt(&ids[1]));
    assert_eq!(parsed(harness.service.cancel("ann", &ids[0])), harness.job("ann", &ids[0]), "it is too late to cancel");
}

#[test]
fn a_bad_job_is_refused_at_once_and_leaves_nothing() {
    let harness = Harness::new();
    for (job, code) in [
        (decode(json!({"model": "other"})), ErrorCode::NotFound),
        (decode(json!({"max_tokens": 5000})), ErrorCode::ContextLengthExceeded),
        (decode(json!({"exclude": "reference"})), ErrorCode::FabricUnavailable),
        (json!({"op": "softmax", "x": {"dtype": "float32", "shape": [1], "data": ["NaN"]}}), ErrorCode::NonFinite),
    ] {
        assert_eq!(harness.enqueue("ann", &job, Some("key")).unwrap_err().code, code);
    }
    assert_eq!(json!(harness.service.jobs("ann", None, None, 9).unwrap()), json!({"jobs": [], "next_cursor": null}));
    assert_eq!(files_in(&harness.folder.path().join("queue")).len(), 0);
}

#[test]
fn a_job_that_fails_as_it_runs_keeps_its_error() {
    let harness = Harness::new();
    let huge = json!({"dtype": "float32", "shape": [1, 1], "data": [1e30]});
    let id = harness.enqueue("ann", &gemm(&huge, &huge), None).unwrap();
    let job = harness.ended("ann", &id);
    assert_eq!(job["status"], "failed");
    assert_eq!(job["error"]["code"], "non_finite");
    assert_eq!(harness.restart("").job("ann", &id), job);
}

#[test]
fn a_stop_leaves_running_and_queued_jobs_without_receipts_for_the_next_start() {
    let harness = Harness::with_limits(|limits| limits.running_jobs = 1);
    let job = decode(json!({"max_tokens": 200, "ignore_eos": true}));
    let ids: [_; 3] = harness.stop_with_unfinished(&job);
    assert_eq!(harness.run("ann", &softmax(), None).unwrap_err().code, ErrorCode::Unavailable);

    let harness = harness.restart("");
    assert!(ids.iter().all(|id| !harness.has_receipt(id)));
    assert_eq!(harness.service.transcript("ann", &ids[0]).unwrap_err().code, ErrorCode::Conflict);
    harness.service.cancel("ann", &ids[0]).unwrap();
    assert_eq!(harness.ended("ann", &ids[0])["status"], "cancelled", "it was only waiting for its model");

    let harness = harness.restart("").loaded();
    assert_eq!(
        ids.each_ref().map(|id| harness.ended("ann", id)["status"].take()),
        ["cancelled", "succeeded", "succeeded"]
    );
    assert_eq!(harness.job("ann", &ids[1])["output"]["tokens"].as_array().unwrap().len(), 200);
}

#[test]
fn a_queued_job_waits_for_a_model_that_failed_to_load() {
    let harness = Harness::with_limits(|limits| limits.running_jobs = 1);
    let [id] = harness.stop_with_unfinished(&decode(json!({})));
    let folder = harness.stop();
    let mut config = crate::harness::config(folder.path());
    config.models = vec!["synthetic:tiny=synthetic:wrong".into(), "other=synthetic:tiny".into()];
    let harness = Harness::open_with(config, folder, Default::default()).loaded();
    assert_eq!(harness.run("ann", &decode(json!({})), None).unwrap_err().code, ErrorCode::NotFound);
    harness.run("ann", &decode(json!({"model": "other", "max_tokens": 200})), None).unwrap();

    harness.service.engine().reload_models(&["synthetic:tiny".into()], &|_| ());
    assert_eq!(harness.ended("ann", &id)["status"], "succeeded");
}

/// Runs a generation with a drawn seed, and puts its request back as if the job had not been removed from the queue.
fn run_and_respool(harness: &Harness, spooled_id: Option<&str>) -> Value {
    let job = decode(json!({"temperature": 1}));
    let first = harness.ended("ann", &harness.enqueue("ann", &job, None).unwrap());
    let name = format!("queue/{}.json", spooled_id.unwrap_or(id_of(&first)));
    fs::write(harness.folder.path().join(name), job.to_string()).unwrap();
    first
}

#[test]
fn after_a_crash_just_after_the_receipt_the_first_answer_stands() {
    let harness = Harness::new();
    let first = run_and_respool(&harness, None);
    let harness = harness.restart("UPDATE jobs SET ended_us = NULL");
    assert_eq!(harness.job("ann", id_of(&first)), first);
    assert_eq!(harness.service.counts().running, 0);
    assert_eq!(files_in(&harness.folder.path().join("queue")).len(), 0);
}

#[test]
fn after_a_crash_just_before_the_receipt_the_job_runs_again_with_its_id_and_seed() {
    let harness = Harness::new();
    let first = run_and_respool(&harness, Some("unlogged"));
    let harness = harness.restart(UNLOG);
    assert_eq!(harness.job("ann", "unlogged")["output"], Value::Null, "an answer without a receipt is never shown");
    let again = harness.loaded().ended("ann", "unlogged");
    assert_eq!(id_of(&again), "unlogged");
    assert_eq!(again["seed"], first["seed"]);
    assert_eq!(again["output"], first["output"]);
    assert_ne!(again["salt"], first["salt"]);
}

#[test]
fn a_job_that_was_running_at_ten_crashes_is_given_up() {
    let harness = Harness::new();
    run_and_respool(&harness, Some("unlogged"));
    let job = harness.restart(&format!("{UNLOG}, starts = 10")).job("ann", "unlogged");
    assert_eq!(job["status"], "failed");
    assert_eq!(job["error"]["code"], "internal");
    assert!(job["error"]["detail"].as_str().unwrap().contains("crashed 10 times"), "{job}");
}

/// Ann's jobs, read two to a page.
fn listed_ids(harness: &Harness, status: Option<JobStatus>) -> Vec<String> {
    let mut ids = Vec::new();
    let mut cursor = None;
    loop {
        let page = harness.service.jobs("ann", status, cursor.as_deref(), 2).unwrap();
        ids.extend(page.jobs.into_iter().map(|job| job.id));
        cursor = page.next_cursor;
        if cursor.is_none() {
            return ids;
        }
    }
}

#[test]
fn pages_hold_each_of_the_callers_jobs_once_the_newest_first() {
    let harness = Harness::with_limits(|limits| limits.running_jobs = 1);
    let mut ids = Vec::new();
    for (job, key) in [(softmax(), None), (decode(json!({})), None), (softmax(), Some("key"))] {
        ids.push(harness.run("ann", &job, key).unwrap().body.id);
    }
    harness.run("bob", &softmax(), None).unwrap();
    harness.while_paused(|| {
        ids.extend([(); 3].map(|()| harness.enqueue("ann", &softmax(), None).unwrap()));
        ids.reverse();
        harness.service.cancel("ann", &ids[1]).unwrap();
        harness.ended("ann", &ids[1]);
        assert_eq!(listed_ids(&harness, None), ids);
        assert_eq!(listed_ids(&harness, Some(JobStatus::Queued)), ids[..1]);
        assert_eq!(listed_ids(&harness, Some(JobStatus::Cancelled)), ids[1..2]);
        assert_eq!(listed_ids(&harness, Some(JobStatus::Running)), ids[2..3]);
        assert_eq!(listed_ids(&harness, Some(JobStatus::Succeeded)), ids[3..]);
    });
}

#[test]
fn a_newer_job_database_is_refused_and_left_alone() {
    let folder = Harness::new().stop();
    let path = folder.path().join("jobs.db");
    rusqlite::Connection::open(&path).unwrap().execute_batch("PRAGMA user_version = 4").unwrap();
    let before = fs::read(&path).unwrap();
    let engine = Arc::new(Engine::start(config(folder.path())).unwrap());
    let error = JobService::open_local(engine, Limits::default()).err().unwrap().to_string();
    assert!(error.contains("jobs.db") && error.contains("version 4") && error.contains("upgrade"), "{error}");
    assert_eq!(fs::read(&path).unwrap(), before);
}
