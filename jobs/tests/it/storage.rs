use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use super::{Office, UNLOG, eventually, gemm, id_of, parsed, softmax};
use crate::{decode, files_in, with};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

fn name(operand: &Value) -> &str {
    operand["ref"].as_str().unwrap()
}

impl Office {
    fn tensor_files(&self) -> Vec<PathBuf> {
        files_in(&self.folder.path().join("tensors"))
    }

    fn age_tensors(&self, age: Duration) {
        for file in self.tensor_files().into_iter().map(|path| File::open(path).unwrap()) {
            file.set_modified(file.metadata().unwrap().modified().unwrap() - age).unwrap();
        }
    }

    fn tensors(&self, caller: &str) -> Value {
        json!(self.desk.engine().tensors(caller, None, 100).unwrap())
    }

    fn files_holding(&self, text: &str) -> Vec<PathBuf> {
        let holds = |path: &PathBuf| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).contains(text);
        files_in(self.folder.path()).into_iter().filter(holds).collect()
    }
}

#[test]
fn a_caller_learns_nothing_of_anothers_tensors() {
    let office = Office::new(|_| ());
    let (engine, weight) = (office.desk.engine(), office.upload("ann", [2, 2], 1).unwrap());
    let refusals = || {
        let job = office.run("bob", &gemm(&weight, &weight), None).map(drop);
        [job, engine.tensor("bob", name(&weight)).map(drop), engine.delete_tensor("bob", name(&weight))]
    };
    office.run("ann", &gemm(&weight, &weight), None).unwrap();
    let while_ann_has_it = refusals();
    assert!(while_ann_has_it.iter().all(|refusal| refusal.as_ref().unwrap_err().code == ErrorCode::NotFound));
    assert_eq!(office.tensors("bob")["tensors"], json!([]));

    office.upload("bob", [2, 2], 1).unwrap();
    assert_eq!(office.tensors("bob")["used_bytes"], office.tensors("ann")["used_bytes"]);
    engine.delete_tensor("bob", name(&weight)).unwrap();
    engine.tensor("ann", name(&weight)).unwrap();
    engine.delete_tensor("ann", name(&weight)).unwrap();
    assert_eq!(refusals(), while_ann_has_it);
    assert_eq!(office.run("ann", &gemm(&weight, &weight), None).unwrap_err().code, "not_found");
}

#[test]
fn the_quota_is_met_before_a_job_runs_and_never_after() {
    // Two operands, at 64 KiB each, and one result.
    let office = Office::new(|limits| limits.stored_bytes = (128 + 256) << 10);
    let [a, b] = [[256, 1], [1, 256]].map(|shape| office.upload("ann", shape, 1).unwrap());
    let id = office.while_stalled(|| {
        let id = office.enqueue("ann", &gemm(&a, &b), None).unwrap();
        assert_eq!(office.upload("ann", [1, 1], 1).unwrap_err().code, "too_large", "the result's room is kept");
        assert_eq!(office.enqueue("ann", &gemm(&a, &b), None).unwrap_err().code, "too_large");
        assert_eq!(office.desk.engine().delete_tensor("ann", name(&a)).unwrap_err().code, "conflict");
        office.upload("ann", [256, 1], 1).unwrap();
        office.upload("bob", [1, 1], 1).unwrap();
        id
    });
    let result = office.ended("ann", &id)["output"].take();

    let office = office.restart("");
    assert!(office.run("ann", &gemm(&a, &b), None).unwrap_err().detail.contains("DELETE /v1/tensors"));
    office.run("ann", &with(gemm(&a, &b), json!({"output": "base64"})), None).unwrap();
    office.desk.engine().delete_tensor("ann", name(&result)).unwrap();
    assert_eq!(parsed(office.run("ann", &gemm(&a, &b), None))["output"], result);
}

#[test]
fn a_tensor_expires_unless_it_is_used() {
    let office = Office::new(|_| ());
    let [used, _] = [1, 2].map(|value| office.upload("ann", [2, 2], value).unwrap());
    office.age_tensors(DAY * 2 / 3);
    let office = office.restart("");
    office.run("ann", &gemm(&used, &used), None).unwrap();
    office.age_tensors(DAY * 2 / 3);
    fs::write(office.tensor_files()[0].with_file_name(".tmp-half-written"), "x").unwrap();

    let office = office.restart("");
    assert_eq!((office.tensor_files().len(), &office.tensors("ann")["tensors"][0]["ref"]), (1, &used["ref"]));
}

#[test]
fn an_unfinished_jobs_operands_do_not_expire_under_it_even_across_a_restart() {
    let office = Office::new(|_| ());
    let [needed, _] = [1, 2].map(|value| office.upload("ann", [2, 2], value).unwrap());
    let job = gemm(&needed, &needed);
    office.ended("ann", &office.enqueue("ann", &job, None).unwrap());
    fs::write(office.folder.path().join("queue/unlogged.json"), job.to_string()).unwrap();
    office.age_tensors(DAY * 2);

    let office = office.restart(UNLOG);
    assert_eq!(office.tensor_files().len(), 1);
    assert_eq!(office.ended("ann", "unlogged")["output"]["data"], json!([2, 2, 2, 2]));
    assert!(fs::metadata(&office.tensor_files()[0]).unwrap().modified().unwrap() > SystemTime::now() - DAY);
}

#[test]
fn a_stored_weight_is_read_once() {
    let office = Office::new(|_| ());
    let weight = office.upload("ann", [2, 2], 3).unwrap();
    let first = parsed(office.run("ann", &gemm(&weight, &weight), None));
    fs::write(&office.tensor_files()[0], "reading this would fail").unwrap();
    assert_eq!(parsed(office.run("ann", &gemm(&weight, &weight), None))["output"], first["output"]);
}

#[test]
fn results_in_flight_are_bounded_and_a_queued_job_waits_for_room() {
    let office = Office::new(|limits| limits.in_flight_bytes = 1 << 20);
    let [a, b] = [[300, 1], [1, 300]].map(|shape| office.upload("ann", shape, 1).unwrap());
    let job = with(gemm(&a, &b), json!({"output": "base64"}));
    let being_sent = office.run("ann", &job, None).unwrap();
    assert_eq!(office.run("bob", &softmax(), None).map(drop), Ok(()));
    assert_eq!(office.run("ann", &job, None).unwrap_err().code, "overloaded");

    let [a, b] = [[400, 1], [1, 400]].map(|shape| office.upload("ann", shape, 1).unwrap());
    let id = office.enqueue("ann", &gemm(&a, &b), None).unwrap();
    office.run("bob", &decode(json!({})), None).unwrap();
    assert!(!office.has_receipt(&id));
    drop(being_sent);
    assert_eq!(office.ended("ann", &id)["status"], "succeeded");
}

#[test]
fn synchronous_jobs_can_be_fetched_by_their_caller_after_a_restart() {
    let office = Office::new(|_| ());
    let [generation, tensor] = [decode(json!({})), softmax()].map(|job| parsed(office.run("ann", &job, None)));
    let office = office.restart("");
    assert_eq!(office.job("ann", id_of(&generation)), generation);
    assert_eq!(office.desk.transcript("ann", id_of(&generation)).unwrap(), generation["transcript"]);
    let polled = office.job("ann", id_of(&tensor));
    for field in ["id", "status", "fabric", "route", "energy", "timing", "receipt"] {
        assert_eq!(polled[field], tensor[field], "{field}");
    }
    assert_eq!(polled["output"]["digest"], tensor["output"]["digest"]);

    assert_eq!(office.desk.transcript("ann", id_of(&tensor)).unwrap_err().code, "not_found");
    for id in [id_of(&generation), id_of(&tensor)] {
        assert_eq!(office.desk.job("bob", id).unwrap_err().code, "not_found");
        assert_eq!(office.desk.transcript("bob", id).unwrap_err().code, "not_found");
    }
}

#[test]
fn prompts_are_private_and_no_byte_of_them_outlives_its_job() {
    let office = Office::new(|_| ());
    let assert_private = |office: &Office, secret: &str| {
        let files = office.files_holding(secret);
        assert!(
            !files.is_empty() && files.iter().all(|path| path.metadata().unwrap().permissions().mode() & 0o77 == 0)
        );
    };
    // A stop string appears as it is, in the request and in the transcript.
    let job = |secret: &str| decode(json!({"stop": secret, "max_tokens": 1}));
    let queued = office.while_stalled(|| {
        let id = office.enqueue("ann", &job("old secret"), Some("k")).unwrap();
        assert_private(&office, "old secret");
        id
    });
    office.ended("ann", &queued);
    for secret in ["old secret", "new secret"].into_iter().cycle().take(40) {
        office.run(&secret[..3], &job(secret), None).unwrap();
    }
    assert_private(&office, "old secret");

    let office = office.restart("UPDATE jobs SET ended_us = 0 WHERE caller = 'ann' OR caller = 'old'");
    assert_eq!(office.files_holding("old secret"), [] as [PathBuf; 0]);
    assert_private(&office, "new secret");
    assert_eq!(office.desk.transcript("ann", &queued).unwrap_err().code, "not_found");
    assert!(office.has_receipt(&queued) && !office.run("ann", &softmax(), Some("k")).unwrap().is_repeat());
}

#[test]
fn with_store_false_only_the_receipt_is_kept() {
    let office = Office::new(|_| ());
    let job = decode(json!({"stop": "a secret", "store": false}));
    for key in [None, Some("k")] {
        let answer = parsed(office.run("ann", &job, key));
        assert!(answer["transcript"].as_str().unwrap().contains("a secret") && answer["receipt"].is_object());
        let polled = office.job("ann", id_of(&answer));
        assert_eq!((&polled["receipt"], &polled["output"]["text"]), (&answer["receipt"], &Value::Null));
        assert!(office.desk.transcript("ann", id_of(&answer)).unwrap_err().detail.contains("store: false"));
    }
    assert_eq!(office.enqueue("ann", &job, None).unwrap_err().code, "invalid");
    assert_eq!(office.files_holding("a secret"), [] as [PathBuf; 0]);

    let office = office.restart("").loaded();
    assert_eq!(office.run("ann", &job, Some("k")).unwrap_err().code, "conflict");
    assert_eq!(json!(office.desk.jobs("ann", None, None, 9).unwrap())["jobs"].as_array().unwrap().len(), 2);
}

#[test]
fn a_backup_that_is_reading_delays_the_wipe_but_not_the_jobs() {
    let office = Office::new(|limits| limits.job_lifetime_s = 1);
    let reader = rusqlite::Connection::open(office.folder.path().join("jobs.db")).unwrap();
    reader.execute_batch("BEGIN; SELECT 1 FROM jobs").unwrap();
    let job = parsed(office.run("ann", &decode(json!({"stop": "a secret"})), None));
    eventually(|| office.desk.job("ann", id_of(&job)).is_err());
    office.run("ann", &softmax(), Some("k")).unwrap();
    assert!(!office.files_holding("a secret").is_empty());
    reader.execute_batch("COMMIT").unwrap();
    eventually(|| office.files_holding("a secret").is_empty());
}

#[test]
fn a_running_desk_deletes_what_expires() {
    let office = Office::new(|limits| (limits.job_lifetime_s, limits.tensor_lifetime_s) = (1, 1));
    office.upload("ann", [2, 2], 1).unwrap();
    let job = parsed(office.run("ann", &decode(json!({"stop": "a secret"})), None));
    eventually(|| office.tensor_files().is_empty() && office.files_holding("a secret").is_empty());
    assert_eq!(office.desk.job("ann", id_of(&job)).unwrap_err().code, "not_found");
}
