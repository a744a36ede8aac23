//! Released rules stay as they are, whatever rule comes next.

use std::collections::BTreeSet;
use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use joulemux_scheduler::{
    Chance, Decision, Method, Objective, Onward, Policy, Prediction, PricedFabric, RULE_VERSION, RULES, RouteError,
    RoutingContext, Rule, route,
};
use serde::Deserialize;
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::support::offer;

const FIRST_RELEASE_JOBS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/8c39b92/jobs");

const IDS: [&str; 8] = ["reference", "cpu", "cuda:0", "cuda:1", "webgpu", "b/reference", "b/cpu", "b/cuda:0"];
const NAMES: [&str; 12] =
    ["reference", "cpu", "cuda", "cuda:1", "webgpu:0", "a/cpu", "b/cpu", "b/cuda", "b/*", "*/cpu", "*/*", "*"];

fn rule(version: u32) -> Rule {
    *RULES.iter().find(|rule| rule.version == version).unwrap()
}

/// What a receipt says of its job's routing.
#[derive(Deserialize)]
struct Routed {
    routing_rule_version: u32,
    policy: Policy,
    route: Decision,
    #[serde(default)]
    reroutes: Vec<Rerouted>,
}

#[derive(Deserialize)]
struct Rerouted {
    decision: Decision,
}

fn first_release_receipts() -> Vec<Routed> {
    let mut receipts = Vec::new();
    for entry in fs::read_dir(FIRST_RELEASE_JOBS).unwrap() {
        let path = entry.unwrap().path();
        if path.to_string_lossy().ends_with(".response.json") {
            let response: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
            let payload = response["receipt"]["dsseEnvelope"]["payload"].as_str().unwrap();
            let statement: Value = serde_json::from_slice(&BASE64_STANDARD.decode(payload).unwrap()).unwrap();
            receipts.push(Routed::deserialize(&statement["predicate"]).unwrap());
        }
    }
    receipts
}

/// A rule that agrees with rule 2 on no job.
fn with_twice_the_threads(
    fabrics: Vec<PricedFabric>,
    policy: &Policy,
    context: RoutingContext,
) -> Result<Decision, RouteError> {
    let decision = (rule(2).decide)(fabrics, policy, context)?;
    Ok(Decision { threads: 2 * decision.threads, ..decision })
}

#[test]
fn the_first_releases_receipts_still_repeat_after_a_next_rule_is_added() {
    let next = Rule { version: RULE_VERSION + 1, decide: with_twice_the_threads };
    let rules = [RULES, &[next]].concat();
    let receipts = first_release_receipts();
    assert_eq!(receipts.len(), 27);
    for Routed { routing_rule_version, policy, route, reroutes } in receipts {
        assert_eq!(routing_rule_version, 2);
        for decision in reroutes.into_iter().map(|reroute| reroute.decision).chain([route]) {
            assert_eq!(decision.repeat(&policy, 2), Ok(()));
            assert_eq!(decision.repeat_with(&rules, &policy, 2), Ok(()));
            let error = decision.repeat_with(&rules, &policy, next.version).unwrap_err();
            assert!(error.starts_with("the thread count is"), "{error}");
        }
    }
}

#[test]
fn the_current_rule_is_the_newest_and_no_version_is_listed_twice() {
    assert!(RULES.is_sorted_by(|older, newer| older.version < newer.version));
    assert_eq!(RULES.last().unwrap().version, RULE_VERSION);
}

/// A rule has its own copy of the matching of names.
#[test]
fn the_current_rule_reads_names_as_a_policy_does() {
    for name in NAMES {
        let policy = Policy { pin: Some(name.into()), node: Some("a".into()), ..Policy::default() };
        for id in IDS {
            let is_chosen = route(vec![offer(id, 1, 1)], &policy, RoutingContext::default()).is_ok();
            assert_eq!(is_chosen, policy.names(name, id), "{name} and {id}");
        }
    }
}

/// Seeded inputs. The generator is SplitMix64, written out so that no library's update can change them.
struct Inputs(u64);

impl Inputs {
    fn below(&mut self, limit: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ (mixed >> 31)) % limit
    }

    fn pick<T: Copy>(&mut self, values: &[T]) -> T {
        values[self.below(values.len() as u64) as usize]
    }

    fn one_in(&mut self, count: u64) -> bool {
        self.below(count) == 0
    }

    fn seldom<T>(&mut self, make: impl FnOnce(&mut Self) -> T) -> Option<T> {
        if self.one_in(6) { Some(make(self)) } else { None }
    }

    /// Round values give ties, the others fall on both sides of each margin, and the largest makes sums overflow.
    fn figure(&mut self) -> u64 {
        match self.below(50) {
            0 => u64::MAX,
            1..25 => 30_000 * self.below(6),
            _ => self.below(200_000),
        }
    }

    fn prediction(&mut self) -> Prediction {
        Prediction {
            energy_uj: self.figure(),
            uncertainty_uj: self.figure(),
            method: self.pick(&[Method::Calibrated, Method::Calibrated, Method::Estimated]),
            duration_us: self.figure(),
            queue_us: self.seldom(Self::figure).unwrap_or(0),
            threads: self.pick(&[1, 4, 8]),
            samples: self.below(5) as u32,
            time_error_percent: self.below(120) as u32,
            borrowed_power: self.one_in(4),
            load_uj: self.seldom(Self::figure).unwrap_or(0),
            credit_uj: self.figure(),
            then: self.seldom(|inputs| Onward { fabric: inputs.pick(&IDS).into(), threads: inputs.pick(&[1, 8]) }),
        }
    }

    fn fabrics(&mut self) -> Vec<PricedFabric> {
        let mut fabrics = Vec::new();
        for id in IDS {
            let predictions = match self.below(5) {
                0 => continue,
                1 => Err("it is lost".to_owned()),
                count => Ok((1..count).map(|_| self.prediction()).collect()),
            };
            fabrics.push(PricedFabric { id: id.into(), predictions });
        }
        fabrics
    }

    fn name(&mut self) -> String {
        self.pick(&NAMES).into()
    }

    fn policy(&mut self) -> Policy {
        Policy {
            objective: self.pick(&[Objective::Energy, Objective::Latency, Objective::Edp]),
            pin: self.seldom(Self::name),
            exclude: self.seldom(Self::name).into_iter().collect(),
            deadline_ms: self.seldom(|inputs| inputs.below(300) as u32),
            max_slowdown_percent: self.pick(&[0, 50, 150, 1000]),
            node: self.pick(&[None, Some("a"), Some("b")]).map(String::from),
        }
    }

    fn context(&mut self) -> RoutingContext {
        // Small numbers are common, so that even the lowest odds are met.
        let random_bits = self.pick(&[20, 23, 26, 32]);
        let exploration = Chance { draw: self.below(1 << random_bits) as u32, allowance_uj: self.figure() };
        RoutingContext {
            pin: self.seldom(Self::name),
            incumbent: self.seldom(|inputs| inputs.pick(&IDS).into()),
            after_failure: self.one_in(12),
            elapsed_us: self.seldom(Self::figure).unwrap_or(0),
            chance: if self.one_in(4) { None } else { Some(exploration) },
        }
    }
}

/// If this fails, receipts that users hold no longer pass an audit. Undo the change, and make it in a new rule.
#[test]
fn rule_2_decides_as_it_did_when_it_was_released() {
    let mut inputs = Inputs(2);
    let mut digest = Sha256::new();
    let mut outcomes = BTreeSet::new();
    for _ in 0..20_000 {
        match (rule(2).decide)(inputs.fabrics(), &inputs.policy(), inputs.context()) {
            Ok(decision) => {
                outcomes.insert(format!("{:?}", decision.reason));
                digest.update(serde_json::to_vec(&decision).unwrap());
            }
            Err(error) => {
                let is_late = matches!(error, RouteError::Deadline { .. });
                outcomes.insert(if is_late { "Deadline" } else { "Unavailable" }.to_owned());
                digest.update(error.to_string());
            }
        }
    }
    let every_outcome =
        ["Amortized", "Cheapest", "Constrained", "Deadline", "Exploring", "Failover", "Pinned", "Unavailable"];
    assert_eq!(Vec::from_iter(outcomes), every_outcome);
    assert_eq!(hex::encode(digest.finalize()), "5a59ba02fa2ef57426bb605354dc35b9a7e362adb8c9e1544f569a38c40d8905");
}
