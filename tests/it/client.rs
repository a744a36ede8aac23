//! Requests with headers, and jobs that are queued and polled.

use serde_json::Value;
use ureq::http::{HeaderMap, Request};

use crate::support::{Service, eventually};

pub(crate) const ASYNC: (&str, &str) = ("prefer", "wait=5, respond-async");

pub(crate) struct Reply {
    pub(crate) status: u16,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Value,
}

pub(crate) fn send(service: &Service, route: &str, headers: &[(&str, &str)], body: &[u8]) -> Reply {
    let (method, path) = route.split_once(' ').unwrap();
    let mut request = Request::builder().method(method).uri(format!("{}{path}", service.url));
    for &(name, value) in headers {
        request = request.header(name, value);
    }
    let (head, mut body) = service.agent.run(request.body(body).unwrap()).unwrap().into_parts();
    let body = serde_json::from_slice(&body.read_to_vec().unwrap()).unwrap_or_default();
    Reply { status: head.status.as_u16(), headers: head.headers, body }
}

pub(crate) fn submit(service: &Service, headers: &[(&str, &str)], job: &Value) -> Reply {
    send(service, "POST /v1/jobs", headers, job.to_string().as_bytes())
}

/// Returns the job's path.
pub(crate) fn enqueue(service: &Service, job: &Value) -> String {
    let reply = submit(service, &[ASYNC], job);
    assert_eq!(reply.status, 202, "{}", reply.body);
    reply.headers["location"].to_str().unwrap().into()
}

pub(crate) fn ended(service: &Service, path: &str) -> Value {
    let has_ended = |job: &Value| job["status"] != "queued" && job["status"] != "running";
    eventually("the job's end", || Some(service.get_json(path)).filter(has_ended))
}
