//! Whether a response says what its receipt does.
//!
//! Both are compared as they were written, and not as types, which would drop the fields that they do not know.

use joulemux_protocol::{FinishReason, JobOutcome, Receipt, TensorInfo, TensorJson, Transcript};
use joulemux_receipts::VerifiedEntry;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

use super::check_subject;
use crate::check::FailedCheck;
use crate::untrusted::saturating_sum;

/// A response may have one of these only if its receipt does.
const SIGNED_FIELDS: [&str; 11] = [
    "node",
    "attempt",
    "sent_by",
    "cross_check",
    "fabric",
    "route",
    "energy",
    "timing",
    "steps",
    "reroutes",
    "cached_tokens",
];
/// An output with only these fields names its values, and does not hold them.
const OUTPUT_NAME_FIELDS: [&str; 4] = ["dtype", "shape", "digest", "ref"];

/// A job's response, as a file has it.
#[derive(Deserialize)]
pub(super) struct WrittenResponse<'a> {
    #[serde(skip)]
    file: &'a [u8],
    #[serde(borrow)]
    receipt: &'a RawValue,
    output: Option<&'a RawValue>,
    transcript: Option<String>,
}

impl<'a> WrittenResponse<'a> {
    /// `None` if the file holds no receipt, or repeats one of these fields.
    pub(super) fn parse(file: &'a [u8]) -> Option<Self> {
        let response: Self = serde_json::from_slice(file).ok()?;
        if response.receipt.get() == "null" {
            return None;
        }
        Some(Self { file, ..response })
    }

    pub(super) fn bundle(&self) -> &'a [u8] {
        self.receipt.get().as_bytes()
    }

    pub(super) fn transcript(&self) -> Option<&str> {
        self.transcript.as_deref()
    }

    /// Returns whether the response held the output.
    pub(super) fn check(&self, signed: &VerifiedEntry, receipt: &Receipt) -> Result<bool, FailedCheck> {
        let response = joulemux_receipts::parse_unambiguous(self.file).map_err(|error| fault(&error.to_string()))?;
        for (field, value) in signed.predicate.as_object().into_iter().flatten() {
            if field != "output" {
                check_field(&response, &format!("/{field}"), value)?;
            }
        }
        for field in SIGNED_FIELDS {
            if signed.predicate.get(field).is_none() {
                check_field(&response, &format!("/{field}"), &Value::Null)?;
            }
        }

        if let Some(transcript) = &self.transcript {
            check_subject("the transcript", Sha256::digest(transcript).into(), signed)?;
            let transcript = serde_json::from_str(transcript).map_err(|error| fault(&error.to_string()))?;
            check_generation(&response, &transcript, receipt)?;
            return Ok(true);
        }
        let Some(output) = self.output else { return Ok(false) };
        let Some(TensorInfo { dtype, shape, digest }) = &receipt.output else {
            return Err(fault("it has an output, but not the transcript that vouches for it"));
        };
        check_field(&response, "/output/dtype", dtype)?;
        check_field(&response, "/output/shape", shape)?;
        check_field(&response, "/output/digest", digest)?;
        check_field(&response, "/output/ref", digest)?;
        if let Some(Value::Object(fields)) = response.get("output")
            && fields.keys().all(|field| OUTPUT_NAME_FIELDS.contains(&field.as_str()))
        {
            return Ok(false);
        }
        let sha256 = hash_values(output).map_err(|detail| FailedCheck::new("output", &detail))?;
        check_subject("the response's output", sha256, signed)?;
        Ok(true)
    }
}

fn fault(detail: &str) -> FailedCheck {
    FailedCheck::new("response", detail)
}

/// A response may leave a field out.
fn check_field(response: &Value, pointer: &str, signed: &impl Serialize) -> Result<(), FailedCheck> {
    match response.pointer(pointer) {
        Some(given) if *given != serde_json::to_value(signed).expect("it is plain data") => {
            Err(fault(&format!("its {} is not what was signed", pointer[1..].replace('/', "."))))
        }
        _ => Ok(()),
    }
}

fn check_generation(response: &Value, transcript: &Transcript, receipt: &Receipt) -> Result<(), FailedCheck> {
    if let Some(field) = contradicted_field(receipt, transcript) {
        return Err(FailedCheck::new("output", &format!("the receipt's {field} is not what its transcript shows")));
    }
    check_field(response, "/output", &transcript.output)?;
    check_field(response, "/salt", &transcript.salt)?;
    check_field(response, "/seed", &transcript.sampling.seed)
}

/// Joules per token rest on these counts.
fn contradicted_field(receipt: &Receipt, transcript: &Transcript) -> Option<&'static str> {
    let was_cancelled = transcript.output.finish_reason == FinishReason::Cancelled;
    let steps = saturating_sum(receipt.steps.iter().flatten().map(|run| run.count.into()));
    if receipt.prompt_tokens.is_none_or(|count| count as usize != transcript.prompt.len()) {
        Some("prompt_tokens")
    } else if (receipt.status == JobOutcome::Cancelled) != was_cancelled {
        Some("status")
    } else if !was_cancelled && steps != transcript.output.tokens.len().max(1) as u64 {
        Some("steps")
    } else {
        None
    }
}

/// The SHA-256 of the canonical `.npy` file of an output that holds its values.
fn hash_values(output: &RawValue) -> Result<[u8; 32], String> {
    let output = TensorJson::deserialize(output).map_err(|error| error.to_string())?;
    let operand = output.inline(&mut Vec::new()).map_err(|error| error.detail)?;
    Ok(operand.digest().0)
}
