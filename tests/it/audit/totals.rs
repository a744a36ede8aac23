//! The totals of an audit, in each form.

use serde_json::{Value, json};

use super::{History, charge, number};

const HOSTILE: &str = "=HYPERLINK(\"x\"),\n\u{1b}[2J";

/// Estimated jobs of 1, 2 and 4 mJ above idle at the edges of two days, and the recorded log.
fn history() -> History {
    let mut history = History::recorded();
    for (caller, finished_at, time_ns) in [
        ("ann", "2001-02-03T00:00:00Z", 1_000_000),
        (HOSTILE, "2001-02-03T23:59:59.999999Z", 2_000_000),
        ("ann", "2001-02-04T00:00:00Z", 4_000_000),
    ] {
        let receipt = history.repeat(history.job("estimated"));
        receipt["caller"] = json!(caller);
        receipt["started_at"] = json!("2001-02-02T00:00:00Z");
        receipt["finished_at"] = json!(finished_at);
        receipt["energy"]["parts"][0]["idle_mw"] = json!(800);
        charge(receipt, 1000, time_ns);
    }
    history
}

#[test]
fn totals_add_up_the_receipts_with_estimates_and_overhead_apart() {
    let history = history();
    let report = history.sign().json("audit export --trust trust");
    let receipts = history.0.iter().filter(|entry| entry.kind == "receipt").map(|entry| &entry.predicate);
    let parts: Vec<(&Value, &Value)> = receipts
        .flat_map(|receipt| {
            receipt["energy"]["parts"].as_array().into_iter().flatten().map(move |part| (receipt, part))
        })
        .collect();
    let sum = |wanted: &dyn Fn(&Value, &Value) -> bool| -> u64 {
        parts.iter().filter(|(receipt, part)| wanted(receipt, part)).map(|(_, part)| number(&part["total_uj"])).sum()
    };
    let sums = &report["job_energy"];
    assert_eq!(sums["estimated"]["total_uj"], sum(&|_, part| part["method"] == "estimated"));
    assert_eq!(sums["from_counters"]["total_uj"], sum(&|_, part| part["method"] != "estimated"));

    let (jobs, overhead): (Vec<_>, Vec<_>) =
        report["totals"].as_array().unwrap().iter().partition(|row| row["account"] == "jobs");
    for row in &jobs {
        let is_in_row = |receipt: &Value, part: &Value| {
            let labels =
                [&part["fabric"], &receipt["op"], &receipt["model"]["name"], &receipt["caller"], &part["method"]];
            labels == ["fabric", "operation", "model", "caller", "method"].map(|label| &row[label])
        };
        assert_eq!(row["total_uj"], sum(&is_in_row), "{row}");
    }
    assert_eq!(jobs.iter().map(|row| number(&row["total_uj"])).sum::<u64>(), sum(&|_, _| true));
    for operation in ["calibration", "cross_check", "measure"] {
        assert!(overhead.iter().any(|row| row["operation"] == operation), "{operation}");
    }

    // Each joule that a counter or a calibration vouches for is both in the totals and in the balances.
    let all = |rows: &Value, figure: &str| -> u64 {
        rows.as_array().unwrap().iter().filter(|row| row["method"] != "estimated").map(|row| number(&row[figure])).sum()
    };
    let in_balances = ["counted_uj", "calibrated_uj", "unstated_uj"].map(|figure| all(&report["books"], figure));
    assert_eq!(all(&report["totals"], "total_uj"), in_balances.iter().sum::<u64>());
}

#[test]
fn totals_are_for_a_range_of_dates_in_any_form() {
    let machine = history().sign();
    let audit = |options: &str| format!("audit export --trust trust {options}");
    for (range, above_idle_uj) in [
        ("--to 2001-02-04", 7000),
        ("--from 2001-02-03 --to 2001-02-03", 3000),
        ("--from 2001-02-03T01:00:00.000001+01:00 --to 2001-02-04T00:00:00Z", 2000),
        ("--to 2001-02-02", 0),
    ] {
        assert_eq!(machine.json(&audit(range))["job_energy"]["estimated"]["above_idle_uj"], above_idle_uj, "{range}");
    }

    let options = "--to 2001-02-04 --by caller --grid-intensity 360";
    let (csv, _) = machine.expect(0, &audit(&format!("{options} --csv")));
    let rows: Vec<_> = csv::Reader::from_reader(csv.as_bytes()).into_records().map(Result::unwrap).collect();
    assert!(csv.starts_with("account,fabric,operation,model,caller,method,entries,above_idle_uj,"), "{csv}");
    assert_eq!(rows.len(), 2);
    assert_eq!(&rows[0][4], format!("'{HOSTILE}"));
    assert_eq!(rows[1].iter().take(8).collect::<Vec<_>>(), ["jobs", "", "", "", "ann", "estimated", "2", "5000"]);
    // 9 mJ with idle power, at 360 g for 3.6 MJ.
    assert!((rows[1][10].parse::<f64>().unwrap() / 9e-7 - 1.0).abs() < 1e-12, "{csv}");

    let (table, _) = machine.expect(0, &audit(options));
    assert!(table.contains("0.900 µg") && table.contains("at 360 g/kWh") && !table.contains('\u{1b}'), "{table}");

    for wrong in [
        "--from yesterday",
        "--from 2001-02-03T10:00:00",
        "--to 2001-02-30",
        "--from 2001-02-04 --to 2001-02-03",
        "--by colour",
        "--grid-intensity=-1",
        "--grid-intensity NaN",
        "--csv --json",
    ] {
        machine.expect(2, &audit(wrong));
    }
}
