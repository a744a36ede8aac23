//! Loads a service on this machine for a fixed time, and reports its rate, latencies, errors and memory.
//!
//! It fails if any answer is an error other than 429, or lacks its receipt.

mod client;
mod report;
mod workload;

use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::Parser;

use client::Connection;
use report::{LoadReport, print_memory};
use workload::{JobBodies, Workload};

const MEMORY_SAMPLES: u32 = 20;

#[derive(Parser)]
struct Args {
    workload: Workload,
    /// The service's port on 127.0.0.1
    #[arg(long, default_value_t = 7878)]
    port: u16,
    #[arg(long, default_value_t = 64)]
    connections: u16,
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..=86_400))]
    seconds: u64,
    /// The model of the mixed workload, which the service must serve
    #[arg(long, default_value = "synthetic:tiny")]
    model: String,
    #[arg(long, env = "JOULEMUX_TOKEN", hide_env_values = true)]
    token: Option<String>,
}

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    let connect = || Connection::new(args.port, args.token.as_deref());
    connect().get("/readyz").with_context(|| format!("no service is ready on port {}", args.port))?;

    let jobs = &JobBodies::new(&args.model);
    let duration = Duration::from_secs(args.seconds);
    let began = Instant::now();
    let run_connection = |index: u16| {
        let mut connection = connect();
        let mut report = LoadReport::default();
        for request_number in (usize::from(index)..).take_while(|_| began.elapsed() < duration) {
            let kind = args.workload.kind(request_number);
            let sent = Instant::now();
            let outcome = jobs.run(kind, request_number, &mut connection);
            if outcome.is_err() {
                thread::sleep(Duration::from_millis(50));
            }
            report.add(kind, outcome.map(|()| sent.elapsed()));
        }
        report.with_statuses(connection.statuses)
    };
    let (report, memory) = thread::scope(|scope| {
        let workers: Vec<_> = (0..args.connections).map(|index| scope.spawn(move || run_connection(index))).collect();
        let memory = watch_memory(connect(), began, duration);
        let report =
            workers.into_iter().map(|worker| worker.join().unwrap()).fold(LoadReport::default(), LoadReport::merge);
        (report, memory)
    });

    let elapsed = began.elapsed();
    println!("{:?} workload, {} connections, {elapsed:.1?}\n", args.workload, args.connections);
    let is_clean = report.print(elapsed);
    print_memory(&memory);
    Ok(if is_clean { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The service's resident bytes at even times, where it reports them.
fn watch_memory(mut connection: Connection, began: Instant, duration: Duration) -> Vec<(Duration, Option<u64>)> {
    let sample = |index| {
        thread::sleep((duration * index / MEMORY_SAMPLES).saturating_sub(began.elapsed()));
        let metrics = connection.get("/metrics").unwrap_or_default();
        let bytes = metrics.lines().find_map(|line| line.strip_prefix("process_resident_memory_bytes ")?.parse().ok());
        (began.elapsed(), bytes)
    };
    (0..=MEMORY_SAMPLES).map(sample).collect()
}
