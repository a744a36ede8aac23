//! Whatever is read back from the disk is checked first.

use std::fs;
use std::path::Path;

use joulemux_engine::JobError;
use serde_json::json;

use super::{Office, gemm, id_of, parsed, softmax};
use crate::{decode, files_in, with};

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
        let office = Office::new(|_| ());
        let [first, other] = ["k", "other"].map(|key| parsed(office.run("ann", &job, Some(key))));
        let office = office.restart(&format!("UPDATE jobs SET {change} WHERE id = '{}'", id_of(&first)));
        assert_damaged(office.desk.job("ann", id_of(&first)));
        assert_damaged(office.desk.transcript("ann", id_of(&first)));
        assert_damaged(office.run("ann", &job, Some("k")));
        assert_eq!(office.job("ann", id_of(&other)), other);
    }
}

#[test]
fn damage_to_a_callers_name_gives_its_answer_to_nobody_else() {
    let office = Office::new(|_| ());
    let job = parsed(office.run("ann", &decode(json!({})), None));
    assert_damaged(office.restart("UPDATE jobs SET caller = 'ano'").desk.job("ano", id_of(&job)));
}

#[test]
fn an_answer_is_not_returned_without_its_receipt() {
    let office = Office::new(|_| ());
    let job = parsed(office.run("ann", &softmax(), Some("k")));
    let log = rusqlite::Connection::open(office.folder.path().join("log.db")).unwrap();
    log.execute("UPDATE entries SET id = 'lost' WHERE id = ?1", [id_of(&job)]).unwrap();
    assert_damaged(office.desk.job("ann", id_of(&job)));
}

#[test]
fn a_queued_job_with_a_damaged_request_or_order_fails_alone_and_signs_nothing() {
    let office = Office::new(|limits| limits.running_jobs = 1);
    let job = decode(json!({"temperature": 1}));
    let [request, order, row, sound] = office.stop_with_unfinished(&job);
    flip_a_bit(&office.folder.path().join(format!("queue/{request}.json")), b"Hello");
    let office = office.restart(&format!(
        "UPDATE jobs SET queue_order = json_set(queue_order, '$.seed', 5) WHERE id = '{order}';
         UPDATE jobs SET status = 'queuee' WHERE id = '{row}'"
    ));
    let office = office.loaded();
    assert_eq!(office.ended("ann", &sound)["status"], "succeeded");
    for id in [&request, &order] {
        let error = office.ended("ann", id)["error"].take();
        assert!(error["code"] == "internal" && error["detail"].as_str().unwrap().contains("damaged"), "{error}");
    }
    assert!(office.desk.job("ann", &row).is_err());
    assert!([request, order, row].iter().all(|id| !office.has_receipt(id)));
}

#[test]
fn a_result_replaces_its_damaged_copy_and_a_damaged_shape_is_not_believed() {
    let office = Office::new(|_| ());
    let tensors = office.folder.path().join("tensors");
    let job = with(softmax(), json!({"output": "ref"}));
    let result = parsed(office.run("ann", &job, None))["output"].take();
    let file = files_in(&tensors).remove(0);
    let sound = fs::read(&file).unwrap();
    flip_a_bit(&file, &0.5f32.to_le_bytes());
    office.run("ann", &job, None).unwrap();
    assert_eq!(office.desk.engine().tensor("ann", result["ref"].as_str().unwrap()).unwrap().as_ref(), sound);

    flip_a_bit(&file, b"'shape': (2");
    let (office, operand) = (office.restart(""), json!({"ref": result["ref"]}));
    assert_eq!(office.run("ann", &gemm(&operand, &operand), None).unwrap_err().code, "not_found");
}
