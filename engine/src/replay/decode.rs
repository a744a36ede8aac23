//! Replaying a generation.

use std::sync::Arc;
use std::time::Instant;

use joulemux_fabrics::{RunError, Sequences};
use joulemux_model::{Folders, Model, Progress};
use serde_json::json;

use super::{Case, Difference, ReplayError, Replayed, other_input};
use crate::generation::{Divergence, Generation};
use crate::jobs::{DecodeTask, Task};
use crate::transcript::Transcript;

impl Case<'_> {
    pub(super) fn replay_decode(self, progress: &(dyn Fn(Progress<'_>) + Sync)) -> Result<Replayed, ReplayError> {
        let transcript = self.transcript()?;
        let seed = transcript.sampling.sampler().map_or(0, |sampler| sampler.seed);
        let task_of = |json: &Vec<u8>| match self.request(json, seed)?.task {
            Task::Decode(task) => Ok(task),
            Task::Tensor(_) => Err(self.other_op()),
        };
        let tasks: Vec<DecodeTask> = self.evidence.requests.iter().map(task_of).collect::<Result<_, _>>()?;
        let model = self.load_model(tasks.first(), progress)?;
        let verdicts = tasks.iter().map(|task| check_task(task, &model, &transcript));
        verdicts.reduce(|first, next| next.or(first)).transpose()?;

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
        serde_json::from_slice(json).map_err(|error| wrong_output(format!("it is not a transcript: {error}")))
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
        let model = Model::load(name, &Folders::from_env(), progress)
            .map_err(|error| ReplayError::Impossible(format!("{error}; --model can name the model's folder")))?;
        let digests = json!(model.digests());
        let differs = |(part, digest): &(&String, &_)| signed["sha256"][part] != **digest;
        if let Some((part, digest)) = digests.as_object().into_iter().flatten().find(differs) {
            let detail = format!(
                "the {part} of {name} has the SHA-256 {digest}, but the receipt has {} for {}",
                signed["sha256"][part], signed["name"]
            );
            return Err(ReplayError::Differs(Difference::Model, detail));
        }
        Ok(Arc::new(model))
    }
}

/// Whether the transcript is of the generation that the request asks for.
fn check_task(task: &DecodeTask, model: &Arc<Model>, signed: &Transcript) -> Result<(), ReplayError> {
    // A service shortens a generation without a set length to what its memory holds.
    let max_tokens = if task.fit_context { task.max_tokens.min(signed.max_tokens.max(1)) } else { task.max_tokens };
    let generation = Generation::new(&DecodeTask { max_tokens, ..task.clone() }, Arc::clone(model), &mut Vec::new());
    let asked = generation.map_err(|error| other_input(error.detail))?.transcript()?;
    if asked.prompt != signed.prompt {
        let index = asked.prompt.iter().zip(&signed.prompt).take_while(|(asked, signed)| asked == signed).count();
        return Err(other_input(format!("the request's prompt is not the job's, from token {index} on")));
    }
    let (asked, signed) = (json!(asked), json!(signed));
    let sampling = ["temperature_q16", "top_k", "top_p_q16", "seed"].map(|name| (name, "sampling"));
    let sampling = sampling.map(|(name, group)| (name, &asked[group][name], &signed[group][name]));
    let others = ["max_tokens", "stop", "ignore_eos", "scoring"].map(|name| (name, &asked[name], &signed[name]));
    match sampling.into_iter().chain(others).find(|(_, asked, signed)| asked != signed) {
        Some((name, asked, signed)) => {
            Err(other_input(format!("{name} is {asked} by the request, but {signed} in the job")))
        }
        None => Ok(()),
    }
}

/// A fault that no fabric has a part in.
fn wrong_output(detail: String) -> ReplayError {
    ReplayError::Differs(Difference::Output, detail)
}
