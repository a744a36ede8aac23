//! Signed receipts, their Merkle log and their offline verifier.
//!
//! A receipt is a Sigstore bundle: an in-toto statement in a DSSE envelope, with a proof that it
//! is in this node's RFC 6962 log. Standard formats mean that `cosign` can check one without any
//! of our code. Apart from a few [labels](EntryFilter) to list by, the predicate is opaque JSON, so this
//! crate knows nothing of jobs or energy. An [`Audit`] checks a whole log from its tiles.
//!
//! ```
//! use joulemux_receipts::{Log, LogStatement, Trust, verify};
//!
//! # let data = tempfile::tempdir()?;
//! # let exported = tempfile::tempdir()?;
//! # let data_dir = data.path();
//! # let trust_dir = exported.path();
//! let log = Log::open(data_dir)?;
//! let bundle = log.append(LogStatement {
//!     id: "job-1".into(),
//!     kind: "receipt",
//!     subject_name: "output.npy".into(),
//!     subject_sha256: [7; 32],
//!     predicate: serde_json::json!({"energy_uj": 41}),
//! })?;
//! log.public_keys().export(trust_dir)?;
//!
//! let verified = verify(bundle.to_string().as_bytes(), &Trust::load(trust_dir)?)?;
//! assert_eq!(verified.predicate["energy_uj"], 41);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod audit;
mod bundle;
mod checkpoint;
mod consistency;
mod cosignature;
mod disk_space;
mod envelope;
mod error;
mod files;
mod identity;
mod json;
mod leaf;
mod log;
mod merkle;
mod peers;
mod private_keys;
mod public_keys;
mod reader;
mod rotation;
mod signed;
mod statement;
mod store;
mod tile;
mod trust;
mod trusted_root;
mod verify;
mod witness;
mod writer;

pub use audit::{Audit, AuditError, AuditedEntry, ExportFolder, LogFault, LogFaultKind, LogSource, WitnessReport};
pub use bundle::Bundle;
pub use disk_space::DiskSpace;
pub use error::{Error, VerifyError, VerifyStep};
pub use identity::KeyRange;
pub use json::parse_unambiguous;
pub use log::Log;
pub use peers::WitnessedCheckpoints;
pub use public_keys::PublicKeys;
pub use reader::{ExportSummary, LogFile, LogReader};
pub use rotation::KeyRotation;
pub use statement::LogStatement;
pub use store::{EntryFilter, ListedEntry};
pub use trust::Trust;
pub use verify::{VerifiedEntry, verify, verify_bundle};
pub use witness::{ConsistencyRequest, ConsistencyResponse, SignedKeys, Witness, WitnessError};
