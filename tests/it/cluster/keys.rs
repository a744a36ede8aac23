//! One idempotency key makes one job, whatever a node or the broker does.

use std::sync::Barrier;
use std::{fs, thread};

use serde_json::{Value, json};

use super::{MODEL, Nats, long_generation, machines, name_of, on, wait_for_each_other, wait_for_status};
use crate::client::{ASYNC, Reply, submit};
use crate::support::{Service, decode, eventually, gemm, with};

const KEY: (&str, &str) = ("idempotency-key", "once");

fn receipts(node: &Service) -> Vec<Value> {
    serde_json::from_value(node.get_json("/v1/receipts?limit=100")["receipts"].take()).unwrap()
}

#[track_caller]
fn assert_refused(reply: &Reply, status: u16, cause: &str) {
    assert!(reply.status == status && reply.body["detail"].to_string().contains(cause), "{}", reply.body);
}

#[test]
fn the_key_of_a_node_that_is_gone_waits_for_it() {
    let Some(nats) = Nats::start("-js") else { return };
    let machines = machines::<2>();
    let [a, b] = nats.nodes(&machines, [""; 2]);
    let job = gemm("int8", 2, 2, 2);
    let first = submit(&a, &[KEY], &job).body;
    drop(a);
    // The first retry comes while the node still counts as alive.
    for headers in [&[KEY][..], &[KEY], &[KEY, ASYNC]] {
        assert_refused(&submit(&b, headers, &job), 503, "the node a, which has that job, is away");
    }
    assert_eq!(receipts(&b).len(), 0);
    assert_eq!(submit(&b, &[("idempotency-key", "another")], &job).status, 200);

    let _a = nats.node(&machines[0], "a", "");
    wait_for_status(&b, "a/cpu", "admitted");
    assert_eq!(submit(&b, &[KEY], &job).body, first);
}

#[test]
fn a_result_that_outlives_its_owner_is_the_keys_only_one() {
    let Some(nats) = Nats::start("-js") else { return };
    let machines = machines::<2>();
    let [a, b] = nats.nodes(&machines, [MODEL; 2]);
    let job = on("b/cpu", &with(&long_generation(), json!({"max_tokens": 200})));
    nats.refuse_writes("KV_joulemux-results");
    thread::scope(|scope| {
        scope.spawn(|| {
            a.agent.post(format!("{}/v1/jobs", a.url)).header(KEY.0, KEY.1).send(job.to_string()).unwrap_err()
        });
        eventually("the attempt's receipt", || receipts(&b).pop());
        a.signal("-KILL");
    });
    nats.accept_writes("KV_joulemux-results");
    drop(a);
    let answer = eventually("the result", || Some(submit(&b, &[KEY], &job)).filter(|reply| reply.status != 503));
    assert_eq!((answer.status, &answer.body["id"]), (200, &receipts(&b)[0]["id"]));

    // As when the row expires. The owner comes back knowing nothing of the job.
    assert_eq!(nats.ask("STREAM.PURGE.KV_joulemux-results", "")["purged"], 1);
    let a = nats.node(&machines[0], "a", MODEL);
    wait_for_status(&a, "b/cpu", "admitted");
    assert_refused(&submit(&a, &[KEY], &job), 409, "has been answered");
    assert_eq!(receipts(&b).len(), 1);
}

#[test]
fn no_fault_of_the_broker_frees_a_key() {
    let Some(mut nats) = Nats::start("-js") else { return };
    let machines = machines::<2>();
    let nodes = nats.nodes(&machines, [MODEL; 2]);
    let [a, b] = &nodes;
    let job = decode(4);
    nats.refuse_writes("KV_joulemux-keys");
    assert_refused(&submit(b, &[KEY], &job), 503, "NATS failed");
    nats.accept_writes("KV_joulemux-keys");
    // A request that is refused does not use up its key.
    assert_eq!(submit(b, &[KEY], &on("b/cuda", &job)).status, 422);
    let first = submit(a, &[KEY], &job).body;
    assert_eq!(first["status"], "succeeded");

    nats.kill();
    wait_for_status(b, "a/cpu", "unavailable");
    assert_refused(&submit(b, &[KEY], &job), 503, "NATS");
    assert_eq!(submit(a, &[KEY], &job).body, first);

    fs::remove_dir_all(nats.folder.path().join("jetstream")).unwrap();
    nats.resume();
    wait_for_each_other(&nodes);
    assert_eq!(submit(b, &[KEY], &job).body, first);
    assert_eq!((receipts(a).len(), receipts(b).len()), (1, 0));
}

/// Sends the job from the barrier on, until it is answered.
fn race_for_key(node: &Service, key: usize, job: &Value, start: &Barrier) -> Value {
    start.wait();
    eventually("an answer", || {
        let reply = submit(node, &[("idempotency-key", &key.to_string())], job);
        assert!([200, 409, 503].contains(&reply.status), "{}", reply.body);
        (reply.status == 200).then_some(reply.body)
    })
}

#[test]
fn a_key_sent_to_two_nodes_at_once_makes_one_job_on_three_replicas() {
    const KEYS: usize = 60;
    let Some(servers) = Nats::start_three() else { return };
    let machines = machines::<2>();
    let nodes = [0, 1].map(|index| servers[index].node(&machines[index], name_of(index), "--nats-replicas 3"));
    wait_for_each_other(&nodes);
    let job = gemm("int8", 2, 2, 2);
    let start = Barrier::new(2);
    for key in 0..KEYS {
        let [first, second] = thread::scope(|scope| {
            let threads = nodes.each_ref().map(|node| scope.spawn(|| race_for_key(node, key, &job, &start)));
            threads.map(|thread| thread.join().unwrap())
        });
        assert_eq!(first["id"], second["id"], "key {key}");
    }
    assert_eq!(receipts(&nodes[0]).len() + receipts(&nodes[1]).len(), KEYS);
}
