//! What a run counted.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::client::RequestError;
use crate::workload::JobKind;

#[derive(Default)]
pub(crate) struct LoadReport {
    latencies: BTreeMap<JobKind, Vec<Duration>>,
    statuses: BTreeMap<u16, u64>,
    errors: u64,
    first_error: Option<String>,
}

impl LoadReport {
    pub(crate) fn add(&mut self, kind: JobKind, outcome: Result<Duration, RequestError>) {
        match outcome {
            Ok(latency) => self.latencies.entry(kind).or_default().push(latency),
            Err(RequestError::Overloaded) => {}
            Err(RequestError::Failed(cause)) => {
                self.errors += 1;
                self.first_error.get_or_insert_with(|| format!("{kind:?}: {cause:.500}"));
            }
        }
    }

    pub(crate) fn with_statuses(mut self, statuses: BTreeMap<u16, u64>) -> Self {
        for (status, count) in statuses {
            *self.statuses.entry(status).or_default() += count;
        }
        self
    }

    pub(crate) fn merge(mut self, other: Self) -> Self {
        for (kind, latencies) in other.latencies {
            self.latencies.entry(kind).or_default().extend(latencies);
        }
        self.errors += other.errors;
        self.first_error = self.first_error.or(other.first_error);
        self.with_statuses(other.statuses)
    }

    /// Returns whether jobs succeeded and none met an error.
    pub(crate) fn print(self, elapsed: Duration) -> bool {
        let all: Vec<Duration> = self.latencies.values().flatten().copied().collect();
        let is_clean = self.errors == 0 && !all.is_empty();
        let mut rows: Vec<_> =
            self.latencies.into_iter().map(|(kind, latencies)| (format!("{kind:?}"), latencies)).collect();
        if !all.is_empty() {
            rows.push(("All".into(), all));
        }
        println!("{:8} {:>9} {:>9} {:>9} {:>9} {:>9}", "", "jobs", "a second", "p50 ms", "p99 ms", "max ms");
        for (name, mut latencies) in rows {
            latencies.sort_unstable();
            let count = latencies.len();
            let rate = latencies.len() as f64 / elapsed.as_secs_f64();
            let percentile_ms = |percent: usize| latencies[(count * percent).div_ceil(100) - 1].as_secs_f64() * 1e3;
            let [p50, p99, max] = [50, 99, 100].map(percentile_ms);
            println!("{name:8} {count:9} {rate:9.1} {p50:9.1} {p99:9.1} {max:9.1}");
        }
        println!("\nanswers by status: {:?}\nerrors other than 429: {}", self.statuses, self.errors);
        if let Some(error) = self.first_error {
            println!("one of them: {error}");
        }
        is_clean
    }
}

pub(crate) fn print_memory(samples: &[(Duration, Option<u64>)]) {
    println!("\n{:>8} {:>13}", "second", "resident MiB");
    for (time, bytes) in samples {
        let mib = bytes.map_or("unknown".into(), |bytes| format!("{:.1}", bytes as f64 / f64::from(1 << 20)));
        println!("{:8.1} {mib:>13}", time.as_secs_f64());
    }
}
