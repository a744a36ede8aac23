//! An audit accepts what the log published, and names whatever else it is given.

use std::fs;

use joulemux_receipts::LogFaultKind::{
    self, Dropped, Duplicated, Edited, Fork, Invalid, KeyOutOfRange, Reordered, Rollback, Untrusted,
};
use joulemux_receipts::{Audit, AuditError, ExportFolder, LogStatement};
use p256::ecdsa::Signature;
use proptest::prelude::*;
use proptest::sample::Index;
use serde_json::{Value, json};

use crate::edits::decode;
use crate::forger::{RawEntry, publish};
use crate::{TestLog, files_in, seeded, statement};

#[track_caller]
fn fault<T>(outcome: Result<T, AuditError>) -> (LogFaultKind, Option<u64>) {
    match outcome.err() {
        Some(AuditError::Fault(fault)) => (fault.kind, fault.entry),
        other => panic!("expected a fault, but got {other:?}"),
    }
}

fn node_with(entries: usize) -> TestLog {
    let node = TestLog::new();
    node.append_in_order(0..entries);
    node
}

fn checkpoint(export: &ExportFolder) -> String {
    fs::read_to_string(export.0.join("checkpoint")).unwrap()
}

#[test]
fn every_entry_is_handed_on_in_order_as_it_was_signed() {
    let node = TestLog::new();
    assert_eq!(node.audit(&node.export()), Ok(Vec::new()));
    node.append_all(0..300);
    // These make the tile's envelopes too large to check in one group.
    for id in ["large", "larger"] {
        node.log.append(LogStatement { predicate: json!({"text": "x".repeat(3 << 20)}), ..statement(id) }).unwrap();
    }
    node.append("last");

    let entries = node.audit(&node.export()).unwrap();
    assert!(entries.iter().map(|entry| entry.index).eq(0..303));
    for entry in [0, 255, 256, 302].map(|index| &entries[index]) {
        let predicate: Value = serde_json::from_str(&entry.predicate).unwrap();
        let appended = statement(predicate["id"].as_str().unwrap());
        assert_eq!(node.verified(&node.log.bundle(&appended.id).unwrap().unwrap().to_string()).log_index, entry.index);
        assert_eq!((entry.digest, entry.subject_sha256), (appended.digest().unwrap(), appended.subject_sha256));
        assert_eq!((&*entry.predicate_type, predicate), ("urn:joulemux:receipt:v1", appended.predicate));
    }
}

#[test]
fn a_changed_envelope_or_leaf_is_named_with_its_index_and_is_never_handed_on() {
    type Change = fn(&mut Vec<Vec<u8>>);
    let node = TestLog::new();
    node.append_all(0..262);
    let export = node.export();
    let changes: [(Change, _, _); 8] = [
        (|items| items[2][40] ^= 1, Edited, 258),
        (|items| items.push(b"{}".into()), Edited, 262),
        (|items| _ = items.remove(2), Dropped, 258),
        (|items| items.truncate(5), Dropped, 261),
        (|items| items.swap(1, 4), Reordered, 257),
        (|items| items.insert(3, items[2].clone()), Duplicated, 259),
        (|items| items[3] = items[0].clone(), Duplicated, 259),
        (|items| items.push(items[5].clone()), Duplicated, 262),
    ];
    for file in ["envelopes/001.p/6", "tile/entries/001.p/6"] {
        let path = export.0.join(file);
        let mut items = Vec::new();
        let sound = fs::read(&path).unwrap();
        let mut rest = &sound[..];
        let is_lines = file.starts_with("envelopes");
        while let [high, low, ..] = *rest {
            let length = if is_lines {
                rest.iter().position(|&byte| byte == b'\n').unwrap() + 1
            } else {
                usize::from(u16::from_be_bytes([high, low])) + 2
            };
            items.push(rest.split_off(..length).unwrap().to_vec());
        }
        for (change, kind, index) in changes {
            let mut changed = items.clone();
            let mut handed_on = 0;
            change(&mut changed);
            fs::write(&path, changed.concat()).unwrap();
            let outcome = Audit::open(&export, &node.trust).unwrap().check_entries(|_| {
                handed_on += 1;
                Ok(())
            });
            assert_eq!(fault(outcome), (kind, Some(index)), "{file}");
            assert!(handed_on <= index);
        }
        fs::write(&path, sound).unwrap();
    }
}

#[test]
fn every_file_is_needed_and_checked() {
    let node = TestLog::new();
    node.append_all(0..258);
    let export = node.export();
    for file in files_in(&export.0).iter().filter(|file| *file != "checkpoint") {
        let path = export.0.join(file);
        let mut bytes = fs::read(&path).unwrap();
        fs::remove_file(&path).unwrap();
        assert_eq!(fault(node.audit(&export)).0, Dropped, "{file}");

        bytes[20] ^= 1;
        fs::write(&path, &bytes).unwrap();
        let message = node.audit(&export).unwrap_err().to_string();
        assert!(message.starts_with("edited") && message.contains(file), "{file}: {message}");

        bytes[20] ^= 1;
        fs::write(&path, &bytes).unwrap();
    }
    assert_eq!(fault(TestLog::new().audit(&export)), (Untrusted, None));
    fs::remove_file(export.0.join("checkpoint")).unwrap();
    assert!(matches!(node.audit(&export), Err(AuditError::Unreadable { .. })));
}

#[test]
fn a_kept_checkpoint_shows_a_rollback_and_a_fork() {
    let node = TestLog::new();
    let empty = checkpoint(&node.export());
    node.append_all(0..3);
    let backup = node.cloned();
    let at_backup = checkpoint(&node.export());
    node.append_all(3..7);
    let kept = checkpoint(&node.export());
    let extends =
        |node: &TestLog, earlier: &str| Audit::open(&node.export(), &node.trust).unwrap().check_extends(earlier);
    assert_eq!([&empty, &at_backup, &kept].map(|earlier| extends(&node, earlier)), [Ok(0), Ok(3), Ok(7)]);

    assert_eq!(fault(extends(&backup, &kept)), (Rollback, None));
    for more in [10..14, 14..15] {
        backup.append_all(more);
        assert_eq!(fault(extends(&backup, &kept)), (Fork, None));
        assert_eq!(extends(&backup, &at_backup), Ok(3));
    }
    for not_its_own in [checkpoint(&TestLog::new().export()), kept.replace("\n7\n", "\n6\n"), String::new()] {
        assert!(matches!(extends(&node, &not_its_own), Err(AuditError::BadEarlier { .. })));
    }
}

#[test]
fn the_log_key_cannot_vouch_for_a_repeated_or_unsigned_statement() {
    let node = node_with(3);
    let [a, b, c] = ["0", "1", "2"].map(|id| RawEntry::find(&node, id));
    let audit = |last: RawEntry| node.audit(&publish(&node, &[a.clone(), b.clone(), last]));
    assert_eq!(audit(c.clone()), node.audit(&node.export()));
    assert_eq!(fault(audit(a.clone())), (Duplicated, Some(2)));

    // With s negated, the signature is valid and the leaf is new.
    let signature = decode(&a.envelope["signatures"][0]["sig"]);
    let (r, s) = Signature::from_der(&signature).unwrap().split_scalars();
    let twin = a.clone().with_signature(Signature::from_scalars(r, -s).unwrap().to_der().as_bytes());
    assert_eq!(audit(twin).unwrap_err().to_string(), "duplicated at entry 2: it is the same statement as entry 0");

    assert_eq!(fault(audit(c.with_signature(&signature))), (Invalid, Some(2)));
    assert_eq!(fault(audit(RawEntry::find(&node_with(1), "0"))), (Untrusted, Some(2)));
}

#[test]
fn a_key_counts_only_within_its_range() {
    let mut node = node_with(1);
    let thief = node.cloned();
    thief.append("late");
    node.rotate();
    node.append("new");
    let [old, old_half, new_half, new] =
        ["0", "rotation-2-old_key", "rotation-2-new_key", "new"].map(|id| RawEntry::find(&node, id));
    let late = RawEntry::find(&thief, "late");
    let audit = |auditor: &TestLog, entries: &[&RawEntry]| {
        auditor.audit(&publish(&node, &entries.iter().copied().cloned().collect::<Vec<_>>()))
    };
    assert_eq!(audit(&node, &[&old, &old_half, &new_half, &new]).unwrap().len(), 4);
    assert_eq!(fault(audit(&node, &[&old, &old_half, &new_half, &late])), (KeyOutOfRange, Some(3)));
    assert_eq!(fault(audit(&node, &[&new])), (KeyOutOfRange, Some(0)));
    assert_eq!(fault(audit(&node, &[&old, &late, &new])), (KeyOutOfRange, Some(2)), "no rotation was logged");
    assert_eq!(fault(audit(&node, &[&old_half])), (Invalid, Some(0)));
    assert_eq!(fault(audit(&node, &[&old, &old_half, &new])), (Invalid, Some(2)));
    assert_eq!(fault(audit(&node, &[&old, &old_half])), (Dropped, Some(2)));

    // The thief's trust folder is from before the rotation.
    assert_eq!(fault(audit(&thief, &[&old, &old_half, &late])), (KeyOutOfRange, Some(2)));
    assert_eq!(fault(thief.audit(&node.export())), (Untrusted, Some(2)));
}

#[test]
fn random_edits_of_any_file_are_rejected() {
    let node = node_with(4);
    let export = node.export();
    let files = files_in(&export.0);
    let lines = |bytes: &[u8]| {
        let values =
            bytes.split_inclusive(|&byte| byte == b'\n').map(|line| serde_json::from_slice::<Value>(line).ok());
        values.collect::<Vec<_>>()
    };
    let byte = prop_oneof![any::<u8>(), prop::sample::select(b"\n \"=A0".as_slice())];
    let edit = (any::<Index>(), any::<Index>(), prop_oneof![0..3usize, 0..900usize], prop::collection::vec(byte, 0..3));
    let result = seeded(500).run(&edit, |(file, at, removed, inserted)| {
        let file = file.get(&files);
        let sound = fs::read(export.0.join(file)).unwrap();
        let mut bytes = sound.clone();
        let at = at.index(sound.len() + 1);
        bytes.splice(at..sound.len().min(at + removed), inserted);
        fs::write(export.0.join(file), &bytes).unwrap();
        let outcome = node.audit(&export);
        fs::write(export.0.join(file), &sound).unwrap();

        let is_same = bytes == sound || file.starts_with("envelopes") && lines(&bytes) == lines(&sound);
        prop_assert!(
            if is_same { outcome.is_ok() } else { matches!(outcome, Err(AuditError::Fault(_))) },
            "{file}: {outcome:?}"
        );
        Ok(())
    });
    result.unwrap();
}
