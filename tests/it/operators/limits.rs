//! Clients that are too large, too many or too slow, and stopping while some are there.

use std::fs;

use serde_json::json;

use super::{RawClient, call, metric, small_job};
use crate::support::{Machine, eventually, gemm, wait_until, with};

const MIB: usize = 1 << 20;
const BODY_MEMORY: &str = "joulemux_http_body_memory_bytes";

#[test]
fn a_body_that_is_too_large_or_too_deep_is_refused() {
    let machine = Machine::without_drivers().with("JOULEMUX_MAX_JSON_DEPTH", "3");
    fs::write(machine.path("settings.toml"), "[limits]\nmax_body_mib = 1\nmax_json_depth = 99").unwrap();
    let service = machine.serve("--config settings.toml");
    let padded = |bytes: usize| small_job() + &" ".repeat(bytes - small_job().len());
    assert_eq!(service.post("/v1/jobs", padded(MIB).as_bytes()).0, 200);
    // This client reads only once it has sent everything.
    for bytes in [MIB + 1, 16 * MIB] {
        assert_eq!(service.post("/v1/jobs", padded(bytes).as_bytes()).1["code"], "too_large");
    }

    let mut endless = RawClient::begin(&service, "POST /v1/tensors", "Transfer-Encoding: chunked");
    endless.send(format!("ffffffff\r\n{}", padded(MIB + 1)));
    assert_eq!(endless.status(), 413);

    let nested = json!({"op": "softmax", "x": {"dtype": "float32", "shape": [1, 1], "data": [[1]]}});
    let (status, problem) = service.post("/v1/jobs", nested.to_string().as_bytes());
    assert!(status == 400 && problem["detail"].as_str().unwrap().contains("more than 3 deep"), "{problem}");
}

#[test]
fn large_bodies_share_a_budget_that_small_jobs_do_not_need() {
    let machine = Machine::without_drivers();
    let service = machine.serve("--max-body-memory-mib 2 --client-timeout-s 600");
    let upload = || RawClient::begin(&service, "POST /v1/tensors", "Content-Length: 2000000\r\nExpect: 100-continue");
    let mut silent = upload();
    let mut stalled = upload();
    assert_eq!([silent.status(), stalled.status()], [100, 100], "an announcement holds no memory");

    stalled.send(vec![0; 1_900_000]);
    wait_until("the body", || metric(&service, BODY_MEMORY) == Some(2e6));
    assert_eq!(upload().status(), 429);
    silent.send(vec![0; 200_000]);
    assert_eq!(silent.status(), 429);
    service.job(&gemm("int8", 2, 2, 2));

    drop(stalled);
    wait_until("the memory", || metric(&service, BODY_MEMORY) == Some(0.0));
    assert_eq!(upload().status(), 100);
}

#[test]
fn a_client_that_stalls_anywhere_is_cut_off() {
    let machine = Machine::without_drivers();
    let product = with(&gemm("int8", 2048, 1, 2048), json!({"output": "ref"}));
    let stored = machine.serve("").job(&product)["output"]["ref"].take();
    let service = machine.serve("--client-timeout-s 3");

    let silent = RawClient::connect(&service);
    let mut in_head = RawClient::connect(&service);
    in_head.send("POST /v1/jobs HTTP/1.1\r\nHo");
    let mut in_body = RawClient::begin(&service, "POST /v1/jobs", "Content-Length: 100");
    let mut reader =
        RawClient::begin(&service, &format!("GET /v1/tensors/{}", stored.as_str().unwrap()), "Accept: */*");
    assert_eq!((reader.status(), in_body.status()), (200, 408));
    assert_eq!((silent.bytes_until_closed(), in_head.bytes_until_closed()), (0, 0));
    wait_until("the reader's memory", || metric(&service, BODY_MEMORY) == Some(0.0));
    assert!(reader.bytes_until_closed() < 16 * MIB);
}

#[test]
fn stalled_clients_cannot_use_up_the_connections() {
    let machine = Machine::without_drivers();
    let service = machine.serve("--max-connections 4 --client-timeout-s 600");
    let close = [("Connection", "close")];
    let mut stalled = Vec::new();
    // They keep their connections for a second.
    wait_until("a refusal", || {
        stalled = (0..100).map(|_| RawClient::begin(&service, "POST /v1/jobs", "Content-Length: 9")).collect();
        assert_eq!(call(&service, "GET /healthz", &close, "").0, 200);
        call(&service, "POST /v1/jobs", &close, &small_job()).1["code"] == "overloaded"
    });
    wait_until("a free connection", || call(&service, "POST /v1/jobs", &close, &small_job()).0 == 200);
}

#[test]
fn sigterm_lets_a_request_in_flight_finish_and_waits_for_no_idle_client() {
    let machine = Machine::without_drivers();
    let mut service = machine.serve("--client-timeout-s 600 --drain-timeout-s 600");
    let _silent = RawClient::connect(&service);
    let mut idle = RawClient::begin(&service, "GET /healthz", "Accept: */*");
    let head = format!("Content-Length: {}\r\nExpect: 100-continue", small_job().len());
    let mut in_flight = RawClient::begin(&service, "POST /v1/jobs", &head);
    assert_eq!((idle.status(), in_flight.status()), (200, 100));

    service.signal("-TERM");
    idle.bytes_until_closed();
    in_flight.send(small_job());
    assert_eq!(in_flight.status(), 200);
    assert!(eventually("the end", || service.child.try_wait().unwrap()).success());
    assert!(!machine.path("data/service.url").exists());
}
