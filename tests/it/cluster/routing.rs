//! Which node gets a job, or its cross-check, and why another does not.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use super::{MODEL, Nats, audit, machines, on, verify, wait_for_status};
use crate::counters::{after_start, entries, with_tested_cards};
use crate::support::{Machine, Service, decode, eventually, gemm, need_simulator, statement, tensor, wait_until, with};

/// Just enough of the NATS protocol to copy what a node publishes.
struct RawClient(BufReader<TcpStream>);

impl RawClient {
    fn subscribe(nats: &Nats, subject: &str) -> Self {
        let mut client = Self(BufReader::new(TcpStream::connect(format!("127.0.0.1:{}", nats.port)).unwrap()));
        write!(client.0.get_mut(), "CONNECT {{\"verbose\": false}}\r\nSUB {subject} 1\r\n").unwrap();
        client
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

fn energy_uj(service: &Service, job: &Value, id: &str) -> u64 {
    candidate(&route(service, job), id)["energy_uj"].as_u64().unwrap()
}

/// A copy of a node, under another name.
struct FakeNode {
    name: &'static str,
    descriptor: Value,
    heartbeat: Value,
}

#[test]
fn the_router_counts_transfers_and_resident_weights_and_says_why_a_node_is_left_out() {
    let Some(nats) = Nats::start("-js") else { return };
    let mut descriptors = RawClient::subscribe(&nats, "$KV.joulemux-cards.b");
    let machines = machines::<2>();
    let [a, _b] = nats.nodes(&machines, [MODEL; 2]);
    let tiny = gemm("int8", 2, 2, 2);
    assert!(route(&a, &tiny)["fabric"] == "cpu" && energy_uj(&a, &tiny, "b/cpu") > 2 * energy_uj(&a, &tiny, "cpu"));
    assert_eq!(a.job(&with(&tiny, json!({"exclude": "cpu"})))["fabric"], "b/cpu");

    let header = b"\x93NUMPY\x01\x00\x44\x00{'descr': '|i1', 'fortran_order': False, 'shape': (1024, 2048), }  \n";
    let weight = json!({"ref": a.post("/v1/tensors", &[&header[..], &vec![3; 1 << 21]].concat()).1["ref"]});
    let job = json!({"op": "gemm", "a": tensor("int8", 1, 1024), "b": weight});
    let cold_uj = energy_uj(&a, &job, "b/cpu");
    a.job(&on("b/cpu", &job));
    wait_until("the weight", || wait_for_status(&a, "b/cpu", "admitted")["resident_weights"] == 1);
    assert!(2 * energy_uj(&a, &job, "b/cpu") < cold_uj, "{cold_uj}");

    // Copies of b, each changed in one way.
    let descriptor = std::iter::repeat_with(|| descriptors.next())
        .find(|descriptor| descriptor["fabrics"][0]["weights"][0].is_string())
        .unwrap();
    let mut client = RawClient::subscribe(&nats, "$KV.joulemux-nodes.b");
    let mut copies = ["older", "other", "newer", "thrifty"].map(|name| FakeNode {
        name,
        descriptor: descriptor.clone(),
        heartbeat: client.next(),
    });
    copies[0].descriptor["arithmetic_version"] = json!(0);
    copies[1].descriptor["models"]["synthetic:tiny"]["sha256"]["weights"] = json!("f00d");
    copies[2].heartbeat["protocol"] = json!(99);
    copies[3].descriptor["host"]["active_mw"] = json!(1);
    let job = with(&decode(2000), json!({"max_slowdown": 0}));
    let routed = eventually("the copies", || {
        for FakeNode { name, descriptor, heartbeat } in &copies {
            client.put("cards", name, descriptor);
            client.put("nodes", name, heartbeat);
        }
        Some(route(&a, &job))
            .filter(|route| copies.iter().all(|copy| candidate(route, &format!("{}/cpu", copy.name)).is_object()))
    });
    assert_eq!((&routed["fabric"], &routed["reason"]), (&json!("thrifty/cpu"), &json!("cheapest")));
    for (id, status, cause) in [
        ("older/cpu", "refused", "arithmetic version 0, and this one 2"),
        ("other/cpu", "admitted", "the weights digest is \"f00d\""),
        ("newer/cpu", "refused", "cluster protocol 99"),
    ] {
        for reason in [&candidate(&routed, id)["excluded"], &wait_for_status(&a, id, status)["reason"]] {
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

fn machine_with_faulty_gpu() -> Machine {
    let machine = with_tested_cards(Machine::new().without_vulkan());
    // Each keeps the verdicts, and makes a log of its own.
    fs::remove_dir_all(machine.path("data/keys")).unwrap();
    for suffix in ["", "-wal", "-shm"] {
        // A side file may not be there.
        let _ = fs::remove_file(machine.path(&format!("data/log.db{suffix}")));
    }
    // Costs belong to a log, so the GPU is timed again while it is still right.
    machine.serve("").stop();
    machine.with("CUDASIM_FLIP_FROM", &after_start(12))
}

fn cross_checked(job: &Value, fabric: &str, exclude: [&str; 2]) -> Value {
    with(job, json!({"fabric": fabric, "exclude": exclude, "cross_check": true}))
}

#[test]
fn a_gpu_that_flips_a_bit_is_quarantined_by_its_own_node_whichever_side_of_the_check_it_is_on() {
    let Some(nats) = Nats::start("-js").filter(|_| need_simulator()) else { return };
    let machines = [machine_with_faulty_gpu(), machine_with_faulty_gpu()];
    let [a, b] = nats.nodes(&machines, [""; 2]);
    let job = gemm("float32", 5, 64, 16);
    let expected = a.job(&on("reference", &job))["output"].take();
    for node in [&a, &b] {
        wait_until("a wrong result", || node.job(&on("cuda:0", &job))["output"] != expected);
    }
    for (response, second, wrong) in [
        (a.job(&cross_checked(&job, "cpu", ["cuda:0", "b/cpu"])), "b/cuda:0", "b/cuda:0"),
        (a.job(&cross_checked(&job, "cuda:0", ["cpu", "b/cuda"])), "b/cpu", "cuda:0"),
    ] {
        assert_eq!(response["cross_check"], json!({"fabric": second, "agreed": false, "quarantined": [wrong]}));
        assert_eq!(response["output"], expected);
        verify(&machines[0], &response);
        wait_for_status(&a, wrong, "quarantined");
    }
    audit(&machines.each_ref(), 0);
}
