//! `/metrics`, for Prometheus. No label names a job or a caller.

use std::sync::atomic::AtomicU64;
use std::time::Duration;

use axum::extract::State;
use axum::http::header::{ACCEPT, CONTENT_TYPE, VARY};
use axum::http::{HeaderMap, Method};
use axum::response::{IntoResponse, Response};
use prometheus_client::encoding::{prometheus_text, text as open_metrics};
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use utoipa_axum::routes;

use super::{Routes, Service};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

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
    responses((status = 200, description = "Prometheus's text format, or OpenMetrics if `Accept` names it",
        content(("text/plain"), ("application/openmetrics-text")))))]
async fn metrics(State(service): State<Service>, headers: HeaderMap) -> Response {
    let mut registry = Registry::default();
    register_engine(registry.sub_registry_with_prefix("joulemux"), &service);
    register_desk(registry.sub_registry_with_prefix("joulemux"), &service);
    register_http(registry.sub_registry_with_prefix("joulemux_http"), &service);
    if let Some(bytes) = resident_bytes() {
        registry.register("process_resident_memory_bytes", "Resident memory", ConstGauge::new(bytes));
    }
    let mut text = String::new();
    let content_type = if accepts_open_metrics(&headers) {
        open_metrics::encode(&mut text, &registry).map(|()| OPEN_METRICS)
    } else {
        prometheus_text::encode(&mut text, &registry).map(|()| prometheus_text::CONTENT_TYPE)
    };
    ([(CONTENT_TYPE, content_type.expect("a string takes any text")), (VARY, "accept")], text).into_response()
}

fn accepts_open_metrics(headers: &HeaderMap) -> bool {
    let mut ranges = headers.get_all(ACCEPT).iter().flat_map(|value| value.to_str()).flat_map(|list| list.split(','));
    ranges.any(|range| {
        let mut parts = range.split(';').map(str::trim);
        let is_refusal = |part: &str| part.strip_prefix("q=").is_some_and(|weight| weight.parse() == Ok(0.0));
        parts.next().is_some_and(|name| name.eq_ignore_ascii_case("application/openmetrics-text"))
            && !parts.any(is_refusal)
    })
}

fn register_engine(registry: &mut Registry, service: &Service) {
    let statistics = service.engine.statistics();
    let [above_idle, total] = [(); 2].map(|()| Family::<Labels<3>, Counter<f64, AtomicU64>>::default());
    for energy in statistics.energy {
        let labels = [("fabric", energy.fabric), ("operation", energy.operation.into()), ("method", energy.method)];
        above_idle.get_or_create(&labels).inc_by(energy.above_idle_uj as f64 / 1e6);
        total.get_or_create(&labels).inc_by(energy.total_uj as f64 / 1e6);
    }
    registry.register("energy_above_idle_joules", "Energy above idle power", above_idle);
    registry.register("energy_joules", "Energy, with a share of idle power", total);

    let jobs = Family::<Labels<2>, Counter>::default();
    for job in statistics.jobs {
        jobs.get_or_create(&[("operation", job.operation.into()), ("status", job.status.into())]).inc_by(job.count);
    }
    registry.register("jobs", "Jobs that have ended", jobs);

    let [queues, kv_tokens] = [(); 2].map(|()| Family::<Labels<1>, Gauge<u64, AtomicU64>>::default());
    for load in statistics.fabrics {
        let labels = [("fabric", load.fabric)];
        queues.get_or_create(&labels).set(load.queue_depth);
        kv_tokens.get_or_create(&labels).set(load.kv_tokens);
    }
    registry.register("queue_depth", "Tasks waiting for a fabric", queues);
    registry.register("kv_tokens", "Tokens whose keys and values a fabric holds", kv_tokens);
    registry.register(
        "mismatches",
        "Cross-checks in which two fabrics disagreed",
        ConstCounter::new(statistics.mismatches),
    );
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
