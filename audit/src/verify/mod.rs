//! Checks one entry offline: its bundle, its content, and that whatever came with it is what it vouches for.

mod response;

use joulemux_protocol::EntryKind;
use joulemux_receipts::{Trust, VerifiedEntry, VerifyError};
use sha2::{Digest, Sha256};

use self::response::WrittenResponse;
use crate::check::{FailedCheck, PassedCheck, check_entry, read_entry};
use crate::entry::LogEntry;
use crate::untrusted::printable;

/// A receipt, or another entry of the log, that passed every check.
#[derive(Debug)]
pub struct Verification {
    /// What was signed and logged, with any fields that this version does not know.
    pub signed: VerifiedEntry,
    /// What it is about.
    pub kind: EntryKind,
    /// What it says.
    pub entry: LogEntry,
    /// The checks of its content.
    pub checks: Vec<PassedCheck>,
    /// Whether the output itself was there to be checked.
    pub output_checked: bool,
}

/// Why an entry is not accepted.
#[derive(Debug, thiserror::Error)]
pub enum VerificationError {
    /// The bundle is not sound.
    #[error(transparent)]
    Bundle(#[from] VerifyError),
    /// The bundle is sound, but what it says cannot be true, or is about something else.
    #[error(transparent)]
    Content(#[from] FailedCheck),
}

/// Checks a bundle, or a job response that holds one, and the job's output file if there is one.
pub fn verify(file: &[u8], trust: &Trust, output_file: Option<&[u8]>) -> Result<Verification, VerificationError> {
    SignedFile::open(file, trust)?.check(output_file)
}

/// A bundle or a response whose signature and proof hold, and whose content has not been read.
pub(crate) struct SignedFile<'a> {
    pub(crate) signed: VerifiedEntry,
    response: Option<WrittenResponse<'a>>,
}

impl<'a> SignedFile<'a> {
    pub(crate) fn open(file: &'a [u8], trust: &Trust) -> Result<Self, VerificationError> {
        // What is not a response is left to the bundle's checks, which say what is wrong with it.
        let response = WrittenResponse::parse(file);
        let bundle = response.as_ref().map_or(file, WrittenResponse::bundle);
        Ok(Self { signed: joulemux_receipts::verify(bundle, trust)?, response })
    }

    /// The transcript that a generation's response holds.
    pub(crate) fn transcript(&self) -> Option<&str> {
        self.response.as_ref()?.transcript()
    }

    pub(crate) fn check(self, output_file: Option<&[u8]>) -> Result<Verification, VerificationError> {
        let Self { signed, response } = self;
        let Some(kind) = EntryKind::of(&signed.predicate_type) else {
            let detail = format!("this version of joulemux does not know {:?}; upgrade it", signed.predicate_type);
            return Err(FailedCheck::new("type", &detail).into());
        };
        if kind != EntryKind::Receipt && (response.is_some() || output_file.is_some()) {
            let detail = format!("no output belongs to it, as it is {}", kind.description());
            return Err(FailedCheck::new("type", &detail).into());
        }

        let entry = read_entry(kind, &signed.predicate)?;
        let mut checks = Vec::new();
        check_entry(&entry, signed.subject_sha256, &mut |name, found| {
            checks.push(PassedCheck { name, detail: printable(found) });
        })?;

        let mut output_checked = false;
        if let Some(response) = response
            && let LogEntry::Receipt(receipt) = &entry
        {
            output_checked = response.check(&signed, receipt)?;
        }
        if let Some(output_file) = output_file {
            check_subject("the output file", Sha256::digest(output_file).into(), &signed)?;
            output_checked = true;
        }
        Ok(Verification { signed, kind, entry, checks, output_checked })
    }
}

fn check_subject(what: &str, sha256: [u8; 32], signed: &VerifiedEntry) -> Result<(), FailedCheck> {
    if sha256 == signed.subject_sha256 {
        return Ok(());
    }
    let actual = hex::encode(sha256);
    let subject = hex::encode(signed.subject_sha256);
    Err(FailedCheck::new("output", &format!("{what} has the SHA-256 {actual}, but the receipt is for {subject}")))
}
