//! `/metrics`, for Prometheus. No label names a job or a caller.

use std::sync::atomic::AtomicU64;

use axum::extract::State;
use axum::http::HeaderMap;
use axum::http::header::{ACCEPT, CONTENT_TYPE, VARY};
use axum::response::{IntoResponse, Response};
use joulemux_jobs::JobService;
use joulemux_protocol::Statistics;
use prometheus_client::encoding::{prometheus_text, text as open_metrics};
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use utoipa_axum::routes;

use crate::http::metrics::Labels;
use crate::http::service::{Routes, Service};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub(super) fn routes() -> Routes {
    Routes::default().routes(routes!(metrics))
}

/// Energy, jobs, queues and requests, for Prometheus
#[utoipa::path(get, path = "/metrics", tag = "service",
    responses((status = 200, description = "Prometheus's text format, or OpenMetrics if `Accept` names it",
        content(("text/plain"), ("application/openmetrics-text")))))]
async fn metrics(State(service): State<Service>, headers: HeaderMap) -> Response {
    let mut registry = Registry::default();
    register_engine(registry.sub_registry_with_prefix("joulemux"), service.engine.statistics());
    register_jobs(registry.sub_registry_with_prefix("joulemux"), &service.jobs);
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
    let lists = headers.get_all(ACCEPT).iter().filter_map(|value| value.to_str().ok());
    for range in lists.flat_map(|list| list.split(',')) {
        let mut parts = range.split(';').map(str::trim);
        let is_named = parts.next().is_some_and(|name| name.eq_ignore_ascii_case("application/openmetrics-text"));
        let is_refused = parts.filter_map(|part| part.strip_prefix("q=")).any(|weight| weight.parse() == Ok(0.0));
        if is_named && !is_refused {
            return true;
        }
    }
    false
}

fn register_engine(registry: &mut Registry, statistics: Statistics) {
    let above_idle = Family::<Labels<3>, Counter<f64, AtomicU64>>::default();
    let total = Family::<Labels<3>, Counter<f64, AtomicU64>>::default();
    for energy in statistics.energy {
        let labels = [
            ("fabric", energy.fabric),
            ("operation", energy.operation.to_string()),
            ("method", energy.method.to_string()),
        ];
        above_idle.get_or_create(&labels).inc_by(energy.above_idle_uj as f64 / 1e6);
        total.get_or_create(&labels).inc_by(energy.total_uj as f64 / 1e6);
    }
    registry.register("energy_above_idle_joules", "Energy above idle power", above_idle);
    registry.register("energy_joules", "Energy, with a share of idle power", total);

    let jobs = Family::<Labels<2>, Counter>::default();
    for job in statistics.jobs {
        jobs.get_or_create(&[("operation", job.operation.to_string()), ("status", job.status.to_string())])
            .inc_by(job.count);
    }
    registry.register("jobs", "Jobs that have ended", jobs);

    let queues = Family::<Labels<1>, Gauge<u64, AtomicU64>>::default();
    let kv_tokens = Family::<Labels<1>, Gauge<u64, AtomicU64>>::default();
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

fn register_jobs(registry: &mut Registry, jobs: &JobService) {
    let counts = jobs.counts();
    registry.register("jobs_queued", "Asynchronous jobs that have not begun", ConstGauge::new(counts.queued));
    registry.register("jobs_running", "Jobs that have begun and not ended", ConstGauge::new(counts.running));
}

fn register_http(registry: &mut Registry, service: &Service) {
    service.metrics.register(registry);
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
