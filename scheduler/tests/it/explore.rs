use joulemux_scheduler::{
    Chance, Decision, ExplorationBudget, Objective, Policy, Prediction, Reason, RoutingContext, route,
};

use crate::support::{offer, offer_of, prediction};

const EXPLORING: Chance = Chance { draw: 0, allowance_uj: 1 << 40 };

fn with(chance: Chance) -> RoutingContext {
    RoutingContext { chance: Some(chance), ..RoutingContext::default() }
}

fn decide(gpu: Prediction, policy: &Policy, context: RoutingContext) -> Decision {
    route(vec![offer("cpu", 1000, 10), offer_of("cuda:0", &[gpu])], policy, context).unwrap()
}

fn explores(gpu: Prediction, policy: &Policy, context: RoutingContext) -> bool {
    let decision = decide(gpu, policy, context);
    assert_eq!(decision.reason == Reason::Exploring, decision.fabric == "cuda:0");
    decision.reason == Reason::Exploring
}

#[test]
fn the_odds_are_high_for_a_promising_guess_and_never_fall_to_zero() {
    let odds_ppm = |gpu: Prediction| {
        let at_ppm = |ppm: u32| Chance { draw: (u64::from(ppm) << 32).div_ceil(1_000_000) as u32, ..EXPLORING };
        let all: Vec<u32> = (0..1_000_000).collect();
        all.partition_point(|&ppm| explores(gpu.clone(), &Policy::default(), with(at_ppm(ppm))))
    };
    let guess = |energy_uj| Prediction { samples: 0, time_error_percent: 40, ..prediction(energy_uj, 10) };
    let gpus = [
        guess(1500),
        guess(2000),
        prediction(1100, 10),
        prediction(1500, 10),
        Prediction { samples: u32::MAX, ..prediction(1 << 30, 10) },
    ];
    assert_eq!(gpus.map(odds_ppm), [250_000, 2000, 10_000, 4000, 100]);
}

#[test]
fn exploration_breaks_no_promise() {
    let gpu = prediction(2000, 30);
    assert!(explores(gpu.clone(), &Policy::default(), with(EXPLORING)));
    for policy in [
        Policy { pin: Some("cpu".into()), ..Policy::default() },
        Policy { exclude: vec!["cuda".into()], ..Policy::default() },
        Policy { deadline_ms: Some(29), ..Policy::default() },
        Policy { objective: Objective::Latency, ..Policy::default() },
    ] {
        assert!(!explores(gpu.clone(), &policy, with(EXPLORING)), "{policy:?}");
    }
    for context in [
        RoutingContext::default(),
        with(Chance { allowance_uj: 999, ..EXPLORING }),
        RoutingContext { incumbent: Some("cpu".into()), ..with(EXPLORING) },
        RoutingContext { after_failure: true, ..with(EXPLORING) },
    ] {
        assert!(!explores(gpu.clone(), &Policy::default(), context.clone()), "{context:?}");
    }
    assert!(!explores(prediction(2000, 151), &Policy::default(), with(EXPLORING)));
    assert!(!explores(Prediction { load_uj: 1, ..gpu.clone() }, &Policy::default(), with(EXPLORING)));
    let maybe_late = Prediction { time_error_percent: 50, ..gpu };
    assert!(!explores(maybe_late, &Policy { deadline_ms: Some(40), ..Policy::default() }, with(EXPLORING)));
}

#[test]
fn a_pin_to_a_kind_and_the_reference_are_never_explored() {
    let offers = || vec![offer("reference", 1100, 1), offer("cuda:0", 1000, 1), offer("cuda:1", 1100, 1)];
    let winner = |pin: Option<&str>| {
        route(offers(), &Policy { pin: pin.map(Into::into), ..Policy::default() }, with(EXPLORING)).unwrap().fabric
    };
    assert_eq!([winner(None), winner(Some("cuda"))], ["cuda:1", "cuda:0"]);
}

#[test]
fn exploring_is_reserved_at_its_worst_and_settled_at_what_it_added() {
    let mut budget = ExplorationBudget::default();
    let gpu = Prediction { uncertainty_uj: 500, ..prediction(2000, 10) };
    budget.earn(1_000_000);
    assert!(budget.book(&decide(gpu.clone(), &Policy::default(), RoutingContext::default())).is_none());
    let decision = decide(gpu, &Policy::default(), with(budget.chance(0)));
    let reservation = budget.book(&decision).unwrap();
    assert_eq!(budget.chance(0).allowance_uj, 4500 - 1500);
    budget.settle(reservation, 1800);
    assert_eq!((budget.chance(0).allowance_uj, budget.exploration_uj()), (4500 - 800, 800));
}

#[test]
fn an_overrun_stops_its_own_purpose_until_it_is_earned_back() {
    let mut budget = ExplorationBudget::default();
    assert!(budget.ask_cross_check(0).is_none());
    // Each job's share is far below a microjoule.
    for _ in 0..25_000 {
        budget.earn(40);
    }
    assert!(budget.ask_cross_check(4501).is_none());
    let reservation = budget.ask_cross_check(4500).unwrap();
    budget.settle(reservation, 9000);
    budget.earn(1_000_000);
    assert!(budget.ask_cross_check(1).is_none());
    assert_eq!((budget.chance(0).allowance_uj, budget.cross_check_uj()), (9000, 9000));
    budget.earn(1000);
    assert!(budget.ask_cross_check(4).is_some());
}
