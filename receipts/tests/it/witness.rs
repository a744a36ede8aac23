//! One node as the witness of another's log.

use std::fs;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use ed25519_dalek::{Signature, VerifyingKey};
use joulemux_receipts::{
    Audit, AuditError, ExportFolder, LogFaultKind, PublicKeys, Trust, Witness, WitnessError, WitnessedCheckpoints,
};
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::TestLog;

fn origin(node: &TestLog) -> String {
    node.log.public_keys().origin().into()
}

fn open(node: &TestLog) -> Witness {
    Witness::open(&node.log).unwrap()
}

fn meet(witness: &TestLog, peer: &TestLog) -> Result<(), WitnessError> {
    open(witness).meet(&open(peer).introduce(peer.log.public_keys()))
}

/// As a node does it, from the witness's files each time.
fn cosign(witness: &TestLog, peer: &TestLog) -> Result<String, WitnessError> {
    meet(witness, peer)?;
    let challenge = open(witness).challenge(&origin(peer), &peer.log.reader().checkpoint().unwrap()).unwrap();
    open(witness).cosign(&origin(peer), challenge, &open(peer).prove(peer.log.reader(), challenge).unwrap())
}

fn trust_of(witness: &TestLog, folder: &Path) -> Trust {
    PublicKeys::load(&witness.path("data")).unwrap().export(folder).unwrap();
    Trust::load(folder).unwrap()
}

/// Whether an export may be older than what the witness holds.
#[derive(PartialEq)]
enum Lag {
    Allowed,
    Refused,
}

/// Holds an export against what the witness has now. Gives the sizes that are cosigned, and whether each was checked.
fn check(export: &ExportFolder, witness: &TestLog, lag: Lag) -> Result<Vec<(u64, bool)>, LogFaultKind> {
    let trust = trust_of(witness, &witness.path("trust"));
    let held = WitnessedCheckpoints::fetch(&witness.export()).unwrap();
    match Audit::open(export, &trust).unwrap().check_witnessed(&[held], &trust, lag == Lag::Allowed) {
        Ok(cosigned) => Ok(cosigned.iter().map(|line| (line.entries, line.checked)).collect()),
        Err(AuditError::Fault(fault)) => Err(fault.kind),
        Err(other) => panic!("{other}"),
    }
}

#[test]
fn a_witness_does_not_forget_a_checkpoint_because_it_is_damaged() {
    let witness = TestLog::new();
    let peer = TestLog::new();
    peer.append(0);
    cosign(&witness, &peer).unwrap();
    let path = witness.path(&format!("data/peers/{}.json", origin(&peer)));
    fs::write(&path, fs::read_to_string(&path).unwrap().replace(r"\n1\n", r"\n3\n")).unwrap();
    assert!(Witness::open(&witness.log).err().unwrap().to_string().contains("last checkpoint"));
}

#[test]
fn a_cosignature_is_what_c2sp_defines() {
    let witness = TestLog::new();
    let peer = TestLog::new();
    peer.append(0);
    let note = cosign(&witness, &peer).unwrap();
    let text = note.split_once("\n\n").unwrap().0;
    let line = note.lines().last().unwrap();
    let bytes = BASE64_STANDARD.decode(line.strip_prefix(&format!("\u{2014} {} ", origin(&witness))).unwrap()).unwrap();
    let id = &bytes[..4];
    let time = &bytes[4..12];
    let signature = &bytes[12..];

    let vkey = fs::read_to_string(witness.path("trust/log.vkey")).unwrap();
    let key = BASE64_STANDARD.decode(vkey.trim().splitn(3, '+').nth(2).unwrap()).unwrap().split_off(1);
    assert_eq!(id, &Sha256::digest([origin(&witness).as_bytes(), b"\n\x04", &key].concat())[..4]);
    let message = format!("cosignature/v1\ntime {}\n{text}\n", u64::from_be_bytes(time.try_into().unwrap()));
    let key = VerifyingKey::try_from(&key[..]).unwrap();
    key.verify_strict(message.as_bytes(), &Signature::from_slice(signature).unwrap()).unwrap();
}

#[test]
fn a_log_that_is_cut_or_forked_is_never_cosigned_again_and_fails_against_the_witness() {
    for (entries, fault) in [(0, LogFaultKind::Rollback), (2, LogFaultKind::Fork), (5, LogFaultKind::Fork)] {
        let witness = TestLog::new();
        let peer = TestLog::new();
        peer.append_all(0..3);
        cosign(&witness, &peer).unwrap();
        let backup = peer.cloned();
        peer.append_all(3..5);
        cosign(&witness, &peer).unwrap();
        assert_eq!(check(&peer.export(), &witness, Lag::Refused), Ok(vec![(5, true)]));

        backup.append_all(10..10 + entries);
        assert_eq!(check(&backup.export(), &witness, Lag::Refused), Err(fault));
        for node in [&backup, &peer] {
            assert!(cosign(&witness, node).unwrap_err().to_string().contains("rewritten"));
        }
        assert_eq!(check(&backup.export(), &witness, Lag::Allowed), Err(fault));
    }
}

#[test]
fn a_copy_that_is_behind_passes_only_on_request_and_still_meets_an_earlier_checkpoint() {
    let witness = TestLog::new();
    let peer = TestLog::new();
    let fork = peer.cloned();
    fork.append("other");
    peer.append(0);
    cosign(&witness, &peer).unwrap();
    let export = peer.export();
    peer.append(1);
    cosign(&witness, &peer).unwrap();
    assert_eq!(check(&export, &witness, Lag::Refused), Err(LogFaultKind::Rollback));
    assert_eq!(check(&export, &witness, Lag::Allowed), Ok(vec![(2, false), (1, true)]));
    assert_eq!(check(&fork.export(), &witness, Lag::Allowed), Err(LogFaultKind::Fork));
}

#[test]
fn no_other_node_can_add_a_key_to_a_log_or_make_it_seem_rewritten() {
    let witness = TestLog::new();
    let peer = TestLog::new();
    let other = TestLog::new();
    let mut forged = json!(open(&peer).introduce(peer.log.public_keys()));
    forged["contents"]["receipt_key"] = json!(*other.log.public_keys())["receipt_key"].take();
    assert!(
        open(&witness).meet(&serde_json::from_value(forged).unwrap()).unwrap_err().to_string().contains("not signed")
    );

    meet(&witness, &peer).unwrap();
    let challenge = || open(&witness).challenge(&origin(&peer), "").unwrap();
    let stale = open(&peer).prove(peer.log.reader(), challenge()).unwrap();
    peer.append(0);
    cosign(&witness, &peer).unwrap();
    let asked = challenge();
    for answer in [stale, open(&other).prove(peer.log.reader(), asked).unwrap()] {
        assert!(open(&witness).cosign(&origin(&peer), asked, &answer).unwrap_err().to_string().contains("not signed"));
    }
    peer.append(1);
    cosign(&witness, &peer).unwrap();
}

#[test]
fn keys_may_only_rotate_and_an_export_keeps_the_newer_ones() {
    let witness = TestLog::new();
    let mut peer = TestLog::new();
    meet(&witness, &peer).unwrap();
    let backup = peer.cloned();
    peer.rotate();
    joulemux_receipts::verify(peer.append(0).as_bytes(), &trust_of(&witness, &peer.path("trust"))).unwrap();

    meet(&witness, &peer).unwrap();
    assert!(meet(&witness, &backup).unwrap_err().to_string().contains("do not follow"));
    assert!(meet(&witness, &witness.cloned()).unwrap_err().to_string().contains("a copy of this node's"));
}
