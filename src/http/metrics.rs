//! `/metrics`, for Prometheus. No label names a job or a caller.

use std::time::Duration;

use axum::extract::State;
use axum::http::Method;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use utoipa_axum::routes;

use super::{Routes, Service};

type Labels<const N: usize> = [(&'static str, String); N];

/// What only the HTTP service knows. The engine's figures are fetched for each scrape.
pub(super) struct Metrics {
    requests: Family<Labels<3>, Counter>,
    durations: Family<Labels<1>, Histogram>,
}

impl Metrics {
    pub(super) fn new() -> Self {
        let from_half_a_millisecond_to_a_minute = || Histogram::new(exponential_buckets(0.0005, 2.0, 18));
        Self {
            requests: Family::default(),
            durations: Family::new_with_constructor(from_half_a_millisecond_to_a_minute),
        }
    }

    pub(super) fn count_request(&self, method: &Method, route: &str, status: u16, duration: Duration) {
        // A client can make up methods, and each would be kept for ever.
        let method = ["GET", "POST", "DELETE", "HEAD"].into_iter().find(|known| method == known).unwrap_or("other");
        let labels = [("method", method.into()), ("route", route.into()), ("status", status.to_string())];
        self.requests.get_or_create(&labels).inc();
        self.durations.get_or_create(&[("route", route.into())]).observe(duration.as_secs_f64());
    }
}

pub(super) fn routes() -> Routes {
    Routes::default().routes(routes!(metrics))
}

/// Energy, jobs, queues and requests, for Prometheus
#[utoipa::path(get, path = "/metrics", tag = "service",
    responses((status = 200, description = "OpenMetrics text", content_type = "application/openmetrics-text")))]
async fn metrics(State(service): State<Service>) -> Response {
    let mut registry = Registry::default();
    register_desk(registry.sub_registry_with_prefix("joulemux"), &service);
    register_http(registry.sub_registry_with_prefix("joulemux_http"), &service);
    if let Some(bytes) = resident_bytes() {
        registry.register("process_resident_memory_bytes", "Resident memory", ConstGauge::new(bytes));
    }
    let mut text = String::new();
    encode(&mut text, &registry).expect("a string takes any text");
    ([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text).into_response()
}

fn register_desk(registry: &mut Registry, service: &Service) {
    let load = service.desk.load();
    registry.register("jobs_queued", "Asynchronous jobs that have not begun", ConstGauge::new(load.queued));
    registry.register("jobs_running", "Jobs that have begun and not ended", ConstGauge::new(load.running));
}

fn register_http(registry: &mut Registry, service: &Service) {
    let Metrics { requests, durations } = &service.metrics;
    registry.register("requests", "Requests; the status is 499 if the client left first", requests.clone());
    registry.register("request_duration_seconds", "Time from a request's head to its answer's end", durations.clone());
    registry.register("requests_in_flight", "Requests that hold a thread", ConstGauge::new(service.in_flight()));
    registry.register(
        "body_memory_bytes",
        "Large bodies in transit",
        ConstGauge::new(service.body_memory.used_bytes()),
    );
}

/// Only Linux has this file.
fn resident_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"))?;
    kib.trim().parse().ok().map(|kib: u64| kib << 10)
}
