//! What the broker holds of a job, for how long, and within which limits.

use std::fs;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::{Value, json};

use super::{MODEL, Nats, machines, name_of, on, wait_for_each_other};
use crate::client::{ASYNC, ended, enqueue, submit};
use crate::support::{Service, decode, gemm, tensor, wait_until, with};

const SECRET: &str = "the vault opens with 7391";
const STREAMS_OF_JOBS: [&str; 6] = [
    "joulemux-orders",
    "KV_joulemux-results",
    "KV_joulemux-held",
    "OBJ_joulemux-requests",
    "OBJ_joulemux-parcels",
    "OBJ_joulemux-tensors",
];

fn holds(path: &Path, bytes: &[u8]) -> bool {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().any(|entry| holds(&entry.path(), bytes)),
        Err(_) => fs::read(path).is_ok_and(|file| file.windows(bytes.len()).any(|window| window == bytes)),
    }
}

/// The prompt as it was sent, and as a transcript has it.
fn holds_prompt(path: &Path) -> bool {
    let tokens = json!(SECRET.as_bytes()).to_string();
    holds(path, SECRET.as_bytes()) || holds(path, tokens.trim_matches(['[', ']']).as_bytes())
}

fn secret_job() -> Value {
    on("b/cpu", &with(&decode(4), json!({"prompt": SECRET})))
}

fn softmax(x: &Value, output: &str) -> Value {
    on("b/cpu", &json!({"op": "softmax", "x": x, "output": output}))
}

fn info(nats: &Nats, stream: &str) -> Value {
    nats.ask(&format!("STREAM.INFO.{stream}"), "")
}

fn wait_until_empty(nats: &Nats, streams: &[&str]) {
    for stream in streams {
        wait_until(&format!("{stream} to be empty"), || info(nats, stream)["state"]["messages"] == 0);
    }
}

fn run_every_kind_of_job(nats: &Nats, a: &Service) {
    a.job(&secret_job());
    assert_eq!(submit(a, &[("idempotency-key", "once")], &secret_job()).status, 200);
    let header = b"\x93NUMPY\x01\x00\x44\x00{'descr': '<f4', 'fortran_order': False, 'shape': (256, 1024), }   \n";
    let values = b"7391".repeat(1 << 18);
    let by_ref = json!({"ref": a.post("/v1/tensors", &[&header[..], &values].concat()).1["ref"]});
    let inline = json!({"dtype": "float32", "shape": [256, 1024], "base64": BASE64_STANDARD.encode(&values)});
    a.job(&softmax(&inline, "base64"));
    a.job(&softmax(&by_ref, "ref"));
    let product = json!({"op": "gemm", "a": tensor("float32", 1, 256), "b": by_ref});
    for job in [secret_job(), on("cpu", &secret_job()), softmax(&inline, "ref"), product] {
        assert_eq!(ended(a, &enqueue(a, &job))["status"], "succeeded");
    }
    wait_until_empty(nats, &STREAMS_OF_JOBS);
    assert!(holds(nats.folder.path(), b"synthetic:tiny"), "the descriptors are on this disk");
    assert!(!holds_prompt(nats.folder.path()));
}

#[test]
fn a_job_that_has_ended_leaves_nothing_on_the_broker() {
    let Some(nats) = Nats::start("-js") else { return };
    let machines = machines::<2>();
    let [a, _b] = nats.nodes(&machines, [MODEL; 2]);
    run_every_kind_of_job(&nats, &a);
    assert!(holds_prompt(&machines[0].path("")) && !holds_prompt(&machines[1].path("")));
    wait_until("the operand's bytes to leave the disk", || !holds(nats.folder.path(), b"73917391"));
}

#[test]
fn a_job_that_has_ended_leaves_nothing_on_three_replicas() {
    let Some(servers) = Nats::start_three() else { return };
    let machines = machines::<2>();
    let flags = format!("{MODEL} --nats-replicas 3");
    let nodes = [0, 1].map(|index| servers[index].node(&machines[index], name_of(index), &flags));
    wait_for_each_other(&nodes);
    run_every_kind_of_job(&servers[0], &nodes[0]);
    assert!(!servers.iter().any(|server| holds_prompt(server.folder.path())));
}

#[test]
fn a_job_that_is_not_stored_is_on_no_disk() {
    let Some(nats) = Nats::start("-js") else { return };
    let machines = machines::<2>();
    let [a, b] = nats.nodes(&machines, [MODEL; 2]);
    let job = with(&secret_job(), json!({"store": false}));
    let key = ("idempotency-key", "once");
    for headers in [&[][..], &[key]] {
        let answer = submit(&a, headers, &job).body;
        assert!(answer["fabric"] == "b/cpu" && answer["transcript"].is_string(), "{answer}");
    }
    assert_eq!(submit(&b, &[key], &job).status, 409);
    assert_eq!(submit(&a, &[ASYNC], &job).status, 422);
    wait_until_empty(&nats, &STREAMS_OF_JOBS);
    assert!(!holds_prompt(nats.folder.path()) && !machines.iter().any(|machine| holds_prompt(&machine.path(""))));
}

#[test]
fn the_work_item_for_a_node_that_is_gone_is_withdrawn() {
    let Some(nats) = Nats::start("-js") else { return };
    let machines = machines::<2>();
    let [a, b] = nats.nodes(&machines, [MODEL; 2]);
    b.signal("-KILL");
    assert_eq!(submit(&a, &[], &secret_job()).status, 503);
    assert_ne!(info(&nats, "joulemux-orders")["state"]["last_seq"], 0);
    wait_until_empty(&nats, &["joulemux-orders"]);
}

#[test]
fn every_stream_has_a_limit_that_fits_its_server() {
    const ROOM_BYTES: i64 = 512 << 20;
    let folder = tempfile::tempdir().unwrap();
    let config = folder.path().join("nats.conf");
    fs::write(&config, format!("jetstream {{ max_memory_store: {ROOM_BYTES}, max_file_store: {ROOM_BYTES} }}"))
        .unwrap();
    let Some(nats) = Nats::start(&format!("-c {}", config.display())) else { return };
    // Two streams as the first release made them, and one that an operator has sized.
    for (name, subject, max_bytes) in [
        ("joulemux-orders", "joulemux.orders.*", -1),
        ("KV_joulemux-keys", "$KV.joulemux-keys.>", -1),
        ("KV_joulemux-cards", "$KV.joulemux-cards.>", 7 << 20),
    ] {
        let config = json!({"name": name, "subjects": [subject], "max_bytes": max_bytes, "max_msgs_per_subject": 1});
        assert_eq!(nats.ask(&format!("STREAM.CREATE.{name}"), &config.to_string())["error"], Value::Null);
    }
    let keys_created = info(&nats, "KV_joulemux-keys")["created"].take();
    let machines = machines::<2>();
    let [a, _b] = nats.nodes(&machines, [""; 2]);
    assert_eq!(submit(&a, &[("idempotency-key", "once")], &on("b/cpu", &gemm("int8", 2, 2, 2))).status, 200);

    let streams = nats.ask("STREAM.LIST", "")["streams"].take();
    let limits = streams.as_array().unwrap().iter().map(|stream| stream["config"]["max_bytes"].as_i64().unwrap());
    assert_eq!(limits.filter(|max_bytes| (1..ROOM_BYTES).contains(max_bytes)).count(), 9, "{streams}");
    assert_eq!(info(&nats, "joulemux-orders")["config"]["storage"], "memory");
    assert_eq!(info(&nats, "KV_joulemux-keys")["created"], keys_created);
    assert_eq!(info(&nats, "KV_joulemux-cards")["config"]["max_bytes"], 7 << 20);
}
