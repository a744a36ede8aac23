//! Any node takes any request, and the answer is the same wherever it runs.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{MODEL, Nats, audit, long_generation, machines, name_of, on, verify};
use crate::audit::assert_export_fits_schema;
use crate::client::{ASYNC, ended, enqueue, send, submit};
use crate::support::{Service, decode, eventually, gemm, tensor, wait_until, with};

#[test]
fn every_node_gives_the_same_digest_and_a_receipt_that_any_nodes_keys_verify() {
    let Some(nats) = Nats::start("-js") else { return };
    let machines = machines::<3>();
    let nodes = nats.nodes(&machines, [MODEL; 3]);
    let softmax = json!({"op": "softmax", "x": tensor("float32", 5, 33)});
    for job in [gemm("int8", 7, 130, 9), gemm("float32", 3, 300, 5), softmax, decode(24)] {
        let expected = nodes[0].job(&on("reference", &job))["output"].take();
        for (asked, runner) in (0..9).map(|pair| (pair / 3, pair % 3)) {
            let id = format!("{}/cpu", name_of(runner));
            let response = nodes[asked].job(&on(&id, &job));
            assert_eq!(response["output"], expected, "{id}");
            let fabric = if asked == runner { "cpu" } else { &*id };
            let sent_by = (asked != runner).then(|| name_of(asked));
            let place = ["fabric", "node", "attempt", "sent_by"].map(|field| response[field].clone());
            assert_eq!(place, [json!(fabric), json!(name_of(runner)), json!(1), json!(sent_by)]);
            if asked == 0 {
                assert_eq!(verify(&machines[2], &response)["route"]["fabric"], fabric);
                fs::write(machines[2].path("request.json"), job.to_string()).unwrap();
                machines[2].expect(0, "replay response.json request.json --trust trust");
            }
        }
    }

    let scheduled = nodes[0].job(&with(&decode(5), json!({"fabric_schedule": ["b/cpu", "b/reference"]})));
    assert_eq!(verify(&machines[0], &scheduled)["steps"][1], json!({"fabric": "b/reference", "count": 1}));
    let hop = submit(&nodes[0], &[], &with(&decode(5), json!({"fabric_schedule": ["cpu", "b/cpu"]})));
    assert!(hop.status == 422 && hop.body["detail"].as_str().unwrap().contains("of a and of b"), "{}", hop.body);
    let huge = json!({"dtype": "float32", "shape": [1, 1], "data": [3e38]});
    for _retry in 0..2 {
        let job = on("b/cpu", &json!({"op": "gemm", "a": huge, "b": huge}));
        let overflow = submit(&nodes[0], &[("idempotency-key", "once")], &job);
        assert_eq!((overflow.status, &overflow.body["code"]), (422, &json!("non_finite")));
    }
    let ran = machines[0].json("run decode --model synthetic:tiny --fabric c/cpu --max-tokens 3 Hello");
    assert_eq!(ran["fabric"], "c/cpu");

    let report = audit(&machines.each_ref(), 0);
    assert_eq!((&report["jobs"], &report["wasted"]["attempts"]), (&json!({"succeeded": 42, "failed": 1}), &json!(0)));
    assert!(report["totals"].as_array().unwrap().iter().any(|total| total["fabric"] == "c/cpu"), "{report}");
    assert_export_fits_schema(&machines[0].path(""));
}

/// 1,024 × 2,048 float32 values.
fn eight_mib() -> Vec<u8> {
    (0..1 << 21)
        .flat_map(|index: u32| ((index.wrapping_mul(2_654_435_761) >> 20) as f32 / 512.0).to_le_bytes())
        .collect()
}

fn download(service: &Service, name: &Value) -> Vec<u8> {
    let mut response =
        service.agent.get(format!("{}/v1/tensors/{}", service.url, name.as_str().unwrap())).call().unwrap();
    response.body_mut().with_config().limit(u64::MAX).read_to_vec().unwrap()
}

#[test]
fn a_tensor_of_8_mib_travels_inline_by_ref_and_as_a_result() {
    let Some(nats) = Nats::start("-js") else { return };
    let machines = machines::<3>();
    let [a, b, c] = nats.nodes(&machines, [""; 3]);
    let header = b"\x93NUMPY\x01\x00\x44\x00{'descr': '<f4', 'fortran_order': False, 'shape': (1024, 2048), }  \n";
    let stored = json!({"ref": a.post("/v1/tensors", &[header, &eight_mib()[..]].concat()).1["ref"]});
    let by_ref = json!({"op": "softmax", "x": stored});
    let digest = b.job(&on("c/cpu", &by_ref))["output"]["digest"].take();
    assert_eq!(format!("sha256:{}", hex::encode(Sha256::digest(download(&a, &digest)))), digest);
    assert_eq!(a.job(&on("cpu", &by_ref))["output"]["digest"], digest);

    let inline = json!({"dtype": "float32", "shape": [1024, 2048], "base64": BASE64_STANDARD.encode(eight_mib())});
    let job = on("b/cpu", &json!({"op": "softmax", "x": inline, "output": "base64"}));
    let mut response = a.agent.post(format!("{}/v1/jobs", a.url)).send(job.to_string()).unwrap();
    let response: Value = serde_json::from_reader(std::io::BufReader::new(response.body_mut().as_reader())).unwrap();
    let values = BASE64_STANDARD.decode(response["output"]["base64"].as_str().unwrap()).unwrap();
    assert!(response["fabric"] == "b/cpu" && values.len() == 8 << 20 && download(&c, &digest).ends_with(&values));

    let path = format!("/v1/tensors/{}", stored["ref"].as_str().unwrap());
    assert_eq!(send(&b, &format!("DELETE {path}"), &[], b"").status, 204);
    assert_eq!([&a, &b, &c].map(|node| node.get(&path).0), [404; 3]);
}

#[test]
fn a_job_can_be_polled_cancelled_and_retried_on_another_node_even_one_without_the_model() {
    let Some(nats) = Nats::start("-js") else { return };
    let machines = machines::<3>();
    let [a, b, c] = nats.nodes(&machines, [MODEL, MODEL, ""]);
    let path = enqueue(&a, &on("b/cpu", &decode(16)));
    let job = ended(&c, &path);
    assert_eq!((&job["status"], &job["fabric"]), (&json!("succeeded"), &json!("b/cpu")));
    for node in [&a, &b, &c] {
        assert_eq!((&node.get_json(&path), &node.get_json(&path.replace("jobs", "receipts"))), (&job, &job["receipt"]));
        assert_eq!(node.get(&format!("{path}/transcript")).1, job["transcript"].as_str().unwrap().as_bytes());
    }
    let small = a.job(&on("c/cpu", &gemm("int8", 2, 2, 2)));
    assert_eq!(b.get_json(&format!("/v1/jobs/{}", small["id"].as_str().unwrap()))["receipt"], small["receipt"]);
    assert_eq!(c.get("/v1/jobs/0123").0, 404);
    let own = b.job(&gemm("int8", 2, 2, 2));
    let newest = c.get_json("/v1/jobs?limit=2");
    let oldest = c.get_json(&format!("/v1/jobs?limit=2&cursor={}", newest["next_cursor"].as_str().unwrap()));
    let listed = [&newest, &oldest].into_iter().flat_map(|page| page["jobs"].as_array().unwrap());
    assert_eq!(listed.map(|job| &job["id"]).collect::<Vec<_>>(), [&own["id"], &small["id"], &job["id"]]);
    assert_eq!(oldest["next_cursor"], Value::Null);

    let key = ("idempotency-key", "once");
    let first = submit(&a, &[key], &decode(4));
    let again = submit(&b, &[key], &decode(4));
    assert!(again.body == first.body && again.headers.contains_key("idempotent-replayed"), "{}", again.body);
    assert_eq!(submit(&c, &[key, ASYNC], &decode(4)).body["id"], first.body["id"]);
    assert_eq!(submit(&b, &[key], &decode(5)).status, 422);

    let slow = with(&long_generation(), json!({"fabric_schedule": ["b/cpu", "b/reference"]}));
    let path = enqueue(&a, &slow);
    wait_until("the attempt", || b.get_json("/v1/statistics")["fabrics"][0]["kv_tokens"] != 0);
    let cancelled = send(&c, &format!("DELETE {path}"), &[], b"").body;
    assert_eq!((&cancelled["status"], &verify(&machines[2], &cancelled)["node"]), (&json!("cancelled"), &json!("b")));

    assert_eq!(c.get_json("/v1/models")["data"][0]["id"], "synthetic:tiny");
    let chat =
        json!({"model": "synthetic:tiny", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9, "seed": 1});
    let [here, there] = [&a, &c].map(|node| node.post("/v1/chat/completions", chat.to_string().as_bytes()).1);
    assert!(there["choices"] == here["choices"] && there["choices"][0]["message"].is_object(), "{there}");
    let (status, problem) =
        c.post("/v1/chat/completions", with(&chat, json!({"logprobs": true})).to_string().as_bytes());
    assert!(status == 422 && problem["detail"].as_str().unwrap().contains("need the tokenizer"), "{problem}");

    assert_eq!(c.post("/v1/models", br#"{"model": "late=synthetic:tiny"}"#).0, 200);
    let late = with(&decode(4), json!({"model": "late"}));
    let answer = eventually("the new model", || Some(submit(&a, &[], &late)).filter(|answer| answer.status == 200));
    assert_eq!((&answer.body["fabric"], &answer.body["output"]), (&json!("c/cpu"), &first.body["output"]));
    assert_eq!([&a, &c].map(|node| send(node, "DELETE /v1/models/late", &[], b"").status), [404, 200]);
    wait_until("the model to go", || a.get("/v1/models/late").0 == 404);
}
