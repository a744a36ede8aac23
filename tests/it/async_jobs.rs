//! Jobs that outlive their request, over HTTP. The job service's own tests hold a fabric still for the finer points.

use std::io::Write;
use std::net::TcpStream;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::client::{ASYNC, Reply, ended, enqueue, send, submit};
use crate::support::{Machine, Service, decode, eventually, gemm, statement, wait_until, with};

/// Takes thousands of times as long as a request does.
fn long_generation() -> Value {
    with(&decode(2000), json!({"ignore_eos": true, "fabric": "reference"}))
}

/// Sends a job and returns the open connection, without reading from it.
fn send_and_hold(service: &Service, header: &str, job: &Value) -> TcpStream {
    let mut connection = TcpStream::connect(&service.url["http://".len()..]).unwrap();
    let job = job.to_string();
    let head = format!("POST /v1/jobs HTTP/1.1\r\nHost: localhost\r\n{header}Content-Length: {}", job.len());
    connection.write_all(format!("{head}\r\n\r\n{job}").as_bytes()).unwrap();
    connection
}

fn path_of_newest(service: &Service, count: usize) -> String {
    let page =
        eventually("the job", || Some(service.get_json("/v1/jobs")).filter(|page| page["jobs"][count - 1].is_object()));
    format!("/v1/jobs/{}", page["jobs"][0]["id"].as_str().unwrap())
}

#[track_caller]
fn assert_receipt_binds_transcript(service: &Service, path: &str) {
    let job = service.get_json(path);
    let (_, transcript) = service.get(&format!("{path}/transcript"));
    assert!(statement(&job["receipt"]).contains(&hex::encode(Sha256::digest(transcript))), "{job}");
    assert_eq!(job["receipt"], service.get_json(&path.replace("jobs", "receipts")));
}

#[test]
fn an_asynchronous_job_gives_what_a_synchronous_one_does() {
    let machine = Machine::without_drivers();
    let service = machine.serve("--model synthetic:tiny");
    for job in [gemm("float32", 3, 4, 5), decode(8)] {
        let Reply { status, headers, body } = submit(&service, &[ASYNC], &job);
        let path = format!("/v1/jobs/{}", body["id"].as_str().unwrap());
        assert_eq!((status, &body["status"], &body["op"]), (202, &json!("queued"), &job["op"]));
        assert!(headers["location"] == path && headers["retry-after"] == "1");
        assert_eq!(ended(&service, &path)["output"], service.job(&job)["output"]);
    }
    assert_receipt_binds_transcript(&service, &path_of_newest(&service, 4));

    assert_eq!(submit(&service, &[ASYNC], &with(&decode(8), json!({"fabric": "cuda"}))).status, 422);
    let first = service.get_json("/v1/jobs?limit=3");
    let rest =
        service.get_json(&format!("/v1/jobs?status=succeeded&cursor={}", first["next_cursor"].as_str().unwrap()));
    assert_eq!(
        (&rest["jobs"][0]["op"], &rest["jobs"][1], &rest["next_cursor"]),
        (&json!("gemm"), &Value::Null, &Value::Null)
    );
    for (path, status) in [("?limit=0", 400), ("?status=done", 400), ("?cursor=x", 422), ("/none", 404)] {
        assert_eq!(service.get_json(&format!("/v1/jobs{path}"))["status"], status, "{path}");
    }
}

#[test]
fn a_full_queue_says_when_to_retry_and_its_jobs_can_be_cancelled() {
    let machine = Machine::without_drivers();
    let service = machine.serve("--model synthetic:tiny --max-queued-jobs 1 --max-running-jobs 1");
    let running = enqueue(&service, &long_generation());
    wait_until("the first job's start", || service.get_json(&running)["status"] == "running");
    let queued = enqueue(&service, &long_generation());
    let refused = submit(&service, &[ASYNC], &long_generation());
    assert!(refused.status == 429 && refused.headers.contains_key("retry-after"), "{}", refused.body);
    service.job(&gemm("int8", 2, 2, 2));

    for path in [&queued, &running] {
        assert_eq!(send(&service, &format!("DELETE {path}"), &[], b"").status, 200);
        assert_eq!(ended(&service, path)["status"], "cancelled");
    }
    assert_eq!(service.get_json(&queued)["receipt"], Value::Null);
}

#[test]
fn accepted_jobs_survive_sigterm_and_sigkill_with_one_receipt_each() {
    let machine = Machine::without_drivers();
    let arguments = "--model synthetic:tiny --max-running-jobs 2";
    let job = with(&decode(60), json!({"seed": null, "ignore_eos": true}));
    let mut paths = Vec::new();
    let mut seen = Vec::new();
    for signal in ["-KILL", "-TERM", "-KILL"] {
        let mut service = machine.serve(arguments);
        paths.extend([(); 8].map(|()| enqueue(&service, &job)));
        let path = &paths[seen.len()];
        seen.push((path.clone(), ended(&service, path)));
        paths.push(enqueue(&service, &job));
        service.signal(signal);
        assert_eq!(service.child.wait().unwrap().success(), signal == "-TERM");
    }
    let service = machine.serve(arguments);
    for path in &paths {
        assert_eq!(ended(&service, path)["status"], "succeeded");
        assert_receipt_binds_transcript(&service, path);
    }
    for (path, answer) in &seen {
        assert_eq!(service.get_json(path), *answer);
    }
    for list in ["jobs", "receipts"] {
        assert_eq!(service.get_json(&format!("/v1/{list}?limit=100"))[list].as_array().unwrap().len(), paths.len());
    }
}

#[test]
fn a_retry_with_its_key_makes_no_second_job_even_after_sigkill() {
    let machine = Machine::without_drivers();
    let key = [("idempotency-key", "order-7")];
    let job = gemm("int8", 2, 2, 2);
    let first = submit(&machine.serve(""), &key, &job);

    let service = machine.serve("");
    let again = submit(&service, &[("idempotency-key", "\"order-7\"")], &job);
    assert_eq!((again.status, &again.body), (200, &first.body));
    assert!(again.headers["idempotent-replayed"] == "true" && !first.headers.contains_key("idempotent-replayed"));
    assert_eq!(submit(&service, &key, &gemm("int8", 2, 2, 3)).status, 422);
    assert_eq!(submit(&service, &[("idempotency-key", "\"open")], &job).status, 400);
    assert_eq!(service.get_json("/v1/receipts")["receipts"].as_array().unwrap().len(), 1);
}

#[test]
fn a_client_that_leaves_cancels_its_job_unless_it_sent_a_key() {
    let machine = Machine::without_drivers();
    let service = machine.serve("--model synthetic:tiny");
    let keyed = with(&long_generation(), json!({"max_tokens": 300}));
    let connection = send_and_hold(&service, "Idempotency-Key: k\r\n", &keyed);
    let path = path_of_newest(&service, 1);
    drop(connection);
    assert_eq!(ended(&service, &path)["status"], "succeeded");
    assert_eq!(submit(&service, &[("idempotency-key", "k")], &keyed).body, service.get_json(&path));

    let connection = send_and_hold(&service, "", &long_generation());
    let path = path_of_newest(&service, 2);
    // A job that is cancelled before it reaches a fabric has no receipt.
    service.wait_until_busy("reference");
    drop(connection);
    let job = ended(&service, &path);
    assert!(job["status"] == "cancelled" && job["receipt"].is_object(), "{job}");
}

#[test]
fn a_caller_has_only_its_own_jobs_and_tensors_and_only_an_operator_may_measure() {
    let machine = Machine::without_drivers();
    std::fs::write(machine.path("tokens"), "ann ann-ann-ann-ann-ann\nbob bob-bob-bob-bob-bob\n").unwrap();
    let service = machine.serve("--model synthetic:tiny --tokens tokens");
    let ann = [("authorization", "Bearer ann-ann-ann-ann-ann")];
    let bob = [("authorization", "Bearer bob-bob-bob-bob-bob")];
    machine.write_matrix("a.npy", &[1, 2, 3, 4]);
    let stored = send(&service, "POST /v1/tensors", &ann, &std::fs::read(machine.path("a.npy")).unwrap()).body;
    let tensor = format!("/v1/tensors/{}", stored["ref"].as_str().unwrap());
    let job = format!("/v1/jobs/{}", submit(&service, &ann, &decode(2)).body["id"].as_str().unwrap());

    for list in ["jobs", "tensors"] {
        let count =
            |caller| send(&service, &format!("GET /v1/{list}"), caller, b"").body[list].as_array().unwrap().len();
        assert_eq!((count(&ann), count(&bob)), (1, 0));
    }
    for (route, status) in [
        (format!("GET {job}"), 200),
        (format!("GET {job}/transcript"), 200),
        (format!("DELETE {job}"), 200),
        (format!("GET {tensor}"), 200),
        (format!("DELETE {tensor}"), 204),
    ] {
        assert_eq!([bob, ann].map(|caller| send(&service, &route, &caller, b"").status), [404, status], "{route}");
    }
    let measured = with(&gemm("int8", 2, 2, 2), json!({"measure": true}));
    assert_eq!(
        [submit(&service, &ann, &measured).status, submit(&service, &[ann[0], ASYNC], &measured).status],
        [403; 2]
    );
}
