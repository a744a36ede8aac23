//! Counts and times the requests.

use std::time::Duration;

use axum::http::Method;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

pub(super) type Labels<const N: usize> = [(&'static str, String); N];

pub(super) struct RequestMetrics {
    counts: Family<Labels<3>, Counter>,
    durations: Family<Labels<1>, Histogram>,
}

impl RequestMetrics {
    pub(super) fn new() -> Self {
        // The buckets go from half a millisecond to a minute.
        let durations = Family::<_, _>::new_with_constructor(|| Histogram::new(exponential_buckets(0.0005, 2.0, 18)));
        Self { counts: Family::default(), durations }
    }

    pub(super) fn record(&self, method: &Method, route: &str, status: u16, duration: Duration) {
        // A client can make up methods, and each would be kept for ever.
        let method = ["GET", "POST", "DELETE", "HEAD"].into_iter().find(|known| method == known).unwrap_or("other");
        let labels = [("method", method.into()), ("route", route.into()), ("status", status.to_string())];
        self.counts.get_or_create(&labels).inc();
        self.durations.get_or_create(&[("route", route.into())]).observe(duration.as_secs_f64());
    }

    pub(super) fn register(&self, registry: &mut Registry) {
        registry.register("requests", "Requests; the status is 499 if the client left first", self.counts.clone());
        let help = "Time from a request's head to its answer's end";
        registry.register("request_duration_seconds", help, self.durations.clone());
    }
}
