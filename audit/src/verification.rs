//! Checks one entry offline: its bundle, its content, and that whatever came with it is what it vouches for.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use joulemux_receipts::{Trust, Verified, VerifyError};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::audit::Claim;
use crate::transcript::{FinishReason, Transcript};
use crate::{Check, EntryKind, FailedCheck, output_to_npy};

/// A receipt, or another entry of the log, that passed every check.
pub struct CheckedReceipt {
    /// What was signed and logged.
    pub receipt: Verified,
    /// What it is about.
    pub kind: EntryKind,
    /// The checks of its content.
    pub checks: Vec<Check>,
    /// Whether the output itself was there to be checked.
    pub output_checked: bool,
}

/// Why a receipt is not accepted.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum VerificationError {
    /// The bundle is not sound.
    #[error(transparent)]
    Bundle(#[from] VerifyError),
    /// The bundle is sound, but its claim cannot be true, or is about something else.
    #[error(transparent)]
    Content(#[from] FailedCheck),
}

/// The parts of a response that must be read as they were written. Repeating one is an error.
#[derive(Deserialize)]
struct ResponseJson<'a> {
    #[serde(borrow)]
    receipt: Option<&'a RawValue>,
    output: Option<&'a RawValue>,
    transcript: Option<String>,
}

/// Checks a bundle, or a job response that holds one, and the job's output file if there is one.
pub fn verify_receipt(
    file: &[u8],
    trust: &Trust,
    output_file: Option<&[u8]>,
) -> Result<CheckedReceipt, VerificationError> {
    // What is not a response is left to the bundle's checks, which say what is wrong with it.
    let response = serde_json::from_slice::<ResponseJson<'_>>(file).ok().filter(|response| response.receipt.is_some());
    let bundle = response.as_ref().and_then(|response| response.receipt).map_or(file, |bundle| bundle.get().as_bytes());
    let receipt = joulemux_receipts::verify(bundle, trust)?;
    let kind = EntryKind::of(&receipt.predicate_type).ok_or_else(|| {
        let name = &receipt.predicate_type;
        FailedCheck::new("type", &format!("this version of joulemux does not know {name:?}; upgrade it"))
    })?;
    if kind != EntryKind::Receipt && (response.is_some() || output_file.is_some()) {
        return Err(
            FailedCheck::new("type", &format!("no output belongs to it, as it is {}", kind.description())).into()
        );
    }
    let checks = Claim::parse(kind, &receipt.predicate.to_string())?.check(&receipt.subject_sha256)?;
    let mut output_checked = false;
    if let Some(response) = response {
        output_checked = check_response(file, &response, &receipt)?;
    }
    if let Some(output_file) = output_file {
        check_subject("the output file", output_file, &receipt)?;
        output_checked = true;
    }
    Ok(CheckedReceipt { receipt, kind, checks, output_checked })
}

/// What a bundle from a node's own log claims.
pub(crate) fn unchecked_predicate(bundle: &str) -> Option<Value> {
    let bundle: Value = serde_json::from_str(bundle).ok()?;
    let payload = BASE64_STANDARD.decode(bundle["dsseEnvelope"]["payload"].as_str()?).ok()?;
    Some(serde_json::from_slice::<Value>(&payload).ok()?.get_mut("predicate")?.take())
}

/// Returns whether the response held the output.
fn check_response(file: &[u8], parts: &ResponseJson<'_>, receipt: &Verified) -> Result<bool, FailedCheck> {
    let fault = |detail: String| FailedCheck::new("response", &detail);
    let response = joulemux_receipts::parse_unambiguous(file).map_err(|error| fault(error.to_string()))?;
    let expect = |pointer: &str, signed: &Value| match response.pointer(pointer) {
        Some(given) if given != signed => {
            Err(fault(format!("its {} is not what was signed", pointer[1..].replace('/', "."))))
        }
        _ => Ok(()),
    };
    let signed_fields = receipt.predicate.as_object().into_iter().flatten().filter(|(field, _)| *field != "output");
    signed_fields.into_iter().try_for_each(|(field, signed)| expect(&format!("/{field}"), signed))?;

    // Nor may it have one of these that was never signed.
    let of_any_job = ["node", "attempt", "sent_by", "cross_check", "fabric", "route", "energy", "timing"];
    for field in of_any_job.into_iter().chain(["steps", "reroutes", "cached_tokens"]) {
        expect(&format!("/{field}"), &receipt.predicate[field])?;
    }

    if let Some(text) = &parts.transcript {
        check_subject("the transcript", text.as_bytes(), receipt)?;
        let transcript: Transcript = serde_json::from_str(text).map_err(|error| fault(error.to_string()))?;
        check_counts(&transcript, &receipt.predicate)?;
        expect("/output", &json!(transcript.output))?;
        expect("/salt", &json!(transcript.salt))?;
        expect("/seed", &json!(transcript.sampling.seed))?;
        return Ok(true);
    }
    let Some(output) = parts.output else { return Ok(false) };
    let signed = &receipt.predicate["output"];
    if signed.is_null() {
        return Err(fault("it has an output, but not the transcript that vouches for it".into()));
    }
    for (field, signed_field) in [("dtype", "dtype"), ("shape", "shape"), ("digest", "digest"), ("ref", "digest")] {
        expect(&format!("/output/{field}"), &signed[signed_field])?;
    }
    let mut fields = response["output"].as_object().into_iter().flat_map(|output| output.keys());
    if fields.all(|field| ["dtype", "shape", "digest", "ref"].contains(&&**field)) && response["output"].is_object() {
        return Ok(false);
    }
    let npy = output_to_npy(output.get()).map_err(|error| FailedCheck::new("output", &error.detail))?;
    check_subject("the response's output", &npy, receipt).map(|()| true)
}

/// Joules per token rest on these counts.
fn check_counts(transcript: &Transcript, predicate: &Value) -> Result<(), FailedCheck> {
    let was_cancelled = matches!(transcript.output.finish_reason, FinishReason::Cancelled);
    let counts = predicate["steps"].as_array().into_iter().flatten().filter_map(|run| run["count"].as_u64());
    let field = if predicate["prompt_tokens"] != transcript.prompt.len() {
        "prompt_tokens"
    } else if (predicate["status"] == "cancelled") != was_cancelled {
        "status"
    } else if !was_cancelled && counts.fold(0, u64::saturating_add) != transcript.output.tokens.len().max(1) as u64 {
        "steps"
    } else {
        return Ok(());
    };
    Err(FailedCheck::new("output", &format!("the receipt's {field} is not what its transcript shows")))
}

fn check_subject(what: &str, bytes: &[u8], receipt: &Verified) -> Result<(), FailedCheck> {
    let (actual, signed) = (hex::encode(Sha256::digest(bytes)), hex::encode(receipt.subject_sha256));
    if actual == signed {
        return Ok(());
    }
    Err(FailedCheck::new("output", &format!("{what} has the SHA-256 {actual}, but the receipt is for {signed}")))
}
