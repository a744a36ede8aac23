//! `joulemux replay`: verifies a receipt, and computes its job again here.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use joulemux_audit::{Difference, ReplayError, ReplayFiles, ReplayReport, ReplayedTokens, SentRequest};
use joulemux_protocol::{JobOutcome, Op};
use joulemux_receipts::Trust;
use joulemux_util::text::strip_bom;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::cli::io::{print, print_json, read};
use crate::cli::progress;
use crate::cli::report::{labelled, printable, seconds, table};
use crate::cli::settings::Settings;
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
    /// The model's name, folder or GGUF file here [default: the request's]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
}

/// The fields that tell the kinds of file apart.
#[derive(Default, Deserialize)]
struct FileKindFields {
    op: Option<IgnoredAny>,
    salt: Option<IgnoredAny>,
    choices: Option<IgnoredAny>,
    model: Option<IgnoredAny>,
}

impl FileKindFields {
    /// What cannot be read has none, and is left to the parser that will say why.
    fn of(file: &[u8]) -> Self {
        serde_json::from_slice(strip_bom(file)).unwrap_or_default()
    }
}

/// What `--json` prints.
#[derive(Serialize)]
#[serde(untagged)]
enum ReplayJson<'a> {
    Agreed {
        replayed: bool,
        id: &'a str,
        op: Op,
        request_checked: bool,
        fabric: &'a str,
        digest: &'a str,
        run_us: u64,
        prompt_tokens: Option<usize>,
        tokens: Option<usize>,
        tokens_per_second: Option<f64>,
    },
    Failed {
        replayed: bool,
        differs: Option<Difference>,
        error: String,
    },
}

impl<'a> ReplayJson<'a> {
    fn new(outcome: &'a Result<ReplayReport, ReplayError>, files: ReplayFiles<'_>) -> Self {
        match outcome {
            Ok(report) => Self::Agreed {
                replayed: true,
                id: &report.receipt.id,
                op: report.receipt.op,
                request_checked: files.request.is_some(),
                fabric: &report.fabric,
                digest: &report.digest,
                run_us: run_us(report),
                prompt_tokens: report.tokens.map(|tokens| tokens.prompt),
                tokens: report.tokens.map(|tokens| tokens.generated),
                tokens_per_second: report.tokens.map(|tokens| tokens_per_second(tokens, report)),
            },
            Err(error) => {
                let differs = match error {
                    ReplayError::Differs(difference, _) => Some(*difference),
                    ReplayError::Receipt(_) | ReplayError::Impossible(_) => None,
                };
                Self::Failed { replayed: false, differs, error: error.to_string() }
            }
        }
    }
}

pub(super) fn replay(settings: &Settings, args: &Args) -> Result<()> {
    let trust = Trust::load(&args.trust)?;
    let response = read(&args.response)?;
    if FileKindFields::of(&response).choices.is_some() {
        bail!("a completion holds no receipt; replay what GET /v1/jobs/ID returns, where ID is its usage.receipt_id");
    }
    let mut transcript = args.transcript.as_deref().map(read).transpose()?;
    let mut request = None;
    if let Some(path) = &args.request {
        let file = read(path)?;
        match FileKindFields::of(&file) {
            FileKindFields { op: None, salt: Some(_), .. } if transcript.is_none() => transcript = Some(file),
            FileKindFields { op: None, model: Some(_), .. } => {
                let jobs = jobs_of(&file).with_context(|| path.display().to_string())?;
                request = Some(SentRequest::Completion(jobs));
            }
            _ => request = Some(SentRequest::Job(file)),
        }
    }
    let inputs = args.input.iter().map(|path| read(path)).collect::<Result<Vec<_>>>()?;
    let files = ReplayFiles {
        response: &response,
        request: request.as_ref(),
        transcript: transcript.as_deref(),
        inputs: &inputs,
        model: args.model.as_deref(),
    };

    let outcome = joulemux_audit::replay(files, &trust, || settings.engine.open_one_fabric(), &progress::reporter());
    if settings.json {
        print_json(&ReplayJson::new(&outcome, files))?;
    }
    let report = outcome?;
    if !settings.json {
        print(describe(&report, files))?;
    }
    Ok(())
}

fn describe(report: &ReplayReport, files: ReplayFiles<'_>) -> String {
    let receipt = &report.receipt;
    let ended = if receipt.status == JobOutcome::Cancelled { "was cancelled" } else { "ran" };
    let fabric = receipt.fabric.as_deref().unwrap_or("no fabric");
    let mut rows = vec![
        ("job", printable(&format!("{}, a {} that {ended} on {fabric}", receipt.id, receipt.op))),
        ("replayed", format!("on {} in {}", report.fabric, seconds(run_us(report)))),
        ("digest", report.digest.clone()),
    ];
    if let Some(tokens) = report.tokens {
        let rate = tokens_per_second(tokens, report);
        rows.push(("tokens", format!("{} after a prompt of {}, {rate:.1} a second", tokens.generated, tokens.prompt)));
        let source = match files.request {
            Some(_) => "the request's",
            None => "the transcript's; no request was given to compare",
        };
        rows.push(("prompt", source.into()));
    }
    format!("The receipt is valid, and the job gives the same output here.\n\n{}\n\n{LIMITS}", table(&labelled(rows)))
}

fn run_us(report: &ReplayReport) -> u64 {
    report.duration.as_micros() as u64
}

fn tokens_per_second(tokens: ReplayedTokens, report: &ReplayReport) -> f64 {
    tokens.generated as f64 / report.duration.as_secs_f64()
}
