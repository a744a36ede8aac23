//! Several users of one machine, and no tokens.

use std::os::unix::process::CommandExt;
use std::process::Command;

use joulemux_testing::need;
use serde_json::{Value, json};

use super::small_job;
use crate::support::{Machine, Service, decode, statement, with};

const BOB: u32 = 54321;
const CAROL: u32 = 54322;

fn curl_as(uid: u32) -> Command {
    let mut command = Command::new("curl");
    command.uid(uid).gid(uid).env_clear().current_dir("/");
    command
}

/// Sends `METHOD PATH` from a process of another user, with the key that OpenAI's SDK insists on.
fn call_as(service: &Service, uid: u32, target: &str, body: &str) -> (u16, Value) {
    let (method, path) = target.split_once(' ').unwrap();
    let mut curl = curl_as(uid);
    curl.args(["-s", "-w", "%{http_code}", "-H", "Authorization: Bearer unused", "-X", method]);
    curl.arg(format!("{}{path}", service.url));
    if method == "POST" {
        curl.args(["-d", body]);
    }
    let output = curl.output().unwrap().stdout;
    let (answer, status) = output.split_at(output.len() - 3);
    (str::from_utf8(status).unwrap().parse().unwrap(), serde_json::from_slice(answer).unwrap_or_default())
}

#[test]
fn another_user_runs_jobs_but_reads_nobody_elses_and_is_no_operator() {
    if !need("second-user", curl_as(BOB).arg("--version").output().is_ok()) {
        return;
    }
    let machine = Machine::without_drivers();
    let service = machine.serve("--model synthetic:tiny");
    let job = with(&decode(2), json!({"prompt": "x".repeat(50)}));
    machine.write_matrix("a.npy", &[1, 2, 3, 4]);
    let tensor = service.post("/v1/tensors", &std::fs::read(machine.path("a.npy")).unwrap()).1["ref"].take();
    let own = service.job(&job);
    assert!(statement(&own["receipt"]).contains(r#""caller":"local""#));

    let bobs = call_as(&service, BOB, "POST /v1/jobs", &job.to_string()).1;
    assert!(statement(&bobs["receipt"]).contains(r#""caller":"uid:54321""#));
    assert_eq!(bobs["cached_tokens"], 0);
    let completion = with(&job, json!({"op": null})).to_string();
    let usage = call_as(&service, BOB, "POST /v1/completions", &completion).1["usage"].take();
    assert_eq!(usage["prompt_tokens_details"]["cached_tokens"], 49);

    for target in ["GET /v1/jobs/ID", "GET /v1/jobs/ID/transcript", "DELETE /v1/jobs/ID", "GET /v1/receipts/ID"] {
        let status =
            |uid, job: &Value| call_as(&service, uid, &target.replace("ID", job["id"].as_str().unwrap()), "").0;
        assert_eq!([status(BOB, &own), status(CAROL, &bobs), status(BOB, &bobs)], [404, 404, 200], "{target}");
    }
    for list in ["jobs", "tensors", "receipts"] {
        assert_eq!(call_as(&service, CAROL, &format!("GET /v1/{list}"), "").1[list], json!([]), "{list}");
    }
    let tensor_path = format!("/v1/tensors/{}", tensor.as_str().unwrap());
    let by_ref = json!({"op": "gemm", "a": {"ref": tensor}, "b": {"ref": tensor}}).to_string();
    let measured = with(&serde_json::from_str(&small_job()).unwrap(), json!({"measure": true})).to_string();
    for (target, body, status) in [
        (&*format!("GET {tensor_path}"), "", 404),
        (&format!("DELETE {tensor_path}"), "", 404),
        ("POST /v1/jobs", &by_ref, 404),
        ("POST /v1/jobs", &measured, 403),
        ("POST /v1/keys/rotate", "", 403),
        ("POST /v1/calibrate", "", 403),
        ("POST /v1/bench", "{}", 403),
        ("POST /v1/fabrics/cpu/readmit", "", 403),
        ("GET /v1/receipts?caller=local", "", 403),
        ("GET /log/envelopes/0", "", 403),
        ("GET /v1/fabrics", "", 200),
    ] {
        assert_eq!(call_as(&service, BOB, target, body).0, status, "{target}");
    }
    assert_eq!([service.get(&tensor_path).0, service.post("/v1/keys/rotate", b"").0], [200, 200]);
}
