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

use client::Client;
use report::Tally;
use workload::{Jobs, Workload};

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
    let connect = || Client::new(args.port, args.token.as_deref());
    connect().get("/readyz").with_context(|| format!("no service is ready on port {}", args.port))?;

    let (jobs, length, began) = (&Jobs::new(&args.model), Duration::from_secs(args.seconds), Instant::now());
    let keep_asking = |connection: u16| {
        let (mut client, mut tally) = (connect(), Tally::default());
        for turn in (usize::from(connection)..).take_while(|_| began.elapsed() < length) {
            let (kind, asked) = (args.workload.kind(turn), Instant::now());
            let outcome = jobs.run(kind, turn, &mut client);
            if outcome.is_err() {
                thread::sleep(Duration::from_millis(50));
            }
            tally.add(kind, outcome.map(|()| asked.elapsed()));
        }
        tally.with_statuses(client.statuses)
    };
    let (tally, memory) = thread::scope(|scope| {
        let clients: Vec<_> = (0..args.connections).map(|index| scope.spawn(move || keep_asking(index))).collect();
        let memory = watch_memory(connect(), began, length);
        (clients.into_iter().map(|client| client.join().unwrap()).fold(Tally::default(), Tally::merge), memory)
    });

    let elapsed = began.elapsed();
    println!("{:?} workload, {} connections, {elapsed:.1?}\n", args.workload, args.connections);
    let is_clean = tally.print(elapsed);
    report::print_memory(&memory);
    Ok(if is_clean { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The service's resident bytes at even times, where it reports them.
fn watch_memory(mut client: Client, began: Instant, length: Duration) -> Vec<(Duration, Option<u64>)> {
    let sample = |index| {
        thread::sleep((length * index / MEMORY_SAMPLES).saturating_sub(began.elapsed()));
        let metrics = client.get("/metrics").unwrap_or_default();
        let bytes = metrics.lines().find_map(|line| line.strip_prefix("process_resident_memory_bytes ")?.parse().ok());
        (began.elapsed(), bytes)
    };
    (0..=MEMORY_SAMPLES).map(sample).collect()
}
