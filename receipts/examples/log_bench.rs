//! Fills a data folder with receipts of a realistic size, and times the log.
//!
//! ```text
//! log_bench fill DIR COUNT   append COUNT receipts to DIR/data from 64 threads
//! log_bench read DIR         time lists and fetches, then export to DIR/export and DIR/trust
//! log_bench audit DIR        check that export
//! ```
//!
//! The predicates only look like receipts, so the checks of their content would fail.

use std::error::Error;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;
use std::{env, fs, thread};

use joulemux_receipts::{Audit, AuditError, EntryFilter, ExportFolder, Log, LogStatement, Trust};
use serde_json::{Value, json};

const CLIENTS: usize = 64;

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

fn main() -> Outcome {
    let arguments: Vec<String> = env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["fill", dir, count] => fill(Path::new(dir), count.parse()?),
        ["read", dir] => read(Path::new(dir)),
        ["audit", dir] => audit(Path::new(dir)),
        _ => Err("usage: log_bench fill DIR COUNT | read DIR | audit DIR".into()),
    }
}

/// About 4 kB. Its id is random, which is the worst case for the log's index.
fn receipt(number: u64) -> LogStatement {
    let mut random = [0; 32];
    getrandom::fill(&mut random).expect("the system has random numbers");
    let id = hex::encode(&random[..16]);
    let digest = format!("sha256:{}", hex::encode(random));
    let candidate = |fabric: &str| {
        json!({
            "fabric": fabric, "energy_uj": number % 9973, "uncertainty_uj": 9, "method": "calibrated", "threads": 1,
            "duration_us": 12, "queue_us": number % 977, "samples": 1000, "time_error_percent": 8,
            "calibration": digest, "kernel_digest": digest, "device": "a device with a name of the usual length",
        })
    };
    let tensor = json!({"dtype": "float32", "shape": [8, 8], "digest": digest});
    let fabrics = ["cpu", "cuda:0", "cuda:1", "cuda:2", "cuda:3", "webgpu:0", "webgpu:1"];
    let pick = number as usize;
    let predicate = json!({
        "id": id, "caller": format!("caller-{}", number % 5), "op": (["gemm", "softmax"][pick % 2]),
        "fabric": fabrics[pick % 3], "status": if number % 50_000 == 7 { "failed" } else { "succeeded" },
        "finished_at": jiff::Timestamp::now().to_string(), "timing": {"queue_us": 12, "run_us": 8},
        "energy": {"method": "calibrated", "above_idle_uj": 38, "total_uj": 120, "uncertainty_uj": 9},
        "route": {"objective": "energy", "reason": "cheapest", "candidates": fabrics.map(candidate)},
        "inputs": {"a": tensor, "b": tensor}, "output": tensor, "fabrics": [candidate("cpu")],
    });
    LogStatement { id, kind: "receipt", subject_name: "output.npy".into(), subject_sha256: random, predicate }
}

fn fill(dir: &Path, count: u64) -> Outcome {
    let log = Log::open(&dir.join("data"))?;
    let next = AtomicU64::new(0);
    // Making a statement is the caller's cost, so subtract this from the next line.
    timed("make a statement", || Ok((0..2000).map(receipt).map(std::hint::black_box).count() as u64))?;
    timed("make and append", || {
        thread::scope(|scope| -> Outcome<u64> {
            let clients = [(); CLIENTS].map(|()| scope.spawn(|| append_until(&log, &next, count)));
            for client in clients {
                client.join().expect("a client does not panic")?;
            }
            Ok(count)
        })
    })
}

fn append_until(log: &Log, next: &AtomicU64, count: u64) -> Result<(), joulemux_receipts::Error> {
    loop {
        let number = next.fetch_add(1, Ordering::Relaxed);
        if number >= count {
            return Ok(());
        }
        log.check_writable()?;
        log.append(receipt(number))?;
    }
}

fn read(dir: &Path) -> Outcome {
    let log = Log::open(&dir.join("data"))?;
    let all = EntryFilter { kind: Some("receipt"), ..EntryFilter::default() };
    let rare = EntryFilter { status: Some("failed"), ..all };
    let old = EntryFilter { before: Some(5000), ..all };
    for (name, filter) in [("list 50", all), ("list rare ones", rare), ("list old ones", old)] {
        timed(name, || (0..100).map(|_| Ok(log.reader().list(&filter, 50, drop).map(|_| 1)?)).sum())?;
    }
    let ids = log.reader().list(&old, 1000, |mut entry| entry.predicate["id"].take())?;
    timed("fetch a bundle", || {
        ids.iter().flat_map(Value::as_str).map(|id| Ok(log.bundle(id)?.is_some() as u64)).sum()
    })?;
    log.public_keys().export(&dir.join("trust"))?;
    timed("export", || Ok(log.reader().export(&dir.join("export"))?.new_entries))
}

fn audit(dir: &Path) -> Outcome {
    let export = ExportFolder(dir.join("export"));
    let trust = Trust::load(&dir.join("trust"))?;
    let mut predicate_bytes = 0;
    timed("audit", || {
        let mut audit = Audit::open(&export, &trust)?;
        audit.check_entries(|entry| {
            predicate_bytes += entry.predicate.len() as u64;
            Ok::<_, AuditError>(())
        })?;
        println!("a predicate has {} bytes", predicate_bytes / audit.size().max(1));
        Ok(audit.size())
    })?;
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    println!(
        "peak memory: {}",
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")).map_or("unknown", str::trim)
    );
    Ok(())
}

/// Prints the cost of each of the things that `work` counts.
fn timed(name: &str, work: impl FnOnce() -> Outcome<u64>) -> Outcome {
    let started = Instant::now();
    let cpu_before = cpu_us();
    let count = work()?.max(1);
    let wall_s = started.elapsed().as_secs_f64();
    let cpu =
        cpu_us().zip(cpu_before).map_or("unknown".into(), |(after, before)| ((after - before) / count).to_string());
    println!("{name:16} {count:8} in {wall_s:6.2} s, {:7.0} a second, {cpu} µs of CPU each", count as f64 / wall_s);
    Ok(())
}

/// The user and system time of this process, which Linux gives in hundredths of a second.
fn cpu_us() -> Option<u64> {
    let stat = fs::read_to_string("/proc/self/stat").ok()?;
    let ticks = stat.rsplit_once(") ")?.1.split(' ').skip(11).take(2).map(|ticks| ticks.parse::<u64>().ok());
    ticks.sum::<Option<u64>>().map(|ticks| ticks * 10_000)
}
