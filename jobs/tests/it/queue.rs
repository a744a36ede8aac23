use std::fs;
use std::sync::Arc;

use joulemux_engine::{Desk, Engine, JobStatus};
use serde_json::{Value, json};

use super::{Office, UNLOG, id_of, parsed, softmax};
use crate::{config, decode, files_in};

#[test]
fn a_full_queue_refuses_only_its_caller_and_a_cancelled_job_never_runs() {
    let office = Office::new(|limits| (limits.queued_jobs, limits.running_jobs) = (2, 1));
    let (ids, others) = office.while_stalled(|| {
        let ids = [(); 3].map(|()| office.enqueue("ann", &softmax(), None).unwrap());
        assert_eq!(ids.each_ref().map(|id| office.job("ann", id)["status"].take()), ["running", "queued", "queued"]);
        assert_eq!(office.enqueue("ann", &softmax(), None).unwrap_err().code, "overloaded");
        let others = office.enqueue("bob", &softmax(), None).unwrap();
        assert_eq!(office.job("bob", &others)["status"], "running", "each caller has its own lanes");
        assert_eq!((office.desk.load().queued, office.desk.load().running), (2, 2));

        assert_eq!(office.desk.cancel("bob", &ids[1]).unwrap_err().code, "not_found");
        office.desk.cancel("ann", &ids[1]).unwrap();
        assert_eq!(office.ended("ann", &ids[1])["status"], "cancelled");
        let generation = office.enqueue("ann", &decode(json!({})), None).unwrap();
        assert_eq!(office.job("ann", &generation)["status"], "running", "and one for each operation");
        (ids, others)
    });
    for (caller, id) in [("ann", &ids[0]), ("ann", &ids[2]), ("bob", &others)] {
        assert_eq!(office.ended(caller, id)["output"]["data"], json!([0.5, 0.5]));
    }
    assert!(!office.has_receipt(&ids[1]));
    assert_eq!(parsed(office.desk.cancel("ann", &ids[0])), office.job("ann", &ids[0]), "it is too late to cancel");
}

#[test]
fn a_bad_job_is_refused_at_once_and_leaves_nothing() {
    let office = Office::new(|_| ());
    for (job, code) in [
        (decode(json!({"model": "other"})), "not_found"),
        (decode(json!({"max_tokens": 5000})), "context_length_exceeded"),
        (decode(json!({"exclude": "reference"})), "fabric_unavailable"),
        (json!({"op": "softmax", "x": {"dtype": "float32", "shape": [1], "data": ["NaN"]}}), "non_finite"),
    ] {
        assert_eq!(office.enqueue("ann", &job, Some("key")).unwrap_err().code, code);
    }
    assert_eq!(json!(office.desk.jobs("ann", None, None, 9).unwrap()), json!({"jobs": [], "next_cursor": null}));
    assert_eq!(files_in(&office.folder.path().join("queue")).len(), 0);
}

#[test]
fn a_job_that_fails_as_it_runs_keeps_its_error() {
    let office = Office::new(|_| ());
    let huge = json!({"dtype": "float32", "shape": [1, 1], "data": [1e30]});
    let id = office.enqueue("ann", &super::gemm(&huge, &huge), None).unwrap();
    let job = office.ended("ann", &id);
    assert_eq!((&job["status"], &job["error"]["code"]), (&json!("failed"), &json!("non_finite")));
    assert_eq!(office.restart("").job("ann", &id), job);
}

#[test]
fn a_stop_leaves_running_and_queued_jobs_without_receipts_for_the_next_start() {
    let office = Office::new(|limits| limits.running_jobs = 1);
    let job = decode(json!({"max_tokens": 200, "ignore_eos": true}));
    let ids: [_; 3] = office.stop_with_unfinished(&job);
    assert_eq!(office.run("ann", &softmax(), None).unwrap_err().code, "unavailable");

    let office = office.restart("");
    assert!(ids.iter().all(|id| !office.has_receipt(id)));
    assert_eq!(office.desk.transcript("ann", &ids[0]).unwrap_err().code, "conflict");
    office.desk.cancel("ann", &ids[0]).unwrap();
    assert_eq!(office.ended("ann", &ids[0])["status"], "cancelled", "it was only waiting for its model");

    let office = office.restart("").loaded();
    assert_eq!(
        ids.each_ref().map(|id| office.ended("ann", id)["status"].take()),
        ["cancelled", "succeeded", "succeeded"]
    );
    assert_eq!(office.job("ann", &ids[1])["output"]["tokens"].as_array().unwrap().len(), 200);
}

/// Runs a generation with a drawn seed, and puts its request back as if the job had not been tidied away.
fn run_and_respool(office: &Office, spooled_id: Option<&str>) -> Value {
    let job = decode(json!({"temperature": 1}));
    let first = office.ended("ann", &office.enqueue("ann", &job, None).unwrap());
    let name = format!("queue/{}.json", spooled_id.unwrap_or(id_of(&first)));
    fs::write(office.folder.path().join(name), job.to_string()).unwrap();
    first
}

#[test]
fn after_a_crash_just_after_the_receipt_the_first_answer_stands() {
    let office = Office::new(|_| ());
    let first = run_and_respool(&office, None);
    let office = office.restart("UPDATE jobs SET ended_us = NULL");
    assert_eq!(office.job("ann", id_of(&first)), first);
    assert_eq!((office.desk.load().running, files_in(&office.folder.path().join("queue")).len()), (0, 0));
}

#[test]
fn after_a_crash_just_before_the_receipt_the_job_runs_again_with_its_id_and_seed() {
    let office = Office::new(|_| ());
    let first = run_and_respool(&office, Some("unlogged"));
    let office = office.restart(UNLOG);
    assert_eq!(office.job("ann", "unlogged")["output"], Value::Null, "an answer without a receipt is never shown");
    let again = office.loaded().ended("ann", "unlogged");
    assert_eq!((id_of(&again), &again["seed"], &again["output"]), ("unlogged", &first["seed"], &first["output"]));
    assert_ne!(again["salt"], first["salt"]);
}

#[test]
fn a_job_that_was_running_at_ten_crashes_is_given_up() {
    let office = Office::new(|_| ());
    run_and_respool(&office, Some("unlogged"));
    let job = office.restart(&format!("{UNLOG}, starts = 10")).job("ann", "unlogged");
    assert_eq!((&job["status"], &job["error"]["code"]), (&json!("failed"), &json!("internal")));
    assert!(job["error"]["detail"].as_str().unwrap().contains("crashed 10 times"), "{job}");
}

#[test]
fn pages_hold_each_of_the_callers_jobs_once_the_newest_first() {
    let office = Office::new(|limits| limits.running_jobs = 1);
    let run = |job: Value, key| id_of(&parsed(office.run("ann", &job, key))).to_owned();
    let mut ids = vec![run(softmax(), None), run(decode(json!({})), None), run(softmax(), Some("key"))];
    office.run("bob", &softmax(), None).unwrap();
    let list = |status| {
        let (mut listed, mut cursor) = (Vec::new(), None::<String>);
        loop {
            let page = json!(office.desk.jobs("ann", status, cursor.as_deref(), 2).unwrap());
            listed.extend(page["jobs"].as_array().unwrap().iter().map(|job| id_of(job).to_owned()));
            let Some(next) = page["next_cursor"].as_str() else { return listed };
            cursor = Some(next.into());
        }
    };
    office.while_stalled(|| {
        ids.extend([(); 3].map(|()| office.enqueue("ann", &softmax(), None).unwrap()));
        ids.reverse();
        office.desk.cancel("ann", &ids[1]).unwrap();
        office.ended("ann", &ids[1]);
        assert_eq!(list(None), ids);
        assert_eq!(list(Some(JobStatus::Queued)), ids[..1]);
        assert_eq!(list(Some(JobStatus::Cancelled)), ids[1..2]);
        assert_eq!(list(Some(JobStatus::Running)), ids[2..3]);
        assert_eq!(list(Some(JobStatus::Succeeded)), ids[3..]);
    });
}

#[test]
fn a_newer_job_database_is_refused_and_left_alone() {
    let Office { desk, folder, .. } = Office::new(|_| ());
    drop(desk);
    let path = folder.path().join("jobs.db");
    rusqlite::Connection::open(&path).unwrap().execute_batch("PRAGMA user_version = 4").unwrap();
    let before = fs::read(&path).unwrap();
    let error = Desk::open(Arc::new(Engine::start(config(folder.path())).unwrap())).err().unwrap().to_string();
    assert!(error.contains("jobs.db") && error.contains("version 4") && error.contains("upgrade"), "{error}");
    assert_eq!(fs::read(&path).unwrap(), before);
}
