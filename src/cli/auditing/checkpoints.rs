//! The earlier checkpoints that a log must extend: those in the files of `--since`, and the last audit's.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, bail};
use joulemux_receipts::Bundle;
use joulemux_util::fs::{Durability, FileMode, write_atomic};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::cli::error::UsageError;
use crate::cli::io::read;

/// A signed checkpoint, and the file that held it.
pub(super) struct SavedCheckpoint {
    pub(super) file: PathBuf,
    pub(super) note: String,
}

/// The JSON files that hold checkpoints.
#[derive(Deserialize)]
#[serde(untagged)]
enum CheckpointJson {
    Bundle(Box<Bundle>),
    Response { receipt: Box<Bundle> },
    AuditOfOne(CheckpointField),
    AuditOfSeveral { logs: Vec<CheckpointField> },
    Other(IgnoredAny),
}

#[derive(Deserialize)]
struct CheckpointField {
    checkpoint: String,
}

impl SavedCheckpoint {
    /// Reads a checkpoint file, or the checkpoints in a bundle, a job response or an audit's JSON.
    pub(super) fn read_all(file: &Path) -> Result<Vec<Self>> {
        let bytes = read(file)?;
        let notes = match serde_json::from_slice(&bytes) {
            Err(_) => vec![String::from_utf8_lossy(&bytes).into_owned()],
            Ok(CheckpointJson::Bundle(bundle) | CheckpointJson::Response { receipt: bundle }) => {
                vec![bundle.checkpoint().into()]
            }
            Ok(CheckpointJson::AuditOfOne(log)) => vec![log.checkpoint],
            Ok(CheckpointJson::AuditOfSeveral { logs }) if !logs.is_empty() => {
                logs.into_iter().map(|log| log.checkpoint).collect()
            }
            Ok(_) => bail!("{} is neither a checkpoint nor a receipt", file.display()),
        };
        Ok(notes.into_iter().map(|note| Self { file: file.into(), note }).collect())
    }

    /// The log that it says it is of.
    pub(super) fn origin(&self) -> &str {
        self.note.lines().next().unwrap_or_default()
    }
}

/// The last checkpoint of each log that an audit here found whole, as `checkpoints/<origin>`.
pub(super) struct CheckpointStore {
    dir: PathBuf,
}

impl CheckpointStore {
    /// Not in the data folder, where restoring a backup would roll it back together with the log.
    pub(super) fn new(state_dir: Option<&Path>) -> Result<Self, UsageError> {
        if let Some(state_dir) = state_dir {
            return Ok(Self { dir: state_dir.join("checkpoints") });
        }
        let Some(platform_dir) = dirs::state_dir().or_else(dirs::data_local_dir) else {
            return Err(UsageError("there is no home folder; pass --state DIR".into()));
        };
        Self::new(Some(&platform_dir.join("joulemux")))
    }

    /// Whoever supplies the audited folder must not supply the last checkpoint too.
    pub(super) fn check_outside(&self, audited: &Path) -> Result<(), UsageError> {
        let absolute = std::path::absolute(&self.dir).unwrap_or_default();
        if let Some(existing) = absolute.ancestors().find_map(|folder| folder.canonicalize().ok())
            && let Ok(audited) = audited.canonicalize()
            && existing.starts_with(audited)
        {
            let dir = self.dir.display();
            return Err(UsageError(format!("{dir} is inside the audited folder; pass a --state DIR outside it")));
        }
        Ok(())
    }

    /// An origin is a bare host name, so it is safe as a file name.
    pub(super) fn path(&self, origin: &str) -> PathBuf {
        self.dir.join(origin)
    }

    pub(super) fn load(&self, origin: &str) -> Result<Option<SavedCheckpoint>> {
        let file = self.path(origin);
        match fs::read_to_string(&file) {
            Ok(note) => Ok(Some(SavedCheckpoint { file, note })),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error).with_context(|| format!("cannot read {}", file.display())),
        }
    }

    pub(super) fn save(&self, origin: &str, note: &str) -> io::Result<()> {
        fs::create_dir_all(&self.dir)?;
        write_atomic(&self.path(origin), note.as_bytes(), FileMode::Shared, Durability::Durable)
    }
}
