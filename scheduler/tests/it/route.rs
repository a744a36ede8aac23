use joulemux_scheduler::{Method, Objective, Offer, Policy, Prediction, Reason, RouteError, RoutingContext, route};
use proptest::prelude::*;

use crate::support::{offer, offer_of, prediction};

fn machine() -> Vec<Offer> {
    vec![
        offer("reference", 1, 1),
        offer("cpu", 100, 400),
        offer("cuda:0", 900, 100),
        offer("cuda:1", 105, 200),
        Offer::unusable("webgpu", "no Vulkan driver".into()),
    ]
}

#[track_caller]
fn assert_routes(policy: Policy, fabric: &str, reason: Reason) {
    assert_routes_in(RoutingContext::default(), policy, fabric, reason);
}

#[track_caller]
fn assert_routes_in(context: RoutingContext, policy: Policy, fabric: &str, reason: Reason) {
    let decision = route(machine(), &policy, context).unwrap();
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
    assert_routes(Policy { exclude: vec!["cpu".into()], ..Policy::default() }, "cuda:1", Reason::Constrained);
    assert_routes(Policy { exclude: vec!["cuda".into()], ..Policy::default() }, "cpu", Reason::Cheapest);
    assert_routes(Policy { deadline_ms: Some(100), ..Policy::default() }, "cuda:0", Reason::Constrained);
    assert_routes(Policy { max_slowdown_percent: 349, ..Policy::default() }, "cuda:1", Reason::Constrained);
    assert_routes(Policy { max_slowdown_percent: 350, ..Policy::default() }, "cpu", Reason::Cheapest);
    assert_routes(Policy { max_slowdown_percent: 0, ..Policy::default() }, "cpu", Reason::Cheapest);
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
        let error = route(machine(), &pinned(pin), RoutingContext::default()).unwrap_err();
        assert!(matches!(&error, RouteError::Unavailable(detail) if detail.contains(cause)), "{error}");
    }
}

#[test]
fn an_impossible_deadline_names_the_quickest_fabric() {
    let error = route(machine(), &Policy { deadline_ms: Some(99), ..Policy::default() }, RoutingContext::default())
        .unwrap_err();
    assert_eq!(error, RouteError::Deadline { deadline_ms: 99, fabric: "cuda:0".into(), expected_ms: 100 });
}

#[test]
fn a_generation_moves_only_for_a_clear_gain() {
    let running_on = |fabric: &str| RoutingContext { incumbent: Some(fabric.into()), ..RoutingContext::default() };
    assert_routes_in(running_on("cuda:1"), Policy::default(), "cuda:1", Reason::Constrained);
    assert_routes_in(running_on("cuda:0"), Policy::default(), "cpu", Reason::Cheapest);

    let winner = |samples| {
        let guess = offer_of("cuda:0", &[Prediction { samples, time_error_percent: 60, ..prediction(200, 1) }]);
        route(vec![offer("cpu", 100, 1), guess], &Policy::default(), running_on("cuda:0")).unwrap().fabric
    };
    assert_eq!([winner(0), winner(1)], ["cuda:0", "cpu"]);
}

#[test]
fn a_deadline_hurries_a_job_that_has_begun_but_never_ends_it() {
    let policy = || Policy { deadline_ms: Some(500), ..Policy::default() };
    let after =
        |ms: u64| RoutingContext { incumbent: Some("cpu".into()), elapsed_us: 1000 * ms, ..RoutingContext::default() };
    assert_routes_in(after(100), policy(), "cpu", Reason::Cheapest);
    assert_routes_in(after(101), policy(), "cuda:1", Reason::Constrained);
    assert_routes_in(after(900), policy(), "cuda:0", Reason::Constrained);
    assert_routes_in(
        RoutingContext { after_failure: true, incumbent: None, ..after(900) },
        policy(),
        "cuda:0",
        Reason::Failover,
    );
}

#[test]
fn a_queue_counts_against_time_but_not_energy() {
    let winner = |queue_us| {
        let offers = vec![Offer { queue_us, ..offer("cpu", 1, 1) }, offer("cuda:0", 900, 1)];
        route(offers, &Policy::default(), RoutingContext::default()).unwrap().fabric
    };
    assert_eq!([winner(59_000), winner(59_001)], ["cpu", "cuda:0"]);
}

#[test]
fn fewer_threads_need_a_clear_and_proven_saving() {
    let threads = |one: Prediction, policy: &Policy| {
        let all = Prediction { threads: 8, method: one.method, ..prediction(100, 10) };
        let decision = route(vec![offer_of("cpu", &[one, all])], policy, RoutingContext::default()).unwrap();
        assert_eq!(decision.candidates[0].alternatives.len(), 1);
        decision.threads
    };
    let usual = &Policy::default();
    let estimated = |prediction| Prediction { method: Method::Estimated, ..prediction };
    assert_eq!([threads(prediction(91, 5), usual), threads(prediction(90, 40), usual)], [8, 1]);
    assert_eq!([threads(estimated(prediction(10, 11)), usual), threads(estimated(prediction(90, 10)), usual)], [8, 1]);
    assert_eq!(threads(Prediction { borrowed_power: true, ..prediction(10, 11) }, usual), 8);
    assert_eq!(threads(prediction(10, 40), &Policy { deadline_ms: Some(39), ..Policy::default() }), 8);
}

proptest! {
    #![proptest_config(joulemux_testing::proptest_config(256))]

    #[test]
    fn the_winner_is_the_least_energy_that_is_quick_enough(costs in prop::collection::vec((1..1000u64, 1..5000u64), 1..6)) {
        let candidates = costs.iter().enumerate().map(|(i, &(energy_uj, ms))| offer(&format!("cuda:{i}"), energy_uj, ms));
        let decision = route(candidates.collect(), &Policy::default(), RoutingContext::default()).unwrap();
        let limit_ms = 10 * costs.iter().map(|cost| cost.1).min().unwrap() + 50;
        let expected = (0..costs.len()).filter(|&i| costs[i].1 <= limit_ms).min_by_key(|&i| costs[i].0).unwrap();
        prop_assert_eq!(decision.fabric, format!("cuda:{expected}"));
    }
}
