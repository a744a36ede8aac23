//! The receipt that is logged before a job is answered, however the job ended.

use joulemux_kernels::ARITHMETIC_VERSION;
use joulemux_meter::now_us;
use joulemux_receipts::Statement;
use joulemux_scheduler::{RULE_VERSION, absolute_id};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::dispatch::Dispatch;
use super::response::{Finished, Output, Response, Signed, Timing};
use super::spot_check::{Sample, SpotChecks};
use crate::fleet::time_text;
use crate::{Energy, JobError};

pub(crate) const SOFTWARE: &str = concat!("joulemux ", env!("CARGO_PKG_VERSION"));

/// Is given a job's outcome just before its receipt is logged. An error keeps the receipt out of the log.
pub(crate) type BeforeReceipt<'a> = &'a mut dyn FnMut(Result<&Response, &JobError>) -> Result<(), JobError>;

/// Who asked for what.
pub(crate) struct Identity {
    pub(crate) op: &'static str,
    pub(crate) caller: String,
    pub(crate) nonce: Option<String>,
}

impl Dispatch<'_> {
    /// Returns once the receipt is durable. A job that was refused before any fabric saw it has none.
    pub(crate) fn conclude(
        mut self,
        outcome: Result<Finished, JobError>,
        identity: Identity,
        spot_checks: &SpotChecks,
        before_receipt: BeforeReceipt<'_>,
    ) -> Result<Response, JobError> {
        match outcome {
            Ok(mut finished) => {
                let sample = finished.sample.take();
                let response = self.sign_result(finished, &identity, before_receipt)?;
                if let Some(witness) = sample {
                    let Self { id: job_id, started_us, policy, .. } = self;
                    spot_checks.submit(Sample { job_id, started_us, exclude: policy.exclude, witness });
                }
                Ok(response)
            }
            Err(error) if self.used.is_empty() && error.code != ErrorCode::Cancelled => Err(error),
            Err(error) => {
                before_receipt(Err(&error))?;
                self.sign_failure(&error, &identity)?;
                Err(error)
            }
        }
    }

    fn sign_result(
        &mut self,
        finished: Finished,
        identity: &Identity,
        before_receipt: BeforeReceipt<'_>,
    ) -> Result<Response, JobError> {
        let Finished { fabric, route, output, mut claims, mut warnings, was_cancelled, check, measured, .. } = finished;
        let moves = self.failures.iter().map(|(id, failure)| (self.id_of(id), failure));
        let moves = moves.map(|(id, failure)| format!("{id} failed, so the job moved: {failure}"));
        let quarantines = check.iter().flat_map(|check| &check.quarantined);
        let quarantines = quarantines
            .map(|id| format!("{} gave a wrong result, which was discarded, and is quarantined", self.id_of(id)));
        warnings.extend(moves.chain(quarantines));
        warnings.append(&mut self.warnings);
        let (subject, prefill_ns) = match &output {
            Output::Tensor(tensor) => (("output.npy", tensor.digest.0), None),
            Output::Generated(generated) => (
                ("transcript.json", Sha256::digest(&generated.transcript).into()),
                Some(generated.itinerary.prefill_ns),
            ),
        };
        claims["bit_identity"] = if check.is_some() { "cross_check" } else { "admission" }.into();
        let signed = Signed {
            id: self.id.clone(),
            status: if was_cancelled { "cancelled" } else { "succeeded" },
            attempt: self.attempt.clone(),
            fabric,
            route,
            energy: measured.or_else(|| self.settle()).expect("a finished job has run on a fabric"),
            timing: self.timing(prefill_ns),
            cross_check: check,
        };
        let mut response = Response { signed, warnings, output, receipt: None };
        self.host_node().into_iter().for_each(|node| response.name_node(node));
        before_receipt(Ok(&response))?;
        let itinerary = if let Output::Generated(made) = &response.output { json!(made.itinerary) } else { json!({}) };
        let bundle = self.append(identity, subject, [json!(response.signed), claims, itinerary])?;
        self.count(identity, response.signed.status, Some(&response.signed.energy));
        if self.policy.pin.is_none() && self.host_node().is_none() && response.signed.route.situation.pin.is_none() {
            self.fleet.tally.add_decision(&response.signed.route);
        }
        response.receipt = Some(RawValue::from_string(bundle).expect("a bundle is JSON"));
        Ok(response)
    }

    /// The error's detail stays out of the receipt, since it may quote the caller's data.
    fn sign_failure(&mut self, error: &JobError, identity: &Identity) -> Result<(), JobError> {
        let (status, mut energy) = (if error.code == ErrorCode::Cancelled { "cancelled" } else { "failed" }, self.settle());
        let mut claims = json!({"id": self.id, "status": status, "error": {"code": error.code}});
        if let Some((mut route, energy)) = self.route.clone().zip(energy.as_mut()) {
            if let Some(node) = self.host_node() {
                route = route.made_on(node);
                energy.name_node(node);
            }
            (claims["fabric"], claims["route"]) = (json!(route.fabric), json!(route));
            (claims["energy"], claims["timing"]) = (json!(energy), json!(self.timing(None)));
        }
        self.append(identity, ("job-id", Sha256::digest(&self.id).into()), [claims, json!(self.attempt)])?;
        self.count(identity, status, energy.as_ref());
        Ok(())
    }

    fn id_of(&self, id: &str) -> String {
        self.host_node().map_or_else(|| id.into(), |node| absolute_id(node, id))
    }

    fn timing(&self, prefill_ns: Option<u64>) -> Timing {
        let microseconds = |ns: u64| ns.div_ceil(1000);
        let (queue_us, run_us) = (microseconds(self.queue_ns), microseconds(self.run_ns));
        Timing { queue_us, run_us, prefill_us: prefill_ns.map(microseconds) }
    }

    fn count(&self, identity: &Identity, status: &'static str, energy: Option<&Energy>) {
        self.fleet.tally.add_job(identity.op, status);
        if let Some(energy) = energy {
            self.fleet.tally.add_energy(identity.op, energy, 1);
            self.fleet.allowance.lock().unwrap().earn(energy.above_idle_uj);
        }
    }

    /// Logs the claims, with the software, devices and rules under which the job ran.
    fn append<const N: usize>(
        &self,
        Identity { op, caller, nonce }: &Identity,
        (subject_name, subject_sha256): (&str, [u8; 32]),
        claims: [Value; N],
    ) -> Result<String, JobError> {
        let failures = self.failures.iter().map(|(id, failure)| json!({"fabric": self.id_of(id), "error": failure}));
        let mut predicate = json!({
            "op": op,
            "caller": caller,
            "nonce": nonce,
            "started_at": time_text(self.started_us),
            "finished_at": time_text(now_us()),
            "software": SOFTWARE,
            "arithmetic_version": ARITHMETIC_VERSION,
            "routing_rule_version": RULE_VERSION,
            "policy": self.policy,
        });
        predicate["fabrics"] = self.used.iter().map(|member| member.describe_as(&self.id_of(&member.id))).collect();
        predicate["failures"] = failures.collect();
        for part in claims {
            let Value::Object(fields) = part else { continue };
            fields.into_iter().for_each(|(name, value)| predicate[name] = value);
        }
        let id = self.attempt.as_ref().map_or_else(|| self.id.clone(), |attempt| attempt.entry_id(&self.id));
        let subject_name = subject_name.into();
        Ok(self.fleet.log.append(Statement { id, kind: "receipt", subject_name, subject_sha256, predicate })?)
    }
}
