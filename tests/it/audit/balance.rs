//! Charges against made-up meter statements, so that each figure is known.

use joulemux_audit::{AuditReport, FindingKind};
use joulemux_receipts::LogStatement;
use serde_json::{Value, json};

use super::{Draws, History, charge, number, schedule};
use crate::support::with;

const PERIOD_S: u64 = 10;

/// A log of the host's calibrations, whose own trials lie outside any statement.
#[derive(Clone)]
struct MeteredLog {
    history: History,
    job: LogStatement,
    meter: LogStatement,
}

impl MeteredLog {
    fn new() -> Self {
        let mut history = History::recorded();
        let job = history.0[history.job("calibrated")].clone();
        let meter = history.0.iter().find(|entry| entry.predicate["domain"] == "host").unwrap().clone();
        let cited = &job.predicate["energy"]["parts"][0]["calibration"];
        history.0.retain(|entry| *cited == format!("sha256:{}", hex::encode(entry.digest().unwrap())));
        Self { history, job, meter }
    }

    fn add(&mut self, template: LogStatement) -> &mut Value {
        self.history.0.push(template);
        let index = self.history.0.len() - 1;
        self.history.repeat(index);
        self.history.0.remove(index);
        &mut self.history.0[index].predicate
    }

    /// Bills CPU time, and returns the least energy that this claims.
    fn bill(&mut self, started_s: u64, finished_s: u64, time_ms: u64) -> u64 {
        let receipt = self.add(self.job.clone());
        schedule(receipt, started_s, finished_s);
        charge(receipt, number(&receipt["energy"]["parts"][0]["active_mw"]), time_ms * 1_000_000);
        number(&receipt["energy"]["total_uj"]).saturating_sub(number(&receipt["energy"]["uncertainty_uj"]))
    }

    /// States the periods of one process.
    fn state(&mut self, since_s: u64, energies_uj: &[u64]) {
        for count in 1..=energies_uj.len() {
            let energy_uj: u64 = energies_uj[..count].iter().sum();
            let covered_us = count as u64 * PERIOD_S * 1_000_000;
            let value = (energy_uj % 777_777).to_string();
            let wraps = energy_uj / 777_777;
            let fields = json!({
                "since_us": since_s * 1_000_000, "at_us": since_s * 1_000_000 + covered_us, "most_mw": 1_000_000,
                "energy_uj": energy_uj, "covered_us": covered_us, "uncovered_us": 0,
                "counters": [{"channel": "package-0", "value": value, "range_uj": "777777", "wraps": wraps}],
            });
            let statement = self.add(self.meter.clone());
            *statement = with(statement, fields);
        }
    }

    fn last(&mut self) -> &mut Value {
        &mut self.history.0.last_mut().unwrap().predicate
    }
}

fn unbalanced(report: &AuditReport) -> Vec<&str> {
    assert!(report.faults.iter().all(|fault| fault.fault == FindingKind::Unbalanced), "{:?}", report.faults);
    report.faults.iter().map(|fault| &*fault.detail).collect()
}

#[test]
fn calibrated_energy_may_exceed_the_meter_by_its_uncertainty_and_no_more() {
    for (missing_uj, is_balanced) in [(0, true), (1, false)] {
        let mut log = MeteredLog::new();
        let least_uj = log.bill(11, 14, 3000) + log.bill(14, 19, 5000);
        // Other periods' energy does not help.
        log.state(0, &[900_000_000, least_uj - missing_uj, 900_000_000]);
        if is_balanced {
            let host = log.history.sign().json("audit export --trust trust")["books"][0].take();
            assert_eq!(number(&host["calibrated_uj"]) - number(&host["calibrated_uncertainty_uj"]), least_uj);
            assert_eq!(host["meter_uj"], 1_800_000_000 + least_uj);
        } else {
            assert_eq!(log.history.signed_fault(), ("unbalanced".into(), log.history.0.len() - 2));
        }
    }
}

#[test]
fn counted_energy_may_not_exceed_the_meter_at_all() {
    let mut history = History::recorded();
    let job = history.0[history.job("measured")].clone();
    let statement = history.0[history.first("meter")].clone();
    let part = job.predicate["energy"]["parts"][0].clone();
    let window = &part["share"]["window"];
    let share_uj = number(&part["share"]["total_uj"]);
    history.0.retain(|entry| entry.kind == "calibration");
    history.0.extend([job, statement]);
    for (meter_uj, faults) in [(share_uj, 0), (share_uj - 1, 1)] {
        let statement = &mut history.0.last_mut().unwrap().predicate;
        let fields = json!({
            "domain": part["domain"], "since_us": window["start_us"], "at_us": window["end_us"], "energy_uj": meter_uj,
            "covered_us": number(&window["end_us"]) - number(&window["start_us"]), "uncovered_us": 0,
            "most_mw": 1_000_000, "finished_at": "2999-01-01T00:00:00Z",
        });
        *statement = with(statement, fields);
        let report = history.audit();
        assert_eq!(
            unbalanced(&report).iter().filter(|detail| detail.contains("1 µJ more as measured")).count(),
            faults
        );
        assert_eq!(report.fault_count, faults as u64);
    }
}

/// By Hall's theorem, that is so exactly when no run of periods holds less than the charges that lie inside it.
#[test]
fn a_domain_balances_exactly_when_each_charge_can_be_covered_from_its_own_periods() {
    let template = MeteredLog::new();
    let mut draws = Draws::new(11);
    let mut balanced = 0;
    for case in 0..300 {
        let mut log = template.clone();
        let mut charges = Vec::new();
        let mut energies_uj = [0; 5];
        for _ in 0..6 {
            let started_s = draws.below(49);
            let finished_s = started_s + 1 + draws.below(50 - started_s);
            let least_uj = log.bill(started_s, finished_s, 1 + draws.below(1000));
            let first = started_s / PERIOD_S;
            let last = (finished_s - 1) / PERIOD_S;
            // Most charges were drawn in one of their periods, and a few anywhere.
            let drawn_in = if draws.below(5) == 0 { draws.below(5) } else { first + draws.below(last - first + 1) };
            energies_uj[drawn_in as usize] += least_uj;
            charges.push((first as usize, last as usize, least_uj));
        }
        log.state(0, &energies_uj);
        let is_covered = |(from, to): (usize, usize)| {
            let inside = charges.iter().filter(|(first, last, _)| from <= *first && *last <= to);
            inside.map(|(.., least_uj)| least_uj).sum::<u64>() <= energies_uj[from..=to].iter().sum()
        };
        let expected = (0..5).flat_map(|from| (from..5).map(move |to| (from, to))).all(is_covered);
        assert_eq!(
            unbalanced(&log.history.audit()).is_empty(),
            expected,
            "case {case}: {charges:?} in {energies_uj:?}"
        );
        balanced += u32::from(expected);
    }
    assert!((50..250).contains(&balanced), "{balanced}");
}

#[test]
fn the_seconds_before_a_crash_are_reported_and_a_dead_counter_is_not_zero() {
    let mut log = MeteredLog::new();
    let trials_uj = log.history.audit().balances[0].unstated_uj;
    log.state(0, &[1000]);
    log.bill(8, 15, 5000);
    let lost_uj = number(&log.last()["energy"]["total_uj"]);
    log.bill(32, 38, 5000);
    log.state(20, &[1000, 1000]);
    assert_eq!(unbalanced(&log.history.audit()).len(), 1);

    log.last()["covered_us"] = json!(14_000_000);
    log.last()["uncovered_us"] = json!(6_000_000);
    let report = log.history.audit();
    assert_eq!(report.fault_count, 0);
    assert_eq!(report.balances[0].unstated_uj, trials_uj + lost_uj);
    let (text, _) = log.history.sign().expect(0, "audit export --trust trust");
    assert!(text.contains("could not be balanced") && text.contains("did not work for 6.00 s"), "{text}");
}

#[test]
fn statements_must_agree_with_each_other_and_with_their_raw_counters() {
    let fault = |edit: &dyn Fn(&mut MeteredLog)| {
        let mut log = MeteredLog::new();
        log.state(0, &[5_000_000, 5_000_000]);
        edit(&mut log);
        unbalanced(&log.history.audit()).join("\n")
    };
    assert_eq!(fault(&|log| log.state(20, &[5_000_000])), "");
    assert!(fault(&|log| log.state(19, &[5_000_000])).contains("two processes state host"));
    assert!(fault(&|log| log.last()["energy_uj"] = json!(10_000_001)).contains("its raw counters did not"));
    assert!(fault(&|log| log.last()["counters"][0]["value"] = Value::Null).contains("its raw counters did not"));
    assert!(fault(&|log| log.last()["energy_uj"] = json!(4_000_000)).contains("had already reached 5000000"));
}
