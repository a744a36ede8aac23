//! Signed receipts, their Merkle log and their offline verifier.
//!
//! A receipt is a Sigstore bundle: an in-toto statement in a DSSE envelope, with a proof that it
//! is in this node's RFC 6962 log. Standard formats mean that `cosign` can check one without any
//! of our code. Apart from a few [labels](Filter) to list by, the predicate is opaque JSON, so this
//! crate knows nothing of jobs or energy. An [`Audit`] checks a whole log from its tiles.
//!
//! ```
//! use joulemux_receipts::{Log, Statement, Trust, verify};
//!
//! # let (data, exported) = (tempfile::tempdir()?, tempfile::tempdir()?);
//! # let (data_dir, trust_dir) = (data.path(), exported.path());
//! let log = Log::open(data_dir)?;
//! let bundle = log.append(Statement {
//!     id: "job-1".into(),
//!     kind: "receipt",
//!     subject_name: "output.npy".into(),
//!     subject_sha256: [7; 32],
//!     predicate: serde_json::json!({"energy_uj": 41}),
//! })?;
//! log.public_keys().export(trust_dir)?;
//!
//! let verified = verify(bundle.as_bytes(), &Trust::load(trust_dir)?)?;
//! assert_eq!(verified.predicate["energy_uj"], 41);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod audit;
mod bundle;
mod checkpoint;
mod consistency;
mod cosignature;
mod envelope;
mod error;
mod export;
mod files;
mod json;
mod log;
mod merkle;
mod peers;
mod private_keys;
mod public_keys;
mod reader;
mod room;
mod rotation;
mod sealed;
mod statement;
mod store;
mod tile;
mod trust;
mod trusted_root;
mod verify;
mod witness;
mod writer;

pub use audit::{Audit, AuditError, Cosigned, Entry, Fault, FaultKind, Folder, Source};
pub use bundle::Bundle;
pub use error::{Error, Step, VerifyError};
pub use export::Exported;
pub use json::parse as parse_unambiguous;
pub use log::Log;
pub use peers::Witnessed;
pub use public_keys::{KeyRange, PublicKeys};
pub use reader::{Published, Reader};
pub use room::DiskSpace;
pub use rotation::KeyRotation;
pub use statement::Statement;
pub use store::{Filter, Listed};
pub use trust::Trust;
pub use verify::{Verified, unverified_predicate, verify};
pub use witness::{Challenge, Extension, Introduction, Witness, WitnessError};
