//! Making, losing, publishing and trusting keys.

use std::fs;
use std::path::{Path, PathBuf};

use joulemux_receipts::{Error, Log, PublicKeys, Trust, VerifyStep, verify};
use serde_json::json;
use tempfile::TempDir;

use crate::{TestLog, statement};

const KEY_FILES: [&str; 3] = ["receipt.key", "log.key", "public.json"];

/// A data folder whose log has `entries` entries and is closed.
fn stopped(entries: u32) -> TempDir {
    let data = TempDir::new().unwrap();
    let log = Log::open(data.path()).unwrap();
    for id in 0..entries {
        log.append(statement(id)).unwrap();
    }
    data
}

fn key_file(data: &TempDir, name: &str) -> PathBuf {
    data.path().join("keys").join(name)
}

fn names(dir: &Path) -> Vec<String> {
    let name = |entry: std::io::Result<fs::DirEntry>| entry.unwrap().file_name().into_string();
    let mut names: Vec<_> = fs::read_dir(dir).unwrap().flat_map(name).collect();
    names.sort();
    names
}

#[test]
fn a_first_start_makes_keys_and_a_random_origin() {
    let data = stopped(0);
    let other = stopped(0);
    assert_eq!(names(data.path()), ["keys", "log.db"]);
    assert_eq!(names(&data.path().join("keys")), ["log.key", "public.json", "receipt.key"]);
    let [keys, other] = [data, other].map(|data| PublicKeys::load(data.path()).unwrap());
    assert!(keys.origin().ends_with(".joulemux.invalid"));
    assert_ne!(keys.origin(), other.origin());
    assert_ne!(keys.key_id(), other.key_id());
}

#[cfg(unix)]
#[test]
fn private_keys_are_for_their_owner_alone() {
    use std::os::unix::fs::PermissionsExt;
    for name in ["receipt.key", "log.key"] {
        let data = stopped(0);
        let path = key_file(&data, name);
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
        fs::set_permissions(&path, fs::Permissions::from_mode(0o640)).unwrap();
        assert!(matches!(Log::open(data.path()), Err(Error::ExposedKey { mode: 0o640, .. })));
    }
}

#[test]
fn a_lost_damaged_or_foreign_key_is_an_error_until_it_is_restored() {
    let data = stopped(1);
    let other = stopped(0);
    for name in KEY_FILES {
        let path = key_file(&data, name);
        let backup = data.path().join("backup");
        fs::rename(&path, &backup).unwrap();
        let error = Log::open(data.path()).unwrap_err();
        assert!(matches!(&error, Error::MissingKey { path: lost } if *lost == path), "{error}");

        fs::copy(key_file(&other, name), &path).unwrap();
        assert!(matches!(Log::open(data.path()), Err(Error::WrongKeys { .. })), "{name}");

        fs::write(&path, b"-----BEGIN \xff").unwrap();
        assert!(matches!(Log::open(data.path()), Err(Error::BadKey { .. })), "{name}");

        fs::rename(&backup, &path).unwrap();
        assert!(Log::open(data.path()).unwrap().bundle("0").unwrap().is_some());
    }
}

#[test]
fn a_log_never_gets_new_keys() {
    let data = stopped(1);
    let other = stopped(0);
    fs::remove_dir_all(data.path().join("keys")).unwrap();
    assert!(matches!(Log::open(data.path()), Err(Error::MissingKey { .. })));
    assert!(matches!(PublicKeys::load(data.path()), Err(Error::NoKeys { .. })));
    assert_eq!(names(data.path()), ["log.db"]);

    fs::rename(other.path().join("keys"), data.path().join("keys")).unwrap();
    assert!(matches!(Log::open(data.path()), Err(Error::WrongKeys { .. })));
}

#[test]
fn keys_never_get_a_new_log() {
    let data = stopped(1);
    fs::remove_file(data.path().join("log.db")).unwrap();
    // The first attempt leaves an empty database, which must not satisfy the second.
    for _ in 0..2 {
        assert!(matches!(Log::open(data.path()), Err(Error::MissingLog { .. })));
    }
}

#[test]
fn a_first_start_interrupted_before_its_commit_starts_again() {
    for written in 0..=KEY_FILES.len() {
        let data = stopped(0);
        for name in &KEY_FILES[written..] {
            fs::write(key_file(&data, name), "").unwrap();
        }
        fs::rename(data.path().join("keys"), data.path().join("keys.new")).unwrap();
        fs::write(data.path().join("log.db"), "").unwrap();
        assert!(matches!(PublicKeys::load(data.path()), Err(Error::NoKeys { .. })));

        Log::open(data.path()).unwrap().append(statement(0)).unwrap();
        assert_eq!(names(data.path()), ["keys", "log.db"]);
    }
}

#[test]
fn a_first_start_interrupted_after_its_commit_keeps_its_keys() {
    let data = stopped(0);
    let keys = PublicKeys::load(data.path()).unwrap();
    fs::rename(data.path().join("keys"), data.path().join("keys.new")).unwrap();
    assert_eq!(*Log::open(data.path()).unwrap().public_keys(), keys);
    assert_eq!(names(data.path()), ["keys", "log.db"]);
}

#[test]
fn loading_public_keys_creates_nothing_and_works_beside_a_running_log() {
    let empty = TempDir::new().unwrap();
    for dir in [empty.path(), &empty.path().join("absent")] {
        assert!(matches!(PublicKeys::load(dir), Err(Error::NoKeys { .. })));
    }
    assert!(names(empty.path()).is_empty());

    let node = TestLog::new();
    assert_eq!(PublicKeys::load(&node.path("data")).unwrap(), *node.log.public_keys());
}

#[test]
fn published_keys_survive_json_and_are_checked_on_the_way_in() {
    let node = TestLog::new();
    let keys = node.log.public_keys();
    let mut body = serde_json::to_value(keys).unwrap();
    assert_eq!(body["origin"], keys.origin());
    assert_eq!(body["receipt_key"]["id"], keys.key_id());
    let exported = fs::read(node.path("trust/trusted_root.json")).unwrap();
    assert_eq!(body["trusted_root"], serde_json::from_slice::<serde_json::Value>(&exported).unwrap());
    assert_eq!(serde_json::from_value::<PublicKeys>(body.clone()).unwrap(), *keys);

    body["receipt_key"]["id"] = json!("SHA256:another");
    assert!(serde_json::from_value::<PublicKeys>(body).is_err());
}

#[test]
fn an_export_covers_past_keys_and_peers() {
    let node = TestLog::new();
    let peer = TestLog::new();
    let successor = TestLog::new();
    let body = |node: &TestLog| serde_json::to_value(node.log.public_keys()).unwrap();
    let mut cluster = body(&node);
    cluster["peers"] = json!([body(&peer)]);
    cluster["past_receipt_keys"] = json!([cluster["receipt_key"]]);
    cluster["receipt_key"] = body(&successor)["receipt_key"].clone();
    serde_json::from_value::<PublicKeys>(cluster).unwrap().export(&node.path("all")).unwrap();
    assert_eq!(names(&node.path("all")), ["keys", "log.vkey", "receipt.pem", "trusted_root.json"]);

    let trust = Trust::load(&node.path("all")).unwrap();
    let accepts = |node: &TestLog| verify(node.append(0).as_bytes(), &trust).is_ok();
    assert_eq!([&node, &peer, &successor].map(accepts), [true, true, false]);
}

#[test]
fn a_receipt_key_counts_only_in_its_own_log() {
    let node = TestLog::new();
    let other = TestLog::new();
    let [mut own, mut peer] = [&node, &other].map(|node| serde_json::to_value(node.log.public_keys()).unwrap());
    std::mem::swap(&mut own["receipt_key"], &mut peer["receipt_key"]);
    own["peers"] = json!([peer]);
    serde_json::from_value::<PublicKeys>(own).unwrap().export(&node.path("crossed")).unwrap();
    let trust = Trust::load(&node.path("crossed")).unwrap();
    assert_eq!(verify(node.append(0).as_bytes(), &trust).unwrap_err().step, VerifyStep::Key);
}

#[test]
fn a_trust_folder_needs_two_files_that_agree_with_the_rest() {
    let node = TestLog::new();
    let other = TestLog::new();
    let load = || Trust::load(&node.path("trust"));
    fs::copy(other.path("trust/receipt.pem"), node.path("trust/receipt.pem")).unwrap();
    assert!(matches!(load(), Err(Error::BadTrust { .. })));

    node.log.public_keys().export(&node.path("trust")).unwrap();
    let ranges = node.path("trust/keys").join(node.log.public_keys().origin()).join("ranges.json");
    fs::write(&ranges, "[]").unwrap();
    assert!(load().unwrap_err().to_string().contains("has no range"));
    fs::remove_file(&ranges).unwrap();
    assert!(load().unwrap_err().to_string().contains("ranges.json is missing"));

    fs::remove_dir_all(node.path("trust/keys")).unwrap();
    for path in ["trust/receipt.pem", "trust/log.vkey"].map(|name| node.path(name)) {
        fs::write(&path, fs::read_to_string(&path).unwrap().replace('\n', "\r\n")).unwrap();
    }
    verify(node.append(0).as_bytes(), &load().unwrap()).unwrap();

    fs::write(node.path("trust/receipt.pem"), "not a key").unwrap();
    assert!(matches!(load(), Err(Error::BadKey { .. })));
    let message = Trust::load(&node.path("data")).unwrap_err().to_string();
    assert!(message.contains("log.vkey is missing") && message.contains("keys export"), "{message}");
}

#[test]
fn public_keys_are_not_exported_among_private_ones() {
    let node = TestLog::new();
    for dir in ["data", "data/keys"] {
        let result = node.log.public_keys().export(&node.path(dir));
        assert!(matches!(result, Err(Error::ExportOverKeys { .. })), "{dir}");
    }
}
