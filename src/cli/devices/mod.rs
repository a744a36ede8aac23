//! The commands that list, test and measure the fabrics.

mod bench;
mod fabrics;

use anyhow::Result;
use joulemux_protocol::is_fabric_name;

pub(super) use fabrics::describe;

use super::settings::Settings;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// List the fabrics and their meters, with the reason and fix for whatever is missing
    Fabrics {
        #[command(subcommand)]
        action: Option<Action>,
    },
    /// Run the conformance cases on every fabric
    Conform,
    /// Time one kernel on each fabric, and compare the digests
    Bench(bench::Args),
    /// Time each fabric and measure its power afresh; leave the machine idle meanwhile
    Calibrate,
}

#[derive(clap::Subcommand)]
pub(super) enum Action {
    /// Test a quarantined fabric again, and give it work if it passes
    Readmit {
        #[arg(value_parser = fabric_id)]
        id: String,
    },
}

fn fabric_id(text: &str) -> Result<String, &'static str> {
    if is_fabric_name(text) { Ok(text.into()) } else { Err("expected a fabric's id, such as cuda:0") }
}

impl Command {
    pub(super) fn run(self, settings: Settings) -> Result<()> {
        match self {
            Self::Fabrics { action: None } => fabrics::list(&settings),
            Self::Fabrics { action: Some(Action::Readmit { id }) } => fabrics::readmit(&settings, &id),
            Self::Conform => fabrics::conform(&settings),
            Self::Bench(args) => bench::bench(settings, args),
            Self::Calibrate => fabrics::calibrate(settings),
        }
    }
}
