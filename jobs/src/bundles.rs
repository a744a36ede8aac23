//! Reading the log's bundles: which one is a job's receipt, and whether an answer repeats it.

use joulemux_protocol::{
    AttemptEnding, ErrorCode, JobError, JobOutcome, JobOutput, JobResponse, JobResult, Receipt, SettlementEntry,
};
use joulemux_receipts::{Bundle, Trust, verify_bundle};
use serde::Deserialize;

/// The receipt in a bundle of a trusted log.
pub(crate) fn read_receipt(bundle: &Bundle) -> Result<Receipt, JobError> {
    let predicate = bundle.unverified_predicate().ok_or_else(|| unreadable("it has no statement"))?;
    Receipt::deserialize(predicate).map_err(unreadable)
}

/// Among the entries of one job, the receipt that its settlement names. Without one, that of the first attempt to
/// succeed, or else of the last.
pub(crate) fn choose_receipt(bundles: Vec<Bundle>) -> Option<Bundle> {
    let mut receipts = Vec::new();
    let mut settled = Vec::new();
    for bundle in bundles {
        let Some(predicate) = bundle.unverified_predicate() else { continue };
        if let Ok(settlement) = SettlementEntry::deserialize(&predicate) {
            settled.extend(settlement.attempts);
        } else if let Ok(receipt) = Receipt::deserialize(&predicate) {
            receipts.push((receipt, bundle));
        }
    }
    if let Some(chosen) = settled.iter().find(|attempt| attempt.ending == AttemptEnding::Chosen) {
        receipts.retain(|(receipt, _)| {
            receipt.node.as_ref() == Some(&chosen.node)
                && receipt.attempt == Some(chosen.attempt)
                && receipt.sent_by == chosen.sent_by
        });
    }
    let (_, bundle) = receipts.into_iter().min_by_key(|(receipt, _)| preference(receipt))?;
    Some(bundle)
}

/// Whether `bundle` is sound, and vouches for all of `response` but its warnings.
pub(crate) fn vouches_for(bundle: Bundle, response: &JobResponse, trust: &Trust) -> bool {
    let Ok(verified) = verify_bundle(bundle, trust) else { return false };
    let Ok(receipt) = Receipt::deserialize(verified.predicate) else { return false };
    let result = match (&response.transcript, &response.output) {
        (Some(transcript), _) if transcript.sha256() == verified.subject_sha256 => {
            JobResult::Generation(transcript.clone())
        }
        // An output's values were checked against its digest when it was read.
        (None, JobOutput::Tensor(tensor)) if receipt.output.as_ref() == Some(&tensor.info) => {
            JobResult::Tensor(tensor.clone())
        }
        _ => return false,
    };
    let Some(signed) = JobResponse::new(&receipt, result, Vec::new()) else { return false };
    let expected = JobResponse { warnings: response.warnings.clone(), receipt: response.receipt.clone(), ..signed };
    expected == *response
}

/// The lowest is preferred.
fn preference(receipt: &Receipt) -> (u8, i64) {
    let attempt = i64::from(receipt.attempt.unwrap_or(0));
    if receipt.status == JobOutcome::Succeeded { (0, attempt) } else { (1, -attempt) }
}

fn unreadable(cause: impl std::fmt::Display) -> JobError {
    JobError::new(ErrorCode::Internal, format!("a stored receipt cannot be read: {cause}"))
}
