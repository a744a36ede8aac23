//! `joulemux bench`.

use serde_json::{Value, json};

use crate::counters::{after_start, with_tested_cards};
use crate::support::{Machine, need_simulator};

#[test]
fn the_suite_is_reported_in_every_format_and_teaches_the_router() {
    let machine = Machine::without_drivers().with("JOULEMUX_NO_IDLE_CALIBRATION", "true");
    let service = machine.serve("");
    let knows_decode =
        || service.get_json("/v1/costs")["costs"].as_array().unwrap().iter().any(|cost| cost["operation"] == "decode");
    assert!(!knows_decode());
    let found = machine.json("bench --duration-ms 1 --csv out.csv --html out.html");
    assert!(knows_decode());

    let results = found["results"].as_array().unwrap();
    assert_eq!(results.len() + found["skipped"].as_array().unwrap().len(), 15);
    for row in results {
        assert!(row["energy"]["method"] == "estimated" && row["throughput"].as_f64() > Some(0.0), "{row}");
        assert_eq!(row["energy_per_token_uj"].is_u64(), row["throughput_unit"] == "tokens/s");
        assert_eq!(row["digests_agree"], Value::Null, "one fabric has nothing to agree with");
    }
    let [csv, html] = ["out.csv", "out.html"].map(|name| std::fs::read_to_string(machine.path(name)).unwrap());
    assert!(csv.starts_with("operation,size,fabric,") && csv.lines().count() == results.len() + 1, "{csv}");
    assert!(html.matches("<svg").count() == 10 && !html.contains("src=") && !html.contains("href="));
    assert!(html.contains("cannot prove a saving"));
    machine.expect(2, "bench --json --csv");
    machine.expect(1, "bench --html no/folder.html");
}

#[test]
fn a_fabric_that_gives_other_bits_fails_the_bench() {
    if !need_simulator() {
        return;
    }
    let machine = with_tested_cards(Machine::new().without_vulkan()).with("CUDASIM_NVML", "absent");
    for case in ["gemm 9 70 20", "softmax 3 100", "decode --model synthetic:tiny"] {
        let found = machine.json(&format!("bench {case} --duration-ms 1"));
        assert_eq!(
            (&found["results"][1]["fabric"], &found["results"][1]["digests_agree"]),
            (&json!("cuda:0"), &json!(true))
        );
    }
    let (table, _) =
        machine.with("CUDASIM_FLIP_FROM", &after_start(1)).expect(1, "bench softmax 3 100 --duration-ms 1");
    assert!(table.contains("DIFFER"), "{table}");
}
