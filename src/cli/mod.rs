//! The commands. Results go to stdout; progress and logs go to stderr.

mod backend;
mod bench;
mod fabrics;
mod progress;
mod receipts;
mod report;
mod run;
mod serve;
mod settings;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};

use settings::{Flags, Settings};

/// Runs GEMM, softmax and LLM decode on whichever fabric needs the least energy, with the same
/// bits on all of them and a signed receipt for every job.
#[derive(Parser)]
#[command(version)]
pub(crate) struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Subcommand)]
enum Command {
    /// Serve the HTTP API
    Serve(serve::Args),
    /// Run one job, and show its route and energy
    #[command(subcommand)]
    Run(Box<run::Job>),
    /// List the fabrics and their meters, with the reason and fix for whatever is missing
    Fabrics,
    /// Run the conformance cases on every fabric
    Conform,
    /// Time one kernel on each fabric, and compare the digests
    Bench(bench::Args),
    /// Time each fabric and measure its power afresh; leave the machine idle meanwhile
    Calibrate,
    /// Work with the keys that sign receipts
    #[command(subcommand)]
    Keys(Keys),
    /// Check a receipt, or a job response that holds one, offline
    Verify(receipts::VerifyArgs),
}

#[derive(Subcommand)]
enum Keys {
    /// Write the public keys that an auditor needs into DIR
    Export { dir: PathBuf },
}

impl Cli {
    pub(crate) fn run(self) -> Result<()> {
        let settings = Settings::resolve(self.flags)?;
        match self.command {
            Command::Serve(args) => serve::serve(settings, args),
            Command::Run(job) => run::run(settings, *job),
            Command::Fabrics => fabrics::list(settings),
            Command::Conform => fabrics::conform(&settings),
            Command::Bench(args) => bench::bench(settings, args),
            Command::Calibrate => fabrics::calibrate(settings),
            Command::Keys(Keys::Export { dir }) => receipts::export_keys(&settings, &dir),
            Command::Verify(args) => receipts::verify(&settings, &args),
        }
    }
}

/// A wrong flag or setting that the argument parser cannot see. It gives exit code 2.
#[derive(Debug)]
pub(crate) struct UsageError(String);

impl fmt::Display for UsageError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for UsageError {}

/// Prints a line of the result. A reader that has seen enough, such as `head`, is not a fault, and
/// must not end the command before it has reached its verdict.
fn print(result: impl fmt::Display) -> Result<()> {
    match writeln!(io::stdout(), "{result}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error).context("cannot print the result"),
        _ => Ok(()),
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}
