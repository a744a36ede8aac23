//! The offline verifier. It needs a bundle and trusted keys: no log, clock or network.

use serde_json::Value;

use crate::bundle::{Inclusion, LoggedEnvelope};
use crate::checkpoint::LogKey;
use crate::envelope::pae;
use crate::statement::ParsedStatement;
use crate::{Bundle, Trust, VerifyError, VerifyStep, json, merkle};

/// A claim that a trusted key signed and logged.
///
/// The caller still has to check that `predicate_type` is the kind it expects, and that
/// `subject_sha256` is the hash of the file it holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VerifiedEntry {
    /// Such as `urn:joulemux:receipt:v1`.
    pub predicate_type: String,
    /// What the subject is called.
    pub subject_name: String,
    /// The SHA-256 of the bytes that the claim is about.
    pub subject_sha256: [u8; 32],
    /// The claim.
    pub predicate: Value,
    /// The entry's [digest](crate::LogStatement::digest).
    pub digest: [u8; 32],
    /// The OpenSSH fingerprint of the receipt key.
    pub key_id: String,
    /// The name of the log.
    pub origin: String,
    /// The entry's place in the log, from 0.
    pub log_index: u64,
    /// The number of entries that the checkpoint covers.
    pub tree_size: u64,
}

/// Checks every field of a bundle against `trust`, in the order of [`VerifyStep`].
///
/// Two things may differ from what the log wrote: the JSON's layout, and further signature lines
/// on the checkpoint, which the signed-note format reserves for witnesses.
pub fn verify(bundle_json: &[u8], trust: &Trust) -> Result<VerifiedEntry, VerifyError> {
    verify_bundle(json::parse_exactly(bundle_json).map_err(|detail| VerifyStep::Format.failed(detail))?, trust)
}

/// [`verify`], for a bundle that has been read.
pub fn verify_bundle(bundle: Bundle, trust: &Trust) -> Result<VerifiedEntry, VerifyError> {
    let LoggedEnvelope { log_id, envelope, inclusion } =
        LoggedEnvelope::from_bundle(bundle).map_err(|detail| VerifyStep::Format.failed(detail))?;
    let (log_key, key_range) =
        trust.find(&log_id, &envelope.key_id).map_err(|detail| VerifyStep::Key.failed(detail))?;

    let receipt_key = &key_range.key;
    let pae = pae(&envelope.payload);
    let digest = merkle::sha256(&[&pae]);
    if !receipt_key.has_signed(&pae, &envelope.signature) {
        let key_id = receipt_key.id();
        return Err(VerifyStep::Signature.failed(format!("the key {key_id} did not sign this payload")));
    }
    let statement = ParsedStatement::parse(&envelope.payload).map_err(|detail| VerifyStep::Statement.failed(detail))?;

    if envelope.leaf != receipt_key.leaf(&digest, &envelope.signature) {
        return Err(VerifyStep::Leaf.failed("the logged entry is for another payload, signature or key"));
    }
    check_inclusion(&envelope.leaf, &inclusion, log_key)?;
    key_range.check(inclusion.index).map_err(|detail| VerifyStep::KeyRange.failed(detail))?;

    Ok(VerifiedEntry {
        predicate_type: statement.predicate_type,
        subject_name: statement.subject_name,
        subject_sha256: statement.subject_sha256,
        predicate: statement.predicate,
        digest,
        key_id: envelope.key_id,
        origin: log_key.origin().to_owned(),
        log_index: inclusion.index,
        tree_size: inclusion.checkpoint.head.size,
    })
}

fn check_inclusion(leaf: &[u8], inclusion: &Inclusion, key: &LogKey) -> Result<(), VerifyError> {
    let Inclusion { index, proof, checkpoint } = inclusion;
    let head = key.open(&checkpoint.note).map_err(|detail| VerifyStep::Checkpoint.failed(detail))?;
    if head != checkpoint.head {
        return Err(VerifyStep::Inclusion.failed("its treeSize or rootHash is not the checkpoint's"));
    }
    let size = head.size;
    let detail = match merkle::root_from_proof(merkle::leaf_hash(leaf), *index, size, proof) {
        Some(root) if root == head.root => return Ok(()),
        Some(_) => format!("its hashes do not lead from entry {index} to the checkpoint's root"),
        None => format!("{} hashes cannot prove entry {index} in a tree of {size}", proof.len()),
    };
    Err(VerifyStep::Inclusion.failed(detail))
}
