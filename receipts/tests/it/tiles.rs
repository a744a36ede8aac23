//! What the log publishes, and its export.

use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, thread};

use joulemux_receipts::{Audit, Error, LogReader};

use crate::forger::{RawEntry, publish};
use crate::{TestLog, files_in};

#[test]
fn published_files_are_those_of_the_specification() {
    let node = TestLog::new();
    let entries = ["a", "b", "c"].map(|id| {
        node.append(id);
        RawEntry::find(&node, id)
    });
    let expected = publish(&node, &entries).0;
    for path in ["checkpoint", "tile/0/000.p/3", "tile/entries/000.p/3"] {
        assert_eq!(
            node.log.reader().get(path).unwrap().unwrap().bytes,
            fs::read(expected.join(path)).unwrap(),
            "{path}"
        );
    }
}

#[test]
fn a_path_is_served_once_the_log_covers_it_and_says_whether_it_may_change() {
    let node = TestLog::new();
    node.append_all(0..258);
    let is_immutable = |path| node.log.reader().get(path).unwrap().map(|file| file.is_immutable);
    for path in
        ["tile/0/000", "tile/0/000.p/9", "tile/1/000.p/1", "tile/entries/001.p/2", "envelopes/0", "envelopes/001.p/1"]
    {
        assert_eq!(is_immutable(path), Some(true), "{path}");
    }
    for path in ["checkpoint", "envelopes/001", "envelopes/1"] {
        assert_eq!(is_immutable(path), Some(false), "{path}");
    }
    let huge = ["envelopes/18446744073709551615", "tile/7/x018/x446/x744/x073/x709/x551/615"];
    for path in ["tile/0/001", "tile/0/001.p/3", "tile/1/000", "tile/2/000.p/1", "envelopes/2", "log.db"]
        .into_iter()
        .chain(huge)
    {
        assert_eq!(is_immutable(path), None, "{path}");
    }
}

#[test]
fn a_repeated_export_adds_only_what_is_new_and_serves_the_older_checkpoint_too() {
    let node = TestLog::new();
    node.append_all(0..5);
    let export = node.export();
    let older = fs::read(export.0.join("checkpoint")).unwrap();
    node.append_all(5..258);
    node.export();
    let layers = ["envelopes/000", "envelopes/001.p/2", "tile/0/000", "tile/0/001.p/2", "tile/1/000.p/1"];
    assert_eq!(
        files_in(&export.0),
        [&["checkpoint"], &layers[..], &["tile/entries/000", "tile/entries/001.p/2"]].concat()
    );

    let written_at = || fs::metadata(export.0.join("envelopes/000")).unwrap().modified().unwrap();
    let before = written_at();
    fs::remove_file(export.0.join("tile/0/000")).unwrap();
    node.append("one more");
    let exported = node.log.reader().export(&export.0).unwrap();
    assert_eq!((exported.entries, exported.new_entries, written_at()), (259, 1, before));
    assert_eq!(node.audit(&export).unwrap().len(), 259);

    fs::write(export.0.join("checkpoint"), older).unwrap();
    assert_eq!(node.audit(&export).unwrap().len(), 5);
}

#[test]
fn exports_beside_a_busy_writer_are_consistent() {
    let node = TestLog::new();
    let is_done = AtomicBool::new(false);
    let mut kept = fs::read_to_string(node.export().0.join("checkpoint")).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            node.append_in_order(0..60);
            is_done.store(true, Ordering::SeqCst);
        });
        while !is_done.load(Ordering::SeqCst) {
            let export = joulemux_receipts::ExportFolder(node.path("export"));
            let exported = LogReader::open(&node.path("data")).unwrap().export(&export.0).unwrap();
            let mut audit = Audit::open(&export, &node.trust).unwrap();
            assert_eq!(audit.check_extends(&kept), Ok(exported.entries - exported.new_entries));
            assert_eq!(node.audit(&export).unwrap().len() as u64, exported.entries);
            kept = audit.checkpoint().into();
        }
    });
}

#[test]
fn a_failed_export_leaves_the_earlier_one_or_nothing() {
    let node = TestLog::new();
    node.append_all(0..2);
    let export = node.export();
    node.append_all(2..4);
    // The hash tile is written after the envelopes and the leaves.
    node.database().execute_batch("DELETE FROM subtrees WHERE serial = 3").unwrap();
    for dir in [&export.0, &node.path("fresh/export")] {
        assert!(matches!(node.log.reader().export(dir), Err(Error::Corrupt { .. })));
    }
    assert_eq!(node.audit(&export).unwrap().len(), 2);
    assert_eq!(fs::read_dir(node.path("fresh")).unwrap().count(), 0);
}

#[test]
fn an_export_never_replaces_another_history() {
    let node = TestLog::new();
    let backup = node.cloned();
    node.append(0);
    let export = node.export();
    let refusal = |node: &TestLog| node.log.reader().export(&export.0).unwrap_err().to_string();
    assert!(refusal(&TestLog::new()).contains("is not one of"));
    assert!(refusal(&backup).contains("rolled back"));
    backup.append("other");
    assert!(refusal(&backup).contains("forked"));
    assert_eq!(node.audit(&export).unwrap().len(), 1);

    assert!(matches!(node.log.reader().export(&node.path("data")), Err(Error::ExportOverKeys { .. })));
    assert!(matches!(LogReader::open(&node.path("absent")), Err(Error::NoLog { .. })));
}
