//! The verifier accepts what the log wrote and nothing else.

use joulemux_receipts::{VerifiedEntry, VerifyStep, verify};
use proptest::prelude::*;
use proptest::sample::Index;
use serde_json::Value;

use crate::edits::{self, ENTRY, NOTE};
use crate::{TestLog, seeded, statement};

#[test]
fn a_bundle_verifies_to_what_was_appended() {
    let node = TestLog::new();
    node.append("first");
    let mut appended = statement("second");
    appended.kind = "calibration";
    // serde_json gives this key a private meaning when it builds a `Value`.
    appended.predicate["odd"] = serde_json::json!({"$serde_json::private::RawValue": "1"});
    let expected = VerifiedEntry {
        predicate_type: "urn:joulemux:calibration:v1".into(),
        subject_name: "output.npy".into(),
        subject_sha256: appended.subject_sha256,
        predicate: appended.predicate.clone(),
        digest: appended.digest().unwrap(),
        key_id: node.log.public_keys().key_id().into(),
        origin: node.log.public_keys().origin().into(),
        log_index: 1,
        tree_size: 2,
    };
    assert_eq!(node.verified(&node.log.append(appended).unwrap().to_string()), expected);
}

#[test]
fn layout_and_witness_signatures_do_not_matter() {
    let node = TestLog::new();
    let (bundle, _) = node.two_bundles();
    let original = node.verified(&node.log.bundle("6").unwrap().unwrap().to_string());
    assert_eq!(node.verified(&format!("{bundle:#}").replace('\u{2014}', "\\u2014")), original);
    assert_eq!(node.verified(&edits::cosigned(&bundle).json), original);
}

#[test]
fn the_leaf_is_compact_json_with_sorted_keys() {
    let bundle: Value = serde_json::from_str(&TestLog::new().append(0)).unwrap();
    let leaf = edits::decode(&bundle.pointer(ENTRY).unwrap()["canonicalizedBody"]);
    let mut parsed: Value = serde_json::from_slice(&leaf).unwrap();
    parsed.sort_all_objects();
    assert_eq!(parsed.to_string().as_bytes(), leaf);
}

#[test]
fn every_edit_is_rejected() {
    let node = TestLog::new();
    let (bundle, other) = node.two_bundles();
    for edit in edits::of_content(&bundle, &other) {
        assert!(verify(edit.json.as_bytes(), &node.trust).is_err(), "{}", edit.name);
    }
    for edit in edits::of_spelling(&bundle) {
        let step = verify(edit.json.as_bytes(), &node.trust).map_err(|error| error.step);
        assert_eq!(step, Err(VerifyStep::Format), "{}", edit.name);
    }
}

#[test]
fn an_error_names_the_step_that_failed() {
    let node = TestLog::new();
    let (bundle, other) = node.two_bundles();
    let edits = edits::of_content(&bundle, &other);
    for (name, step) in [
        ("change mediaType", "format"),
        ("change entry/logId/keyId", "key"),
        ("lower the energy in dsseEnvelope/payload", "signature"),
        ("negate dsseEnvelope/signatures/0/sig", "leaf"),
        ("swap dsseEnvelope", "leaf"),
        ("change proof/checkpoint/envelope", "checkpoint"),
        ("swap proof/checkpoint/envelope", "inclusion proof"),
        ("change proof/hashes/0", "inclusion proof"),
        ("change proof/hashes/1", "inclusion proof"),
        ("lower both indices in entry", "inclusion proof"),
    ] {
        let edit = edits.iter().find(|edit| edit.name == name).expect(name);
        let message = verify(edit.json.as_bytes(), &node.trust).unwrap_err().to_string();
        assert!(message.starts_with(&format!("the {step} check failed: ")), "{name}: {message}");
    }
}

#[test]
fn a_bundle_from_another_node_is_not_trusted() {
    let error = verify(TestLog::new().append(0).as_bytes(), &TestLog::new().trust).unwrap_err();
    assert_eq!(error.step, VerifyStep::Key);
}

#[test]
fn what_is_not_a_bundle_gets_a_short_printable_error() {
    let node = TestLog::new();
    let bundle = node.append(0);
    let escapes = format!(r#"{{"\u001b[2J{}": 1}}"#, "é".repeat(9000));
    let deep = "[".repeat(100_000);
    let doubled = bundle.repeat(2);
    let texts = ["", "null", "[]", "{}", "1e999", &escapes, &deep, &doubled, &bundle[..99]];
    for bytes in texts.map(str::as_bytes).into_iter().chain([b"\"\xff\"".as_slice()]) {
        let error = verify(bytes, &node.trust).unwrap_err();
        assert_eq!(error.step, VerifyStep::Format);
        assert!(error.detail.len() < 500 && !error.detail.contains(char::is_control), "{error}");
    }
}

#[test]
fn extreme_indices_and_sizes_are_rejected() {
    let node = TestLog::new();
    let bundle = node.append(0);
    for number in ["2", "9223372036854775808", "18446744073709551615", "18446744073709551616", "-1"] {
        for field in [r#""logIndex":"0""#, r#""treeSize":"1""#] {
            let edited = bundle.replace(field, &field.replace(['0', '1'], number));
            assert!(verify(edited.as_bytes(), &node.trust).is_err(), "{field} as {number}");
        }
    }
}

#[test]
fn random_edits_of_the_bytes_are_rejected() {
    let node = TestLog::new();
    let (bundle, _) = node.two_bundles();
    let edit = (any::<Index>(), 0..3usize, prop::collection::vec(0..=0x80u8, 0..3));
    let result = seeded(400).run(&edit, |(at, removed, inserted)| {
        let mut bytes = bundle.to_string().into_bytes();
        let at = at.index(bytes.len() - removed + 1);
        bytes.splice(at..at + removed, inserted);
        let same = serde_json::from_slice::<Value>(&bytes).is_ok_and(|edited| edited == bundle);
        prop_assert_eq!(verify(&bytes, &node.trust).is_ok(), same);
        Ok(())
    });
    result.unwrap();
}

#[test]
fn random_edits_of_the_checkpoint_are_rejected() {
    let node = TestLog::new();
    let (bundle, _) = node.two_bundles();
    let note: Vec<char> = bundle.pointer(NOTE).unwrap().as_str().unwrap().chars().collect();
    let edit = (0..note.len(), 0..2usize, "[\n\r +=0A\u{2014}]{0,2}");
    let result = seeded(150).run(&edit, |(at, removed, inserted)| {
        let mut characters = note.clone();
        let mut edited = bundle.clone();
        characters.splice(at..at + removed, inserted.chars());
        *edited.pointer_mut(NOTE).unwrap() = String::from_iter(characters).into();
        let accepted = verify(edited.to_string().as_bytes(), &node.trust).is_ok();
        prop_assert_eq!(accepted, edited == bundle);
        Ok(())
    });
    result.unwrap();
}
