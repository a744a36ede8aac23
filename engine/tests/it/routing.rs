//! Where jobs go and how they share a fabric, on cards whose clocks follow a script.

use std::thread;
use std::time::Duration;

use joulemux_protocol::{BenchMode, BenchRequest, Benchmark};
use joulemux_scheduler::Reason;
use serde_json::{Value, json};

use crate::scripted::CallCost;
use crate::{TestEngine, with};

fn softmax(rows: usize, cols: usize) -> Value {
    let data: Vec<usize> = (0..rows * cols).map(|index| index % 13).collect();
    json!({"op": "softmax", "x": {"dtype": "float32", "shape": [rows, cols], "data": data}, "output": "base64"})
}

#[test]
fn large_jobs_go_to_an_efficient_card_and_tiny_ones_to_one_that_starts_cheaply() {
    let starts_cheaply = CallCost { fixed_ns: 10_000, per_value_ns: 1000 };
    let efficient = CallCost { fixed_ns: 1_000_000, per_value_ns: 1 };
    for (cards, [for_tiny, for_large]) in
        [([starts_cheaply, efficient], ["cuda:0", "cuda:1"]), ([efficient, starts_cheaply], ["cuda:1", "cuda:0"])]
    {
        let (machine, _) = TestEngine::with_card_costs(cards.into(), |_| ());
        for (job, fabric) in [(softmax(1, 4), for_tiny), (softmax(64, 1024), for_large)] {
            let job = with(&job, json!({"exclude": "cpu", "max_slowdown": 0}));
            // Exploring is a matter of chance, so such a job is replaced by another.
            let routes = (0..200).map(|_| machine.run(&job).unwrap().route);
            let routes: Vec<_> = routes.filter(|route| route.reason != Reason::Exploring).take(10).collect();
            assert_eq!(Vec::from_iter(routes.iter().map(|route| &route.fabric)), [fabric; 10]);
        }
    }
}

#[test]
fn a_short_job_passes_a_long_one_on_the_same_fabric() {
    let (machine, script) = TestEngine::with_cards(1, |_| ());
    // This size is learned to take more than one slice.
    script.set_delay(Duration::from_millis(150));
    let benchmark = Benchmark::Softmax([256, 64]);
    let request =
        BenchRequest { fabric: "cuda:0".into(), benchmark, mode: BenchMode::Job, duration_ms: 0, longest_run_ms: None };
    machine.engine.bench(&request).unwrap();
    script.set_delay(Duration::ZERO);
    script.take_call_sizes();

    let on = |fabric: &str, job: Value| machine.output(&with(&job, json!({"fabric": fabric})));
    script.pause();
    let sliced = thread::scope(|scope| {
        let long = scope.spawn(|| on("cuda", softmax(256, 64)));
        machine.wait_for_queued(1);
        scope.spawn(|| on("cuda", softmax(1, 3)));
        machine.wait_for_queued(2);
        script.resume();
        long.join().unwrap()
    });
    let call_sizes = script.take_call_sizes();
    assert_eq!(call_sizes.iter().sum::<usize>(), 256 * 64 + 3);
    assert!(call_sizes.len() > 2 && call_sizes[..2].contains(&3), "{call_sizes:?}");
    assert_eq!(sliced, on("reference", softmax(256, 64)));
}
