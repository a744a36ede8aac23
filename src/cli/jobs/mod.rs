//! The commands that compute a job.

mod replay;
mod run;
mod streamed;

use anyhow::Result;

use super::settings::Settings;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Run one job, and show its route and energy
    #[command(subcommand)]
    Run(Box<run::Args>),
    /// Verify a receipt, compute its job again here, and compare
    Replay(replay::Args),
}

impl Command {
    pub(super) fn run(self, settings: Settings) -> Result<()> {
        match self {
            Self::Run(args) => run::run(settings, *args),
            Self::Replay(args) => replay::replay(&settings, &args),
        }
    }
}
