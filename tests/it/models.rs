//! Each family of models on every fabric, and the Hugging Face variables.

#[path = "../../model/tests/it/checkpoint.rs"]
#[expect(dead_code, reason = "the model crate's tests use the rest")]
pub(crate) mod checkpoint;
#[path = "../../model/tests/it/mock_hub.rs"]
#[expect(dead_code, reason = "as above")]
mod mock_hub;

use std::fs;
use std::process::Stdio;

use joulemux_testing::need;
use serde_json::json;

use self::checkpoint::{Checkpoint, FAMILIES, Family};
use self::mock_hub::{COMMIT, CUT_BYTES, Fault, Hub};
use crate::support::{Machine, eventually, with};

/// Keeps the machine's own caches, token and proxy out of the test.
fn isolated(mut machine: Machine) -> Machine {
    for name in ["HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN", "HF_TOKEN_PATH"] {
        machine = machine.with(name, "");
    }
    machine.with("HF_HOME", "hf").with("JOULEMUX_CACHE", "cache").with("NO_PROXY", "127.0.0.1")
}

#[test]
fn each_family_gives_one_answer_on_every_fabric() {
    let machine = isolated(Machine::new());
    let families = FAMILIES.map(Family::read);
    for (name, family) in FAMILIES.iter().zip(&families) {
        fs::rename(family.checkpoint.write(), machine.path(name)).unwrap();
    }
    let service = machine.serve(&FAMILIES.map(|name| format!("--model {name}")).join(" "));
    let admitted = |kind: &&str| need(kind, service.fabric(kind)["status"] == "admitted");
    let kinds: Vec<&str> = ["cpu", "cuda", "webgpu"].into_iter().filter(admitted).collect();
    for (name, Family { tokens, logits, .. }) in FAMILIES.iter().zip(&families) {
        let job = json!({"op": "decode", "model": name, "prompt": tokens[..6], "max_tokens": 2, "temperature": 0});
        let expected = service.job(&with(&job, json!({"fabric": "reference"})))["output"].take();
        let chosen = logits[5][expected["tokens"][0].as_u64().unwrap() as usize];
        assert!(logits[5].iter().all(|&logit| logit < chosen + 0.1), "{name} does not choose as transformers does");
        for kind in &kinds {
            assert_eq!(service.job(&with(&job, json!({"fabric": kind})))["output"], expected, "{name} on {kind}");
        }
    }

    // This Gemma's window is 12 tokens.
    let job =
        json!({"op": "decode", "model": "gemma3", "prompt": Vec::from_iter(0..20), "max_tokens": 2, "temperature": 0});
    let expected = service.job(&with(&job, json!({"fabric": "reference"})))["output"].take();
    for kind in &kinds {
        assert_eq!(service.job(&with(&job, json!({"fabric": kind})))["output"], expected, "past a window on {kind}");
    }
}

#[test]
fn converted_weights_that_are_damaged_while_serving_harm_no_answer_and_no_fabric() {
    let machine = isolated(Machine::without_drivers());
    let checkpoint = Checkpoint::new();
    fs::rename(checkpoint.write(), machine.path("toy")).unwrap();
    let service = machine.serve("--model toy");
    let job = json!({"op": "decode", "model": "toy", "prompt": [3, 9, 14], "max_tokens": 4, "temperature": 0, "fabric": "cpu"});
    let expected = service.job(&job)["output"].take();

    let path = fs::read_dir(machine.path("cache/models")).unwrap().next().unwrap().unwrap().path();
    let mut bytes = fs::read(&path).unwrap();
    bytes[8192..][..4096].fill(0);
    fs::write(&path, bytes).unwrap();
    let checked = service.job(&with(&job, json!({"cross_check": true})));
    assert_eq!((&checked["output"], &checked["cross_check"]["agreed"]), (&expected, &json!(true)));
    assert_eq!(service.fabric("cpu")["status"], "admitted");
}

const RUN: &str = "run decode --model owner/name w3 --max-tokens 2 --temperature 0 --fabric cpu";

#[test]
fn the_hugging_face_variables_are_honoured() {
    let checkpoint = Checkpoint::new();
    let hub = Hub { token: Some("right-token"), ..Hub::of(checkpoint.write()) };
    let machine = isolated(Machine::without_drivers()).with("HF_ENDPOINT", &hub.serve());
    assert!(machine.expect(1, RUN).1.contains("needs HF_TOKEN"));
    fs::create_dir_all(machine.path("hf")).unwrap();
    fs::write(machine.path("hf/token"), "wrong-token\n").unwrap();
    assert!(machine.expect(1, RUN).1.contains("does not accept the token"));

    let machine = machine.with("HF_TOKEN", "right-token");
    let expected = machine.json(RUN)["output"].take();
    assert!(machine.path(&format!("hf/hub/models--owner--name/snapshots/{COMMIT}/model.safetensors")).exists());

    let machine = machine.with("HF_HUB_OFFLINE", "1");
    let requests = hub.requests_with("");
    assert_eq!(machine.json(&RUN.replace("/name", &format!("/name@{COMMIT}")))["output"], expected);
    assert!(machine.expect(1, &RUN.replace("/name", "/name@v1")).1.contains("HF_HUB_OFFLINE"));
    assert_eq!(hub.requests_with(""), requests);
}

#[test]
fn a_download_that_is_killed_goes_on_in_the_next_run() {
    let checkpoint = Checkpoint::new();
    let hub = Hub { fault: Fault::Stall, ..Hub::of(checkpoint.write()) };
    let machine = isolated(Machine::without_drivers()).with("HF_ENDPOINT", &hub.serve());
    let machine = machine.with("HF_HUB_DOWNLOAD_TIMEOUT", "600");
    let mut child = machine.command(RUN).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    eventually("the first bytes of the weights", || {
        assert!(child.try_wait().unwrap().is_none());
        let mut blobs = fs::read_dir(machine.path("hf/hub/models--owner--name/blobs")).ok()?.flatten();
        blobs.find(|blob| blob.metadata().is_ok_and(|file| file.len() == CUT_BYTES as u64))
    });
    child.kill().unwrap();
    child.wait().unwrap();
    machine.expect(0, RUN);
    assert!(hub.requests_with(" /storage/")[1].contains(&format!("range: bytes={CUT_BYTES}-")));
}

#[test]
fn a_proxy_is_never_bypassed() {
    let checkpoint = Checkpoint::new();
    let hub = Hub::of(checkpoint.write());
    let machine = isolated(Machine::without_drivers()).with("HF_ENDPOINT", &hub.serve()).with("NO_PROXY", "");
    let machine = machine.with("ALL_PROXY", "gopher://user:secret@127.0.0.1:70");
    let (_, error) = machine.expect(1, RUN);
    assert!(error.contains("ALL_PROXY is not") && !error.contains("secret"), "{error}");
    assert_eq!(hub.requests_with(""), [""; 0]);

    let (proxy_url, connections) = Hub::serve_socks();
    machine.with("ALL_PROXY", &proxy_url).expect(0, RUN);
    assert_eq!(connections.try_iter().count(), hub.requests_with("").len());
}
