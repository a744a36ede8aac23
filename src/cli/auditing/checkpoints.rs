//! The last checkpoint of each log that an audit here found whole, as `checkpoints/<origin>`.

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result};

use crate::cli::UsageError;

pub(super) struct Memory {
    dir: PathBuf,
}

impl Memory {
    /// Not in the data folder, where restoring a backup would roll it back together with the log.
    pub(super) fn in_folder(state_dir: Option<&Path>) -> Result<Self, UsageError> {
        let default = || Some(dirs::state_dir().or_else(dirs::data_local_dir)?.join("joulemux"));
        let state_dir = state_dir.map(Path::to_owned).or_else(default);
        let state_dir = state_dir.ok_or_else(|| UsageError("there is no home folder; pass --state DIR".into()))?;
        Ok(Self { dir: state_dir.join("checkpoints") })
    }

    /// Whoever supplies the audited folder must not supply the memory too.
    pub(super) fn check_outside(&self, audited: &Path) -> Result<(), UsageError> {
        let absolute = std::path::absolute(&self.dir).unwrap_or_default();
        let existing = absolute.ancestors().find_map(|folder| folder.canonicalize().ok());
        if existing.zip(audited.canonicalize().ok()).is_some_and(|(own, audited)| own.starts_with(audited)) {
            let dir = self.dir.display();
            return Err(UsageError(format!("{dir} is inside the audited folder; pass a --state DIR outside it")));
        }
        Ok(())
    }

    /// An origin is a bare host name, so it is safe as a file name.
    pub(super) fn path(&self, origin: &str) -> PathBuf {
        self.dir.join(origin)
    }

    pub(super) fn recall(&self, origin: &str) -> Result<Option<String>> {
        match fs::read_to_string(self.path(origin)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            note => note.map(Some).with_context(|| format!("cannot read {}", self.path(origin).display())),
        }
    }

    pub(super) fn keep(&self, origin: &str, checkpoint: &str) -> io::Result<()> {
        fs::create_dir_all(&self.dir)?;
        let draft = self.dir.join(format!(".{origin}.{}", std::process::id()));
        let mut file = fs::File::create(&draft)?;
        file.write_all(checkpoint.as_bytes())?;
        file.sync_all()?;
        fs::rename(draft, self.path(origin))
    }
}
