//! The answer to a job, and the receipt that is logged before it is given.

use joulemux_kernels::ARITHMETIC_VERSION;
use joulemux_receipts::{Log, Statement};
use joulemux_scheduler::{Decision, Energy, RULE_VERSION};
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::decode::Itinerary;
use super::dispatch::Dispatch;
use crate::JobError;
use crate::tensors::TensorOutput;
use crate::transcript::{DecodeOutput, Transcript};

/// A job's result, where it ran and why, its energy, and its receipt. It serializes as the API's JSON.
#[derive(Debug, Serialize)]
pub struct Response {
    #[serde(flatten)]
    signed: Signed,
    warnings: Vec<String>,
    #[serde(flatten)]
    output: Output,
    receipt: Box<RawValue>,
}

impl Response {
    /// `succeeded`, or `cancelled` if the job was stopped before its end.
    pub fn status(&self) -> &'static str {
        self.signed.status
    }
}

/// The fields that the response and the receipt's predicate share.
#[derive(Debug, Serialize)]
struct Signed {
    id: String,
    status: &'static str,
    fabric: String,
    route: Decision,
    energy: Energy,
    timing: Timing,
}

#[derive(Debug, Serialize)]
struct Timing {
    queue_us: u64,
    run_us: u64,
    /// The part of `run_us` up to the first token.
    #[serde(skip_serializing_if = "Option::is_none")]
    prefill_us: Option<u64>,
}

#[derive(Debug, Serialize)]
pub(super) enum Output {
    #[serde(rename = "output")]
    Tensor(TensorOutput),
    #[serde(untagged)]
    Generated(Generated),
}

#[derive(Debug, Serialize)]
pub(super) struct Generated {
    output: DecodeOutput,
    #[serde(flatten)]
    itinerary: Itinerary,
    seed: String,
    salt: String,
    /// As text, because these exact bytes are the receipt's subject.
    transcript: String,
}

impl Generated {
    pub(super) fn new(transcript: Transcript, itinerary: Itinerary) -> Self {
        let text = serde_json::to_string(&transcript).expect("a transcript is plain data");
        let Transcript { output, sampling, salt, .. } = transcript;
        Self { output, itinerary, seed: sampling.seed, salt, transcript: text }
    }
}

/// A job that has its result, but no receipt yet.
pub(crate) struct Finished {
    pub(super) fabric: String,
    pub(super) route: Decision,
    pub(super) output: Output,
    /// What the receipt says of this kind of job: a JSON object.
    pub(super) claims: Value,
    pub(super) warnings: Vec<String>,
}

impl Finished {
    /// Returns once the receipt is durable.
    pub(crate) fn sign(
        self,
        id: String,
        dispatch: &Dispatch<'_>,
        nonce: Option<String>,
        log: &Log,
    ) -> Result<Response, JobError> {
        let Self { fabric, route, output, claims, mut warnings } = self;
        warnings
            .extend(dispatch.failures.iter().map(|(id, failure)| format!("{id} failed, so the job moved: {failure}")));
        let (subject_name, subject_sha256, prefill_ns) = match &output {
            Output::Tensor(tensor) => ("output.npy", tensor.digest.0, None),
            Output::Generated(generated) => {
                ("transcript.json", Sha256::digest(&generated.transcript).into(), Some(generated.itinerary.prefill_ns))
            }
        };
        let microseconds = |ns: u64| ns.div_ceil(1000);
        let (queue_us, run_us) = (microseconds(dispatch.queue_ns), microseconds(dispatch.run_ns));
        let signed = Signed {
            id,
            status: "succeeded",
            fabric,
            route,
            energy: dispatch.bill.energy().expect("a finished job has run on a fabric"),
            timing: Timing { queue_us, run_us, prefill_us: prefill_ns.map(microseconds) },
        };
        let parts = [json!(signed), claims, circumstances(dispatch, nonce)];
        let fields =
            parts.into_iter().flat_map(|part| if let Value::Object(fields) = part { fields } else { unreachable!() });
        let (id, predicate) = (signed.id.clone(), Value::Object(fields.collect()));
        let bundle = log.append(Statement {
            id,
            kind: "receipt",
            subject_name: subject_name.into(),
            subject_sha256,
            predicate,
        })?;
        Ok(Response { signed, warnings, output, receipt: RawValue::from_string(bundle).expect("a bundle is JSON") })
    }
}

/// The software, devices and rules under which the job ran.
fn circumstances(dispatch: &Dispatch<'_>, nonce: Option<String>) -> Value {
    let fabrics = dispatch.used.iter().map(|member| {
        let meter = member.meter.info();
        json!({
            "id": member.id,
            "device": member.info.device,
            "driver": member.info.driver,
            "kernel_digest": member.info.kernel_digest,
            "meter": {"domain": meter.domain, "source": meter.source, "scope": meter.scope},
        })
    });
    let failures = dispatch.failures.iter().map(|(id, failure)| json!({"fabric": id, "error": failure}));
    json!({
        "nonce": nonce,
        "finished_at": jiff::Timestamp::now().to_string(),
        "software": concat!("joulemux ", env!("CARGO_PKG_VERSION")),
        "arithmetic_version": ARITHMETIC_VERSION,
        "routing_rule_version": RULE_VERSION,
        "policy": dispatch.policy,
        "bit_identity": "admission",
        "fabrics": fabrics.collect::<Value>(),
        "failures": failures.collect::<Value>(),
    })
}
