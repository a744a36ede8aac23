//! Models that come and go while the engine runs.

use std::thread;

use joulemux_engine::{Config, ExecuteOptions};
use joulemux_protocol::{ErrorCode, JobError};
use serde_json::{Value, json};

use crate::{TestEngine, decode, job};

/// The size of `synthetic:tiny`'s weights.
const TINY_BYTES: u64 = 2 * 128 * (256 + 128 + 3 * 256) + 256 * 128;

impl TestEngine {
    fn load(&self, name: &str) {
        self.engine.load_model(name, &|_| ()).unwrap();
    }

    fn models_on(&self, fabric: &str) -> Vec<String> {
        self.engine.fabrics().into_iter().find(|report| report.id == fabric).unwrap().models
    }
}

/// One fabric, no model, and no calibration that would place one.
fn with_room_for(models: u64, fabric: &'static str) -> impl FnOnce(&mut Config) {
    move |config| {
        config.fabric = Some(fabric.into());
        config.models.clear();
        config.calibrate_when_idle = false;
        config.model_memory_bytes = models * TINY_BYTES;
    }
}

fn ask(model: &str) -> Value {
    decode(json!({"model": model, "prompt": "A prompt that is long enough to be cached"}))
}

#[test]
fn a_job_keeps_its_model_while_the_name_is_unloaded_and_loaded_again() {
    let (machine, script) = TestEngine::with_cards(1, |config| config.fabric = Some("cuda".into()));
    let body = decode(json!({"max_tokens": 150}));
    let expected = machine.output(&body);
    let no_tensor = |_| Err(JobError::invalid("there is none"));
    let waiting = machine.engine.prepare(&job("", &body).unwrap(), &no_tensor).unwrap();
    script.pause();
    thread::scope(|scope| {
        let running = scope.spawn(|| machine.output(&body));
        machine.wait_for_queued(1);
        machine.engine.unload_model("synthetic:tiny").unwrap();
        let refused = machine.run(&body);
        script.resume();
        assert_eq!(refused.unwrap_err().code, ErrorCode::NotFound);
        assert_eq!(running.join().unwrap(), expected);
    });
    assert_eq!(machine.models_on("cuda:0"), ["synthetic:tiny"]);
    let unsigned = machine.engine.execute(waiting, ExecuteOptions::default()).unwrap();
    assert_eq!(json!(machine.engine.sign(unsigned).unwrap().output), expected);
    assert_eq!(machine.models_on("cuda:0"), [""; 0]);

    machine.load("synthetic:tiny");
    assert_eq!(machine.output(&body), expected);
}

#[test]
fn the_model_that_has_been_idle_for_longest_gives_way_and_comes_back_for_a_job() {
    let machine = TestEngine::with_config(with_room_for(2, "reference"));
    machine.load("a=synthetic:tiny");
    machine.load("b=synthetic:tiny");
    let expected = machine.output(&ask("b"));
    machine.output(&ask("a"));
    machine.load("c=synthetic:tiny");
    assert_eq!(machine.models_on("reference"), ["a", "c"]);
    assert_eq!(machine.output(&ask("b")), expected);
    assert_eq!(machine.models_on("reference"), ["b", "c"]);

    let refusal = JobError::from(machine.engine.load_model("a=synthetic:135m", &|_| ()).unwrap_err());
    assert_eq!(refusal.code, ErrorCode::TooLarge);
    assert_eq!(machine.output(&ask("a")), expected, "the alias keeps the source that it had");
}

#[test]
fn a_job_waits_while_a_busy_model_has_the_memory() {
    let (machine, script) = TestEngine::with_cards(1, with_room_for(1, "cuda"));
    machine.load("a=synthetic:tiny");
    machine.load("b=synthetic:tiny");
    script.pause();
    thread::scope(|scope| {
        let busy = scope.spawn(|| machine.output(&ask("b")));
        machine.wait_for_queued(1);
        let waiting = scope.spawn(|| machine.output(&ask("a")));
        // Neither could end if it were sent to the paused card.
        let loaded = machine.engine.load_model("c=synthetic:tiny", &|_| ());
        let held = machine.models_on("cuda:0");
        script.resume();
        assert_eq!((loaded.unwrap(), held), ("c".into(), vec!["b".into()]));
        assert_eq!(waiting.join().unwrap(), busy.join().unwrap());
    });
    assert_eq!(machine.models_on("cuda:0"), ["a"]);
}

#[test]
fn an_idle_model_gives_way_on_a_card_that_is_full() {
    let (machine, script) = TestEngine::with_cards(1, with_room_for(9, "cuda"));
    machine.load("a=synthetic:tiny");
    machine.load("b=synthetic:tiny");
    script.refuse_loads(1);
    machine.load("c=synthetic:tiny");
    assert_eq!(machine.models_on("cuda:0"), ["b", "c"]);
}

#[test]
fn a_name_that_is_unloaded_while_it_is_given_another_model_stays_unloaded() {
    let (machine, script) = TestEngine::with_cards(1, with_room_for(1000, "cuda"));
    machine.load("a=synthetic:tiny");
    script.pause();
    thread::scope(|scope| {
        scope.spawn(|| machine.output(&ask("a")));
        machine.wait_for_queued(1);
        let replacing = scope.spawn(|| machine.engine.load_model("a=synthetic:135m", &|_| ()));
        machine.wait_for_queued(2);
        let unloaded = machine.engine.unload_model("a");
        script.resume();
        unloaded.unwrap();
        assert_eq!(JobError::from(replacing.join().unwrap().unwrap_err()).code, ErrorCode::Conflict);
    });
    assert_eq!(machine.engine.model_names(), [""; 0]);
}
