//! Nodes cosign each other's checkpoints, so that none can rewrite its log unseen.

use std::fs;
use std::process::Command;

use serde_json::json;

use super::{Nats, audit, machines, on, verify, wait_for_status};
use crate::support::{Machine, Service, eventually, gemm, wait_until};

/// Waits until the service's latest checkpoint has this many cosignatures, and returns its size.
fn wait_for_cosignatures(service: &Service, count: usize) -> u64 {
    eventually("cosignatures", || {
        let note = String::from_utf8(service.get("/log/checkpoint").1).unwrap();
        (note.matches('\u{2014}').count() == 1 + count).then(|| note.lines().nth(1).unwrap().parse().unwrap())
    })
}

fn copy(machine: &Machine, from: &str, to: &str) {
    assert!(Command::new("cp").args(["-a", from, to]).current_dir(machine.path("")).status().unwrap().success());
}

#[test]
fn a_node_that_rewrites_its_log_is_shut_out_and_fails_the_audit() {
    let Some(nats) = Nats::start("-js") else { return };
    let machines = machines::<3>();
    let job = gemm("int8", 2, 2, 2);
    let [a, b, c] = nats.nodes(&machines, [""; 3]);
    let before = a.job(&on("b/cpu", &job));
    machines[1].expect(0, "keys rotate");
    let key = b.get_json("/v1/keys")["receipt_key"].take();
    wait_until("the new key", || {
        let keys = c.get_json("/v1/keys");
        keys["peers"].as_array().is_some_and(|peers| peers.iter().any(|peer| peer["receipt_key"] == key))
    });
    let after = a.job(&on("b/cpu", &job));
    verify(&machines[2], &before);
    verify(&machines[2], &after);

    b.stop();
    copy(&machines[1], "data", "backup");
    let b = nats.node(&machines[1], "b", "");
    b.job(&on("cpu", &job));
    let size = wait_for_cosignatures(&b, 2);
    machines[0].expect(0, "keys export trust");
    let report = machines[0].json(&format!("audit {} {} {} --trust trust", a.url, b.url, c.url));
    let cosigned = report["logs"][1]["cosigned"].as_array().unwrap();
    assert!(
        cosigned.len() == 2 && cosigned.iter().all(|line| line["entries"] == size && line["checked"] == true),
        "{report}"
    );
    assert_eq!(report["logs"][1]["not_cosigned"], 0);
    fs::write(machines[0].path("report.json"), report.to_string()).unwrap();
    let again = machines[0].json(&format!("audit {} {} {} --trust trust --since report.json", a.url, b.url, c.url));
    assert_eq!(again["logs"][1]["extends"][0], json!({"file": "report.json", "entries": size}));
    assert_eq!(machines[0].json(&format!("audit {} --trust trust", b.url))["not_audited"].as_array().unwrap().len(), 2);

    // It takes its last job back, and drops what would show that.
    drop(b);
    fs::remove_dir_all(machines[1].path("data")).unwrap();
    copy(&machines[1], "backup", "data");
    fs::remove_dir_all(machines[1].path("data/peers")).unwrap();
    machines[1].expect(0, "log export cut");
    let cut = format!("audit {} {} --trust trust --state elsewhere", a.url, machines[1].path("cut").display());
    assert!(machines[0].expect(1, &cut).1.contains("it was cut, or this copy is behind"));
    assert!(machines[0].expect(0, &format!("{cut} --allow-behind")).0.contains(&format!("has had {size} entries")));
    machines[1].write_matrix("a.npy", &[1, 2, 3, 4]);
    for _ in 0..2 {
        machines[1].expect(0, "run gemm a.npy a.npy -o c.npy");
    }
    machines[1].expect(0, "keys export trust");
    machines[1].expect(0, "log export export");
    machines[1].expect(0, "audit export --trust trust");
    let _b = nats.node(&machines[1], "b", "");
    for witness in [&a, &c] {
        assert!(wait_for_status(witness, "b/cpu", "refused")["reason"].as_str().unwrap().contains("was rewritten"));
    }
    let report = audit(&[&machines[2], &machines[1]], 1);
    assert!(report["fault"] == json!("fork") && report["error"].as_str().unwrap().contains("cosigned"), "{report}");

    a.stop();
    wait_for_status(&nats.node(&machines[0], "a", ""), "b/cpu", "refused");
}
