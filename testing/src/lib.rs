//! What the tests of every crate share: skipping for want of a device or a tool, and seeded property tests.
//!
//! A test skips when something that it needs is absent, unless `JOULEMUX_TEST_REQUIRE` lists that thing's name.

use std::fmt::Display;
use std::io::{self, Write};
use std::{env, thread};

use proptest::test_runner::{Config, RngSeed};

/// Whether `JOULEMUX_TEST_REQUIRE`, a list with commas, has `name`.
pub fn is_required(name: &str) -> bool {
    let required = env::var("JOULEMUX_TEST_REQUIRE").unwrap_or_default();
    required.split(',').any(|entry| entry.trim() == name)
}

/// Reports that the running test is skipped for want of `name`, or fails it if `name` is required.
#[track_caller]
pub fn skip(name: &str, reason: impl Display) {
    assert!(!is_required(name), "{name} is required, but {reason}");
    let line = format!("skipped: {}: {reason}\n", thread::current().name().unwrap_or_default());
    // The test harness captures `eprintln!`, but not this.
    let _ = io::stderr().write_all(line.as_bytes());
}

/// Returns `is_present`, having called [`skip`] if it is false.
#[track_caller]
pub fn need(name: &str, is_present: bool) -> bool {
    if !is_present {
        skip(name, format_args!("there is no {name}"));
    }
    is_present
}

/// Makes a property test try the same `cases` inputs on every run, and write no files.
pub fn proptest_config(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}
