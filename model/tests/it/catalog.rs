//! The cached models by name: listing and removing them, and loading one whose own files are gone.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use joulemux_model::{CachedModel, Error, Folders, Model, Progress};
use serde_json::json;

use crate::checkpoint::{Checkpoint, FAMILIES, Family, TOKENS, logits};
use crate::mock_hub::{COMMIT, Fault, Hub, OLD_COMMIT};

fn online(checkpoint: &Checkpoint, hub: &Hub) -> Folders {
    Folders { hub_url: Some(hub.serve()), ..checkpoint.folders() }
}

fn load(name: &str, folders: &Folders) -> Model {
    Model::load(name, folders, &|_| ()).unwrap()
}

fn names(folders: &Folders) -> Vec<String> {
    CachedModel::list(folders).into_iter().map(|model| model.name).collect()
}

fn repository(folders: &Folders) -> PathBuf {
    folders.hub_cache.join("models--owner--name")
}

fn count(folder: &Path) -> usize {
    fs::read_dir(folder).unwrap().count()
}

#[track_caller]
fn assert_same(model: &Model, original: &Model) {
    assert_eq!(model.digests(), original.digests());
    assert_eq!(logits(model, &TOKENS), logits(original, &TOKENS));
}

#[test]
fn what_was_downloaded_is_listed_with_its_size_and_removed_whole() {
    let checkpoint = Checkpoint { shards: 3, ..Checkpoint::new() };
    let hub = Hub::of(checkpoint.write());
    let folders = online(&checkpoint, &hub);
    load("owner/name@main", &folders);
    let [model] = &CachedModel::list(&folders)[..] else { panic!("{:?}", names(&folders)) };
    let hub_bytes: u64 = fs::read_dir(&hub.folder).unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum();
    assert_eq!((&*model.name, model.hub_bytes, model.commit.as_deref()), ("owner/name", hub_bytes, Some(COMMIT)));
    assert!(model.converted_bytes > model.file.as_ref().unwrap().metadata().unwrap().len());

    let removed = CachedModel::remove("owner/name", &folders).unwrap();
    assert_eq!((removed.freed_bytes, removed.kept_bytes), (model.bytes, 0));
    assert_eq!((names(&folders).len(), count(&folders.converted), repository(&folders).exists()), (0, 0, false));
    for name in ["owner/name", "..", "../model", "", hub.folder.to_str().unwrap()] {
        assert!(matches!(CachedModel::remove(name, &folders), Err(Error::NotFound(_))), "{name}");
    }
}

#[test]
fn what_another_name_needs_stays_until_that_is_removed_too() {
    let checkpoint = Checkpoint::new();
    let hub = Hub { old_folder: checkpoint.write(), ..Hub::of(checkpoint.write()) };
    let folders = online(&checkpoint, &hub);
    let by_commit = format!("owner/name@{COMMIT}");
    for pair in [["owner/name", "owner/name@v1"], ["owner/name", &by_commit], [&by_commit, "owner/name"]] {
        for name in pair {
            load(name, &folders);
        }
        assert!(CachedModel::remove(pair[0], &folders).unwrap().kept_bytes > 0);
        assert_eq!(names(&folders), [pair[1]]);
        let left = CachedModel::find(pair[1], &folders).unwrap();
        assert!(left.file.is_some() && left.hub_bytes > hub.folder.join("model.safetensors").metadata().unwrap().len());
        CachedModel::remove(pair[1], &folders).unwrap();
        assert_eq!((count(&folders.converted), repository(&folders).exists()), (0, false), "{pair:?}");
    }
}

#[test]
fn files_that_another_tool_downloaded_or_uses_stay() {
    let checkpoint = Checkpoint::new();
    let folders = online(&checkpoint, &Hub::of(checkpoint.write()));
    let link = |commit: &str, file: &str| repository(&folders).join("snapshots").join(commit).join(file);
    load("owner/name", &folders);
    fs::create_dir(link(OLD_COMMIT, "")).unwrap();
    symlink(fs::read_link(link(COMMIT, "tokenizer.json")).unwrap(), link(OLD_COMMIT, "tokenizer.json")).unwrap();
    CachedModel::remove("owner/name", &folders).unwrap();
    assert!(link(OLD_COMMIT, "tokenizer.json").exists() && !link(COMMIT, "").exists());

    // Without its notes, the cache is as another tool would have filled it.
    load("owner/name", &folders);
    fs::remove_dir_all(repository(&folders).join(".joulemux")).unwrap();
    let hub_bytes = CachedModel::find("owner/name", &folders).unwrap().hub_bytes;
    assert_eq!(CachedModel::remove("owner/name", &folders).unwrap().kept_bytes, hub_bytes);
    load("owner/name", &checkpoint.folders());
}

#[test]
fn an_unfinished_download_and_weights_without_a_name_can_be_removed() {
    let mut checkpoint = Checkpoint::new();
    let hub = Hub { fault: Fault::FlippedBit, ..Hub::of(checkpoint.write()) };
    checkpoint.load().unwrap();
    fs::remove_file(hub.folder.join("model.safetensors")).unwrap();
    checkpoint.tensors.get_mut("lm_head.weight").unwrap().1[0] = 1.0;
    checkpoint.shards = 3;
    checkpoint.load().unwrap();
    let folders = online(&checkpoint, &hub);
    assert!(Model::load("owner/name", &folders, &|_| ()).is_err());

    let listed = names(&folders);
    let [folder, replaced, download] = &listed[..] else { panic!("{listed:?}") };
    assert!(replaced.ends_with(".bin") && download == "owner/name", "{listed:?}");
    let in_use = CachedModel::find(folder, &folders).unwrap().file.unwrap();
    assert!(matches!(
        CachedModel::remove(in_use.file_name().unwrap().to_str().unwrap(), &folders),
        Err(Error::InUse(_))
    ));
    let own_files = count(&hub.folder);
    for name in &listed {
        assert!(CachedModel::remove(name, &folders).unwrap().freed_bytes > 0);
    }
    assert_eq!((names(&folders).len(), repository(&folders).exists(), count(&hub.folder)), (0, false, own_files));
}

#[test]
fn a_folder_of_each_family_works_without_its_weights_and_then_without_the_rest() {
    let mut tied = Checkpoint { shards: 3, ..Checkpoint::new() };
    tied.config["tie_word_embeddings"] = json!(true);
    tied.tensors.insert("lm_head.weight".into(), tied.tensors["model.embed_tokens.weight"].clone());
    let mut untied = Checkpoint::new();
    untied.config["tie_word_embeddings"] = json!(true);
    for checkpoint in FAMILIES.map(|name| Family::read(name).checkpoint).into_iter().chain([tied, untied]) {
        let folder = checkpoint.write();
        let original = checkpoint.load_from(&folder).unwrap();
        let files = fs::read_dir(&folder).unwrap().map(|file| file.unwrap().path());
        for weights in files.filter(|path| path.extension().unwrap() == "safetensors") {
            fs::remove_file(weights).unwrap();
        }
        assert_same(&checkpoint.load_from(&folder).unwrap(), &original);
        fs::write(folder.join("pytorch_model.bin"), "newer").unwrap();
        assert!(checkpoint.load_from(&folder).is_err(), "the old weights stood in for others");
        fs::remove_dir_all(&folder).unwrap();
        assert_same(&checkpoint.load_from(&folder).unwrap(), &original);
    }
}

#[test]
fn a_download_works_without_the_hubs_cache_and_damage_is_never_served() {
    let checkpoint = Checkpoint::new();
    let hub = Hub::of(checkpoint.write());
    let folders = online(&checkpoint, &hub);
    let original = load("owner/name", &folders);
    fs::remove_dir_all(&folders.hub_cache).unwrap();
    hub.requests.lock().unwrap().clear();
    assert_same(&load("owner/name", &folders), &original);
    assert_eq!(hub.requests_with(""), [""; 0]);

    let entries = fs::read_dir(&folders.catalog).unwrap().map(|entry| entry.unwrap().path());
    let entry = entries.into_iter().find(|entry| entry.join("outline.bin").exists()).unwrap();
    let converted = CachedModel::find("owner/name", &folders).unwrap().file.unwrap();
    for path in [entry.join("outline.bin"), entry.join("tokenizer.json"), converted] {
        let mut bytes = fs::read(&path).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        fs::write(&path, bytes).unwrap();
        assert!(Model::load("owner/name", &checkpoint.folders(), &|_| ()).is_err(), "{path:?}");
        assert_same(&load("owner/name", &folders), &original);
        fs::remove_dir_all(&folders.hub_cache).unwrap();
    }
}

#[test]
fn the_same_weights_are_converted_once_whatever_their_folder_and_settings() {
    let copies = [2, 3, 4].map(|end_token| {
        let mut checkpoint = Checkpoint::new();
        checkpoint.config["eos_token_id"] = json!(end_token);
        checkpoint
    });
    let folders = copies[0].folders();
    let conversions = AtomicUsize::new(0);
    let note = |progress: Progress<'_>| {
        _ = conversions.fetch_add((progress.done_bytes == progress.total_bytes).into(), Ordering::Relaxed)
    };
    thread::scope(|scope| {
        for folder in copies.each_ref().map(Checkpoint::write) {
            let (folders, note) = (&folders, &note);
            scope.spawn(move || Model::load(folder.to_str().unwrap(), folders, note).unwrap());
        }
    });
    assert_eq!((conversions.into_inner(), count(&folders.converted), names(&folders).len()), (1, 1, 3));
}

#[test]
fn a_model_that_cannot_fit_is_refused_before_its_weights_are_downloaded() {
    let checkpoint = Checkpoint::new();
    let weight_bytes = checkpoint.load().unwrap().plan().weight_bytes();
    let hub = Hub::of(checkpoint.write());
    let folders = online(&checkpoint, &hub);
    let refused = Model::load_within("owner/name", &folders, weight_bytes - 1, &|_| ());
    assert!(matches!(refused, Err(Error::TooLarge { .. })));
    assert_eq!(hub.requests_with(".safetensors"), [""; 0]);
    Model::load_within("owner/name", &folders, weight_bytes, &|_| ()).unwrap();
}
