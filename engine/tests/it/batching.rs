//! Generations that share steps or earlier KV rows get the bits that they get alone.

use joulemux_engine::{Config, Engine, Request};
use serde_json::{Value, json};
use tempfile::TempDir;

fn start(folder: &TempDir) -> Engine {
    start_with(folder, None)
}

fn start_with(folder: &TempDir, prefix_cache_bytes: Option<u64>) -> Engine {
    let (fabric, models) = (Some("cpu".into()), vec!["synthetic:tiny".into()]);

    let engine = Engine::start(Config {
        fabric,
        models,
        prefix_cache_bytes,
        sysfs: folder.path().into(),
        ..Config::new(folder.path())
    })
    .unwrap();
    engine.load_models(&|_| ()).unwrap();
    engine.place_models().unwrap();
    engine
}

fn run(engine: &Engine, caller: &str, prompt: &[u32], fields: Value) -> Value {
    let mut job = json!({"op": "decode", "model": "synthetic:tiny", "prompt": prompt, "temperature": 1, "seed": 3});
    job.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    json!(engine.run(Request::parse(job.to_string().as_bytes()).unwrap().with_caller(caller.into())).unwrap())
}

fn prompt(seed: u32, len: u32) -> Vec<u32> {
    (0..len).map(|index| (seed + index * (2 * seed + 1)) % 256).collect()
}

#[test]
fn generations_at_once_share_their_steps_and_keep_their_digests() {
    let folder = TempDir::new().unwrap();
    let engine = start(&folder);
    let generate = |index: u32| {
        let len = [1, 7, 300, 129][index as usize % 4];
        run(&engine, "", &prompt(index, len), json!({"max_tokens": 150 + index, "prefix_cache": false}))
    };
    let billed_share = |response: &Value| {
        let cpu_ns: u64 =
            response["energy"]["parts"].as_array().unwrap().iter().map(|part| part["time_ns"].as_u64().unwrap()).sum();
        cpu_ns as f64 / 1000.0 / response["timing"]["run_us"].as_f64().unwrap()
    };
    let alone: Vec<Value> = (0..16).map(generate).collect();
    let together: Vec<Value> = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..16).map(|index| scope.spawn(move || generate(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    alone.iter().zip(&together).for_each(|(alone, together)| assert_eq!(alone["output"], together["output"]));
    // A job waits for whole steps, but pays only for its rows of them.
    let mean = |responses: &[Value]| responses.iter().map(billed_share).sum::<f64>() / 16.0;
    assert!(mean(&together) < mean(&alone) / 2.0, "{} against {}", mean(&together), mean(&alone));
}

#[test]
fn more_generations_than_a_step_has_rows_all_finish() {
    let folder = TempDir::new().unwrap();
    let engine = start(&folder);
    let generate = || run(&engine, "", &[1, 2], json!({"max_tokens": 70}))["output"].take();
    let expected = generate();
    std::thread::scope(|scope| (0..140).for_each(|_| drop(scope.spawn(|| assert_eq!(generate(), expected)))));
}

#[test]
fn a_callers_next_turn_computes_only_its_new_tokens() {
    let folder = TempDir::new().unwrap();
    let engine = start(&folder);
    let first = run(&engine, "a", &prompt(1, 300), json!({"max_tokens": 20}));
    let answer: Vec<u32> = serde_json::from_value(first["output"]["tokens"].clone()).unwrap();
    let next_turn = [prompt(1, 300), answer, prompt(2, 10)].concat();
    let branch = [prompt(1, 100), prompt(3, 10)].concat();

    for (caller, prompt, fields, cached_tokens) in [
        ("b", &next_turn, json!({}), 0),
        ("a", &branch, json!({}), 100),
        ("a", &next_turn, json!({"fabric": "reference"}), 0),
        ("a", &next_turn, json!({}), 319),
        ("a", &next_turn, json!({}), 329),
        ("a", &prompt(1, 15), json!({}), 0),
    ] {
        let (fresh, reusing) =
            (run(&engine, caller, prompt, json!({"prefix_cache": false})), run(&engine, caller, prompt, fields));
        assert_eq!((&fresh["cached_tokens"], &reusing["cached_tokens"]), (&json!(0), &json!(cached_tokens)));
        assert_eq!(fresh["output"], reusing["output"]);
    }
}

#[test]
fn rows_that_came_from_another_fabric_are_not_reused() {
    let folder = TempDir::new().unwrap();
    let engine = start(&folder);
    run(&engine, "", &prompt(1, 40), json!({"max_tokens": 2, "fabric_schedule": ["reference", "cpu"]}));
    assert_eq!(run(&engine, "", &prompt(1, 40), json!({"fabric": "cpu"}))["cached_tokens"], 0);
}

#[test]
fn the_oldest_prefix_makes_room_for_the_newest() {
    let folder = TempDir::new().unwrap();
    // Room for two prompts of 300 tokens, but not for three.
    let engine = start_with(&folder, Some(900 * 520));
    let cached_tokens =
        [1, 2, 1, 3, 1, 2].map(|seed| run(&engine, "", &prompt(seed, 300), json!({}))["cached_tokens"].take());
    assert_eq!(cached_tokens, [0, 0, 299, 0, 299, 0]);
}

#[test]
fn a_schedule_is_priced_on_every_fabric_that_it_names() {
    let folder = TempDir::new().unwrap();
    let engine = start(&folder);
    let predicted_us = |routing: Value| {
        let mut job = json!({"op": "decode", "model": "synthetic:tiny", "prompt": [1], "max_tokens": 1000});
        job.as_object_mut().unwrap().extend(routing.as_object().unwrap().clone());
        let route = engine.route(Request::parse(job.to_string().as_bytes()).unwrap()).unwrap();
        route
            .candidates
            .iter()
            .find(|candidate| candidate.fabric == route.fabric)
            .unwrap()
            .prediction
            .as_ref()
            .unwrap()
            .duration_us
    };
    let schedule = [&["cpu"][..], &["reference"; 999]].concat();
    let (scheduled, pinned) =
        (predicted_us(json!({"fabric_schedule": schedule})), predicted_us(json!({"fabric": "reference"})));
    assert!(scheduled.abs_diff(pinned) < pinned / 4, "{scheduled} against {pinned}");
}
