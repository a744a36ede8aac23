//! Replacing the receipt key.

use std::{fs, thread};

use joulemux_receipts::{Error, Log, PublicKeys, VerifyStep, verify};
use serde_json::Value;

use crate::{TestLog, files_in, statement};

fn assert_keys_are_settled(node: &TestLog) {
    assert_eq!(files_in(&node.path("data/keys")), ["log.key", "public.json", "receipt.key"]);
    assert_eq!(PublicKeys::load(&node.path("data")).unwrap(), *node.log.public_keys());
}

#[test]
fn both_keys_sign_a_rotation_and_every_receipt_verifies_with_the_last_export() {
    let mut node = TestLog::new();
    let mut bundles = vec![node.append(0)];
    for id in 1..3 {
        node.rotate();
        bundles.push(node.append(id));
    }
    assert_keys_are_settled(&node);
    let key_ids: Vec<_> = bundles.iter().map(|bundle| node.verified(bundle).key_id).collect();
    assert!(key_ids[0] != key_ids[1] && key_ids[2] == node.log.public_keys().key_id());

    let entries = node.audit(&node.export()).unwrap();
    assert!(entries.iter().map(|entry| &entry.key_id).eq([0, 0, 1, 1, 1, 2, 2].map(|key| &key_ids[key])));
    for entry in &entries[4..6] {
        let rotation: Value = serde_json::from_str(&entry.predicate).unwrap();
        let old = &rotation["old_key"];
        let new = &rotation["new_key"];
        assert_eq!([&old["first_index"], &old["last_index"], &new["first_index"]], [2, 4, 5]);
        assert_eq!([&old["id"], &new["id"]], [&key_ids[1], &key_ids[2]]);
    }
}

#[test]
fn a_retired_key_signs_nothing_that_verifies() {
    let mut node = TestLog::new();
    let thief = node.cloned();
    node.rotate();
    node.verified(&thief.append("within the old range"));
    let error = verify(thief.append("beyond it").as_bytes(), &node.trust).unwrap_err();
    assert!(error.step == VerifyStep::KeyRange && error.detail.contains("retired at entry 0"), "{error}");
    assert_eq!(verify(node.append(0).as_bytes(), &thief.trust).unwrap_err().step, VerifyStep::Key);
}

#[test]
fn two_writers_rotate_under_each_others_appends() {
    let mut node = TestLog::new();
    let second = Log::open(&node.path("data")).unwrap();
    thread::scope(|scope| {
        for (thread, log) in [&node.log, &second, &node.log, &second].into_iter().enumerate() {
            scope.spawn(move || {
                for job in 0..6 {
                    log.append(statement(format!("{thread}-{job}"))).unwrap();
                    if job == thread {
                        log.rotate().unwrap();
                    }
                }
            });
        }
    });
    node.rotate();
    assert_eq!(node.audit(&node.export()).unwrap().len(), 4 * 6 + 2 * 5);
}

#[test]
fn a_rotation_whose_commit_fails_changes_nothing() {
    let node = TestLog::new();
    let keys = node.log.public_keys();
    let trigger = "CREATE TRIGGER fault AFTER INSERT ON identity BEGIN SELECT RAISE(FAIL, 'disk full'); END";
    node.database().execute_batch(trigger).unwrap();
    assert!(matches!(node.log.rotate(), Err(Error::Storage { .. })));
    assert_eq!(PublicKeys::load(&node.path("data")).unwrap(), *keys);
    assert_eq!(node.verified(&node.append(0)).log_index, 0);

    let restarted = node.cloned();
    assert_eq!(restarted.log.public_keys(), keys);
    assert_keys_are_settled(&restarted);
}

#[test]
fn a_rotation_interrupted_after_its_commit_is_finished_by_the_next_start() {
    for not_yet_replaced in [&["receipt.key", "public.json"][..], &["receipt.key"]] {
        let mut node = TestLog::new();
        let before = node.cloned();
        node.rotate();
        let keys_dir = node.path("data/keys");
        fs::rename(keys_dir.join("receipt.key"), keys_dir.join("receipt.key.new")).unwrap();
        for name in not_yet_replaced {
            fs::copy(before.path("data/keys").join(name), keys_dir.join(name)).unwrap();
        }
        assert_eq!(PublicKeys::load(&node.path("data")).unwrap(), *node.log.public_keys());

        let restarted = node.cloned();
        assert_keys_are_settled(&restarted);
        assert_eq!(node.verified(&restarted.append(0)).log_index, 2);
    }
}
