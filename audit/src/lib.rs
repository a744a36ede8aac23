//! Checks what joulemux signed, with nothing but the signed files and the public keys.
//!
//! - [`verify`] checks one entry, and the response or output that came with it.
//! - [`replay`] also computes a receipt's job again.
//! - An [`Auditor`] checks every entry of whole logs, holds them against each other, and adds up their energy.
//! - [`check_model`] holds a model's integer logits against float32.
//!
//! `joulemux_receipts` shows that an entry was signed and logged. The signer chose every number in it,
//! so nothing here trusts one: sums saturate, no loop runs for a stated count, and text is made printable.
//!
//! ```
//! use std::path::Path;
//!
//! let recorded = Path::new("../tests/fixtures/8c39b92");
//! let trust = joulemux_receipts::Trust::load(&recorded.join("trust"))?;
//! let response = std::fs::read(recorded.join("jobs/softmax.response.json"))?;
//! assert!(joulemux_audit::verify(&response, &trust, None)?.output_checked);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod auditor;
mod check;
mod entry;
mod model_check;
mod replay;
mod untrusted;
mod verify;

pub use auditor::{
    AuditReport, AuditTotals, Auditor, Balance, Dimension, EnergyBySource, EnergyCategory, EnergySum, Finding,
    FindingKind, GroupKey, SuspectResults, Total, TotalsQuery, WastedAttempts, parse_range_end, parse_range_start,
};
pub use check::{FailedCheck, PassedCheck};
pub use entry::LogEntry;
pub use model_check::{MAX_MEAN_KL_NATS, ModelCheck, ModelCheckError, check_model};
pub use replay::{Difference, ReplayError, ReplayFiles, ReplayReport, ReplayedTokens, SentRequest, replay};
pub use verify::{Verification, VerificationError, verify};
