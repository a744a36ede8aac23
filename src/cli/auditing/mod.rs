//! The commands for keys, receipts and the log.

mod audit;
mod audit_report;
mod checkpoints;
mod keys;
mod remote;
mod verify;

use std::path::{Path, PathBuf};

use anyhow::Result;
use joulemux_receipts::{ExportSummary, LogReader};

use super::io::{print, print_json};
use super::settings::Settings;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Work with the keys that sign receipts
    #[command(subcommand)]
    Keys(keys::Command),
    /// Check a receipt, or a job response that holds one, offline
    Verify(verify::Args),
    /// Work with the log of receipts
    #[command(subcommand)]
    Log(LogCommand),
    /// Check a whole log or those of a cluster, from their exports or their services
    Audit(audit::Args),
}

#[derive(clap::Subcommand)]
pub(super) enum LogCommand {
    /// Write the log into DIR for an auditor, or bring the export there up to date
    Export { dir: PathBuf },
}

impl Command {
    pub(super) fn run(self, settings: Settings) -> Result<()> {
        match self {
            Self::Keys(command) => command.run(&settings),
            Self::Verify(args) => verify::run(&settings, &args),
            Self::Log(LogCommand::Export { dir }) => export_log(&settings, &dir),
            Self::Audit(args) => audit::run(&settings, &args),
        }
    }
}

fn export_log(settings: &Settings, dir: &Path) -> Result<()> {
    let exported = LogReader::open(&settings.engine.data_dir)?.export(dir)?;
    if settings.json {
        return print_json(&exported);
    }
    let ExportSummary { origin, entries, new_entries } = exported;
    print(format!("{} holds the log {origin} (entries: {entries}, new: {new_entries})", dir.display()))
}
