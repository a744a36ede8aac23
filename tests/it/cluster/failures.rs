//! Nodes and brokers that die, stall and come back.

use std::io::{BufRead, BufReader};
use std::time::Duration;

use serde_json::{Value, json};

use super::{
    MODEL, Nats, audit, long_generation, machines, on, verify, wait_for_each_other, wait_for_status, wait_until_settled,
};
use crate::audit::assert_export_fits_schema;
use crate::client::{ASYNC, ended, enqueue, send, submit};
use crate::counters::entries;
use crate::support::{Service, decode, eventually, gemm, wait_until, with};

/// Streams the long generation from any other node, and calls `midway` with the index of the one that has begun it.
fn stream_from_elsewhere(service: &Service, midway: impl FnOnce(usize)) -> Vec<Value> {
    let mut body = with(&long_generation(), json!({"stream": true, "exclude": "a/*"}));
    body.as_object_mut().unwrap().remove("op");
    let response = service.agent.post(format!("{}/v1/completions", service.url)).send(body.to_string()).unwrap();
    let lines = BufReader::new(response.into_body().into_reader()).lines().map(Result::unwrap);
    let mut chunks = lines.filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data: ")?).ok());
    let first = chunks.next().unwrap();
    midway(if first["fabric"] == "b/cpu" { 1 } else { 2 });
    [first].into_iter().chain(chunks).collect()
}

/// Returns the job's response.
#[track_caller]
fn assert_streamed_once_by_two_nodes(service: &Service, chunks: &[Value]) -> Value {
    let expected = service.job(&on("cpu", &long_generation()))["output"].take();
    let text: String = chunks.iter().map(|chunk| chunk["choices"][0]["text"].as_str().unwrap()).collect();
    assert_eq!(text, expected["text"].as_str().unwrap());
    let mut fabrics: Vec<_> = chunks.iter().filter_map(|chunk| chunk["fabric"].as_str()).collect();
    fabrics.dedup();
    let id = chunks.last().unwrap()["usage"]["receipt_id"].as_str().unwrap();
    let job = service.get_json(&format!("/v1/jobs/{id}"));
    assert_eq!((&job["output"], &job["attempt"], &job["route"]["reason"]), (&expected, &json!(2), &json!("failover")));
    assert!(fabrics.len() == 2 && job["fabric"] == fabrics[1], "{fabrics:?}");
    assert!(job["warnings"][0].as_str().unwrap().starts_with(&format!("{} failed", fabrics[0])), "{}", job["warnings"]);
    job
}

#[test]
fn a_node_killed_in_mid_generation_has_its_job_finished_elsewhere_with_the_same_digest() {
    let Some(nats) = Nats::start("-js") else { return };
    let machines = machines::<3>();
    let nodes = nats.nodes(&machines, [MODEL; 3]);
    let chunks = stream_from_elsewhere(&nodes[0], |runner| nodes[runner].signal("-KILL"));
    let job = assert_streamed_once_by_two_nodes(&nodes[0], &chunks);
    verify(&machines[0], &job);

    let dead = chunks[0]["fabric"].as_str().unwrap();
    assert!(wait_for_status(&nodes[0], dead, "unavailable")["reason"].as_str().unwrap().contains("silent"));
    let pinned = submit(&nodes[0], &[], &on(dead, &decode(2)));
    assert_eq!((pinned.status, &pinned.body["code"]), (422, &json!("fabric_unavailable")));
    let report = audit(&machines.each_ref(), 0);
    assert_eq!(report["wasted"], json!({"attempts": 0, "without_receipt": 1}));
    assert_export_fits_schema(&machines[0].path(""));
}

#[test]
fn a_stalled_node_loses_the_race_and_its_attempt_is_audited_as_wasted() {
    let Some(nats) = Nats::start("-js") else { return };
    let machines = machines::<3>();
    let mut stalled = 0;
    let nodes = nats.nodes(&machines, [MODEL; 3]);
    let chunks = stream_from_elsewhere(&nodes[0], |runner| {
        nodes[runner].signal("-STOP");
        stalled = runner;
    });
    nodes[stalled].signal("-CONT");
    let job = assert_streamed_once_by_two_nodes(&nodes[0], &chunks);
    let listed = eventually("the late receipt", || nodes[stalled].get_json("/v1/receipts")["receipts"].get(0).cloned());
    assert_eq!(listed["id"], job["id"]);

    wait_for_each_other(&nodes);
    let path = format!("/v1/receipts/{}", job["id"].as_str().unwrap());
    for node in &nodes {
        assert_eq!(node.get_json(&path), job["receipt"]);
    }
    let attempts = entries(&nodes[0], "settlement")[0]["attempts"].clone();
    let endings: Vec<_> = attempts.as_array().unwrap().iter().map(|attempt| attempt["ending"].clone()).collect();
    assert_eq!(endings, ["lost", "chosen"]);
    let report = audit(&machines.each_ref(), 0);
    assert_eq!(
        (&report["jobs"], &report["wasted"]),
        (&json!({"succeeded": 2}), &json!({"attempts": 1, "without_receipt": 0}))
    );
    assert_eq!(report["wasted_energy"]["estimated"]["above_idle_uj"], listed["energy"]["above_idle_uj"]);
}

#[test]
fn no_accepted_job_is_lost_when_the_broker_restarts_and_a_node_serves_alone_meanwhile() {
    let Some(mut nats) = Nats::start("-js") else { return };
    let machines = machines::<3>();
    let nodes = nats.nodes(&machines, [&format!("{MODEL} --max-running-jobs 2"), MODEL, MODEL]);
    let a = &nodes[0];
    let job = with(&long_generation(), json!({"max_tokens": 500}));
    let paths: Vec<_> = ["b/cpu", "c/cpu"].iter().cycle().take(6).map(|id| (enqueue(a, &on(id, &job)), id)).collect();
    nats.kill();
    assert_ne!(a.get_json(&paths[5].0)["status"], "succeeded");

    assert!(wait_for_status(a, "b/cpu", "unavailable")["reason"].as_str().unwrap().contains("NATS"));
    assert_eq!((&a.get_json("/v1/fabrics")["cluster"]["joined"], a.get("/readyz").0), (&json!(false), 200));
    assert_eq!(a.job(&gemm("int8", 2, 2, 2))["fabric"], "cpu");
    let expected = ended(&nodes[1], &enqueue(&nodes[1], &job))["output"].take();
    let pinned = submit(a, &[], &on("b/cpu", &gemm("int8", 2, 2, 2)));
    assert!(pinned.status == 422 && pinned.body["detail"].as_str().unwrap().contains("NATS"), "{}", pinned.body);

    nats.resume();
    for (path, id) in paths {
        let job = ended(a, &path);
        assert_eq!((&job["output"], &job["fabric"]), (&expected, &json!(id)), "{job}");
    }
    wait_for_each_other(&nodes);
    assert_eq!(audit(&machines.each_ref(), 0)["jobs"], json!({"succeeded": 8}));
}

#[test]
fn a_job_outlasts_a_broker_that_refuses_its_work_item_and_then_its_result() {
    let Some(nats) = Nats::start("-js") else { return };
    let machines = machines::<2>();
    let nodes = nats.nodes(&machines, [MODEL; 2]);
    let [a, b] = &nodes;
    wait_until_settled(a);
    wait_until_settled(b);
    nats.refuse_writes("joulemux-orders");
    nats.refuse_writes("KV_joulemux-results");
    let path = enqueue(a, &on("b/cpu", &decode(8)));
    wait_until("more refusals than a job may lose attempts", || {
        assert_ne!(a.get_json(&path)["status"], "failed");
        a.log().matches("an attempt gave no result").count() > 5
    });

    nats.accept_writes("joulemux-orders");
    eventually("its receipt", || b.get_json("/v1/receipts")["receipts"].get(0).cloned());
    std::thread::sleep(Duration::from_secs(2));
    nats.accept_writes("KV_joulemux-results");
    let job = ended(a, &path);
    assert_eq!((&job["output"], &job["attempt"]), (&a.job(&decode(8))["output"], &json!(1)), "{job}");
}

#[test]
fn the_queue_of_a_dead_node_is_adopted_and_not_run_again_when_it_is_back() {
    let Some(nats) = Nats::start("-js") else { return };
    let machines = machines::<3>();
    let flags = format!("{MODEL} --max-running-jobs 1");
    let [a, b, c] = nats.nodes(&machines, [&flags, MODEL, MODEL]);
    // Without a seed, so that it must travel with the job.
    let mut job = with(&long_generation(), json!({"max_tokens": 40, "seed": null}));
    let busy = enqueue(&a, &on("reference", &long_generation()));
    let headers = [("idempotency-key", "once"), ASYNC];
    let first = submit(&a, &headers, &job).body["id"].take();
    let paths = [format!("/v1/jobs/{}", first.as_str().unwrap()), enqueue(&a, &with(&job, json!({"exclude": "cpu"})))];
    a.signal("-KILL");
    assert_eq!(
        submit(&b, &headers, &job).body["id"],
        first,
        "a retry that comes before the adoption makes no second job"
    );
    drop(a);

    let adopted = paths.each_ref().map(|path| ended(&c, path));
    for response in &adopted {
        job["seed"] = response["seed"].clone();
        assert_eq!(response["output"], b.job(&job)["output"], "{response}");
    }
    assert_eq!(verify(&machines[1], &adopted[1])["policy"]["exclude"], json!(["a/cpu"]));
    assert_eq!(b.get_json(&busy)["status"], "queued", "a job that is pinned to its node waits for it");

    let a = nats.node(&machines[0], "a", &flags);
    // They are behind the busy job in its queue.
    assert_eq!(paths.each_ref().map(|path| ended(&a, path)), adopted);
    assert_eq!(send(&a, &format!("DELETE {busy}"), &[], b"").body["status"], "cancelled");
    assert_eq!(audit(&machines.each_ref(), 0)["jobs"]["succeeded"], 4);
}

#[test]
fn a_queued_job_can_still_be_adopted_after_the_broker_has_restarted() {
    let Some(mut nats) = Nats::start("-js") else { return };
    let machines = machines::<2>();
    let [a, b] = nats.nodes(&machines, [&format!("{MODEL} --max-running-jobs 1"), MODEL]);
    // The queue's only turn waits for a node that has stalled.
    b.signal("-STOP");
    let paths = [on("b/cpu", &decode(2)), decode(8)].map(|job| enqueue(&a, &job));
    nats.kill();
    nats.resume();
    wait_until("both requests", || nats.ask("STREAM.INFO.OBJ_joulemux-requests", "")["state"]["messages"] == 4);
    drop(a);
    b.signal("-CONT");
    let adopted = eventually("the adoption", || Some(b.get_json(&paths[1])).filter(|job| job["status"] == "succeeded"));
    assert_eq!(adopted["output"], b.job(&decode(8))["output"]);
}

#[test]
fn a_node_that_is_stopped_hands_its_attempt_back_and_leaves() {
    let Some(nats) = Nats::start("-js") else { return };
    let machines = machines::<3>();
    let flags = format!("{MODEL} --drain-timeout-s 1");
    let nodes = nats.nodes(&machines, [MODEL, &flags, &flags]);
    // The pause uses up the drain, however quick the machine is.
    let chunks = stream_from_elsewhere(&nodes[0], |runner| {
        nodes[runner].signal("-TERM");
        wait_until("the drain", || nodes[runner].log().contains("stopping after"));
        nodes[runner].signal("-STOP");
        std::thread::sleep(Duration::from_millis(1100));
        nodes[runner].signal("-CONT");
    });
    assert_streamed_once_by_two_nodes(&nodes[0], &chunks);
    let gone = chunks[0]["fabric"].as_str().unwrap();
    wait_until("its leaving", || wait_for_status(&nodes[0], gone, "unavailable")["reason"] == "its node has left");
    assert_eq!(audit(&machines.each_ref(), 0)["wasted"], json!({"attempts": 1, "without_receipt": 0}));
}

#[test]
fn a_queue_waits_for_the_only_node_that_can_run_it_to_restart() {
    let Some(nats) = Nats::start("-js") else { return };
    let machines = machines::<2>();
    let [a, b] = nats.nodes(&machines, ["--max-running-jobs 1", &format!("{MODEL} --drain-timeout-s 1")]);
    wait_until_settled(&a);
    let jobs = [with(&long_generation(), json!({"max_tokens": 500})), decode(8), on("b/cpu", &decode(9))];
    let paths = jobs.each_ref().map(|job| enqueue(&a, job));
    b.stop();
    assert_ne!(a.get_json(&paths[2])["status"], "succeeded");
    let b = nats.node(&machines[1], "b", MODEL);
    for (path, job) in paths.iter().zip(&jobs) {
        let response = ended(&a, path);
        assert_eq!(response["output"], b.job(job)["output"], "{response}");
    }
}
