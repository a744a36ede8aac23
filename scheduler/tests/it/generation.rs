use joulemux_scheduler::{
    Decision, Later, LoadCredit, Offer, Policy, Prediction, Quote, Reason, RoutingContext, route,
};

use crate::support::{offer, offer_of, prediction};

fn first_decision(offers: Vec<Offer>, policy: &Policy) -> Decision {
    route(offers, policy, RoutingContext::default()).unwrap()
}

/// The fabric, where it would go on, and the energy of the whole.
fn plan(policy: &Policy, move_uj: u64) -> (String, Option<String>, u64) {
    let stages = |fabric, prefill_uj, steps_uj| {
        let [steps, leave, arrive] = [steps_uj, move_uj, move_uj].map(|energy_uj| prediction(energy_uj, 1).into());
        Offer { later: Some(Later { steps, leave, arrive }), ..offer(fabric, prefill_uj, 1) }
    };
    let decision = first_decision(vec![stages("cpu", 900, 300), stages("cuda:0", 100, 1200)], policy);
    let prediction = decision.prediction().unwrap().clone();
    (decision.fabric, prediction.then.map(|then| then.fabric), prediction.energy_uj)
}

#[test]
fn prefill_and_decode_part_when_that_repays_moving_the_kv_rows() {
    assert_eq!(plan(&Policy::default(), 50), ("cuda:0".into(), Some("cpu".into()), 500));
    assert_eq!(plan(&Policy::default(), 450), ("cpu".into(), None, 1200));
}

#[test]
fn no_plan_goes_on_to_a_fabric_that_the_job_rules_out() {
    let exclude = vec!["cpu".into()];
    let pin = Some("cuda".into());
    for policy in [Policy { exclude, ..Policy::default() }, Policy { pin, ..Policy::default() }] {
        assert_eq!(plan(&policy, 50), ("cuda:0".into(), None, 1300));
    }
}

#[test]
fn a_prefill_keeps_all_threads_when_its_steps_want_fewer() {
    let quote = |[all_uj, one_uj]: [u64; 2]| {
        Quote::new(vec![Prediction { threads: 8, ..prediction(all_uj, 1) }, prediction(one_uj, 2)]).unwrap()
    };
    let later = Later { steps: quote([900, 400]), leave: quote([1, 1]), arrive: quote([1, 1]) };
    let decision = first_decision(
        vec![Offer { later: Some(later), ..Offer::priced("cpu", quote([100, 300]), 0) }],
        &Policy::default(),
    );
    assert_eq!((decision.threads, decision.prediction().unwrap().then.as_ref().unwrap().threads), (8, 1));
}

#[test]
fn weights_are_loaded_once_going_without_has_cost_as_much() {
    let mut credit = LoadCredit::default();
    let mut next = |steps_uj: u64| {
        let unloaded = offer_of("cuda:0", &[Prediction { load_uj: 1000, ..prediction(1000 + steps_uj, 1) }]);
        let offers = vec![offer("cpu", 400, 1), Offer { load_credit_uj: credit.paid_uj("cuda:0"), ..unloaded }];
        let decision = first_decision(offers, &Policy::default());
        credit.note(&decision);
        (decision.reason, credit.paid_uj("cuda:0"))
    };
    let cheapest = Reason::Cheapest;
    let amortized = Reason::Amortized;
    let expected = [(cheapest, 0), (cheapest, 300), (cheapest, 600), (cheapest, 900), (cheapest, 900), (amortized, 0)];
    assert_eq!([500, 100, 100, 100, 500, 100].map(&mut next), expected);
}
