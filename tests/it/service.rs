//! The HTTP API on a machine with no driver and no counter.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::support::{Machine, Service, decode, gemm, wait_until, with};

#[test]
fn a_bare_machine_serves_jobs_and_says_that_its_figures_are_estimates() {
    let machine = Machine::without_drivers();
    let service = machine.serve("");
    assert_eq!((service.get("/healthz").0, service.get("/readyz").0), (200, 200));
    assert!(service.log().contains("is estimated, not measured") && !service.log().contains("panic"));
    for kind in ["cuda", "webgpu"] {
        let fabric = service.fabric(kind);
        assert!(
            fabric["status"] == "unavailable" && fabric["reason"].is_string() && fabric["fix"].is_string(),
            "{fabric}"
        );
    }

    let log = service.log();
    let (status, response) =
        service.post("/v1/jobs", log.split_once("-d '").unwrap().1.split('\'').next().unwrap().as_bytes());
    assert_eq!((status, &response["output"]["data"]), (200, &json!([19, 22, 43, 50])), "the printed request works");
    assert_eq!((&response["fabric"], &response["route"]["reason"]), (&json!("cpu"), &json!("cheapest")));
    let candidates = response["route"]["candidates"].as_array().unwrap();
    assert_eq!(
        candidates.iter().map(|candidate| candidate["excluded"].is_string()).collect::<Vec<_>>(),
        [true, false, true, true]
    );
    assert_eq!((&response["energy"]["method"], &candidates[1]["method"]), (&json!("estimated"), &json!("estimated")));
    let figure = |name: &str| response["energy"][name].as_u64().unwrap();
    assert!(
        0 < figure("above_idle_uj") && figure("above_idle_uj") < figure("total_uj") && figure("uncertainty_uj") > 0
    );
}

#[test]
fn a_route_runs_nothing_and_a_stored_tensor_is_an_operand() {
    let machine = Machine::without_drivers();
    let service = machine.serve("--model synthetic:tiny");
    machine.write_matrix("a.npy", &[1, 2, 3, 4]);
    let (_, stored) = service.post("/v1/tensors", &std::fs::read(machine.path("a.npy")).unwrap());
    let job = json!({"op": "gemm", "a": {"ref": stored["ref"]}, "b": {"ref": stored["ref"]}, "output": "ref"});
    let checkpoint = String::from_utf8(service.get("/log/checkpoint").1).unwrap();
    for job in [&job, &decode(4)] {
        let (status, answer) = service.post("/v1/route", job.to_string().as_bytes());
        assert_eq!((status, &answer["route"]["fabric"], answer.get("receipt")), (200, &json!("cpu"), None));
    }
    let response = service.job(&job);
    assert_eq!(
        response["receipt"]["verificationMaterial"]["tlogEntries"][0]["logIndex"],
        checkpoint.lines().nth(1).unwrap()
    );
    let (_, file) = service.get(&format!("/v1/tensors/{}", response["output"]["ref"].as_str().unwrap()));
    assert_eq!(file[128..], [7, 10, 15, 22].map(i32::to_le_bytes).concat());
}

#[test]
fn every_error_is_a_problem_and_harms_nothing() {
    let machine = Machine::without_drivers();
    let service = machine.serve("");
    let pinned = with(&gemm("int8", 2, 2, 2), json!({"fabric": "cuda"})).to_string();
    for (path, body, status, code) in [
        ("/v1/jobs", "{", 400, "malformed"),
        ("/v1/route", "{\"op\": \"gemm\"}", 422, "invalid"),
        ("/v1/jobs", &pinned, 422, "fabric_unavailable"),
        ("/v1/jobs", &gemm("int8", 100_000, 1, 100_000).to_string(), 413, "too_large"),
        ("/v1/tensors", "1,2,3", 400, "malformed"),
        ("/v1/nothing", "", 404, "not_found"),
        ("/healthz", "", 405, "method_not_allowed"),
    ] {
        let mut response = service.agent.post(format!("{}{path}", service.url)).send(body).unwrap();
        let problem: Value = serde_json::from_slice(&response.body_mut().read_to_vec().unwrap()).unwrap();
        assert_eq!(
            (response.status().as_u16(), &problem["code"], &problem["error"]["code"]),
            (status, &json!(code), &json!(code))
        );
        assert_eq!(response.headers()["content-type"], "application/problem+json");
    }
    let param =
        |fields| service.post("/v1/jobs", with(&decode(1), fields).to_string().as_bytes()).1["error"]["param"].take();
    assert_eq!(
        [param(json!({"top_p": 7})), param(json!({"top_k": "x"})), param(json!({}))],
        [json!("top_p"), json!("top_k"), json!(null)]
    );
    for (path, status) in [("/v1/receipts/none", 404), ("/v1/tensors/..%2Flog.db", 404), ("/v1/receipts/%ff", 400)] {
        assert_eq!(service.get_json(path)["status"], status);
    }

    let mut connection = TcpStream::connect(&service.url["http://".len()..]).unwrap();
    let mut answer = [0; 12];
    connection.write_all(b"POST /v1/jobs HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9000000000\r\n\r\n").unwrap();
    connection.read_exact(&mut answer).unwrap();
    assert_eq!(&answer, b"HTTP/1.1 413", "it is refused before it is sent");
    service.job(&gemm("int8", 2, 2, 2));
}

#[test]
fn jobs_at_once_get_the_digests_that_they_get_alone() {
    let machine = Machine::without_drivers();
    let service = machine.serve("--model synthetic:tiny");
    let jobs = [decode(70), with(&decode(40), json!({"prompt": "x".repeat(300)})), gemm("float32", 30, 300, 20)];
    let alone = jobs.each_ref().map(|job| service.job(job)["output"].take());
    std::thread::scope(|scope| {
        for index in (0..3).cycle().take(12) {
            let service = &service;
            let job = &jobs[index];
            let alone = &alone[index];
            scope.spawn(move || assert_eq!(service.job(job)["output"], *alone));
        }
    });
}

#[test]
fn keys_receipts_and_costs_outlive_the_service() {
    let machine = Machine::without_drivers();
    let job = gemm("int8", 40, 40, 40);
    let route =
        |service: &Service| service.post("/v1/route", job.to_string().as_bytes()).1["route"]["candidates"].take();
    let service = machine.serve("");
    let keys = service.get_json("/v1/keys");
    let response = service.job(&job);
    // Until then an idle service times further sizes, which changes its prices.
    wait_until("the end of calibration", || service.fabric("cpu")["calibrating"] == false);
    let learned = route(&service);
    let costs = service.get_json("/v1/costs");
    service.stop();

    let service = machine.serve("");
    assert_eq!(service.get_json("/v1/keys"), keys);
    assert_eq!(service.get_json(&format!("/v1/receipts/{}", response["id"].as_str().unwrap())), response["receipt"]);
    assert_eq!(route(&service), learned, "a second timing would differ");
    assert_eq!(service.get_json("/v1/costs"), costs);

    drop(service);
    machine.expect(0, "calibrate");
    // A price is in whole microseconds, so two timings may give the same. A cell is in nanoseconds.
    let gemm_cells = |costs: &Value| {
        let cells = costs["costs"].as_array().unwrap().iter();
        cells.filter(|cell| cell["fabric"] == "cpu" && cell["operation"] == "gemm_i8").cloned().collect::<Vec<_>>()
    };
    assert_ne!(gemm_cells(&machine.serve("").get_json("/v1/costs")), gemm_cells(&costs));
}
