//! Each family of models on every fabric, and the Hugging Face variables.

#[path = "../../model/tests/it/checkpoint.rs"]
#[expect(dead_code, reason = "the model crate's tests use the rest")]
pub(crate) mod checkpoint;
#[path = "../../model/tests/it/mock_hub.rs"]
#[expect(dead_code, reason = "as above")]
pub(crate) mod mock_hub;

use std::fs;
use std::process::Stdio;

use joulemux_testing::need;
use serde_json::{Value, json};

use self::checkpoint::{Checkpoint, FAMILIES, Family};
use self::mock_hub::{COMMIT, CUT_BYTES, Fault, Hub};
use crate::support::{Machine, eventually, with};

/// Keeps the machine's own caches, token and proxy out of the test.
pub(crate) fn isolated(mut machine: Machine) -> Machine {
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
}

/// A greedy job on the `cpu` fabric.
fn greedy(model: &str, prompt: &[u64], max_tokens: u32) -> Value {
    json!({
        "op": "decode", "model": model, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "logprobs": 0,
        "ignore_eos": true, "fabric": "cpu",
    })
}

fn prompt(tokens: u64) -> Vec<u64> {
    (0..tokens).map(|position| position * position % 37).collect()
}

#[test]
fn a_sliding_model_moves_between_fabrics_and_reuses_only_the_rows_that_it_still_has() {
    let machine = isolated(Machine::without_drivers());
    fs::rename(Family::read("gemma3").checkpoint.write(), machine.path("gemma")).unwrap();
    let service = machine.serve("--model gemma");
    let alone = |job: &Value| service.job(&with(job, json!({"prefix_cache": false})))["output"].take();
    let long = greedy("gemma", &prompt(700), 3);
    let moving = json!({"fabric": null, "fabric_schedule": ["cpu", "reference"]});
    assert_eq!(alone(&with(&long, moving)), service.job(&long)["output"]);

    for (shared, cached_tokens) in [(100, 0), (600, 600)] {
        let job = greedy("gemma", &[prompt(shared), vec![38, 39]].concat(), 2);
        let answer = service.job(&job);
        assert_eq!((&answer["output"], &answer["cached_tokens"]), (&alone(&job), &json!(cached_tokens)));
    }
}

#[test]
fn long_rope_takes_over_at_every_position_once_a_sequence_outgrows_the_original_context() {
    let machine = isolated(Machine::without_drivers());
    for name in ["both", "short_factor", "long_factor"] {
        let mut checkpoint = Family::read("phi4_mini").checkpoint;
        checkpoint.config["original_max_position_embeddings"] = 24.into();
        let scaling = &mut checkpoint.config["rope_scaling"];
        if let Some(factors) = scaling.get(name).cloned() {
            scaling["short_factor"] = factors.clone();
            scaling["long_factor"] = factors;
        }
        fs::rename(checkpoint.write(), machine.path(name)).unwrap();
    }
    let service = machine.serve("--model both --model short_factor --model long_factor");
    let job = greedy("both", &prompt(22), 6);
    // The cross-check computes it again as one prefill.
    let answer = service.job(&with(&job, json!({"cross_check": true})));
    assert_eq!(answer["cross_check"]["agreed"], true);
    let output = &answer["output"];
    let moving = json!({"fabric": null, "fabric_schedule": ["cpu", "reference"]});
    assert_eq!(service.job(&with(&job, moving))["output"], *output);

    let mut tokens = prompt(22);
    for step in 0..6 {
        let next = |model| service.job(&greedy(model, &tokens, 1))["output"]["logprobs"][0].take();
        let expected = &output["logprobs"][step];
        let is_long = tokens.len() > 24;
        let matches = ["both", "short_factor", "long_factor"].map(|model| next(model) == *expected);
        assert_eq!(matches, [true, !is_long, is_long], "after {} tokens", tokens.len());
        tokens.push(output["tokens"][step].as_u64().unwrap());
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
