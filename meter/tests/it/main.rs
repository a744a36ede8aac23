//! The meters against hand-made sysfs trees, simulated RAPL counters and the simulated NVML.

#![cfg(target_os = "linux")]

mod discovery;
mod nvml;
mod rapl;

use std::io::Write;

/// Announces a skip, or fails if `JOULEMUX_TEST_REQUIRE` lists `name`.
fn skip(name: &str, why: &str) {
    let required = std::env::var("JOULEMUX_TEST_REQUIRE").unwrap_or_default();
    assert!(!required.split(',').any(|entry| entry.trim() == name), "{name} is required, but {why}");
    // The harness would capture `eprintln!`.
    let mut stderr = std::io::stderr();
    writeln!(stderr, "skipped: {why}").unwrap();
}
