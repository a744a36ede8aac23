//! The commands for keys, receipts and the log.

mod receipts;

use std::path::PathBuf;

use anyhow::Result;

use super::settings::Settings;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Work with the keys that sign receipts
    #[command(subcommand)]
    Keys(Keys),
    /// Check a receipt, or a job response that holds one, offline
    Verify(receipts::VerifyArgs),
}

#[derive(clap::Subcommand)]
pub(super) enum Keys {
    /// Write the public keys that an auditor needs into DIR
    Export { dir: PathBuf },
}

impl Command {
    pub(super) fn run(self, settings: Settings) -> Result<()> {
        match self {
            Self::Keys(Keys::Export { dir }) => receipts::export_keys(&settings, &dir),
            Self::Verify(args) => receipts::verify(&settings, &args),
        }
    }
}
