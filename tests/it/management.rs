//! Managing models: the cache's commands, and changing what a running service serves.

use std::fs;

use serde_json::{Value, json};

use crate::models::checkpoint::Checkpoint;
use crate::models::isolated;
use crate::models::mock_hub::Hub;
use crate::support::{Machine, Service, wait_until};

fn machine_with_toy() -> Machine {
    let machine = isolated(Machine::without_drivers()).with("HF_HUB_OFFLINE", "1");
    fs::rename(Checkpoint::new().write(), machine.path("toy")).unwrap();
    machine
}

fn ask(model: &str) -> Value {
    json!({"op": "decode", "model": model, "prompt": [3, 9, 14], "max_tokens": 4})
}

impl Service {
    fn load(&self, model: &str) -> (u16, Value) {
        self.post("/v1/models", json!({"model": model}).to_string().as_bytes())
    }

    fn unload(&self, id: &str) -> u16 {
        self.agent.delete(format!("{}/v1/models/{id}", self.url)).call().unwrap().status().as_u16()
    }

    fn model_ids(&self) -> Vec<Value> {
        self.get_json("/v1/models")["data"].as_array().unwrap().iter().map(|card| card["id"].clone()).collect()
    }
}

#[test]
fn a_model_is_pulled_listed_and_removed() {
    let checkpoint = Checkpoint::new();
    let hub = Hub::of(checkpoint.write());
    let machine = isolated(Machine::without_drivers()).with("HF_ENDPOINT", &hub.serve());
    assert_eq!(machine.json("models list"), json!({"models": []}));
    let (table, progress) = machine.expect(0, "models pull owner/name");
    assert!(progress.contains("downloading model.safetensors") && progress.contains("converting"), "{progress}");
    assert_eq!(machine.expect(0, "models list").0, table);
    let listed = machine.json("models list")["models"][0].take();
    assert_eq!(listed["name"], "owner/name");
    assert_eq!(machine.json("models rm owner/name")["freed_bytes"], listed["bytes"]);
    assert!(machine.expect(1, "models rm owner/name").1.contains("the cache has no model owner/name"));

    fs::rename(&hub.folder, machine.path("toy")).unwrap();
    machine.expect(0, "models pull toy");
    machine.expect(0, "models rm ./toy/");
    assert!(machine.path("toy/model.safetensors").exists());
    assert_eq!(machine.json("models list"), json!({"models": []}));
}

#[test]
fn a_service_that_started_with_no_model_loads_and_unloads_them() {
    let machine = machine_with_toy();
    let service = machine.serve("");
    assert_eq!(service.load("team/fast=toy").1["max_model_len"], 64);
    let response = service.job(&ask("team/fast"));
    assert_eq!(response["fabric"], "cpu");

    fs::write(machine.path("request.json"), ask("team/fast").to_string()).unwrap();
    fs::write(machine.path("response.json"), response.to_string()).unwrap();
    machine.expect(0, "keys export trust");
    let replay = "replay response.json request.json --trust trust";
    assert!(machine.expect(1, replay).1.contains("the receipt names the model \"toy\""));
    machine.expect(0, &format!("{replay} --model toy"));

    for (name, status) in [("team/fast=absent", 404), ("other=trust", 422), ("", 422), ("team/fast", 200)] {
        assert_eq!(service.load(name).0, status, "{name}");
    }
    assert_eq!(service.job(&ask("team/fast"))["output"], response["output"]);
    assert_eq!(service.load("team/fast=synthetic:tiny").1["max_model_len"], 2048);
    assert_ne!(service.job(&ask("team/fast"))["output"], response["output"]);
    assert_eq!([service.unload("team/fast"), service.unload("team/fast")], [200, 404]);
    assert_eq!(service.model_ids(), [""; 0]);

    // The command's working folder is not the service's.
    let mut command = machine.command("run decode --model . w3 --raw --max-tokens 2 --data ../data");
    assert!(command.current_dir(machine.path("toy")).output().unwrap().status.success(), "{}", service.log());
    assert_eq!(service.model_ids(), [json!(machine.path("toy").canonicalize().unwrap())]);
}

#[test]
fn a_hangup_applies_the_config_files_list_and_a_bad_name_stops_no_other() {
    let machine = machine_with_toy();
    let configure = |models: &str| fs::write(machine.path("config.toml"), format!("models = {models}")).unwrap();
    configure(r#"["absent", "kept=synthetic:tiny", "dropped=synthetic:tiny"]"#);
    let service = machine.serve("--config config.toml");
    assert_eq!(service.model_ids(), ["dropped", "kept"]);
    wait_until("the cause", || service.log().contains("cannot load the model absent"));
    let (status, problem) = service.post("/v1/jobs", ask("absent").to_string().as_bytes());
    assert!(status == 404 && problem.to_string().contains("could not be loaded"), "{problem}");
    assert_eq!(service.load("by-hand=toy").0, 200);

    let reload = |models: &str, log_line: &str| {
        configure(models);
        service.signal("-HUP");
        wait_until(log_line, || service.log().contains(log_line));
        service.model_ids()
    };
    assert_eq!(reload("[", "stay as they are"), ["by-hand", "dropped", "kept"]);
    assert_eq!(reload(r#"["wrong", "kept=synthetic:tiny", "toy"]"#, "has been applied"), ["by-hand", "kept", "toy"]);
    service.job(&ask("toy"));
}

#[test]
fn a_command_gets_the_files_that_it_names_as_they_are_now_and_changes_no_served_name() {
    let machine = machine_with_toy();
    let other_checkpoint = || Checkpoint::llama(64, 128);
    fs::create_dir(machine.path("elsewhere")).unwrap();
    fs::rename(other_checkpoint().write(), machine.path("elsewhere/toy")).unwrap();
    let service = machine.serve("--model toy --model fast=synthetic:tiny");
    let digest = |folder: &str, model: &str| {
        let mut command = machine.command(&format!("run decode --model {model} w3 --raw --max-tokens 2 --json"));
        let output = command.env("JOULEMUX_DATA", machine.path("data")).current_dir(machine.path(folder)).output();
        let output = output.unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice::<Value>(&output.stdout).unwrap()["output"]["digest"].take()
    };
    let first = digest("", "toy");
    assert_eq!(digest("elsewhere", "fast=../toy/"), first);
    assert_eq!(service.model_ids(), ["fast", "toy"]);
    assert_eq!(service.get_json("/v1/models/fast")["max_model_len"], 2048);
    let second = digest("elsewhere", "toy");
    assert_ne!(second, first);

    fs::remove_dir_all(machine.path("toy")).unwrap();
    fs::rename(other_checkpoint().write(), machine.path("toy")).unwrap();
    assert_eq!(digest("", "toy"), second);

    // A hangup is also how tokens are read again.
    assert_eq!(service.unload("fast"), 200);
    service.signal("-HUP");
    wait_until("the note", || service.log().contains("the models stay as they are"));
    assert!(!service.model_ids().contains(&json!("fast")));
}
