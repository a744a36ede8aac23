//! Generations that share steps or earlier KV rows get the bits that they get alone.

use std::thread;

use joulemux_protocol::{JobOutput, JobResponse};
use joulemux_scheduler::RoutingContext;
use serde_json::{Value, json};

use crate::scripted::CALL_CPU_NS;
use crate::{TestEngine, decode, job, with};

impl TestEngine {
    fn generate(&self, caller: &str, prompt: &[u32], fields: Value) -> JobResponse {
        let body = with(&decode(json!({"prompt": prompt, "max_tokens": 16, "temperature": 1, "seed": 3})), fields);
        self.engine.run(job(caller, &body).unwrap()).unwrap()
    }
}

fn prompt(seed: u32, len: u32) -> Vec<u32> {
    (0..len).map(|index| (seed + index * (2 * seed + 1)) % 256).collect()
}

fn billed_ns(responses: &[JobResponse]) -> u64 {
    responses.iter().flat_map(|response| &response.energy.parts).map(|part| part.time_ns).sum()
}

#[test]
fn generations_at_once_share_their_steps_and_keep_their_digests() {
    let (machine, script) = TestEngine::with_cards(1, |_| ());
    let generate = |index: u32| {
        let len = [1, 7, 300, 129][index as usize % 4];
        let fields = json!({"max_tokens": 150 + index, "prefix_cache": false, "fabric": "cuda"});
        machine.generate("", &prompt(index, len), fields)
    };
    let alone: Vec<_> = (0..16).map(generate).collect();

    let calls_before = script.calls();
    script.pause();
    let together: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> = (0..16).map(|index| scope.spawn(move || generate(index))).collect();
        machine.wait_for_queued(16);
        script.resume();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    for (alone, together) in alone.iter().zip(&together) {
        assert_eq!(json!(alone.output), json!(together.output));
    }
    assert!(script.widest_step() >= 8, "at least the half that did not make the paused step shares the next");
    // A job waits for whole steps, but pays only for its rows of them. Each share is rounded down.
    let steps = script.calls() - calls_before;
    assert!((steps * (CALL_CPU_NS - 16)..=steps * CALL_CPU_NS).contains(&billed_ns(&together)));
    assert!(billed_ns(&together) < billed_ns(&alone));
}

#[test]
fn more_generations_than_a_step_has_rows_all_finish() {
    let machine = TestEngine::on("cpu");
    let generate = || json!(machine.generate("", &[1, 2], json!({"max_tokens": 70})).output);
    let expected = generate();
    thread::scope(|scope| {
        for _ in 0..140 {
            scope.spawn(|| assert_eq!(generate(), expected));
        }
    });
}

#[test]
fn a_callers_next_turn_computes_only_its_new_tokens() {
    let machine = TestEngine::on("cpu");
    let first = machine.generate("a", &prompt(1, 300), json!({"max_tokens": 20}));
    let JobOutput::Decode(answer) = first.output else { panic!("it is a generation") };
    let next_turn = [prompt(1, 300), answer.tokens, prompt(2, 10)].concat();
    let branch = [prompt(1, 100), prompt(3, 10)].concat();

    for (caller, prompt, fields, cached_tokens) in [
        ("b", &next_turn, json!({}), 0),
        ("a", &branch, json!({}), 100),
        ("a", &next_turn, json!({"fabric": "reference"}), 0),
        ("a", &next_turn, json!({}), 319),
        ("a", &next_turn, json!({}), 329),
        ("a", &prompt(1, 15), json!({}), 0),
    ] {
        let fresh = machine.generate(caller, prompt, json!({"prefix_cache": false}));
        let reusing = machine.generate(caller, prompt, fields);
        assert_eq!(fresh.cached_tokens, Some(0));
        assert_eq!(reusing.cached_tokens, Some(cached_tokens));
        assert_eq!(json!(fresh.output), json!(reusing.output));
    }
}

#[test]
fn rows_that_came_from_another_fabric_are_not_reused() {
    let machine = TestEngine::on("cpu");
    machine.generate("", &prompt(1, 40), json!({"max_tokens": 2, "fabric_schedule": ["reference", "cpu"]}));
    assert_eq!(machine.generate("", &prompt(1, 40), json!({"fabric": "cpu"})).cached_tokens, Some(0));
}

#[test]
fn the_oldest_prefix_makes_room_for_the_newest_which_is_always_kept() {
    // The first has room for two prompts of 300 tokens, but not for three.
    for (budget_bytes, seeds, expected) in
        [(900 * 520, [1, 2, 1, 3, 1, 2], [0, 0, 299, 0, 299, 0]), (0, [1, 1, 2, 2, 1, 1], [0, 299, 0, 299, 0, 299])]
    {
        let machine = TestEngine::with_config(|config| {
            config.fabric = Some("cpu".into());
            config.prefix_cache_bytes = Some(budget_bytes);
        });
        assert_eq!(
            seeds.map(|seed| machine.generate("", &prompt(seed, 300), json!({})).cached_tokens.unwrap()),
            expected
        );
    }
}

#[test]
fn a_schedule_is_priced_on_every_fabric_that_it_names() {
    let machine = TestEngine::on("cpu");
    let predicted_us = |routing: Value| {
        let job = job("", &with(&decode(json!({"prompt": [1], "max_tokens": 1000})), routing)).unwrap();
        let prepared = machine.engine.prepare(&job, &|_| unreachable!("nothing is stored")).unwrap();
        machine.engine.route(&prepared, RoutingContext::default()).unwrap().prediction().unwrap().duration_us
    };
    let schedule = [&["cpu"][..], &["reference"; 999]].concat();
    let scheduled = predicted_us(json!({"fabric_schedule": schedule}));
    let pinned = predicted_us(json!({"fabric": "reference"}));
    assert!(scheduled.abs_diff(pinned) < pinned / 4, "{scheduled} against {pinned}");
}
