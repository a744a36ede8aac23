//! The commands that compute a job.

mod run;

use anyhow::Result;

use super::settings::Settings;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Run one job, and show its route and energy
    #[command(subcommand)]
    Run(Box<run::Job>),
}

impl Command {
    pub(super) fn run(self, settings: Settings) -> Result<()> {
        match self {
            Self::Run(job) => run::run(settings, *job),
        }
    }
}
