//! Appending, reopening, and faults of the database.

use std::{fs, thread};

use joulemux_receipts::{Error, Log, LogStatement};
use serde_json::{Value, json};

use crate::edits::{ENTRY, PROOF, decode};
use crate::{TestLog, naive_root, statement};

/// Asserts that `bundles` are all of one log, with no gap or fork, and can be fetched again.
fn assert_one_history(node: &TestLog, bundles: &[String]) {
    let mut entries: Vec<_> = bundles.iter().map(|bundle| (node.verified(bundle), bundle)).collect();
    entries.sort_by_key(|(verified, _)| verified.log_index);
    let field = |bundle: &str, parent, name: &str| {
        decode(&serde_json::from_str::<Value>(bundle).unwrap().pointer(parent).unwrap()[name])
    };
    let leaves: Vec<_> = entries.iter().map(|(_, bundle)| field(bundle, ENTRY, "canonicalizedBody")).collect();
    for (index, (verified, bundle)) in (0..).zip(entries) {
        assert_eq!(verified.log_index, index);
        let tree = &leaves[..verified.tree_size as usize];
        assert_eq!(field(bundle, PROOF, "rootHash"), naive_root(tree));
        let id = verified.predicate["id"].as_str().unwrap();
        assert_eq!(node.log.bundle(id).unwrap().unwrap().to_string(), *bundle);
    }
}

fn append_concurrently<'a>(logs: &[&'a Log], per_thread: usize) -> Vec<String> {
    thread::scope(|scope| {
        let spawn = |(thread, &log): (usize, &&'a Log)| {
            let append = move |job| log.append(statement(format!("{thread}-{job}"))).unwrap().to_string();
            scope.spawn(move || (0..per_thread).map(append).collect::<Vec<_>>())
        };
        let threads: Vec<_> = logs.iter().enumerate().map(spawn).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn a_reopened_log_carries_on() {
    let mut node = TestLog::new();
    let mut bundles = Vec::new();
    for round in 0..6 {
        bundles.extend((0..round).map(|job| node.append(format!("{round}-{job}"))));
        drop(node.log);
        node.log = Log::open(&node.root.path().join("data")).unwrap();
    }
    assert_one_history(&node, &bundles);
    assert_eq!(node.log.bundle("unknown").unwrap(), None);
}

#[test]
fn concurrent_appends_make_one_history() {
    let node = TestLog::new();
    assert_one_history(&node, &append_concurrently(&[&node.log; 16], 4));
}

#[test]
fn two_writers_cannot_fork_the_log() {
    let node = TestLog::new();
    let second = Log::open(&node.path("data")).unwrap();
    let mut bundles = append_concurrently(&[&node.log, &second, &node.log, &second], 6);
    let in_turn = [&node.log, &second, &node.log].into_iter().zip(0..);
    bundles.extend(in_turn.map(|(log, id)| log.append(statement(id)).unwrap().to_string()));
    assert_one_history(&node, &bundles);
}

#[test]
fn an_id_is_logged_once() {
    let node = TestLog::new();
    let first = node.append("job");
    let error = node.log.append(statement("job")).unwrap_err();
    assert!(matches!(&error, Error::DuplicateId { id } if id == "job"), "{error}");
    assert_one_history(&node, &[first, node.append("next")]);
}

#[test]
fn a_failed_write_or_commit_leaves_no_trace() {
    let node = TestLog::new();
    let database = node.database();
    // A deferred foreign key lets every statement succeed and then fails the COMMIT itself.
    let orphans = "CREATE TABLE orphans (id REFERENCES entries DEFERRABLE INITIALLY DEFERRED)";
    database.execute_batch(orphans).unwrap();
    let mut bundles = vec![node.append("first")];
    for (id, fault) in ["SELECT RAISE(FAIL, 'disk full')", "INSERT INTO orphans VALUES (-1)"].into_iter().enumerate() {
        let trigger = format!("CREATE TRIGGER fault AFTER INSERT ON checkpoints BEGIN {fault}; END");
        database.execute_batch(&trigger).unwrap();
        let error = node.log.append(statement(id)).unwrap_err();
        assert!(matches!(error, Error::Storage { .. }), "{error}");
        assert_eq!(node.log.bundle(&id.to_string()).unwrap(), None);

        database.execute_batch("DROP TRIGGER fault").unwrap();
        bundles.push(node.append(id));
    }
    assert_one_history(&node, &bundles);
}

#[test]
fn a_log_is_not_writable_from_a_failed_commit_until_one_would_succeed() {
    let node = TestLog::new();
    let mut bundles = vec![node.append("first")];
    for round in 0..2 {
        let refuse =
            |table| format!("CREATE TRIGGER no_{table} AFTER INSERT ON {table} BEGIN SELECT RAISE(FAIL, 'quota'); END");
        node.database().execute_batch(&["entries", "probe"].map(refuse).join(";")).unwrap();
        node.log.append(statement(round)).unwrap_err();
        for _ in 0..2 {
            assert!(matches!(node.log.check_writable(), Err(Error::Storage { cause, .. }) if cause == "quota"));
        }
        node.database().execute_batch("DROP TRIGGER no_entries; DROP TRIGGER no_probe").unwrap();
        node.log.check_writable().unwrap();
        bundles.push(node.append(round));
    }
    assert_one_history(&node, &bundles);
}

#[test]
fn statements_that_differ_only_in_their_id_have_different_digests() {
    let node = TestLog::new();
    let [first, second] = ["a", "b"].map(|id| {
        let statement = LogStatement { predicate: json!({"fabric": "cpu"}), ..statement(id) };
        let digest = statement.digest().unwrap();
        let verified = node.verified(&node.log.append(statement).unwrap().to_string());
        assert_eq!((verified.digest, verified.predicate), (digest, json!({"id": id, "fabric": "cpu"})));
        digest
    });
    assert_ne!(first, second);
}

#[test]
fn a_damaged_tree_is_never_extended() {
    for damage in [
        "UPDATE subtrees SET hash = zeroblob(32) WHERE serial = 2",
        "UPDATE subtrees SET hash = x'00' WHERE serial = 2",
        "DELETE FROM subtrees WHERE serial = 2",
        "DELETE FROM entries WHERE log_index = 2",
        "DELETE FROM checkpoints WHERE tree_size = 3",
    ] {
        let node = TestLog::new();
        node.append_in_order(0..3);
        node.database().execute_batch(damage).unwrap();
        assert!(matches!(node.log.append(statement(3)), Err(Error::Corrupt { .. })), "{damage}");
        assert!(matches!(node.log.check_writable(), Err(Error::Corrupt { .. })), "{damage}");
        assert!(matches!(Log::open(&node.path("data")), Err(Error::Corrupt { .. })), "{damage}");
    }
}

#[test]
fn a_damaged_entry_is_not_handed_out() {
    for (damage, is_listed) in [
        ("entries SET leaf = x'00'", false),
        ("entries SET payload = CAST(replace(CAST(payload AS TEXT), ':41', ':40') AS BLOB)", false),
        ("entries SET signature = substr(signature, 1, 69)", false),
        ("entries SET key_id = lower(key_id)", true),
        ("checkpoints SET note = replace(note, char(10) || '1' || char(10), char(10) || '3' || char(10))", true),
    ] {
        let node = TestLog::new();
        node.append(0);
        node.database().execute_batch(&format!("UPDATE {damage}")).unwrap();
        assert!(matches!(node.log.bundle("0"), Err(Error::Corrupt { .. })), "{damage}");
        assert_eq!(node.log.reader().list(&Default::default(), 1, drop).is_ok(), is_listed, "{damage}");
    }
}

#[test]
fn a_damaged_label_hands_an_entry_to_nobody_else() {
    let node = TestLog::new();
    node.log.append(LogStatement { predicate: json!({"caller": "ann"}), ..statement(0) }).unwrap();
    node.database().execute_batch("UPDATE labels SET caller = 'ano'").unwrap();
    assert!(matches!(node.log.bundle_for("0", Some("ano")), Err(Error::Corrupt { .. })));
    let filter = joulemux_receipts::EntryFilter { caller: Some("ano"), ..Default::default() };
    assert!(matches!(node.log.reader().list(&filter, 1, drop), Err(Error::Corrupt { .. })));
    node.database().execute_batch("UPDATE entries SET id = '1'").unwrap();
    assert!(matches!(node.log.bundle("1"), Err(Error::Corrupt { .. })));
}

#[test]
fn a_closed_log_is_all_in_one_file_and_takes_no_more() {
    let node = TestLog::new();
    let bundle = node.append(0);
    node.log.close().unwrap();
    assert!(node.log.append(statement(1)).is_err());
    assert!(!node.path("data/log.db-wal").exists());
    assert_eq!(Log::open(&node.path("data")).unwrap().bundle("0").unwrap().unwrap().to_string(), bundle);
}

#[test]
fn a_newer_or_foreign_database_is_refused_and_left_alone() {
    let data = tempfile::tempdir().unwrap();
    let path = data.path().join("log.db");
    rusqlite::Connection::open(&path).unwrap().execute_batch("PRAGMA user_version = 2").unwrap();
    let before = fs::read(&path).unwrap();
    let error = Log::open(data.path()).unwrap_err();
    assert!(matches!(error, Error::NewerSchema { found: 2, supported: 1, .. }), "{error}");
    assert_eq!(fs::read(&path).unwrap(), before);

    rusqlite::Connection::open(&path).unwrap().execute_batch("PRAGMA user_version = 1").unwrap();
    assert!(Log::open(data.path()).unwrap_err().to_string().contains("another kind of database"));

    fs::write(&path, [b'x'; 4096]).unwrap();
    assert!(matches!(Log::open(data.path()), Err(Error::Corrupt { .. })));
    assert_eq!(fs::read_dir(data.path()).unwrap().count(), 1);
}

#[test]
fn a_statement_that_a_verifier_could_misread_is_refused() {
    let node = TestLog::new();
    let with = |predicate| LogStatement { predicate, ..statement(0) };
    let nested = |depth| (0..depth).fold(json!(0), |inner, _| json!({"a": inner}));
    let limit = 1i64 << 53;
    for (refused, reason) in [
        (with(json!({"rows": [0, {"watts": 1.0}]})), "predicate.rows[1].watts is the float 1.0"),
        (with(json!({"seed": limit + 1})), "predicate.seed is 9007199254740993, beyond 2^53"),
        (with(json!({"seed": -limit - 1})), "beyond 2^53"),
        (with(json!({"seed": u64::MAX})), "beyond 2^53"),
        (with(json!({"seed": i64::MIN})), "beyond 2^53"),
        (with(json!([1])), "must be a JSON object"),
        (with(nested(33)), "nested more than 32 deep"),
        (with(json!({"text": "x".repeat(16 << 20)})), "over the limit"),
        (LogStatement { kind: "a:b", ..statement(0) }, "one lower-case word"),
        (with(json!({"id": "another"})), r#"predicate.id is "another", but the entry's id is "0""#),
        (LogStatement { kind: "key_rotation", ..statement(0) }, "only a rotation"),
        (statement(""), "must not be empty"),
    ] {
        let message = node.log.append(refused).unwrap_err().to_string();
        assert!(message.contains(reason), "{message}");
    }
    let edge = json!({"id": "0", "high": limit, "low": -limit, "deep": nested(31)});
    let verified = node.verified(&node.log.append(with(edge.clone())).unwrap().to_string());
    assert_eq!((verified.log_index, verified.predicate), (0, edge));
}
