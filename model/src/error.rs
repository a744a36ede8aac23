//! Why a model could not be loaded or used.

use std::io;
use std::path::{Path, PathBuf};

/// Each message names the cause and, where there is one, the fix.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The name is no model.
    #[error("{0}")]
    NotFound(String),
    /// The model is sound, but needs something that the arithmetic does not have.
    #[error("{0}")]
    Unsupported(String),
    /// The model cannot fit in memory.
    #[error(
        "its weights take at least {} MiB, but models may take {} MiB of memory; use a smaller model or a quantised \
         GGUF file, or raise --max-model-memory-mib",
        weight_bytes.div_ceil(1 << 20),
        limit_bytes >> 20
    )]
    TooLarge {
        /// What it is known to need.
        weight_bytes: u64,
        /// What it may have.
        limit_bytes: u64,
    },
    /// Something in the cache cannot be removed now.
    #[error("{0}")]
    InUse(String),
    /// One of the model's files is damaged.
    #[error("{}: {detail}", path.display())]
    Malformed {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        detail: String,
    },
    /// A file could not be read or written.
    #[error("{}: {error}", path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// What the system said.
        error: io::Error,
    },
    /// A download failed.
    #[error("cannot download {url}: {detail}")]
    Download {
        /// What was asked for.
        url: String,
        /// What went wrong.
        detail: String,
    },
    /// The date that a chat's template is to show is none.
    #[error("chat_template_kwargs.date is no date; write it as \"2025-01-31\"")]
    Date,
    /// The tokenizer or the chat template rejected a text.
    #[error("{0}")]
    Text(String),
}

impl Error {
    pub(crate) fn file(path: &Path) -> impl Fn(io::Error) -> Self {
        |error| Self::File { path: path.into(), error }
    }

    pub(crate) fn malformed(path: &Path, detail: impl ToString) -> Self {
        Self::Malformed { path: path.into(), detail: detail.to_string() }
    }
}

impl From<joulemux_kernels::Refusal> for Error {
    fn from(refusal: joulemux_kernels::Refusal) -> Self {
        Self::Unsupported(refusal.to_string())
    }
}
