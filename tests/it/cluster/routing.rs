//! Which node gets a job, or its cross-check, and why another does not.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use super::{MODEL, Nats, audit, await_status, machines, on, verify};
use crate::counters::{after_start, entries, with_tested_cards};
use crate::support::{Machine, Service, decode, eventually, gemm, need_simulator, statement, tensor, with};

/// Just enough of the NATS protocol to copy what a node publishes.
struct Wire(BufReader<TcpStream>);

impl Wire {
    fn subscribe(nats: &Nats, subject: &str) -> Self {
        let mut wire = Self(BufReader::new(TcpStream::connect(format!("127.0.0.1:{}", nats.port)).unwrap()));
        write!(wire.0.get_mut(), "CONNECT {{\"verbose\": false}}\r\nSUB {subject} 1\r\n").unwrap();
        wire
    }

    fn next(&mut self) -> Value {
        let mut line = String::new();
        while !line.starts_with("MSG ") {
            if std::mem::take(&mut line).starts_with("PING") {
                write!(self.0.get_mut(), "PONG\r\n").unwrap();
            }
            assert!(self.0.read_line(&mut line).unwrap() > 0);
        }
        let size_bytes = line.split_whitespace().last().unwrap().parse().unwrap();
        serde_json::from_reader((&mut self.0).take(size_bytes)).unwrap()
    }

    fn put(&mut self, bucket: &str, key: &str, value: &Value) {
        let text = value.to_string();
        write!(self.0.get_mut(), "PUB $KV.joulemux-{bucket}.{key} {}\r\n{text}\r\n", text.len()).unwrap();
    }
}

fn route(service: &Service, job: &Value) -> Value {
    let (status, mut answer) = service.post("/v1/route", job.to_string().as_bytes());
    assert_eq!(status, 200, "{answer}");
    answer["route"].take()
}

fn candidate(route: &Value, id: &str) -> Value {
    route["candidates"]
        .as_array()
        .unwrap()
        .iter()
        .find(|candidate| candidate["fabric"] == id)
        .cloned()
        .unwrap_or_default()
}

#[test]
fn the_router_counts_transfers_and_resident_weights_and_says_why_a_node_is_left_out() {
    let Some(nats) = Nats::start("-js") else { return };
    let mut cards = Wire::subscribe(&nats, "$KV.joulemux-cards.b");
    let machines = machines::<2>();
    let [a, _b] = nats.nodes(&machines, [MODEL; 2]);
    let energy_uj = |job: &Value, id: &str| candidate(&route(&a, job), id)["energy_uj"].as_u64().unwrap();
    let tiny = gemm("int8", 2, 2, 2);
    assert!(route(&a, &tiny)["fabric"] == "cpu" && energy_uj(&tiny, "b/cpu") > 2 * energy_uj(&tiny, "cpu"));
    assert_eq!(a.job(&with(&tiny, json!({"exclude": "cpu"})))["fabric"], "b/cpu");

    let header = b"\x93NUMPY\x01\x00\x44\x00{'descr': '|i1', 'fortran_order': False, 'shape': (1024, 2048), }  \n";
    let weight = json!({"ref": a.post("/v1/tensors", &[&header[..], &vec![3; 1 << 21]].concat()).1["ref"]});
    let job = json!({"op": "gemm", "a": tensor("int8", 1, 1024), "b": weight});
    let cold_uj = energy_uj(&job, "b/cpu");
    a.job(&on("b/cpu", &job));
    eventually("the weight", || (await_status(&a, "b/cpu", "admitted")["resident_weights"] == 1).then_some(()));
    assert!(2 * energy_uj(&job, "b/cpu") < cold_uj, "{cold_uj}");

    // Copies of b, each changed in one way.
    let card =
        std::iter::repeat_with(|| cards.next()).find(|card| card["fabrics"][0]["weights"][0].is_string()).unwrap();
    let mut wire = Wire::subscribe(&nats, "$KV.joulemux-nodes.b");
    let mut copies = ["older", "other", "newer", "thrifty"].map(|name| (name, card.clone(), wire.next()));
    copies[0].1["arithmetic_version"] = json!(0);
    copies[1].1["models"]["synthetic:tiny"]["sha256"]["weights"] = json!("f00d");
    copies[2].2["protocol"] = json!(99);
    copies[3].1["host"]["active_mw"] = json!(1);
    let job = with(&decode(2000), json!({"max_slowdown": 0}));
    let routed = eventually("the copies", || {
        for (name, card, pulse) in &copies {
            wire.put("cards", name, card);
            wire.put("nodes", name, pulse);
        }
        Some(route(&a, &job))
            .filter(|route| copies.iter().all(|(name, ..)| candidate(route, &format!("{name}/cpu")).is_object()))
    });
    assert_eq!((&routed["fabric"], &routed["reason"]), (&json!("thrifty/cpu"), &json!("cheapest")));
    for (id, status, cause) in [
        ("older/cpu", "refused", "arithmetic version 0, and this one 1"),
        ("other/cpu", "admitted", "the weights digest is \"f00d\""),
        ("newer/cpu", "refused", "cluster protocol 99"),
    ] {
        for reason in [&candidate(&routed, id)["excluded"], &await_status(&a, id, status)["reason"]] {
            assert!(reason.as_str().unwrap().contains(cause), "{reason}");
        }
    }
}

#[test]
fn a_cross_check_uses_another_node_which_signs_for_its_energy() {
    let Some(nats) = Nats::start("-js") else { return };
    let machines = machines::<2>();
    let [a, b] = nats.nodes(&machines, [MODEL; 2]);
    for (job, second) in [
        (on("cpu", &gemm("float32", 9, 300, 7)), "b/cpu"),
        (on("cpu", &decode(12)), "b/cpu"),
        (on("b/cpu", &decode(12)), "a/cpu"),
    ] {
        let response = a.job(&with(&job, json!({"cross_check": true})));
        assert_eq!(response["cross_check"], json!({"fabric": second, "agreed": true, "quarantined": []}));
        assert_eq!(verify(&machines[0], &response)["energy"]["parts"].as_array().unwrap().len(), 1);
        let checks = entries(if second == "b/cpu" { &b } else { &a }, "cross_check");
        let check = checks.iter().find(|check| check["job_id"] == response["id"]).unwrap();
        let subject = serde_json::from_str::<Value>(&statement(&response["receipt"])).unwrap()["subject"][0].take();
        assert_eq!(check["claimed"], format!("sha256:{}", subject["digest"]["sha256"].as_str().unwrap()));
        assert_eq!([&check["status"], &check["sent_by"]], [&json!("agreed"), &response["node"]]);
    }
    let totals = audit(&machines.each_ref(), 0)["totals"].take();
    assert!(
        totals
            .as_array()
            .unwrap()
            .iter()
            .any(|total| total["operation"] == "cross_check" && total["fabric"] == "b/cpu")
    );
}

#[test]
fn a_card_that_flips_a_bit_is_quarantined_by_its_own_node_whichever_side_of_the_check_it_is_on() {
    let Some(nats) = Nats::start("-js").filter(|_| need_simulator()) else { return };
    let faulty = || {
        let machine = with_tested_cards(Machine::new().without_vulkan());
        // Each keeps the verdicts, and makes a log of its own.
        fs::remove_dir_all(machine.path("data/keys")).unwrap();
        ["", "-wal", "-shm"].iter().for_each(|end| drop(fs::remove_file(machine.path(&format!("data/log.db{end}")))));
        // Costs belong to a log, so the card is timed again while it is still right.
        machine.serve("").stop();
        machine.with("CUDASIM_FLIP_FROM", &after_start(12))
    };
    let machines = [faulty(), faulty()];
    let [a, b] = nats.nodes(&machines, [""; 2]);
    let job = gemm("float32", 5, 64, 16);
    let expected = a.job(&on("reference", &job))["output"].take();
    for node in [&a, &b] {
        eventually("a wrong result", || (node.job(&on("cuda:0", &job))["output"] != expected).then_some(()));
    }
    let checked =
        |fabric, exclude| a.job(&with(&job, json!({"fabric": fabric, "exclude": exclude, "cross_check": true})));
    for (response, second, wrong) in [
        (checked("cpu", ["cuda:0", "b/cpu"]), "b/cuda:0", "b/cuda:0"),
        (checked("cuda:0", ["cpu", "b/cuda"]), "b/cpu", "cuda:0"),
    ] {
        assert_eq!(response["cross_check"], json!({"fabric": second, "agreed": false, "quarantined": [wrong]}));
        assert_eq!(response["output"], expected);
        verify(&machines[0], &response);
        await_status(&a, wrong, "quarantined");
    }
    audit(&machines.each_ref(), 0);
}
