//! `OWNER/NAME:QUANT`, on a stand-in for the hub.

use std::fs;

use joulemux_model::{CachedModel, Error, Folders, Model};
use sha2::{Digest, Sha256};

use super::file::{GgufFile, Value};
use super::{Scratch, assert_refused};
use crate::checkpoint::{TOKENS, logits};
use crate::mock_hub::{COMMIT, CUT_BYTES, Fault, Hub, OLD_COMMIT, UNAVAILABLE};

const CACHE: &str = "hub/models--owner--name";

/// Files differ in their context, so that a model shows which it came from.
fn with_context(context: u32) -> GgufFile {
    GgufFile::seeded().with("llama.context_length", Value::Count(context))
}

fn hub(scratch: &Scratch) -> Hub {
    scratch.write("new/README.md", b"");
    scratch.write("new/a-mmproj-Q4_K_M.gguf", b"");
    scratch.write("new/m.q4_k_m.gguf", &with_context(100).bytes());
    scratch.write("old/m.q4_k_m.gguf", &with_context(200).bytes());
    for (name, part) in with_context(300).split("m-Q8_0") {
        scratch.write(&format!("new/large/{name}"), &part.bytes());
    }
    Hub { lists_files: true, old_folder: scratch.path("old"), ..Hub::of(scratch.path("new")) }
}

/// Offline without a hub.
fn load(scratch: &Scratch, name: &str, hub: Option<&Hub>) -> Result<Model, String> {
    let folders = Folders { hub_url: hub.map(Hub::serve), ..scratch.folders() };
    Model::load(name, &folders, &|_| ()).map_err(|error| error.to_string())
}

#[track_caller]
fn context_and_commit(loaded: Result<Model, String>) -> (usize, String) {
    let model = loaded.unwrap();
    (model.plan().shape().context, model.digests().commit.clone().unwrap())
}

#[test]
fn a_tag_downloads_its_file_or_its_parts_and_then_needs_no_hub() {
    let scratch = Scratch::new();
    let hub = hub(&scratch);
    assert_refused(load(&scratch, "owner/name:Q4_K_M", None), "HF_HUB_OFFLINE");
    for (name, context, commit) in [
        ("owner/name:Q4_K_M", 100, COMMIT),
        ("owner/name:q8_0", 300, COMMIT),
        ("owner/name:Q4_K_M@v1", 200, OLD_COMMIT),
        (&format!("owner/name@{OLD_COMMIT}:Q4_K_M"), 200, OLD_COMMIT),
    ] {
        assert_eq!(context_and_commit(load(&scratch, name, Some(&hub))), (context, commit.into()));
        assert_eq!(hub.requests_with("mmproj"), [""; 0]);
        hub.requests.lock().unwrap().clear();
        for hub in [Some(&hub), None] {
            assert_eq!(context_and_commit(load(&scratch, name, hub)), (context, commit.into()));
        }
        assert_eq!(hub.requests_with(""), [""; 0]);
    }
    let link = scratch.path(&format!("{CACHE}/snapshots/{COMMIT}/large/m-Q8_0-00003-of-00003.gguf"));
    assert!(fs::read_link(link).unwrap().starts_with("../../../blobs"));
}

#[test]
fn a_name_stays_pinned_and_a_cache_that_another_tool_filled_serves_offline() {
    let scratch = Scratch::new();
    let hub = hub(&scratch);
    let behind = Hub { is_behind: true, ..hub.clone() };
    for hub in [&behind, &hub] {
        assert_eq!(context_and_commit(load(&scratch, "owner/name:Q4_K_M", Some(hub))), (200, OLD_COMMIT.into()));
    }
    for own_folder in [".joulemux", "refs/.joulemux"] {
        fs::remove_dir_all(scratch.path(CACHE).join(own_folder)).unwrap();
    }
    assert_eq!(context_and_commit(load(&scratch, "owner/name:Q4_K_M", None)), (200, OLD_COMMIT.into()));
    assert_refused(load(&scratch, "owner/name:Q8_0", None), "HF_HUB_OFFLINE");
    assert_refused(load(&scratch, "owner/name", None), "as in owner/name:Q4_K_M");
}

#[test]
fn a_wrong_or_missing_tag_lists_those_that_exist() {
    let scratch = Scratch::new();
    let hub = hub(&scratch);
    let load = |name| load(&scratch, name, Some(&hub));
    assert_refused(load("owner/name:Q4_K"), "no GGUF file for Q4_K, but only for these: Q4_K_M, Q8_0");
    assert_refused(load("owner/other:Q4_K_M"), "the hub has no model owner/other:Q4_K_M");
    let advice = "name one by its type, as in owner/name:Q4_K_M. It has these: Q4_K_M, Q8_0";
    assert_refused(load("owner/name"), advice);
    // Many such repositories have a stub of a config.
    let other = Scratch::new();
    let hub = self::hub(&other);
    other.write("new/config.json", br#"{"model_type": "llama"}"#);
    assert_refused(self::load(&other, "owner/name", Some(&hub)), advice);
    assert_eq!(hub.requests_with(".gguf"), [""; 0]);

    let plain = Scratch::new();
    let hub = Hub { lists_files: true, ..Hub::of(plain.write("new/model.safetensors", b"").with_file_name("")) };
    assert_refused(self::load(&plain, "owner/name:Q4_K_M", Some(&hub)), "has no GGUF files; leave out `:Q4_K_M`");
}

#[test]
fn a_file_that_its_header_refuses_is_not_downloaded() {
    let mut with_q3_k = GgufFile::seeded();
    with_q3_k.tensor("blk.0.ffn_up.weight").type_id = 11;
    for (file, cause) in [
        (GgufFile::seeded().with("general.architecture", Value::Text("mamba")), "mamba"),
        (GgufFile::seeded().with("tokenizer.ggml.pre", Value::Text("viking")), "viking"),
        (with_q3_k, "Q3_K"),
    ] {
        let scratch = Scratch::new();
        let hub = hub(&scratch);
        scratch.write("new/m.q4_k_m.gguf", &file.bytes());
        assert_refused(load(&scratch, "owner/name:Q4_K_M", Some(&hub)), cause);
        assert!(["blobs", "refs"].iter().all(|folder| !scratch.path(CACHE).join(folder).exists()));
    }
}

#[test]
fn a_download_is_tried_again_resumed_and_checked() {
    let scratch = Scratch::new();
    let flipping = Hub { fault: Fault::FlippedBit, ..hub(&scratch) };
    assert_refused(load(&scratch, "owner/name:Q4_K_M", Some(&flipping)), "arrived damaged twice");

    let cutting = Hub { fault: Fault::Cut, ..hub(&scratch) };
    cutting.injected_errors.lock().unwrap().push(("/api/models", UNAVAILABLE));
    let model = load(&scratch, "owner/name:Q4_K_M", Some(&cutting)).unwrap();
    assert_eq!(model.digests().weights, hex::encode(Sha256::digest(with_context(100).bytes())));
    assert!(!cutting.requests_with(&format!("range: bytes={CUT_BYTES}-")).is_empty());
}

#[test]
fn a_file_that_cannot_fit_is_not_downloaded() {
    let scratch = Scratch::new();
    let folders = Folders { hub_url: Some(hub(&scratch).serve()), ..scratch.folders() };
    let weight_bytes = scratch.load("new/m.q4_k_m.gguf").unwrap().plan().weight_bytes();
    let load = |limit_bytes| Model::load_within("owner/name:Q4_K_M", &folders, limit_bytes, &|_| ());
    assert!(matches!(load(weight_bytes / 2), Err(Error::TooLarge { .. })));
    assert!(!scratch.path(CACHE).join("blobs").exists());
    load(2 * weight_bytes).unwrap();
}

#[test]
fn removing_one_tag_leaves_the_other_which_works_even_without_its_parts() {
    let scratch = Scratch::new();
    let hub = hub(&scratch);
    load(&scratch, "owner/name:Q4_K_M", Some(&hub)).unwrap();
    let original = load(&scratch, "owner/name:Q8_0", Some(&hub)).unwrap();
    CachedModel::remove("owner/name:q4_k_m", &scratch.folders()).unwrap();
    assert_refused(load(&scratch, "owner/name:Q4_K_M", None), "HF_HUB_OFFLINE");
    assert_eq!(fs::read_dir(scratch.path(CACHE).join("blobs")).unwrap().count(), 3);

    fs::remove_dir_all(scratch.path(CACHE)).unwrap();
    let model = load(&scratch, "owner/name:Q8_0", None).unwrap();
    assert_eq!((model.digests(), logits(&model, &TOKENS)), (original.digests(), logits(&original, &TOKENS)));
}
