use joulemux_scheduler::{
    Chance, Decision, ExplorationBudget, Objective, Policy, Prediction, Reason, RoutingContext, route,
};

use crate::support::{offer, offer_of, way};

const LUCKY: Chance = Chance { draw: 0, allowance_uj: 1 << 40 };

fn with(chance: Chance) -> RoutingContext {
    RoutingContext { chance: Some(chance), ..RoutingContext::default() }
}

fn decide(gpu: Prediction, policy: &Policy, situation: RoutingContext) -> Decision {
    route(vec![offer("cpu", 1000, 10), offer_of("cuda:0", &[gpu])], policy, situation).unwrap()
}

fn explores(gpu: Prediction, policy: &Policy, situation: RoutingContext) -> bool {
    let decision = decide(gpu, policy, situation);
    assert_eq!(decision.reason == Reason::Exploring, decision.fabric == "cuda:0");
    decision.reason == Reason::Exploring
}

#[test]
fn the_odds_are_high_for_a_promising_guess_and_never_fall_to_zero() {
    let odds_ppm = |gpu: Prediction| {
        let draw = |ppm: u32| Chance { draw: (u64::from(ppm) << 32).div_ceil(1_000_000) as u32, ..LUCKY };
        let all: Vec<u32> = (0..1_000_000).collect();
        all.partition_point(|&ppm| explores(gpu.clone(), &Policy::default(), with(draw(ppm))))
    };
    let guess = |energy_uj| Prediction { samples: 0, time_error_percent: 40, ..way(energy_uj, 10) };
    let gpus =
        [guess(1500), guess(2000), way(1100, 10), way(1500, 10), Prediction { samples: u32::MAX, ..way(1 << 30, 10) }];
    assert_eq!(gpus.map(odds_ppm), [250_000, 2000, 10_000, 4000, 100]);
}

#[test]
fn exploration_breaks_no_promise() {
    let (usual, gpu) = (Policy::default, || way(2000, 30));
    assert!(explores(gpu(), &usual(), with(LUCKY)));
    for policy in [
        Policy { pin: Some("cpu".into()), ..usual() },
        Policy { exclude: vec!["cuda".into()], ..usual() },
        Policy { deadline_ms: Some(29), ..usual() },
        Policy { objective: Objective::Latency, ..usual() },
    ] {
        assert!(!explores(gpu(), &policy, with(LUCKY)), "{policy:?}");
    }
    for situation in [
        RoutingContext::default(),
        with(Chance { allowance_uj: 999, ..LUCKY }),
        RoutingContext { incumbent: Some("cpu".into()), ..with(LUCKY) },
        RoutingContext { after_failure: true, ..with(LUCKY) },
    ] {
        assert!(!explores(gpu(), &usual(), situation.clone()), "{situation:?}");
    }
    assert!(!explores(way(2000, 151), &usual(), with(LUCKY)));
    assert!(!explores(Prediction { load_uj: 1, ..gpu() }, &usual(), with(LUCKY)));
    let maybe_late = Prediction { time_error_percent: 50, ..gpu() };
    assert!(!explores(maybe_late, &Policy { deadline_ms: Some(40), ..usual() }, with(LUCKY)));
}

#[test]
fn a_pin_to_a_kind_and_the_reference_are_never_explored() {
    let offers = || vec![offer("reference", 1100, 1), offer("cuda:0", 1000, 1), offer("cuda:1", 1100, 1)];
    let winner = |pin: Option<&str>| {
        route(offers(), &Policy { pin: pin.map(Into::into), ..Policy::default() }, with(LUCKY)).unwrap().fabric
    };
    assert_eq!([winner(None), winner(Some("cuda"))], ["cuda:1", "cuda:0"]);
}

#[test]
fn exploring_is_booked_at_its_worst_and_settled_at_what_it_added() {
    let (mut allowance, gpu) = (ExplorationBudget::default(), Prediction { uncertainty_uj: 500, ..way(2000, 10) });
    allowance.earn(1_000_000);
    assert!(allowance.book(&decide(gpu.clone(), &Policy::default(), RoutingContext::default())).is_none());
    let decision = decide(gpu, &Policy::default(), with(allowance.chance(0)));
    let grant = allowance.book(&decision).unwrap();
    assert_eq!(allowance.chance(0).allowance_uj, 4500 - 1500);
    allowance.settle(grant, 1800);
    assert_eq!((allowance.chance(0).allowance_uj, allowance.exploration_uj()), (4500 - 800, 800));
}

#[test]
fn an_overrun_stops_its_own_purpose_until_it_is_earned_back() {
    let mut allowance = ExplorationBudget::default();
    assert!(allowance.ask_cross_check(0).is_none());
    // Each job's share is far below a microjoule.
    (0..25_000).for_each(|_| allowance.earn(40));
    assert!(allowance.ask_cross_check(4501).is_none());
    let grant = allowance.ask_cross_check(4500).unwrap();
    allowance.settle(grant, 9000);
    allowance.earn(1_000_000);
    assert!(allowance.ask_cross_check(1).is_none());
    assert_eq!((allowance.chance(0).allowance_uj, allowance.cross_check_uj()), (9000, 9000));
    allowance.earn(1000);
    assert!(allowance.ask_cross_check(4).is_some());
}
