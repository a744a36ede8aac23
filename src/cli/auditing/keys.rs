//! `joulemux keys`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use joulemux_receipts::PublicKeys;

use crate::cli::backend::Backend;
use crate::cli::io::{print, print_json};
use crate::cli::settings::Settings;

#[derive(clap::Subcommand)]
pub(in crate::cli) enum Command {
    /// Write the public keys that an auditor needs into DIR
    Export { dir: PathBuf },
    /// Replace the key that signs receipts. Old receipts still verify with the next export
    Rotate,
}

impl Command {
    pub(super) fn run(self, settings: &Settings) -> Result<()> {
        // Also for a rotation, so that a mistyped folder is an error and not a new log.
        let keys = PublicKeys::load(&settings.engine.data_dir)?;
        match self {
            Self::Export { dir } => export(settings, &keys, &dir),
            Self::Rotate => rotate(settings),
        }
    }
}

fn export(settings: &Settings, keys: &PublicKeys, dir: &Path) -> Result<()> {
    keys.export(dir)?;
    if settings.json {
        return print_json(keys);
    }
    let others = match keys.peer_count() {
        0 => String::new(),
        count => format!(" and of the other nodes ({count})"),
    };
    print(format!("wrote the public keys of {}{others} to {}", keys.origin(), dir.display()))
}

fn rotate(settings: &Settings) -> Result<()> {
    let keys = Backend::reach(&settings.engine)?.rotate_keys()?;
    if settings.json {
        return print_json(&keys);
    }
    print(format!(
        "{} signs the receipts of {} from entry {} on\n\
         Back up the keys folder, and give auditors a new `joulemux keys export DIR`.",
        keys.key_id(),
        keys.origin(),
        keys.first_index()
    ))
}
