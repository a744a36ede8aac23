//! Downloads from a stand-in for the hub.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use joulemux_model::{Folders, Model};
use serde_json::json;

use crate::checkpoint::{Checkpoint, TOKENS, logits};
use crate::mock_hub::{COMMIT, CUT_BYTES, Fault, Hub, OLD_COMMIT, UNAVAILABLE};

fn load_with(folders: &Folders, name: &str) -> Result<Vec<Vec<i32>>, String> {
    Model::load(name, folders, &|_| ()).map(|model| logits(&model, &TOKENS)).map_err(|error| error.to_string())
}

/// Offline without a hub.
fn load(checkpoint: &Checkpoint, name: &str, hub: Option<&Hub>) -> Result<Vec<Vec<i32>>, String> {
    load_with(&Folders { hub_url: hub.map(Hub::serve), ..checkpoint.folders() }, name)
}

fn expected(checkpoint: &Checkpoint) -> Vec<Vec<i32>> {
    logits(&checkpoint.load().unwrap(), &TOKENS)
}

fn cached(checkpoint: &Checkpoint, path: &str) -> PathBuf {
    checkpoint.folders().hub_cache.join("models--owner--name").join(path)
}

#[track_caller]
fn assert_fails(result: Result<Vec<Vec<i32>>, String>, causes: &[&str]) -> String {
    let Err(error) = result else { panic!("the load succeeded") };
    assert!(causes.iter().all(|cause| error.contains(cause)), "{error}");
    error
}

#[test]
fn a_model_is_downloaded_into_the_standard_cache_and_then_needs_no_hub() {
    for (shards, file) in [(1, "model.safetensors"), (3, "model-00002-of-00003.safetensors")] {
        let checkpoint = Checkpoint { shards, ..Checkpoint::new() };
        let expected = Ok(logits(&checkpoint.load().unwrap(), &TOKENS));
        let hub = Hub::of(checkpoint.write());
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
    let new = Checkpoint::new();
    let mut old = Checkpoint::new();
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
fn a_name_keeps_its_commit_when_another_tool_follows_the_branch() {
    let new = Checkpoint::new();
    let mut old = Checkpoint::new();
    old.tensors.get_mut("lm_head.weight").unwrap().1[0] = 1.0;
    let hub = Hub { old_folder: old.write(), ..Hub::of(new.write()) };
    let pinned = load(&new, "owner/name", Some(&Hub { is_behind: true, ..hub.clone() }));
    assert_eq!(pinned, Ok(expected(&old)));
    // The cache of another tool, or of the first release, has no pin yet.
    fs::remove_file(cached(&new, "refs/.joulemux/main")).unwrap();
    assert_eq!(load(&new, "owner/name", Some(&hub)), pinned);

    fs::write(cached(&new, "refs/main"), COMMIT).unwrap();
    assert_eq!(load(&new, "owner/name", Some(&hub)), pinned);
    fs::remove_dir_all(cached(&new, "snapshots")).unwrap();
    assert_eq!(load(&new, "owner/name", Some(&hub)), pinned, "a deleted model comes back at its commit");
    assert_eq!(fs::read_to_string(cached(&new, "refs/main")).unwrap(), COMMIT);

    fs::write(cached(&new, "refs/.joulemux/main"), "\0\0").unwrap();
    assert_fails(load(&new, "owner/name", Some(&hub)), &["refs/.joulemux/main", "names no commit"]);
    fs::remove_dir_all(cached(&new, "refs")).unwrap();
    assert_eq!(load(&new, "owner/name", Some(&hub)), Ok(expected(&new)));
}

#[test]
fn a_cut_or_stalled_download_goes_on_from_where_it_stopped() {
    for fault in [Fault::Cut, Fault::Stall] {
        let checkpoint = Checkpoint::new();
        let hub = Hub { fault, ..Hub::of(checkpoint.write()) };
        let folders =
            Folders { hub_url: Some(hub.serve()), hub_timeout: Duration::from_secs(3), ..checkpoint.folders() };
        assert_eq!(load_with(&folders, "owner/name"), Ok(expected(&checkpoint)));
        assert!(hub.requests_with(" /storage/")[1].contains(&format!("range: bytes={CUT_BYTES}-")));
    }
}

#[test]
fn a_download_that_fails_keeps_its_whole_shards_and_leaves_no_bad_one() {
    for (fault, last_range) in [(Fault::FlippedBit, None), (Fault::CutWithoutRanges, Some("range: bytes=5000-"))] {
        let checkpoint = Checkpoint { shards: 3, ..Checkpoint::new() };
        let hub = Hub::of(checkpoint.write());
        let failure = load(&checkpoint, "owner/name", Some(&Hub { fault, ..hub.clone() }));
        assert_fails(failure, &["cannot download", "model-00003-of-00003.safetensors", "try again"]);
        assert!(!cached(&checkpoint, "refs").exists());
        assert_fails(load(&checkpoint, &format!("owner/name@{COMMIT}"), None), &["00003-of", "HF_HUB_OFFLINE"]);

        hub.requests.lock().unwrap().clear();
        assert_eq!(load(&checkpoint, "owner/name", Some(&hub)), Ok(expected(&checkpoint)));
        let [request] = &hub.requests_with(" /storage/")[..] else { panic!("only the last shard is fetched again") };
        assert_eq!(request.lines().find(|line| line.starts_with("range")), last_range);
        let blobs = fs::read_dir(cached(&checkpoint, "blobs")).unwrap();
        assert_eq!(blobs.count(), 6, "the config, the tokenizer, the index and three shards");
    }
}

#[test]
fn what_an_earlier_run_left_is_checked_before_it_is_used() {
    let checkpoint = Checkpoint::new();
    let hub = Hub::of(checkpoint.write());
    load(&checkpoint, "owner/name", Some(&hub)).unwrap();
    let blob = fs::canonicalize(cached(&checkpoint, &format!("snapshots/{COMMIT}/model.safetensors"))).unwrap();
    let whole = fs::read(&blob).unwrap();
    for (left, requests) in [(whole.clone(), 1), (vec![0; 100], 2), ([&whole[..], b"more"].concat(), 2)] {
        fs::remove_file(&blob).unwrap();
        // With its converted weights, the model would need no download.
        fs::remove_dir_all(checkpoint.folders().converted).unwrap();
        fs::write(blob.with_extension("joulemux.incomplete"), left).unwrap();
        hub.requests.lock().unwrap().clear();
        load(&checkpoint, "owner/name", Some(&hub)).unwrap();
        assert!(fs::read(&blob).unwrap() == whole);
        assert_eq!(hub.requests_with(" /storage/").len(), requests);
    }
}

#[test]
fn loads_at_the_same_time_download_each_file_once() {
    let checkpoint = Checkpoint::new();
    let hub = Hub::of(checkpoint.write());
    let folders = Folders { hub_url: Some(hub.serve()), ..checkpoint.folders() };
    let expected = expected(&checkpoint);
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_eq!(load_with(&folders, "owner/name").as_ref(), Ok(&expected)));
        }
    });
    assert_eq!(hub.requests_with(" /storage/").len(), 1);
}

#[test]
fn a_refusal_that_passes_is_tried_again() {
    let checkpoint = Checkpoint::new();
    fs::write(checkpoint.write().join("generation_config.json"), "{}").unwrap();
    let hub = Hub::of(checkpoint.write());
    hub.injected_errors.lock().unwrap().extend([
        ("main/config.json", "429 Too Many Requests"),
        ("generation_config.json", "404 Not Found"),
        ("GET /storage", UNAVAILABLE),
        ("GET /storage", "429 Too Many Requests\r\nRetry-After: 1"),
    ]);
    assert_eq!(load(&checkpoint, "owner/name", Some(&hub)), Ok(expected(&checkpoint)));
    assert_eq!(hub.injected_errors.lock().unwrap().len(), 0);
    assert!(cached(&checkpoint, &format!("snapshots/{COMMIT}/generation_config.json")).exists());
}

#[test]
fn a_404_without_a_reason_is_not_remembered() {
    let checkpoint = Checkpoint::new();
    fs::write(checkpoint.write().join("generation_config.json"), "{}").unwrap();
    let hub = Hub::of(checkpoint.write());
    hub.injected_errors.lock().unwrap().extend([("generation_config.json", "404 Not Found"); 2]);
    for is_fetched in [false, true] {
        load(&checkpoint, "owner/name", Some(&hub)).unwrap();
        assert_eq!(cached(&checkpoint, &format!("snapshots/{COMMIT}/generation_config.json")).exists(), is_fetched);
    }
}

#[test]
fn a_404_without_a_reason_is_not_believed_against_the_list_of_files() {
    let checkpoint = Checkpoint::new();
    fs::write(checkpoint.write().join("generation_config.json"), "{}").unwrap();
    let hub = Hub { lists_files: true, ..Hub::of(checkpoint.write()) };
    let bare_404 = "404 Not Found\r\nRetry-After: 0";
    hub.injected_errors.lock().unwrap().extend([("generation_config.json", bare_404); 3]);
    hub.injected_errors.lock().unwrap().push(("chat_template.jinja", bare_404));
    load(&checkpoint, "owner/name", Some(&hub)).unwrap();
    assert!(cached(&checkpoint, &format!("snapshots/{COMMIT}/generation_config.json")).exists());
    assert!(cached(&checkpoint, &format!(".no_exist/{COMMIT}/chat_template.jinja")).exists());
}

#[test]
fn a_small_file_that_has_changed_in_the_cache_is_refused_until_it_is_deleted() {
    let checkpoint = Checkpoint::new();
    let hub = Hub::of(checkpoint.write());
    let sound = load(&checkpoint, "owner/name", Some(&hub));
    let blob = fs::canonicalize(cached(&checkpoint, &format!("snapshots/{COMMIT}/tokenizer.json"))).unwrap();
    fs::write(&blob, fs::read_to_string(&blob).unwrap().replace("w5", "x5")).unwrap();
    assert_fails(load(&checkpoint, "owner/name", Some(&hub)), &["tokenizer.json", "differs", blob.to_str().unwrap()]);
    fs::remove_file(&blob).unwrap();
    assert_eq!(load(&checkpoint, "owner/name", Some(&hub)), sound);
}

#[test]
fn a_model_with_an_adapter_is_refused_without_downloading_its_weights() {
    let checkpoint = Checkpoint::new();
    fs::write(checkpoint.write().join("adapter_config.json"), "{}").unwrap();
    let hub = Hub::of(checkpoint.write());
    assert_fails(load(&checkpoint, "owner/name", Some(&hub)), &["has an adapter"]);
    assert_eq!(hub.requests_with("safetensors"), [""; 0]);
}

#[test]
fn another_tools_cache_serves_while_the_hub_is_down() {
    let checkpoint = Checkpoint::new();
    let hub = Hub::of(checkpoint.write());
    let whole = load(&checkpoint, "owner/name", Some(&hub));
    fs::remove_dir_all(cached(&checkpoint, ".no_exist")).unwrap();
    hub.injected_errors.lock().unwrap().extend([("", UNAVAILABLE); 20]);
    hub.requests.lock().unwrap().clear();
    assert_eq!(load(&checkpoint, "owner/name", Some(&hub)), whole);
    assert_eq!(hub.requests_with("").len(), 1, "nothing says whether the model has more files");

    // `hf download` leaves a list of the commit's files.
    let mut tree = json!({"format_version": 1, "files": {"config.json": {}, "tokenizer.json": {}}});
    let path = cached(&checkpoint, &format!("trees/{COMMIT}.json"));
    fs::create_dir(path.parent().unwrap()).unwrap();
    fs::write(&path, tree.to_string()).unwrap();
    assert_eq!(load(&checkpoint, "owner/name", Some(&hub)), whole);
    assert_eq!(hub.requests_with("").len(), 1, "there is no further request");

    tree["files"]["generation_config.json"] = json!({});
    fs::write(&path, tree.to_string()).unwrap();
    assert_fails(load(&checkpoint, "owner/name", Some(&hub)), &["generation_config.json", "503"]);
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
    checkpoint.config["model_type"] = "gemma2".into();
    let hub = Hub::of(checkpoint.write());
    assert_fails(load(&checkpoint, "owner/name", Some(&hub)), &["gemma2"]);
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
