//! Why a data folder cannot be used.

use std::io;
use std::path::{Path, PathBuf};

/// Why a data folder cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum StorageError {
    /// Another process holds the data folder.
    #[error("another joulemux process holds the data folder {}; stop it, or use another folder with --data", .0.display())]
    Locked(PathBuf),
    /// A file in the data folder cannot be used.
    #[error("{}: {detail}", path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong.
        detail: String,
    },
    /// The log or its keys cannot be used.
    #[error(transparent)]
    Log(#[from] joulemux_receipts::Error),
}

impl StorageError {
    /// Names the file that an I/O error is about.
    pub fn file(path: &Path) -> impl Fn(io::Error) -> Self {
        |error| Self::File { path: path.into(), detail: error.to_string() }
    }
}
