//! `joulemux keys`.

use std::path::PathBuf;

use anyhow::Result;
use joulemux_receipts::PublicKeys;
use serde_json::json;

use crate::cli::backend::Backend;
use crate::cli::print;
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
        let mut keys = PublicKeys::load(&settings.engine.data_dir)?;
        let outcome = match self {
            Self::Export { dir } => {
                keys.export(&dir)?;
                let others = Some(keys.peer_count()).filter(|&count| count > 0);
                let others = others.map(|count| format!(" and of the other nodes ({count})")).unwrap_or_default();
                format!("wrote the public keys of {}{others} to {}", keys.origin(), dir.display())
            }
            Self::Rotate => {
                keys = match Backend::reach(&settings.engine)? {
                    Backend::Local(engine) => engine.log().rotate()?.clone(),
                    Backend::Service(service) => serde_json::from_str(&service.post("/v1/keys/rotate", "")?)?,
                };
                format!(
                    "{} signs the receipts of {} from entry {} on\n\
                     Back up the keys folder, and give auditors a new `joulemux keys export DIR`.",
                    keys.key_id(),
                    keys.origin(),
                    keys.first_index()
                )
            }
        };
        if settings.json { print(json!(keys)) } else { print(outcome) }
    }
}
