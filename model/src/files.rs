//! Reads a model's small files, each once, so that its digest is of the bytes that were used.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::Error;
use crate::model::sha256_hex;

/// The files that a model may leave out, but answers differently with.
pub(crate) const SIDE_FILES: [&str; 5] = [
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
];

pub(crate) struct SmallFile {
    pub(crate) path: PathBuf,
    pub(crate) bytes: Vec<u8>,
}

impl SmallFile {
    pub(crate) fn read(folder: &Path, name: &str) -> Result<Self, Error> {
        let path = folder.join(name);
        let bytes = fs::read(&path).map_err(Error::file(&path))?;
        refuse_lfs_pointer(&path, &bytes)?;
        Ok(Self { path, bytes })
    }

    /// A link that leads nowhere is an error, since the model was meant to have that file.
    pub(crate) fn read_optional(folder: &Path, name: &str) -> Result<Option<Self>, Error> {
        match Self::read(folder, name) {
            Err(Error::File { path, error }) if error.kind() == ErrorKind::NotFound && !path.is_symlink() => Ok(None),
            file => file.map(Some),
        }
    }

    /// Without a byte-order mark.
    pub(crate) fn text(&self) -> Result<&str, Error> {
        let text = str::from_utf8(&self.bytes).map_err(|error| self.malformed(error))?;
        Ok(text.trim_start_matches('\u{feff}'))
    }

    pub(crate) fn json<'a, T: Deserialize<'a>>(&'a self) -> Result<T, Error> {
        serde_json::from_str(self.text()?).map_err(|error| self.malformed(error))
    }

    pub(crate) fn digest(&self) -> String {
        sha256_hex(&self.bytes)
    }

    pub(crate) fn malformed(&self, detail: impl ToString) -> Error {
        Error::malformed(&self.path, detail)
    }
}

/// A clone that was made without Git LFS has a few lines of text in place of each large file.
pub(crate) fn refuse_lfs_pointer(path: &Path, first_bytes: &[u8]) -> Result<(), Error> {
    if first_bytes.starts_with(b"version https://git-lfs.") {
        let detail = "it is a Git LFS pointer, not the file itself; install Git LFS and run `git lfs pull` there";
        return Err(Error::malformed(path, detail));
    }
    Ok(())
}
