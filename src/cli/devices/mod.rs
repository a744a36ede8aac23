//! The commands that list, test and measure the fabrics.

mod bench;
mod fabrics;

use anyhow::Result;

pub(super) use fabrics::describe;

use super::settings::Settings;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// List the fabrics and their meters, with the reason and fix for whatever is missing
    Fabrics,
    /// Run the conformance cases on every fabric
    Conform,
    /// Time one kernel on each fabric, and compare the digests
    Bench(bench::Args),
    /// Time each fabric and measure its power afresh; leave the machine idle meanwhile
    Calibrate,
}

impl Command {
    pub(super) fn run(self, settings: Settings) -> Result<()> {
        match self {
            Self::Fabrics => fabrics::list(settings),
            Self::Conform => fabrics::conform(&settings),
            Self::Bench(args) => bench::bench(settings, args),
            Self::Calibrate => fabrics::calibrate(settings),
        }
    }
}
