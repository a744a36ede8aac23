use joulemux_scheduler::{Candidate, Method, Objective, Policy, Prediction, Reason, RouteError, route};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn offer(fabric: &str, energy_uj: u64, duration_ms: u64) -> Candidate {
    let (method, duration_us) = (Method::Estimated, duration_ms * 1000);
    Candidate::priced(fabric, Prediction { energy_uj, uncertainty_uj: 1, method, duration_us, queue_us: 0 })
}

fn machine() -> Vec<Candidate> {
    vec![
        offer("reference", 1, 1),
        offer("cpu", 100, 400),
        offer("cuda:0", 900, 100),
        offer("cuda:1", 105, 200),
        Candidate::unusable("webgpu", "no Vulkan driver".into()),
    ]
}

#[track_caller]
fn assert_routes(policy: Policy, fabric: &str, reason: Reason) {
    let decision = route(machine(), &policy).unwrap();
    assert_eq!((&*decision.fabric, decision.reason, decision.candidates.len()), (fabric, reason, 5));
}

#[test]
fn each_objective_has_its_winner_and_the_reference_is_never_it() {
    for (objective, fabric) in [(Objective::Energy, "cpu"), (Objective::Latency, "cuda:0"), (Objective::Edp, "cuda:1")]
    {
        assert_routes(Policy { objective, ..Policy::default() }, fabric, Reason::Cheapest);
    }
}

#[test]
fn a_constraint_is_named_only_when_it_changes_the_winner() {
    let default = Policy::default;
    assert_routes(Policy { exclude: vec!["cpu".into()], ..default() }, "cuda:1", Reason::Constrained);
    assert_routes(Policy { exclude: vec!["cuda".into()], ..default() }, "cpu", Reason::Cheapest);
    assert_routes(Policy { deadline_ms: Some(100), ..default() }, "cuda:0", Reason::Constrained);
    assert_routes(Policy { max_slowdown_percent: 349, ..default() }, "cuda:1", Reason::Constrained);
    assert_routes(Policy { max_slowdown_percent: 350, ..default() }, "cpu", Reason::Cheapest);
    assert_routes(Policy { max_slowdown_percent: 0, ..default() }, "cpu", Reason::Cheapest);
}

#[test]
fn a_pin_is_obeyed_or_refused_with_the_reason() {
    let pinned = |pin: &str| Policy { pin: Some(pin.into()), ..Policy::default() };
    assert_routes(pinned("reference"), "reference", Reason::Pinned);
    assert_routes(pinned("cuda:0"), "cuda:0", Reason::Pinned);
    assert_routes(pinned("cuda"), "cuda:1", Reason::Pinned);
    for (pin, cause) in
        [("webgpu", "no Vulkan driver"), ("webgpu:0", "no Vulkan driver"), ("cuda:2", "no fabric `cuda:2`")]
    {
        let error = route(machine(), &pinned(pin)).unwrap_err();
        assert!(matches!(&error, RouteError::Unavailable(detail) if detail.contains(cause)), "{error}");
    }
}

#[test]
fn an_impossible_deadline_names_the_quickest_fabric() {
    let error = route(machine(), &Policy { deadline_ms: Some(99), ..Policy::default() }).unwrap_err();
    assert_eq!(error, RouteError::Deadline { deadline_ms: 99, fabric: "cuda:0".into(), expected_ms: 100 });
}

#[test]
fn a_generation_moves_only_for_a_clear_gain() {
    let running_on = |fabric: &str| Policy { incumbent: Some(fabric.into()), ..Policy::default() };
    assert_routes(running_on("cuda:1"), "cuda:1", Reason::Constrained);
    assert_routes(running_on("cuda:0"), "cpu", Reason::Cheapest);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_winner_is_the_least_energy_that_is_quick_enough(costs in prop::collection::vec((1..1000u64, 1..5000u64), 1..6)) {
        let candidates = costs.iter().enumerate().map(|(i, &(energy_uj, ms))| offer(&format!("cuda:{i}"), energy_uj, ms));
        let decision = route(candidates.collect(), &Policy::default()).unwrap();
        let limit_ms = 10 * costs.iter().map(|cost| cost.1).min().unwrap() + 50;
        let expected = (0..costs.len()).filter(|&i| costs[i].1 <= limit_ms).min_by_key(|&i| costs[i].0).unwrap();
        prop_assert_eq!(decision.fabric, format!("cuda:{expected}"));
    }
}
