//! Faults of the engine as a whole, and of one job.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use joulemux_kernels::Refusal;
use joulemux_scheduler::RouteError;
use serde::{Deserialize, Deserializer, Serialize};

/// Why an engine cannot start, or cannot load a model.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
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
    /// A model cannot be loaded.
    #[error("cannot load the model {name}: {error}")]
    Model {
        /// The model's name.
        name: String,
        /// Why not.
        error: joulemux_model::Error,
    },
}

impl Error {
    pub(crate) fn file(path: &Path) -> impl Fn(io::Error) -> Self {
        |error| Self::File { path: path.into(), detail: error.to_string() }
    }
}

/// Why a request has no result.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, thiserror::Error)]
#[error("{detail}")]
pub struct JobError {
    /// A stable name for the kind of fault, such as `shape_mismatch`.
    pub code: &'static str,
    /// Names the field, the value and the fix.
    pub detail: String,
}

impl JobError {
    /// An error with one of the API's codes.
    pub fn new(code: &'static str, detail: impl Into<String>) -> Self {
        Self { code, detail: detail.into() }
    }

    /// A stored or relayed error, as it was. Each distinct code is leaked once, and there are a dozen or so.
    pub(crate) fn restore(code: &str, detail: String) -> Self {
        static CODES: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());
        let mut codes = CODES.lock().unwrap();
        let code = codes.get(code).copied().unwrap_or_else(|| code.to_owned().leak());
        codes.insert(code);
        Self::new(code, detail)
    }

    pub(crate) fn invalid(detail: impl Into<String>) -> Self {
        Self::new("invalid", detail)
    }

    /// Says which field of the request is at fault.
    pub(crate) fn in_field(self, field: &str) -> Self {
        Self { detail: format!("{field}: {}", self.detail), ..self }
    }
}

impl<'de> Deserialize<'de> for JobError {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Fields {
            code: String,
            detail: String,
        }
        Fields::deserialize(deserializer).map(|Fields { code, detail }| Self::restore(&code, detail))
    }
}

impl From<Refusal> for JobError {
    fn from(refusal: Refusal) -> Self {
        Self::new(refusal.code(), refusal.to_string())
    }
}

impl From<RouteError> for JobError {
    fn from(error: RouteError) -> Self {
        let code = match error {
            RouteError::Unavailable(_) => "fabric_unavailable",
            RouteError::Deadline { .. } => "deadline_unreachable",
        };
        Self::new(code, error.to_string())
    }
}

impl From<joulemux_model::Error> for JobError {
    fn from(error: joulemux_model::Error) -> Self {
        Self::invalid(error.to_string())
    }
}

impl From<joulemux_receipts::Error> for JobError {
    fn from(error: joulemux_receipts::Error) -> Self {
        let code = if matches!(error, joulemux_receipts::Error::Storage { .. }) { "unavailable" } else { "internal" };
        Self::new(code, format!("the receipt log failed: {error}"))
    }
}
