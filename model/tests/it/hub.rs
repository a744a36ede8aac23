//! Downloads from a stand-in for the hub.

use std::fs;
use std::path::PathBuf;

use joulemux_model::{Folders, Model};

use crate::checkpoint::{Checkpoint, TOKENS, logits};
use crate::mock_hub::{COMMIT, Fault, Hub, OLD_COMMIT};

fn load_with(folders: &Folders, name: &str) -> Result<Vec<Vec<i32>>, String> {
    Model::load(name, folders, &|_| ()).map(|model| logits(&model, &TOKENS)).map_err(|error| error.to_string())
}

/// Offline without a hub.
fn load(checkpoint: &Checkpoint, name: &str, hub: Option<&Hub>) -> Result<Vec<Vec<i32>>, String> {
    load_with(&Folders { hub_url: hub.map(Hub::serve), ..checkpoint.folders() }, name)
}

fn cached(checkpoint: &Checkpoint, path: &str) -> PathBuf {
    checkpoint.folders().hub_cache.join("models--owner--name").join(path)
}

#[track_caller]
fn assert_fails(result: Result<Vec<Vec<i32>>, String>, causes: &[&str]) -> String {
    let error = result.map(drop).unwrap_err();
    assert!(causes.iter().all(|cause| error.contains(cause)), "{error}");
    error
}

#[test]
fn a_model_is_downloaded_into_the_standard_cache_and_then_needs_no_hub() {
    for (shards, file) in [(1, "model.safetensors"), (3, "model-00002-of-00003.safetensors")] {
        let checkpoint = Checkpoint { shards, ..Checkpoint::new() };
        let (expected, hub) = (Ok(logits(&checkpoint.load().unwrap(), &TOKENS)), Hub::of(checkpoint.write()));
        assert_fails(load(&checkpoint, "owner/name", None), &["HF_HUB_OFFLINE"]);
        assert_eq!(load(&checkpoint, "owner/name", Some(&hub)), expected);
        hub.requests.lock().unwrap().clear();
        for hub in [Some(&hub), None] {
            assert_eq!(load(&checkpoint, "owner/name", hub), expected);
        }
        assert_eq!(hub.requests_with(""), [""; 0]);
        assert_eq!(fs::read_to_string(cached(&checkpoint, "refs/main")).unwrap(), COMMIT);
        let link = cached(&checkpoint, &format!("snapshots/{COMMIT}/{file}"));
        assert!(fs::read_link(link).unwrap().starts_with("../../blobs"));
    }
}

#[test]
fn a_pinned_revision_gives_that_revisions_weights() {
    let (new, mut old) = (Checkpoint::new(), Checkpoint::new());
    old.tensors.get_mut("lm_head.weight").unwrap().1[0] = 1.0;
    let hub = Hub { old_folder: old.write(), ..Hub::of(new.write()) };
    let [new_logits, old_logits] = [&new, &old].map(|checkpoint| Ok(logits(&checkpoint.load().unwrap(), &TOKENS)));
    assert_ne!(new_logits, old_logits);
    for hub in [Some(&hub), None] {
        for revision in [OLD_COMMIT, "v1", "refs/pr/1"] {
            assert_eq!(load(&new, &format!("owner/name@{revision}"), hub), old_logits);
        }
        assert_eq!(load(&new, "owner/name", hub), new_logits);
    }
    assert_eq!(fs::read_to_string(cached(&new, "refs/v1")).unwrap(), OLD_COMMIT);
    for revision in ["v2", &"a".repeat(40)] {
        let name = format!("owner/name@{revision}");
        assert_fails(load(&new, &name, Some(&hub)), &["the hub has no model", &name]);
        assert_fails(load(&new, &name, None), &["HF_HUB_OFFLINE"]);
    }
}

#[test]
fn the_token_goes_to_the_hub_and_not_to_its_storage() {
    let checkpoint = Checkpoint::new();
    let hub = Hub { token: Some("right-token"), ..Hub::of(checkpoint.write()) };
    let hub_url = Some(hub.serve());
    let load = |token: Option<&str>| {
        let hub_token = token.map(String::from);
        load_with(&Folders { hub_url: hub_url.clone(), hub_token, ..checkpoint.folders() }, "owner/name")
    };
    assert_fails(load(None), &["private or gated and needs HF_TOKEN"]);
    for wrong in ["wrong-token", "wrong\ntoken"] {
        assert!(!assert_fails(load(Some(wrong)), &["check", "HF_TOKEN"]).contains("wrong"));
    }
    load(Some("right-token")).unwrap();
    let [to_storage] = &hub.requests_with(" /storage/")[..] else { panic!("the weights are one request") };
    assert!(!to_storage.contains("right-token"), "{to_storage}");
}

#[test]
fn a_damaged_or_cut_download_leaves_nothing_half_made_and_keeps_whole_shards() {
    for fault in [Fault::FlippedBit, Fault::Cut] {
        let checkpoint = Checkpoint { shards: 3, ..Checkpoint::new() };
        let hub = Hub::of(checkpoint.write());
        let failure = load(&checkpoint, "owner/name", Some(&Hub { fault, ..hub.clone() }));
        assert_fails(failure, &["cannot download", "model-00003-of-00003.safetensors", "try again"]);
        let blobs = fs::read_dir(cached(&checkpoint, "blobs")).unwrap();
        assert_eq!(blobs.count(), 5, "the config, the tokenizer, the index and two shards");
        assert!(!cached(&checkpoint, "refs/main").exists());
        assert_fails(load(&checkpoint, &format!("owner/name@{COMMIT}"), None), &["00003-of", "HF_HUB_OFFLINE"]);
        load(&checkpoint, "owner/name", Some(&hub)).unwrap();
        assert_eq!(hub.requests_with(" /storage/").len(), 4, "only the last shard is fetched twice");
    }
}

#[test]
fn a_failed_download_of_an_optional_file_is_not_taken_for_its_absence() {
    let checkpoint = Checkpoint::new();
    fs::write(checkpoint.write().join("tokenizer_config.json"), "down").unwrap();
    let name = format!("owner/name@{COMMIT}");
    assert_fails(load(&checkpoint, &name, Some(&Hub::of(checkpoint.write()))), &["tokenizer_config.json", "503"]);
    assert_fails(load(&checkpoint, &name, None), &["HF_HUB_OFFLINE"]);
}

#[test]
fn a_model_that_cannot_run_is_refused_without_downloading_its_weights() {
    let mut checkpoint = Checkpoint::new();
    checkpoint.config["model_type"] = "gemma3".into();
    let hub = Hub::of(checkpoint.write());
    assert_fails(load(&checkpoint, "owner/name", Some(&hub)), &["gemma3"]);
    assert_eq!(hub.requests_with("safetensors"), [""; 0]);

    let checkpoint = Checkpoint::new();
    let hub = Hub::of(checkpoint.write());
    fs::rename(hub.folder.join("model.safetensors"), hub.folder.join("pytorch_model.bin")).unwrap();
    assert_fails(load(&checkpoint, "owner/name", Some(&hub)), &["pickled weights are not read"]);
}

#[test]
fn a_wrong_name_says_what_a_name_can_be() {
    let checkpoint = Checkpoint::new();
    let hub = Hub::of(checkpoint.write());
    for (name, cause) in [
        ("owner/other", "the hub has no model owner/other"),
        ("../nowhere", "is not a folder, a Hugging Face id"),
        ("owner/name@../..", "OWNER/NAME@REVISION"),
        ("synthetic:huge", "use synthetic:tiny"),
    ] {
        assert_fails(load(&checkpoint, name, Some(&hub)), &[cause]);
    }
}
