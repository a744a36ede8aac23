//! What the service keeps of a completion, and who can learn of it.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use super::{CHAT, TEXT, chat, complete, events, list, start, text};
use crate::support::with;

fn holds(path: &Path, secret: &str) -> bool {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(Result::unwrap).any(|entry| holds(&entry.path(), secret)),
        Err(_) => fs::read(path).unwrap().windows(secret.len()).any(|bytes| bytes == secret.as_bytes()),
    }
}

#[test]
fn with_store_false_only_the_receipt_is_kept_and_the_answer_replays() {
    let (service, machine) = start();
    machine.expect(0, "keys export trust");
    let stored = complete(&service, CHAT, &chat(json!({"stop": "kept-word", "store": true})));
    assert!(stored["usage"].get("transcript").is_none());

    let private = json!({"stop": "secret-word", "store": false});
    let body = chat(private.clone());
    let send_with_key = || {
        let request = service.agent.post(format!("{}{CHAT}", service.url)).header("Idempotency-Key", "k");
        let answer = request.send(body.to_string()).unwrap().body_mut().read_to_vec().unwrap();
        serde_json::from_slice::<Value>(&answer).unwrap()
    };
    let prompts = with(&text(private), json!({"prompt": ["a", "b"]}));
    let answers = [
        (&body, complete(&service, CHAT, &body)),
        (&body, events(&service, CHAT, &body).find(|chunk| chunk.get("usage").is_some()).unwrap()),
        (&body, send_with_key()),
        (&prompts, list(&complete(&service, TEXT, &prompts)["choices"])[1].clone()),
    ];
    assert_eq!(send_with_key()["code"], "conflict");
    for (request, answer) in &answers {
        let id = answer["usage"]["receipt_id"].as_str().unwrap();
        assert_eq!(service.get(&format!("/v1/jobs/{id}/transcript")).0, 404);
        let job = service.get_json(&format!("/v1/jobs/{id}"));
        assert!(job["status"] == "succeeded" && job.get("output").is_none(), "{job}");
        fs::write(machine.path("job.json"), job.to_string()).unwrap();
        fs::write(machine.path("request.json"), request.to_string()).unwrap();
        fs::write(machine.path("transcript.json"), answer["usage"]["transcript"].as_str().unwrap()).unwrap();
        machine.expect(0, "replay job.json request.json --transcript transcript.json --trust trust");
    }
    let job = with(&body, json!({"op": "decode"}));
    assert!(service.job(&job)["transcript"].as_str().unwrap().contains("secret-word"));
    let queue = service.agent.post(format!("{}/v1/jobs", service.url)).header("Prefer", "respond-async");
    assert_eq!(queue.send(job.to_string()).unwrap().status(), 422);

    let found = || ["kept-word", "secret-word"].map(|word| holds(&machine.path("data"), word));
    assert_eq!(found(), [true, false]);
    service.stop();
    assert_eq!(found(), [true, false]);
}

#[test]
fn the_people_behind_one_caller_share_no_prefix_cache() {
    let (service, _machine) = start();
    let body = text(json!({"prompt": "x".repeat(50), "max_tokens": 1}));
    let cached = |fields: &Value| {
        complete(&service, TEXT, &with(&body, fields.clone()))["usage"]["prompt_tokens_details"]["cached_tokens"].take()
    };
    let mut people = vec![json!({}), json!({"user": 7}), json!({"user": "alice", "prompt_cache_key": "bob"})];
    for field in ["user", "safety_identifier", "prompt_cache_key", "cache_salt"] {
        people.extend(["alice", "bob", ""].map(|name| json!({field: name})));
    }
    for expected in [0, 49] {
        for fields in &people {
            assert_eq!(cached(fields), expected, "{fields}");
        }
    }
    assert_eq!([true, false].map(|wanted| cached(&json!({"cache_prompt": wanted}))), [49, 0]);

    let job = |salt| service.job(&with(&body, json!({"op": "decode", "cache_salt": salt})))["cached_tokens"].take();
    assert_eq!(["one", "two", "one"].map(job), [0, 0, 49]);
}
