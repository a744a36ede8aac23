//! Real entries, edited and signed by the holder of the keys.

use std::fs;

use joulemux_audit::FindingKind;
use serde_json::{Value, json};

use super::{Draws, History, charge, files_in, fixture_sets, number, read_json};
use crate::support::Machine;

/// Edits an entry. Then `verify` must fail the check, with these words, and `audit` must find it too.
#[track_caller]
fn assert_caught(job: &str, check: &str, words: &str, edit: impl FnOnce(&mut Value)) {
    let mut history = History::recorded();
    let index = history.job(job);
    edit(&mut history.0[index].predicate);
    let alone = History(vec![history.0[index].clone()]);
    let (stdout, stderr) = alone.sign().expect(1, "verify 0.json --trust trust --json");
    assert!(stdout.contains(&format!(r#""check":"{check}""#)) && stderr.contains(words), "{stderr}");
    assert_eq!(alone.signed_fault(), ("false_claim".into(), 0));
}

#[test]
fn a_log_that_is_signed_again_unedited_or_with_new_fields_passes() {
    let mut history = History::recorded();
    let index = history.job("measured");
    for pointer in ["", "/energy", "/energy/parts/0", "/energy/parts/0/share/window", "/route", "/route/candidates/0"] {
        history.0[index].predicate.pointer_mut(pointer).unwrap()["added_later"] = json!({"by": [2]});
    }
    history.repeat(0);
    history.0.last_mut().unwrap().kind = "prophecy";
    let machine = history.sign();
    machine.expect(0, &format!("verify {index}.json --trust trust"));
    assert!(machine.expect(0, "audit export --trust trust").0.contains("unknown types (1) was not checked"));
    assert!(machine.expect(1, &format!("verify {}.json --trust trust", history.0.len() - 1)).1.contains("upgrade"));
}

#[test]
fn impossible_watts_are_caught() {
    let at = |active_mw| move |receipt: &mut Value| charge(receipt, active_mw, 5000);
    assert_caught("estimated", "watts", "no busy core or card adds under", at(0));
    assert_caught("estimated", "watts", "by its own word it draws at most 90 W", |receipt| {
        receipt["fabrics"][0]["most_mw"]["host"] = 90_000.into();
        at(900_000)(receipt);
    });
    assert_caught("estimated", "watts", "any such device draws at most 3000 W", |receipt| {
        receipt["fabrics"][0]["most_mw"]["host"] = 1_000_000_000.into();
        at(9_000_000)(receipt);
    });
    assert_caught("measured", "watts", "the counter shows", |receipt| {
        let domain = receipt["energy"]["parts"][0]["domain"].as_str().unwrap().to_owned();
        receipt["fabrics"][0]["most_mw"][domain] = 1000.into();
    });
}

#[test]
fn a_route_that_was_not_the_cheapest_is_caught() {
    assert_caught("calibrated", "route", r#"but "webgpu:7" by the rule"#, |receipt| {
        let candidates = receipt["route"]["candidates"].as_array_mut().unwrap();
        let mut cheaper = candidates.iter().find(|candidate| candidate["fabric"] == "cpu").unwrap().clone();
        cheaper["fabric"] = json!("webgpu:7");
        cheaper["energy_uj"] = json!(0);
        cheaper["alternatives"] = json!([]);
        candidates.push(cheaper);
        receipt["route"]["chance"].take();
    });
    assert_caught("calibrated", "route", "pinned to cpu, but the job is not", |receipt| {
        receipt["route"]["pin"] = json!("cpu");
        receipt["route"]["reason"] = json!("pinned");
    });
    assert_caught("calibrated", "route", "has an incumbent", |receipt| receipt["route"]["incumbent"] = json!("cpu"));
    assert_caught("calibrated", "route", "rule 999, and this version of joulemux knows none after", |receipt| {
        receipt["routing_rule_version"] = json!(999);
        receipt["route"] = json!({"reason": "whim"});
    });
}

/// The faults of a log in which one entry has been edited.
fn faults(history: &History, index: usize, pointer: &str, value: Value) -> String {
    let mut history = history.clone();
    let (parent, field) = pointer.rsplit_once('/').unwrap();
    let parent = history.0[index].predicate.pointer_mut(parent).unwrap();
    if let Ok(item) = field.parse::<usize>() {
        parent.as_array_mut().unwrap().remove(item);
    } else {
        parent[field] = value;
    }
    history.audit().faults.iter().map(|fault| format!("{fault}\n")).collect()
}

#[test]
fn each_figure_must_follow_from_its_evidence() {
    let history = History::recorded();
    let [estimated, calibrated, measured, greedy, scheduled] =
        ["estimated", "calibrated", "measured", "greedy", "scheduled"].map(|name| history.job(name));
    let calibration = history.first("calibration");
    let meter = history.first("meter");
    let zeros = format!("sha256:{}", "0".repeat(64));
    for (index, pointer, value, words) in [
        (estimated, "/energy", Value::Null, "lacks some"),
        (estimated, "/energy/parts", json!([]), "no part of its energy"),
        (estimated, "/energy/total_uj", json!(1), "total_uj is 1, but its parts give"),
        (estimated, "/energy/method", json!("calibrated"), "weakest part"),
        (estimated, "/energy/parts/0/method", json!("measured"), "has no readings"),
        (estimated, "/energy/parts/0/method", json!("calibrated"), "cites no entry"),
        (estimated, "/energy/parts/0/time_ns", json!(1), "its time and power give"),
        (estimated, "/output/digest", json!(zeros), "but its subject is"),
        (estimated, "/started_at", json!("2999-01-01T00:00:00Z"), "before its start"),
        (estimated, "/timing/run_us", json!(1_000_000_000_000_u64), "but the job lasted"),
        (estimated, "/timing/run_us", json!("soon"), "timing.run_us"),
        (calibrated, "/route/after_failure", json!(true), "no fabric failed"),
        (calibrated, "/policy/exclude", json!(["cpu", "cuda"]), "the rule refuses the job"),
        (measured, "/energy/parts/0", Value::Null, "no part of its energy"),
        (measured, "/energy/parts/0/repeats", json!(1), "its readings give"),
        (measured, "/energy/parts/0/time_ns", json!(1_900_000_000), "of busy time, but had at most"),
        (measured, "/energy/parts/0/share/window/readings/0/end", json!("7"), "does not follow from the readings"),
        (measured, "/energy/parts/0/share/window/end_us", json!(0), "must be at least a second"),
        (measured, "/fabrics/0/meter/source", json!("estimate"), "has no counter"),
        (greedy, "/steps/0/fabric", json!("cuda:0"), "another ran more steps"),
        (greedy, "/steps", json!([{"fabric": "cpu", "count": 5}, {"fabric": "cuda:0", "count": 1}]), "step 5 ran on"),
        (scheduled, "/fabric_schedule", json!(["cpu"]), "step 1 ran on cuda:0"),
        (calibration, "/draw/active_mw", json!(1234), "active_mw is 1234, but its trials give"),
        (calibration, "/draw/idle_mw", json!(999_999), "idle_mw is 999999"),
        (calibration, "/trials/0/above_idle_uj", json!(5), "trial 0: above_idle_uj is 5"),
        (meter, "/covered_us", json!(1_000_000_000), "do not add up"),
        (meter, "/energy_uj", json!(1_000_000_000_000_000_u64), "any such device"),
    ] {
        let faults = faults(&history, index, pointer, value);
        assert!(
            faults.starts_with(&format!("false claim at entry {index}:")) && faults.contains(words),
            "{pointer}: {faults}"
        );
    }
}

#[test]
fn a_forged_citation_passes_alone_but_not_in_its_log() {
    let history = History::recorded();
    let index = history.job("calibrated");

    let mut halved = history.clone();
    let part = history.0[index].predicate["energy"]["parts"][0].clone();
    charge(&mut halved.0[index].predicate, number(&part["active_mw"]) / 2, number(&part["time_ns"]));
    halved.sign().expect(0, &format!("verify {index}.json --trust trust"));
    assert_eq!(halved.signed_fault(), ("false_citation".into(), index));

    let mut early = history.clone();
    early.0[..=index].rotate_right(1);
    assert_eq!(early.signed_fault(), ("false_citation".into(), 0));

    let invented = faults(&history, index, "/energy/parts/0/calibration", json!("sha256:00"));
    assert!(invented.starts_with("false citation") && invented.contains("no sound calibration"), "{invented}");
}

#[test]
fn double_billing_is_caught_even_with_no_meter_statement() {
    let mut history = History::recorded();
    history.0.retain(|entry| entry.kind != "meter");
    let index = history.job("measured");
    for (method, words) in [("measured", "to themselves"), ("apportioned", "are billed within the window")] {
        // The card's part alone is billed again.
        let mut twice = history.clone();
        let energy = &mut twice.repeat(index)["energy"];
        let mut part = energy["parts"][0].take();
        part["method"] = json!(method);
        part["share"]["method"] = json!(method);
        *energy = part.clone();
        energy["parts"] = json!([part]);
        assert_eq!(twice.signed_fault(), ("double_billing".into(), history.0.len()));
        assert!(twice.audit().faults[0].detail.contains(words), "{:?}", twice.audit().faults);
    }

    let mut again = history.0[history.job("estimated")].clone();
    again.predicate["nonce"] = "the same job in other bytes".into();
    history.0.push(again);
    assert_eq!(
        history.audit().faults.iter().map(|fault| fault.fault).collect::<Vec<_>>(),
        [FindingKind::DoubleBilling]
    );
}

#[test]
fn a_false_claim_cannot_be_taken_back_once_an_audit_has_seen_it() {
    let mut history = History::recorded();
    history.repeat(history.job("measured"));
    let machine = history.sign();
    assert!(machine.expect(1, "audit export --trust trust").0.starts_with("The log is NOT valid"));
    let remembered = files_in(&machine.path("state/checkpoints"));
    assert_eq!(fs::read(&remembered[0]).unwrap(), fs::read(machine.path("export/checkpoint")).unwrap());
}

/// The pointer of a value that is at `own`, and those of all that it holds.
fn pointers(value: &Value, own: &str) -> Vec<String> {
    let mut all = vec![own.to_owned()];
    for (key, field) in value.as_object().into_iter().flatten() {
        all.extend(pointers(field, &format!("{own}/{key}")));
    }
    for (index, item) in value.as_array().into_iter().flatten().enumerate() {
        all.extend(pointers(item, &format!("{own}/{index}")));
    }
    all
}

#[test]
fn no_edit_of_a_predicate_makes_an_audit_panic_or_give_up() {
    let history = History::recorded();
    let numbers = [0, 1, u32::MAX.into(), 1 << 53, i64::MAX as u64, u64::MAX - 1, u64::MAX].map(Value::from);
    let texts =
        ["", "host", "cpu", "measured", "rapl", "busy_time", "18446744073709551615", "9999-12-30T00:00:00Z", "\x1b[2J"];
    let others = [Value::Null, json!([]), json!({}), json!(true), json!(-1), json!(0.5)];
    let places: Vec<_> = history.0.iter().map(|entry| pointers(&entry.predicate, "")).collect();
    let mut draws = Draws::new(5);
    let mut faults = 0;
    for _ in 0..300 {
        let mut edited = history.clone();
        for (entry, places) in edited.0.iter_mut().zip(&places) {
            for _ in 0..draws.below(4) {
                let Some(value) = entry.predicate.pointer_mut(draws.pick(places).as_str()) else { continue };
                *value = match (&*value, draws.below(8)) {
                    (Value::Number(_), 1..) => draws.pick(&numbers).clone(),
                    (Value::String(_), 1..) => json!(draws.pick(&texts)),
                    (Value::Array(items), 1..) => [&items[..], items].concat().into(),
                    _ => draws.pick(&others).clone(),
                };
            }
        }
        let report = edited.audit();
        assert!(report.faults.iter().all(|fault| !fault.detail.contains(char::is_control)));
        faults += report.fault_count;
    }
    assert!(faults > 1000, "the edits reach the checks");
}

#[test]
fn a_response_cannot_gain_a_check_that_was_never_signed() {
    let machine = Machine::without_drivers();
    let set = &fixture_sets()[0];
    let mut response = read_json(&set.join("jobs/calibrated.response.json"));
    response["cross_check"] = json!({"fabric": "reference", "agreed": true, "quarantined": []});
    fs::write(machine.path("edited.json"), response.to_string()).unwrap();
    let output = machine.command("verify edited.json --trust").arg(set.join("trust")).output().unwrap();
    assert!(String::from_utf8(output.stderr).unwrap().contains("its cross_check is not what was signed"));
}
