//! A data folder that an earlier version left must open whole, and go on.

use std::fs;

use serde_json::Value;

use super::fixtures::{copy_into, copy_of, named};
use super::{fixture_sets, read_json};
use crate::client::{ended, send};
use crate::support::{Machine, Service, need_simulator};

const MODELS: &str = "--model synthetic:tiny --model models/plain --model models/quirky";

fn path_of(job: &Value) -> String {
    format!("/v1/jobs/{}", job["id"].as_str().unwrap())
}

fn recorded(machine: &Machine, name: &str) -> Value {
    read_json(&machine.path(&format!("jobs/{name}.response.json")))
}

fn post(machine: &Machine, service: &Service, route: &str, name: &str, key: Option<&str>) -> Value {
    let body = fs::read(machine.path(&format!("jobs/{name}.request.json"))).unwrap();
    let header = key.map(|key| ("idempotency-key", key));
    let reply = send(service, &format!("POST {route}"), header.as_slice(), &body);
    assert_eq!(reply.status, 200, "{}", reply.body);
    reply.body
}

#[test]
fn every_recorded_job_is_still_there_and_the_log_goes_on() {
    for machine in fixture_sets().iter().map(|set| copy_of(set)) {
        let service = machine.serve(MODELS);
        for name in named(&machine, "jobs", ".response.json") {
            let response = read_json(&machine.path(&name));
            let job = service.get_json(&path_of(&response));
            // Of a synchronous GEMM or softmax without a key, only the receipt was kept.
            let is_whole = name.contains("keyed") || response["transcript"].is_string();
            for pointer in if is_whole { &[""][..] } else { &["/output/digest", "/energy", "/receipt"] } {
                assert_eq!(job.pointer(pointer), response.pointer(pointer), "{name}");
            }
            if let Some(transcript) = response["transcript"].as_str() {
                assert_eq!(service.get(&format!("{}/transcript", path_of(&response))).1, transcript.as_bytes());
            }
        }
        let failed = service.get_json(&path_of(&service.get_json("/v1/jobs?status=failed")["jobs"][0]));
        assert_eq!(failed["error"]["code"], "non_finite");
        assert_eq!(failed["receipt"], read_json(&machine.path("entries/failed.sigstore.json")));

        // A generation that runs now has the current arithmetic's digest.
        for (name, pointer) in [("stored", "/output"), ("plain-job", "/output/tokens"), ("plain-job", "/output/text")] {
            let again = post(&machine, &service, "/v1/jobs", name, None);
            assert_eq!(again.pointer(pointer).unwrap(), recorded(&machine, name).pointer(pointer).unwrap());
        }
        let result = recorded(&machine, "by-ref")["output"]["ref"].take();
        assert_eq!(service.get(&format!("/v1/tensors/{}", result.as_str().unwrap())).0, 200);
        let report = machine.json(&format!("audit {} --trust trust --since export/checkpoint", service.url));
        assert!(report["entries"].as_u64() > report["extends"][0]["entries"].as_u64());
    }
}

#[test]
fn every_recorded_key_still_gives_its_first_answer() {
    for machine in fixture_sets().iter().map(|set| copy_of(set)) {
        let service = machine.serve(MODELS);
        for name in ["keyed", "keyed-large"] {
            assert_eq!(post(&machine, &service, "/v1/jobs", name, Some(name)), recorded(&machine, name));
        }
        let again = post(&machine, &service, "/v1/chat/completions", "keyed-plain-chat", Some("keyed-plain-chat"));
        let first = read_json(&machine.path("completions/keyed-plain-chat.json"));
        for pointer in ["/id", "/choices/0/message/content", "/choices/0/logprobs", "/usage/energy"] {
            assert_eq!(again.pointer(pointer).unwrap(), first.pointer(pointer).unwrap());
        }
    }
}

#[test]
fn every_recorded_queue_is_finished() {
    for machine in fixture_sets().iter().map(|set| copy_of(set)) {
        assert_eq!(named(&machine, "data/queue", ".json").len(), 3);
        let service = machine.serve(MODELS);
        for name in ["sampled", "stored", "unseeded"] {
            let job = ended(&service, &path_of(&read_json(&machine.path(&format!("queued/{name}.accepted.json")))));
            assert_eq!(job["status"], "succeeded", "{job}");
            match name {
                "stored" => assert_eq!(job["output"], recorded(&machine, name)["output"]),
                // It has run in the current arithmetic.
                "sampled" => assert_eq!(job["output"], post(&machine, &service, "/v1/jobs", name, None)["output"]),
                _ => {}
            }
            fs::write(machine.path("job.json"), job.to_string()).unwrap();
            let input = if name == "stored" { " --input jobs/weight.npy" } else { "" };
            machine.expect(0, &format!("replay job.json queued/{name}.request.json --trust trust{input}"));
        }
    }
}

#[test]
fn every_recorded_quarantine_still_holds() {
    if !need_simulator() {
        return;
    }
    for set in fixture_sets() {
        let machine = copy_into(Machine::new().without_vulkan(), &set);
        assert_eq!(machine.serve("").fabric("cuda")["status"], "quarantined");
    }
}

#[test]
fn a_recorded_answer_that_has_been_damaged_is_not_returned() {
    for machine in fixture_sets().iter().map(|set| copy_of(set)) {
        let mut file = fs::read(machine.path("data/jobs.db")).unwrap();
        let start = format!("\"data\":[{},", recorded(&machine, "keyed")["output"]["data"][0]);
        for at in (0..file.len()).filter(|&at| file[at..].starts_with(start.as_bytes())).collect::<Vec<_>>() {
            file[at + start.len() - 2] ^= 1;
        }
        fs::write(machine.path("data/jobs.db"), file).unwrap();
        let problem = machine.serve("").get_json(&path_of(&recorded(&machine, "keyed")));
        assert_eq!(problem["status"], 500, "{problem}");
        assert_eq!(problem["code"], "internal", "{problem}");
    }
}
