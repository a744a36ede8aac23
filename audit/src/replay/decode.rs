//! Replaying a generation.

use std::sync::Arc;
use std::time::Instant;

use joulemux_fabrics::{RunError, Sequences};
use joulemux_model::{Folders, Model, Progress, SamplingDefaults};
use serde_json::json;

use super::{Case, Difference, ReplayError, Replayed, other_input};
use crate::generation::{Divergence, Generation};
use crate::jobs::{DecodeTask, Task};
use crate::transcript::{TRANSCRIPT_VERSION, Transcript};

impl Case<'_> {
    pub(super) fn replay_decode(self, progress: &(dyn Fn(Progress<'_>) + Sync)) -> Result<Replayed, ReplayError> {
        let transcript = self.transcript()?;
        let seed = transcript.sampling.sampler().map_or(0, |sampler| sampler.seed);
        let task_of = |json: &Vec<u8>| match self.request(json, seed)?.task {
            Task::Decode(task) => Ok(*task),
            Task::Tensor(_) => Err(self.other_op()),
        };
        let tasks: Vec<DecodeTask> = self.evidence.requests.iter().map(task_of).collect::<Result<_, _>>()?;
        let model = self.load_model(tasks.first(), progress)?;
        let verdicts = tasks.iter().map(|task| check_task(task, &model, &transcript));
        verdicts.reduce(|first, next| next.or(first)).transpose().map_err(|detail| {
            let hint =
                "; an older joulemux ran the job, and may have read the request otherwise, so replay it without one";
            other_input(detail + if transcript.version < TRANSCRIPT_VERSION { hint } else { "" })
        })?;

        let mut generation =
            Generation::following(Arc::clone(&model), &transcript).map_err(|error| wrong_output(error.detail))?;
        let mut sequences = Sequences::load(&*self.fabric, model.plan()).map_err(RunError::from)?;
        let started = Instant::now();
        while generation.steps_left() > 0 {
            let rows = generation.next_rows(&sequences);
            generation.take(&rows, &sequences.step(&rows)?);
        }
        let duration = started.elapsed();
        generation.agrees().map_err(|divergence| match divergence {
            Divergence::Token(_) | Divergence::Digest => self.other_output(divergence),
            _ => wrong_output(divergence.to_string()),
        })?;
        let tokens = (transcript.prompt.len(), transcript.output.tokens.len());
        drop(sequences);
        Ok(self.agreed(transcript.output.digest, duration, Some(tokens)))
    }

    fn transcript(&self) -> Result<Transcript, ReplayError> {
        let Some(json) = self.evidence.transcript else {
            let fix = "give the job's whole response, or --transcript with what GET /v1/jobs/{id}/transcript returns";
            return Err(ReplayError::Impossible(format!("a receipt holds no tokens; {fix}")));
        };
        let transcript: Transcript =
            serde_json::from_slice(json).map_err(|error| wrong_output(format!("it is not a transcript: {error}")))?;
        if transcript.version > TRANSCRIPT_VERSION {
            let (version, software) = (transcript.version, &self.predicate["software"]);
            return Err(ReplayError::Impossible(format!(
                "the transcript has version {version}; replay with {software}"
            )));
        }
        Ok(transcript)
    }

    /// The receipt's own name for the model is another's word, so it may neither start a download nor
    /// name a path. A synthetic model does neither.
    fn load_model(
        &self,
        task: Option<&DecodeTask>,
        progress: &(dyn Fn(Progress<'_>) + Sync),
    ) -> Result<Arc<Model>, ReplayError> {
        let signed = &self.predicate["model"];
        let synthetic = signed["name"].as_str().filter(|name| name.starts_with("synthetic:"));
        let Some(name) = self.evidence.model.or(task.map(|task| &*task.model)).or(synthetic) else {
            let detail =
                format!("the receipt names the model {}; pass --model with that name or its folder", signed["name"]);
            return Err(ReplayError::Impossible(detail));
        };
        let digests = serde_json::from_value(signed["sha256"].clone()).unwrap_or_default();
        let model = Model::load_as_signed(name, &Folders::from_env(), &digests, progress)
            .map_err(|error| ReplayError::Impossible(format!("{error}; --model can name the model's folder")))?;
        if let Some(part) = model.digests().difference(&digests) {
            let (digest, commit) = (&json!(model.digests())[part], signed["sha256"]["commit"].as_str());
            let fix = commit.map(|commit| format!("; pass --model OWNER/NAME@{commit}")).unwrap_or_default();
            let detail = format!(
                "the {part} of {name} has the SHA-256 {digest}, but the receipt has {} for {}{fix}",
                signed["sha256"][part], signed["name"]
            );
            return Err(ReplayError::Differs(Difference::Model, detail));
        }
        Ok(Arc::new(model))
    }
}

/// Says how the transcript differs from the generation that the request asks for.
fn check_task(task: &DecodeTask, model: &Arc<Model>, signed: &Transcript) -> Result<(), String> {
    let mut task = task.clone();
    // A service shortens a generation without a set length to what its memory holds.
    if task.fit_context {
        task.max_tokens = task.max_tokens.min(signed.max_tokens.max(1));
    }
    // A request without a date means the day on which it ran.
    if let Some(date) = &signed.date {
        task.prompt.set_date_if_absent(date);
    }
    let mut fields = vec!["max_tokens", "stop", "stop_token_ids", "ignore_eos", "scoring"];
    match signed.version {
        // No model's defaults were used then, and a chat's answer was spelled as any other.
        1 => task.sampling = task.sampling.filled(&SamplingDefaults::default()),
        _ => fields.extend(["chat", "date"]),
    }
    let asked = Generation::new(&task, Arc::clone(model), &mut Vec::new()).and_then(|asked| asked.transcript());
    let asked = asked.map_err(|error| error.detail)?;
    if asked.prompt != signed.prompt {
        let index = asked.prompt.iter().zip(&signed.prompt).take_while(|(asked, signed)| asked == signed).count();
        return Err(format!("the request's prompt is not the job's, from token {index} on"));
    }
    let (asked, signed) = (json!(asked), json!(signed));
    let sampling = ["temperature_q16", "top_k", "top_p_q16", "seed"].map(|name| (name, "sampling"));
    let sampling = sampling.map(|(name, group)| (name, &asked[group][name], &signed[group][name]));
    let others = fields.into_iter().map(|name| (name, &asked[name], &signed[name]));
    match sampling.into_iter().chain(others).find(|(_, asked, signed)| asked != signed) {
        Some((name, asked, signed)) => Err(format!("{name} is {asked} by the request, but {signed} in the job")),
        None => Ok(()),
    }
}

/// A fault that no fabric has a part in.
fn wrong_output(detail: String) -> ReplayError {
    ReplayError::Differs(Difference::Output, detail)
}
