//! Which commit a branch or a tag stands for.
//!
//! Other tools rewrite the cache's `refs/main` whenever they fetch a file, so it is read only until there is a pin.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use crate::files::{is_plain, read_optional_text, write_to_cache};
use crate::{Error, Folders};

pub(super) struct RevisionPin {
    /// Among the references, so that `hf cache prune` keeps its commit. No branch's name begins with a dot.
    in_hub_cache: PathBuf,
    /// For a hub cache that only its owner may write to.
    in_own_cache: PathBuf,
    shared_reference: PathBuf,
}

impl RevisionPin {
    /// `repository` is the name of its folder in the hub cache.
    pub(super) fn new(folders: &Folders, repository: &str, revision: &str) -> Self {
        let references = folders.hub_cache.join(repository).join("refs");
        Self {
            in_hub_cache: references.join(".joulemux").join(revision),
            in_own_cache: folders.converted.join("pins").join(repository).join(revision),
            shared_reference: references.join(revision),
        }
    }

    /// The pinned commit, or else the one that the cache has under this name.
    pub(super) fn commit(&self) -> Result<Option<String>, Error> {
        if let Some(pinned) = self.pinned()? {
            return Ok(Some(pinned));
        }
        Ok(read(&self.shared_reference)?.filter(|text| is_plain(text)))
    }

    pub(super) fn save(&self, commit: &str) -> Result<(), Error> {
        if self.pinned()?.is_some() {
            return Ok(());
        }
        let write = |path| write_to_cache(path, commit.as_bytes());
        let is_denied =
            |error: &io::Error| [ErrorKind::PermissionDenied, ErrorKind::ReadOnlyFilesystem].contains(&error.kind());
        match write(&self.in_hub_cache) {
            Err(error) if is_denied(&error) => write(&self.in_own_cache).map_err(Error::file(&self.in_own_cache)),
            Err(error) => Err(Error::file(&self.in_hub_cache)(error)),
            Ok(()) if self.shared_reference.exists() => Ok(()),
            // Other tools need this one to find the model offline.
            Ok(()) => write(&self.shared_reference).map_err(Error::file(&self.shared_reference)),
        }
    }

    fn pinned(&self) -> Result<Option<String>, Error> {
        for path in [&self.in_own_cache, &self.in_hub_cache] {
            match read(path)? {
                Some(commit) if is_plain(&commit) => return Ok(Some(commit)),
                Some(_) => return Err(Error::malformed(path, "it names no commit; delete it to pin the model afresh")),
                None => {}
            }
        }
        Ok(None)
    }
}

fn read(path: &Path) -> Result<Option<String>, Error> {
    Ok(read_optional_text(path)?.map(|text| text.trim().to_owned()))
}
