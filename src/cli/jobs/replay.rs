//! `joulemux replay`: verifies a receipt, and computes its job again here.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use joulemux_engine::{Evidence, ReplayError, Replayed};
use joulemux_receipts::Trust;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use crate::cli::settings::Settings;
use crate::cli::{print, progress, read, report};
use crate::http::openai::jobs_of;

const LIMITS: &str =
    "A replay shows that the output follows from the input. It says nothing of the joules or the device.";

#[derive(clap::Args)]
pub(in crate::cli) struct Args {
    /// A job's response, or its receipt. For a completion, what GET /v1/jobs/{id} returns
    response: PathBuf,
    /// The job or completion as it was sent, or a generation's transcript
    request: Option<PathBuf>,
    /// A folder written by `joulemux keys export`
    #[arg(long, value_name = "DIR")]
    trust: PathBuf,
    /// A .npy file that was sent by ref; without a request, the operands in order
    #[arg(long, value_name = "FILE")]
    input: Vec<PathBuf>,
    /// A generation's transcript, if the first file is only a receipt
    #[arg(long, value_name = "FILE")]
    transcript: Option<PathBuf>,
    /// The model's name or folder here [default: the request's]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
}

/// The fields that tell the kinds of file apart.
#[derive(Default, Deserialize)]
struct Marks {
    op: Option<IgnoredAny>,
    salt: Option<IgnoredAny>,
    choices: Option<IgnoredAny>,
    model: Option<IgnoredAny>,
}

impl Marks {
    /// What cannot be read has no marks, and is left to the parser that will say why.
    fn of(file: &[u8]) -> Self {
        serde_json::from_slice(file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(file)).unwrap_or_default()
    }
}

pub(super) fn replay(settings: &Settings, args: &Args) -> Result<()> {
    let (trust, response) = (Trust::load(&args.trust)?, read(&args.response)?);
    if Marks::of(&response).choices.is_some() {
        bail!("a completion holds no receipt; replay what GET /v1/jobs/ID returns, where ID is its usage.receipt_id");
    }
    let (mut transcript, mut requests) = (args.transcript.as_deref().map(read).transpose()?, Vec::new());
    if let Some(path) = &args.request {
        let file = read(path)?;
        match Marks::of(&file) {
            Marks { op: None, salt: Some(_), .. } if transcript.is_none() => transcript = Some(file),
            Marks { op: None, model: Some(_), .. } => {
                let jobs = jobs_of(&file).with_context(|| path.display().to_string())?;
                requests.extend(jobs.iter().map(|job| job.to_string().into_bytes()));
            }
            _ => requests.push(file),
        }
    }
    let inputs = args.input.iter().map(|path| read(path)).collect::<Result<Vec<_>>>()?;
    let evidence = Evidence {
        response: &response,
        requests: &requests,
        transcript: transcript.as_deref(),
        inputs: &inputs,
        model: args.model.as_deref(),
    };
    let outcome = joulemux_engine::replay(evidence, &trust, &settings.engine, &progress::reporter());
    if let (Err(error), true) = (&outcome, settings.json) {
        let differs = if let ReplayError::Differs(what, _) = error { Some(what) } else { None };
        print(json!({"replayed": false, "differs": differs, "error": error.to_string()}))?;
    }
    show(&outcome?, args.request.is_some() && !requests.is_empty(), settings.json)
}

fn show(replayed: &Replayed, request_checked: bool, as_json: bool) -> Result<()> {
    let Replayed { predicate, fabric, digest, duration, tokens } = replayed;
    let run_us = json!(duration.as_micros() as u64);
    let rate = tokens.map(|(_, generated)| generated as f64 / duration.as_secs_f64());
    if as_json {
        return print(json!({
            "replayed": true,
            "id": predicate["id"],
            "op": predicate["op"],
            "request_checked": request_checked,
            "fabric": fabric,
            "digest": digest,
            "run_us": run_us,
            "prompt_tokens": tokens.map(|(prompt, _)| prompt),
            "tokens": tokens.map(|(_, generated)| generated),
            "tokens_per_second": rate,
        }));
    }
    let claim = |field: &str| report::text(&predicate[field]);
    let mut rows = vec![
        ("job", format!("{}, a {} that {} on {}", claim("id"), claim("op"), past(&claim("status")), claim("fabric"))),
        ("replayed", format!("on {fabric} in {}", report::quantity(&run_us, "s"))),
        ("digest", digest.clone()),
    ];
    if let (Some((prompt, generated)), Some(rate)) = (tokens, rate) {
        rows.push(("tokens", format!("{generated} after a prompt of {prompt}, {rate:.1} a second")));
        let source =
            if request_checked { "the request's" } else { "the transcript's; no request was given to compare" };
        rows.push(("prompt", source.into()));
    }
    let rows: Vec<_> = rows.into_iter().map(|(label, value)| vec![label.into(), value]).collect();
    print(format!(
        "The receipt is valid, and the job gives the same output here.\n\n{}\n\n{LIMITS}",
        report::table(&rows)
    ))
}

fn past(status: &str) -> &'static str {
    if status == "cancelled" { "was cancelled" } else { "ran" }
}
