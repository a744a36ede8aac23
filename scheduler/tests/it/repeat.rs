use joulemux_scheduler::{
    Chance, Decision, Later, Method, Objective, Offer, Policy, Prediction, Quote, RULE_VERSION, RoutingContext, route,
};
use proptest::option;
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::support::{offer, offer_of, prediction};

const IDS: [&str; 4] = ["reference", "cpu", "cuda:0", "cuda:1"];

fn record() -> Value {
    let cpu = offer_of("cpu", &[Prediction { threads: 8, ..prediction(100, 1) }, prediction(50, 2)]);
    let offers = vec![cpu, offer("cuda:0", 900, 1), Offer::unusable("webgpu", "no driver".into())];
    let chance = Some(Chance { draw: 4_000_000_000, allowance_uj: 5000 });
    json!(route(offers, &Policy::default(), RoutingContext { chance, ..RoutingContext::default() }).unwrap())
}

fn prediction_json(energy_uj: u64, duration_us: u64, threads: u32) -> Value {
    json!({"energy_uj": energy_uj, "uncertainty_uj": 0, "method": "calibrated", "duration_us": duration_us,
           "queue_us": 0, "threads": threads, "samples": 50, "time_error_percent": 0})
}

fn repeat(record: Value, policy: &Policy, version: u32) -> Result<(), String> {
    serde_json::from_value::<Decision>(record).unwrap().repeat(policy, version)
}

#[test]
fn the_record_has_one_candidate_per_fabric() {
    let mut cpu = prediction_json(50, 2000, 1);
    let mut gpu = prediction_json(900, 1000, 1);
    cpu["fabric"] = json!("cpu");
    cpu["alternatives"] = json!([prediction_json(100, 1000, 8)]);
    gpu["fabric"] = json!("cuda:0");
    let expected = json!({"fabric": "cpu", "threads": 1, "objective": "energy", "reason": "cheapest",
        "chance": {"draw": 4_000_000_000_u32, "allowance_uj": 5000},
        "candidates": [cpu, gpu, {"fabric": "webgpu", "excluded": "no driver"}]});
    assert_eq!(record(), expected);
}

#[test]
fn a_record_that_does_not_follow_from_its_inputs_is_told_why() {
    for (pointer, value, expected) in [
        ("/fabric", json!("cuda:0"), "the fabric is \"cuda:0\" in the record, but \"cpu\" by the rule"),
        ("/threads", json!(8), "the thread count"),
        ("/reason", json!("exploring"), "the reason"),
        ("/objective", json!("edp"), "the objective"),
        ("/chance/draw", json!(0), "the thread count"),
        ("/candidates/1/energy_uj", json!(1), "the fabric"),
        ("/candidates/1/energy_uj", json!("lots"), "cuda:0 has neither"),
        ("/candidates", json!([]), "the rule refuses the job"),
    ] {
        let mut record = record();
        *record.pointer_mut(pointer).unwrap() = value;
        let error = repeat(record, &Policy::default(), RULE_VERSION).unwrap_err();
        assert!(error.contains(expected), "{pointer}: {error}");
    }
    let mut falsely_excluded = record();
    falsely_excluded["candidates"][1]["excluded"] = json!("it would miss deadline_ms");
    assert!(
        repeat(falsely_excluded, &Policy::default(), RULE_VERSION).unwrap_err().starts_with("cuda:0 is \"ruled out\"")
    );
    assert!(repeat(record(), &Policy::default(), RULE_VERSION + 1).unwrap_err().contains("routing rule"));
}

/// Few values, so that there are ties, and the largest, so that sums overflow.
fn figure() -> impl Strategy<Value = u64> {
    prop_oneof![20 => (0..6_u64).prop_map(|steps| steps * 30_000), 1 => Just(u64::MAX)]
}

fn any_quote() -> impl Strategy<Value = Quote> {
    let prediction = (figure(), figure(), prop_oneof![3 => Just(0), 1 => figure()], 0..5_u32, any::<bool>());
    prop::collection::vec(prediction, 1..4).prop_map(|predictions| {
        let predictions =
            (1..).zip(predictions).map(|(threads, (energy_uj, duration_us, load_uj, samples, is_estimated))| {
                let method = if is_estimated { Method::Estimated } else { Method::Calibrated };
                Prediction {
                    threads,
                    load_uj,
                    samples,
                    time_error_percent: 60,
                    ..Prediction::new(energy_uj, duration_us, method)
                }
            });
        Quote::new(predictions.collect()).unwrap()
    })
}

fn any_offers() -> impl Strategy<Value = Vec<Offer>> {
    let later =
        (any_quote(), any_quote(), any_quote()).prop_map(|(steps, leave, arrive)| Later { steps, leave, arrive });
    prop::collection::vec((option::weighted(0.9, any_quote()), figure(), figure(), option::of(later)), IDS.len())
        .prop_map(|offers| {
            let offer = |(id, (quote, queue_us, load_credit_uj, later)): (&str, (Option<Quote>, _, _, _))| Offer {
                fabric: id.into(),
                quote: quote.ok_or("lost".into()),
                queue_us,
                load_credit_uj,
                later,
            };
            IDS.into_iter().zip(offers).map(offer).collect()
        })
}

fn seldom_a_name() -> impl Strategy<Value = Option<String>> {
    option::weighted(0.2, prop::sample::select(&["reference", "cpu", "cuda", "cuda:1"][..]).prop_map(String::from))
}

proptest! {
    #![proptest_config(joulemux_testing::proptest_config(256))]

    #[test]
    fn every_decision_repeats_from_its_json(
        offers in any_offers(),
        objective in prop::sample::select(&[Objective::Energy, Objective::Latency, Objective::Edp][..]),
        (pin, exclude, incumbent) in (seldom_a_name(), seldom_a_name(), seldom_a_name()),
        (deadline_ms, max_slowdown_percent) in (option::of(0..600_u32), 0..300_u32),
        (draw, allowance_uj, elapsed_us) in (0..1_u32 << 28, figure(), figure()),
    ) {
        let policy = Policy { objective, pin, exclude: exclude.into_iter().collect(), deadline_ms, max_slowdown_percent, node: None };
        let context = RoutingContext { incumbent, elapsed_us, chance: Some(Chance { draw, allowance_uj }), ..RoutingContext::default() };
        let decision = route(offers, &policy, context);
        prop_assume!(decision.is_ok());
        let recorded: Decision = serde_json::from_str(&serde_json::to_string(decision.as_ref().unwrap()).unwrap()).unwrap();
        prop_assert_eq!(recorded.repeat(&policy, RULE_VERSION), Ok(()));
        prop_assert_eq!(Ok(recorded), decision);
    }

    #[test]
    fn a_record_lists_16_of_many_remote_fabrics_and_decides_as_if_it_listed_all(
        quotes in prop::collection::vec((any_quote(), figure()), 40),
        objective in prop::sample::select(&[Objective::Energy, Objective::Latency, Objective::Edp][..]),
        (deadline_ms, max_slowdown_percent) in (option::of(0..600_u32), 0..300_u32),
    ) {
        let policy = Policy { objective, deadline_ms, max_slowdown_percent, node: Some("a".into()), ..Policy::default() };
        // Ids without a slash are the node's own, which are all listed.
        let [listed, all] = ['/', '-'].map(|joint| {
            let id = |index| if index == 0 { "cpu".into() } else { format!("n{index}{joint}cpu") };
            let offers = (0..).zip(quotes.clone()).map(|(index, (quote, queue_us))| Offer::priced(&id(index), quote, queue_us));
            route(offers.collect(), &policy, RoutingContext::default())
        });
        prop_assume!(all.is_ok());
        let listed = listed.unwrap();
        let all = all.unwrap();
        prop_assert_eq!((listed.candidates.len(), all.candidates.len()), (1 + 16, 40));
        prop_assert_eq!((listed.fabric.replace('/', "-"), listed.threads, listed.reason), (all.fabric, all.threads, all.reason));
        prop_assert_eq!(listed.made_on("a").repeat(&policy.read_on("n7"), RULE_VERSION), Ok(()));
    }
}
