//! The log, the metrics and the API's description.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use super::{call, metric, small_job};
use crate::support::{Machine, decode, eventually, need_program, with};

#[test]
fn each_request_has_an_id_and_a_line_that_holds_none_of_its_text() {
    let machine = Machine::without_drivers();
    let service = machine.serve("--model synthetic:tiny --log-level debug");
    let job = with(&decode(2), json!({"prompt": "confidential"}));
    let misplaced = with(&job, json!({"max_tokens": "confidential"}));
    call(&service, "POST /v1/jobs", &[("X-Request-Id", "first")], &job.to_string());
    call(&service, "POST /v1/jobs", &[("X-Request-Id", "second")], &misplaced.to_string());
    let request = service.agent.get(format!("{}/confidential?q=confidential", service.url));
    let answer = request.header("X-Request-Id", "not confidential").call().unwrap();

    for (id, route, status, code) in [
        ("first", "/v1/jobs", 200, json!(null)),
        ("second", "/v1/jobs", 422, json!("invalid")),
        (answer.headers()["x-request-id"].to_str().unwrap(), "unknown", 404, json!("not_found")),
    ] {
        let line = eventually(id, || {
            service.log().lines().flat_map(serde_json::from_str::<Value>).find(|line| line["request_id"] == id)
        });
        assert_eq!((&line["route"], &line["status"], &line["code"]), (&json!(route), &json!(status), &code));
    }
    assert!(!service.log().contains("confidential"));
}

#[test]
fn a_json_log_is_all_json_and_the_service_outlasts_its_reader() {
    let machine = Machine::without_drivers();
    let mut service = machine.serve("");
    service.child.kill().unwrap();
    service.child.wait().unwrap();
    let mut command = machine.command("serve --listen 127.0.0.1:0 --log-format json");
    service.child = command.stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(service.child.stderr.take().unwrap()).lines();
    for line in log.by_ref() {
        let line: Value = serde_json::from_str(&line.unwrap()).unwrap();
        let message = line["message"].as_str().unwrap();
        if message == "ready" {
            break;
        }
        if let Some(url) = message.strip_prefix("listening on ") {
            service.url = url.into();
        }
    }
    // These lines are several times what a pipe holds.
    let id = "x".repeat(128);
    for _ in 0..600 {
        assert_eq!(call(&service, "GET /v1/keys", &[("X-Request-Id", &id)], "").0, 200);
    }
    drop(log);
    assert_eq!(service.post("/v1/jobs", small_job().as_bytes()).0, 200);
}

#[test]
fn the_metrics_add_up_what_the_answers_said() {
    let machine = Machine::without_drivers();
    let service = machine.serve("");
    let answers = [(); 3].map(|()| service.post("/v1/jobs", small_job().as_bytes()).1);
    for (name, field) in [("energy_joules", "total_uj"), ("energy_above_idle_joules", "above_idle_uj")] {
        let sum_uj: u64 = answers.iter().map(|answer| answer["energy"][field].as_u64().unwrap()).sum();
        let series = format!(r#"joulemux_{name}_total{{fabric="cpu",operation="gemm",method="estimated"}}"#);
        assert_eq!(metric(&service, &series), Some(sum_uj as f64 / 1e6), "{series}");
    }
    for (series, value) in [
        (r#"joulemux_jobs_total{operation="gemm",status="succeeded"}"#, 3.0),
        (r#"joulemux_http_requests_total{method="POST",route="/v1/jobs",status="200"}"#, 3.0),
        (r#"joulemux_http_request_duration_seconds_count{route="/v1/jobs"}"#, 3.0),
        (r#"joulemux_kv_tokens{fabric="cpu"}"#, 0.0),
        ("joulemux_mismatches_total", 0.0),
    ] {
        assert_eq!(metric(&service, series), Some(value), "{series}");
    }
}

#[test]
fn the_metrics_come_in_the_format_that_is_accepted() {
    let machine = Machine::without_drivers();
    let service = machine.serve("");
    service.post("/v1/jobs", small_job().as_bytes());
    let scrape = |accept| {
        let mut answer = service.agent.get(format!("{}/metrics", service.url)).header("Accept", accept).call().unwrap();
        (answer.headers()["content-type"].to_str().unwrap().to_owned(), answer.body_mut().read_to_string().unwrap())
    };
    let (content_type, text) =
        scrape("application/openmetrics-text;version=1.0.0;q=0.5,text/plain;version=0.0.4;q=0.2");
    assert!(content_type.starts_with("application/openmetrics-text") && text.ends_with("# EOF\n"), "{text}");
    for accept in ["text/plain", "*/*", "application/openmetrics-text; q=0, text/plain"] {
        let (content_type, text) = scrape(accept);
        assert!(content_type.starts_with("text/plain; version=0.0.4"), "{accept}");
        assert!(text.contains("# TYPE joulemux_jobs_total counter\n") && !text.contains("# EOF"), "{text}");
    }
    if need_program("promtool", "promtool", "--version") {
        fs::write(machine.path("metrics"), scrape("text/plain").1).unwrap();
        let metrics = File::open(machine.path("metrics")).unwrap();
        let checked = Command::new("promtool").args(["check", "metrics"]).stdin(metrics).output().unwrap();
        assert!(checked.status.success(), "{checked:?}");
    }
}

#[test]
fn every_reference_in_the_api_description_resolves() {
    let machine = Machine::without_drivers();
    let document = machine.serve("").get_json("/openapi.json");
    let text = document.to_string();
    for reference in text.split(r##""$ref":"#"##).skip(1).map(|rest| rest.split('"').next().unwrap()) {
        assert!(document.pointer(reference).is_some(), "{reference}");
    }
    for path in ["/v1/jobs", "/v1/route", "/v1/chat/completions", "/v1/completions"] {
        assert!(document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"].is_object());
    }
}
