//! Replaying a generation.

use std::sync::Arc;
use std::time::Instant;

use joulemux_fabrics::{RunError, Sequences};
use joulemux_generation::{Divergence, Generation, GenerationSpec, set_date_if_absent, with_defaults};
use joulemux_model::{Folders, Model, Progress, SamplingDefaults, SignedDigests};
use joulemux_protocol::{DecodeTask, ModelIdentity, Sampling, TRANSCRIPT_VERSION, Task, Transcript};
use serde::Serialize;

use super::{Difference, JobToReplay, ReplayError, ReplayReport, ReplayedTokens, as_json};

pub(super) fn replay(
    job: JobToReplay<'_>,
    progress: &(dyn Fn(Progress<'_>) + Sync),
) -> Result<ReplayReport, ReplayError> {
    let transcript = read_transcript(job.files.transcript, &job.receipt.software)?;
    let seed = transcript.sampling.sampler().map_or(0, |sampler| sampler.seed);
    let mut tasks = Vec::new();
    for task in job.requested_tasks(seed)? {
        let Task::Decode(task) = task else { return Err(job.op_differs()) };
        tasks.push(*task);
    }
    let model_name = job.files.model.or(tasks.first().map(|task| task.model.as_str()));
    let model = load_model(model_name, job.receipt.model.as_ref(), progress)?;
    let model =
        Arc::new(model.with_arithmetic(job.arithmetic).map_err(|error| Difference::Model.because(error.to_string()))?);
    check_any_task(tasks, &model, &transcript)?;

    let mut generation = Generation::recomputing(Arc::clone(&model), &transcript)
        .map_err(|error| Difference::Output.because(error.detail))?;
    let mut sequences = Sequences::load(&*job.fabric, model.plan()).map_err(RunError::from)?;
    let started = Instant::now();
    while generation.steps_left() > 0 {
        let rows = sequences.rows_to_run(generation.slot(), |held| generation.next_rows(held));
        let logits = sequences.step(&rows)?;
        generation.accept_logits(&rows, &logits);
    }
    let duration = started.elapsed();
    drop(sequences);

    generation.compare().map_err(|divergence| match divergence {
        Divergence::Token(_) | Divergence::Digest => job.computed_output_differs(divergence),
        // No fabric has a part in these.
        Divergence::Logprobs | Divergence::Ending | Divergence::Text => {
            Difference::Output.because(divergence.to_string())
        }
    })?;
    let tokens = ReplayedTokens { prompt: transcript.prompt.len(), generated: transcript.output.tokens.len() };
    Ok(job.into_report(transcript.output.digest, duration, Some(tokens)))
}

fn read_transcript(json: Option<&[u8]>, software: &str) -> Result<Transcript, ReplayError> {
    let Some(json) = json else {
        let fix = "give the job's whole response, or --transcript with what GET /v1/jobs/{id}/transcript returns";
        return Err(ReplayError::Impossible(format!("a receipt holds no tokens; {fix}")));
    };
    let transcript: Transcript = serde_json::from_slice(json)
        .map_err(|error| Difference::Output.because(format!("it is not a transcript: {error}")))?;
    if transcript.version > TRANSCRIPT_VERSION {
        let detail = format!("the transcript has version {}; replay with {}", transcript.version, as_json(&software));
        return Err(ReplayError::Impossible(detail));
    }
    Ok(transcript)
}

/// The receipt's own name for the model is another's word, so it may neither start a download nor
/// name a path. A synthetic model does neither.
fn load_model(
    given_name: Option<&str>,
    signed: Option<&ModelIdentity>,
    progress: &(dyn Fn(Progress<'_>) + Sync),
) -> Result<Model, ReplayError> {
    let signed_name = signed.map(|signed| signed.name.as_str());
    let signed_digests: SignedDigests = signed.map(|signed| signed.sha256.clone()).unwrap_or_default();
    let Some(name) = given_name.or(signed_name.filter(|name| name.starts_with("synthetic:"))) else {
        let fix = "pass --model with that name, or the path of its folder or file";
        return Err(ReplayError::Impossible(format!("the receipt names the model {}; {fix}", as_json(&signed_name))));
    };
    let model = Model::load_as_signed(name, &Folders::from_env(), &signed_digests, progress).map_err(|error| {
        // A request may call the model by an alias that only its service knows.
        let fix = format!(
            "the receipt names the model {}, and --model can name it, its folder or its file",
            as_json(&signed_name)
        );
        ReplayError::Impossible(format!("{error}; {fix}"))
    })?;
    let Some(part) = model.digests().difference(&signed_digests) else { return Ok(model) };
    let fix = match signed_digests.get("commit") {
        Some(Some(commit)) => format!("; pass --model OWNER/NAME@{commit}"),
        _ => String::new(),
    };
    Err(Difference::Model.because(format!(
        "the {part} of {name} has the SHA-256 {}, but the receipt has {} for {}{fix}",
        as_json(&model.digests().to_signed().get(part)),
        as_json(&signed_digests.get(part)),
        as_json(&signed_name)
    )))
}

/// Passes if there is no task, or one asks for this generation. Otherwise it says how the first differs.
fn check_any_task(tasks: Vec<DecodeTask>, model: &Model, signed: &Transcript) -> Result<(), ReplayError> {
    let mut differences = Vec::new();
    for task in tasks {
        match check_task(task, model, signed) {
            Ok(()) => return Ok(()),
            Err(difference) => differences.push(difference),
        }
    }
    let Some(first) = differences.first() else { return Ok(()) };
    let hint = if signed.version < TRANSCRIPT_VERSION {
        "; an older joulemux ran the job, and may have read the request otherwise, so replay it without one"
    } else {
        ""
    };
    Err(Difference::Input.because(format!("{first}{hint}")))
}

/// Says how the transcript differs from the generation that the task asks for.
fn check_task(mut task: DecodeTask, model: &Model, signed: &Transcript) -> Result<(), String> {
    // A service shortens a generation without a set length to what its memory holds.
    if task.fit_context {
        task.max_tokens = task.max_tokens.min(signed.max_tokens.max(1));
    }
    // A request without a date means the day on which it ran.
    if let Some(date) = &signed.date {
        set_date_if_absent(&mut task.prompt, date);
    }
    // Version 1 used no model's defaults, and spelled a chat's answer as any other.
    let is_first_version = signed.version == 1;
    if is_first_version {
        task.sampling = with_defaults(task.sampling, &SamplingDefaults::default());
    }

    let asked = GenerationSpec::new(&task, model, &mut Vec::new()).map_err(|error| error.detail)?;
    if asked.prompt != signed.prompt {
        let index = asked.prompt.iter().zip(&signed.prompt).take_while(|(asked, signed)| asked == signed).count();
        return Err(format!("the request's prompt is not the job's, from token {index} on"));
    }
    let sampling = Sampling::from(asked.sampler);
    check_setting("temperature_q16", &sampling.temperature_q16, &signed.sampling.temperature_q16)?;
    check_setting("top_k", &sampling.top_k, &signed.sampling.top_k)?;
    check_setting("top_p_q16", &sampling.top_p_q16, &signed.sampling.top_p_q16)?;
    check_setting("seed", &sampling.seed, &signed.sampling.seed)?;
    check_setting("max_tokens", &asked.max_tokens, &signed.max_tokens)?;
    check_setting("stop", &asked.stops.strings, &signed.stop)?;
    check_setting("stop_token_ids", &asked.stops.token_ids, &signed.stop_token_ids)?;
    check_setting("ignore_eos", &asked.stops.ignore_eos, &signed.ignore_eos)?;
    check_setting("scoring", &asked.scoring, &signed.scoring)?;
    if !is_first_version {
        check_setting("chat", &asked.is_chat, &signed.chat)?;
        check_setting("date", &asked.date, &signed.date)?;
    }
    Ok(())
}

fn check_setting<T: PartialEq + Serialize>(name: &str, asked: &T, signed: &T) -> Result<(), String> {
    if asked == signed {
        return Ok(());
    }
    Err(format!("{name} is {} by the request, but {} in the job", as_json(asked), as_json(signed)))
}
