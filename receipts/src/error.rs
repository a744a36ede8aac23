//! What can go wrong while keeping a log or checking a bundle.

use std::fmt;
use std::path::{Path, PathBuf};

/// A fault in keeping the log or its keys. Each message holds its cause.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message explains its variant and fields")]
pub enum Error {
    #[error("cannot {action} {path}: {cause}")]
    Io { action: &'static str, path: PathBuf, cause: String },

    /// The disk is full, say. The log is unharmed, and a later call may succeed.
    #[error("the receipt log {path} is unavailable: {cause}")]
    Storage { path: PathBuf, cause: String },

    #[error("the receipt log {path} is damaged: {detail}. Keep it for audits and use a new data folder")]
    Corrupt { path: PathBuf, detail: String },

    #[error(
        "the receipt log {path} has schema version {found}, and this joulemux knows versions up \
         to {supported}. Upgrade joulemux or use another data folder"
    )]
    NewerSchema { path: PathBuf, found: i64, supported: i64 },

    #[error(
        "{data_dir} has no keys. `joulemux serve` or `joulemux run` makes them on first \
         start; if one has run, check `--data` or restore the keys folder from a backup"
    )]
    NoKeys { data_dir: PathBuf },

    #[error(
        "the receipt log exists, but {path} is missing. Keys are never made again: restore the \
         keys folder from a backup, or use a new data folder"
    )]
    MissingKey { path: PathBuf },

    #[error(
        "the keys in {keys_dir} are not those of the log {origin}. Restore that log's keys \
         folder from a backup, or use a new data folder"
    )]
    WrongKeys { keys_dir: PathBuf, origin: String },

    #[error(
        "{keys_dir} holds keys, but their log is missing or empty, and a second log under the \
         same keys would be a fork. Put log.db back, or move the keys away to start a new log"
    )]
    MissingLog { keys_dir: PathBuf },

    #[error("other users can use the private key {path} (mode {mode:o}). Run `chmod 600` on it")]
    ExposedKey { path: PathBuf, mode: u32 },

    #[error("{path} is not a usable key file: {detail}. Replace it with a good copy")]
    BadKey { path: PathBuf, detail: String },

    #[error("cannot trust {dir}: {detail}. Make the folder with `joulemux keys export DIR`")]
    BadTrust { dir: PathBuf, detail: String },

    #[error("{dir} holds private keys. Export to another folder, one that can be handed out")]
    ExportOverKeys { dir: PathBuf },

    #[error("cannot export the log to {dir}: {detail}. Use an empty folder")]
    ExportConflict { dir: PathBuf, detail: String },

    #[error(
        "{data_dir} has no receipt log. `joulemux serve` or `joulemux run` starts one; if one has run, check `--data`"
    )]
    NoLog { data_dir: PathBuf },

    #[error("the statement cannot be logged: {detail}")]
    InvalidStatement { detail: String },

    #[error("the receipt log already has an entry with id {id:?}")]
    DuplicateId { id: String },

    #[error("the receipt log's writer has stopped. Restart joulemux")]
    WriterStopped,
}

impl Error {
    /// An adapter for `map_err` that names what was being done to which file.
    pub(crate) fn io<E: fmt::Display>(action: &'static str, path: &Path) -> impl FnOnce(E) -> Self {
        move |cause| Self::Io { action, path: path.to_owned(), cause: cause.to_string() }
    }
}

/// The checks that [`verify`](crate::verify) makes, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum VerifyStep {
    /// The file is a bundle, with no missing, unknown or repeated field.
    Format,
    /// The bundle names a trusted log and one of that log's receipt keys.
    Key,
    /// The receipt key signed the payload.
    Signature,
    /// The payload is an in-toto statement with one subject.
    Statement,
    /// The logged leaf commits to this payload, signature and key.
    Leaf,
    /// The log key signed the checkpoint.
    Checkpoint,
    /// The leaf is at the stated index of the checkpoint's tree.
    Inclusion,
    /// The receipt key was in use at that index.
    KeyRange,
}

impl VerifyStep {
    pub(crate) fn failed(self, detail: impl fmt::Display) -> VerifyError {
        VerifyError { step: self, detail: printable(detail) }
    }
}

/// A detail may quote a hostile file, so it is cut short and made safe to print.
pub(crate) fn printable(detail: impl fmt::Display) -> String {
    const MAX_DETAIL_BYTES: usize = 400;
    let mut printable = String::new();
    for character in detail.to_string().chars() {
        if printable.len() >= MAX_DETAIL_BYTES {
            printable.push_str("...");
            break;
        }
        match character {
            ' '..='~' => printable.push(character),
            _ => printable.extend(character.escape_default()),
        }
    }
    printable
}

impl fmt::Display for VerifyStep {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Format => "format",
            Self::Key => "key",
            Self::Signature => "signature",
            Self::Statement => "statement",
            Self::Leaf => "leaf",
            Self::Checkpoint => "checkpoint",
            Self::Inclusion => "inclusion proof",
            Self::KeyRange => "key range",
        })
    }
}

/// Why a bundle was rejected.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the {step} check failed: {detail}")]
pub struct VerifyError {
    /// The first check that failed.
    pub step: VerifyStep,
    /// What was wrong, in printable ASCII.
    pub detail: String,
}
