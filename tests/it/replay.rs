//! `joulemux replay`, with honest receipts and with correctly signed false ones.

use std::fs;
use std::time::UNIX_EPOCH;

use joulemux_receipts::{Log, LogStatement};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::support::{Machine, decode, gemm, need_simulator, statement, tensor, with};

fn save(machine: &Machine, name: &str, value: &Value) {
    fs::write(machine.path(name), value.to_string()).unwrap();
}

#[track_caller]
fn agrees(machine: &Machine, arguments: &str) -> Value {
    let report = machine.json(&format!("replay {arguments} --trust trust --data nowhere"));
    assert!(report["replayed"] == true && !machine.path("nowhere").exists(), "{report}");
    report
}

#[track_caller]
fn fails(machine: &Machine, arguments: &str, differs: Option<&str>, cause: &str) {
    let (report, error) = machine.expect(1, &format!("replay {arguments} --trust trust --json"));
    assert_eq!(serde_json::from_str::<Value>(&report).unwrap()["differs"].as_str(), differs, "{error}");
    assert!(error.contains(cause), "{error}");
}

/// Has the machine's own keys sign a response's claims again, after `edit`, as `forged.json`.
fn forge(machine: &Machine, response: &Value, subject_sha256: [u8; 32], edit: impl FnOnce(&mut Value)) {
    let mut signed: Value = serde_json::from_str(&statement(&response["receipt"])).unwrap();
    let id = format!("{:032x}", UNIX_EPOCH.elapsed().unwrap().as_nanos());
    let mut predicate = signed["predicate"].take();
    predicate["id"] = json!(id);
    edit(&mut predicate);
    let subject_name = signed["subject"][0]["name"].as_str().unwrap().into();
    let forged = LogStatement { id, kind: "receipt", subject_name, subject_sha256, predicate };
    fs::write(
        machine.path("forged.json"),
        Log::open(&machine.path("data")).unwrap().append(forged).unwrap().to_string(),
    )
    .unwrap();
}

#[test]
fn tensor_jobs_replay_from_inline_data_refs_and_files() {
    let machine = Machine::without_drivers();
    machine.write_matrix("a.npy", &[1, 2, 3, 4]);
    machine.write_matrix("b.npy", &[5, 6, 7, 8]);
    let service = machine.serve("");
    machine.expect(0, "keys export trust");
    let weight = service.post("/v1/tensors", &fs::read(machine.path("b.npy")).unwrap()).1["ref"].take();
    let by_ref = with(&gemm("int8", 3, 2, 2), json!({"b": {"ref": weight}, "output": "ref", "nonce": "n"}));
    for job in [gemm("float32", 5, 300, 7), json!({"op": "softmax", "x": tensor("float32", 2, 9)}), by_ref.clone()] {
        let response = service.job(&job);
        save(&machine, "request.json", &job);
        save(&machine, "response.json", &response);
        assert_eq!(
            agrees(&machine, "response.json request.json --input b.npy")["digest"],
            response["output"]["digest"]
        );
    }
    fails(&machine, "response.json request.json", None, "--input");
    for (other, cause) in [
        (with(&by_ref, json!({"a": tensor("int8", 4, 2)})), "a is"),
        (with(&by_ref, json!({"nonce": "m"})), "nonce"),
        (with(&decode(1), json!({"nonce": "n"})), "gemm"),
    ] {
        save(&machine, "other.json", &other);
        fails(&machine, "response.json other.json --input b.npy", Some("input"), cause);
    }

    machine.expect(0, "run gemm a.npy b.npy --receipt r.json --nonce n");
    assert_eq!(agrees(&machine, "r.json --input a.npy --input b.npy --fabric reference")["fabric"], "reference");
    fails(&machine, "r.json --input b.npy --input a.npy", Some("input"), "a is");
    fails(&machine, "r.json", None, "--input A.npy --input B.npy");
}

#[test]
fn generations_and_completions_replay() {
    let machine = Machine::without_drivers();
    let service = machine.serve("--model synthetic:tiny");
    machine.expect(0, "keys export trust");
    let sampled = json!({"seed": null, "top_k": 50, "top_p": 0.9, "temperature": 3, "logprobs": 2});
    let job = with(&decode(150), json!({"temperature": 0, "stop": "never"}));
    for job in [with(&job, json!({"max_tokens": 0, "score_prompt": true})), with(&job, sampled), job.clone()] {
        let response = service.job(&job);
        save(&machine, "request.json", &job);
        save(&machine, "response.json", &response);
        let report = agrees(&machine, "response.json request.json");
        assert_eq!(report["digest"], response["output"]["digest"]);
        assert_eq!(report["tokens"], job["max_tokens"]);
    }
    assert_eq!(agrees(&machine, "response.json")["request_checked"], false);
    assert!(machine.expect(0, "replay response.json --trust trust").0.contains("150 after a prompt of 12"));
    for (field, value) in
        [("prompt", json!("Hello, World")), ("seed", json!(8)), ("max_tokens", json!(9)), ("stop", json!([]))]
    {
        save(&machine, "other.json", &with(&job, json!({field: value})));
        fails(&machine, "response.json other.json", Some("input"), field);
    }

    let chat =
        json!({"model": "synthetic:tiny", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9, "n": 1});
    let list = json!({"model": "synthetic:tiny", "prompt": ["one", "two", "three"], "echo": true, "logprobs": 1});
    for (path, request, id) in
        [("/v1/chat/completions", chat, "/id"), ("/v1/completions", list, "/usage/receipt_ids/1")]
    {
        let completion = service.post(path, request.to_string().as_bytes()).1;
        let id = completion.pointer(id).unwrap().as_str().unwrap();
        for (file, path) in [("job", "jobs/ID"), ("receipt", "receipts/ID"), ("transcript", "jobs/ID/transcript")] {
            fs::write(machine.path(file), service.get(&format!("/v1/{}", path.replace("ID", id))).1).unwrap();
        }
        save(&machine, "request", &request);
        save(&machine, "completion", &completion);
        for files in ["job request", "receipt transcript", "receipt request --transcript transcript"] {
            agrees(&machine, files);
        }
        fails(&machine, "receipt request", None, "--transcript");
        fails(&machine, "response.json transcript", None, "SHA-256");
        assert!(machine.expect(1, "replay completion request --trust trust").1.contains("usage.receipt_id"));
    }
}

#[test]
fn a_generation_replays_on_another_fabric() {
    if !need_simulator() {
        return;
    }
    let machine = Machine::new().without_vulkan();
    let response = machine.json("run decode --model synthetic:tiny hi --max-tokens 3 --fabric cpu");
    save(&machine, "response.json", &response);
    machine.expect(0, "keys export trust");
    assert_eq!(agrees(&machine, "response.json --fabric cuda")["fabric"], "cuda:0");
}

#[test]
fn a_signed_lie_about_a_generation_is_named() {
    let machine = Machine::without_drivers().with("HF_HUB_OFFLINE", "1");
    let response = machine.json("run decode --model synthetic:tiny hello --max-tokens 8 --temperature 1");
    machine.expect(0, "keys export trust");
    let lie = |edit_transcript: fn(&mut Value), edit_claims: fn(&mut Value)| {
        let mut transcript = serde_json::from_str(response["transcript"].as_str().unwrap()).unwrap();
        edit_transcript(&mut transcript);
        save(&machine, "transcript", &transcript);
        forge(&machine, &response, Sha256::digest(transcript.to_string()).into(), edit_claims);
    };
    let files = "forged.json transcript";
    lie(|_| (), |_| ());
    agrees(&machine, files);
    lie(|it| it["output"]["tokens"][3] = json!(it["output"]["tokens"][3].as_u64().unwrap() ^ 1), |_| ());
    fails(&machine, files, Some("output"), "generated token 3");
    lie(|it| it["output"]["digest"] = json!("sha256:00"), |_| ());
    fails(&machine, files, Some("output"), "digest of the logits");
    lie(|it| it["output"]["text"] = json!("I agree."), |_| ());
    fails(&machine, files, Some("output"), "what the tokens spell");
    lie(|_| (), |claims| claims["arithmetic_version"] = json!(999));
    fails(&machine, files, Some("arithmetic_version"), "999");
    lie(|_| (), |claims| claims["model"]["sha256"]["weights"] = json!("0".repeat(64)));
    fails(&machine, files, Some("model"), "the weights of synthetic:tiny");

    lie(|_| (), |claims| claims["model"]["name"] = json!("trust"));
    fails(&machine, files, None, "the receipt names the model \"trust\"; pass --model");
    agrees(&machine, &format!("{files} --model synthetic:tiny"));
}

#[test]
fn a_signed_lie_about_a_product_is_named() {
    let machine = Machine::without_drivers();
    machine.write_matrix("a.npy", &[1, 2, 3, 4]);
    let response = machine.json("run gemm a.npy a.npy");
    machine.expect(0, "keys export trust");
    forge(&machine, &response, [0; 32], |claims| claims["output"]["digest"] = json!(format!("sha256:{:064}", 0)));
    fails(
        &machine,
        "forged.json --input a.npy --input a.npy",
        Some("output"),
        response["output"]["digest"].as_str().unwrap(),
    );
}

#[test]
fn a_receipt_holds_no_prompt_no_answer_and_no_hash_of_either() {
    let machine = Machine::without_drivers();
    let service = machine.serve("--model synthetic:tiny");
    let signed = |prompt: &str| {
        let job = with(&decode(12), json!({"prompt": prompt, "seed": 9876543210u64, "stop": "tuna", "fabric": "cpu"}));
        let response = service.job(&job);
        let text = statement(&response["receipt"]) + &response["receipt"].to_string();
        let output = &response["output"];
        let answer =
            [&output["text"], &output["tokens"], &response["salt"]].map(|part| part.to_string().replace('"', ""));
        for secret in answer.iter().map(String::as_str).chain([
            prompt,
            "tuna",
            "9876543210",
            &output["digest"].as_str().unwrap()[7..],
        ]) {
            assert!(!text.contains(secret), "{secret}");
        }
        let words = text.split(|letter: char| !letter.is_ascii_hexdigit());
        words.filter(|word| word.len() >= 16).map(String::from).collect::<Vec<_>>()
    };
    // A hash that could confirm a guess would be the same for the same job, and absent from another's.
    let [first, again, other] = ["swordfish", "swordfish", "jellyfish"].map(signed);
    assert!(first.iter().any(|hash| !again.contains(hash)), "the subject is salted");
    let telling: Vec<_> = first.iter().filter(|hash| again.contains(hash) && !other.contains(hash)).collect();
    assert!(telling.is_empty(), "{telling:?}");
}
