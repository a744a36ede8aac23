//! `joulemux run`: one routed job.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use joulemux_protocol::{
    JobBody, JobOutput, JobResponse, Objective, Op, OutputForm, PromptJson, Seed, Strings, TensorInfo, TensorJson, npy,
};
use joulemux_util::fs::parent_dir;
use serde::Deserialize;
use serde::de::value::{self, StringDeserializer};

use super::streamed;
use crate::cli::backend::Backend;
use crate::cli::io::{print, read, write};
use crate::cli::report;
use crate::cli::settings::Settings;

#[derive(clap::Subcommand)]
pub(in crate::cli) enum Args {
    /// Multiply two .npy matrices: int8 gives int32, and float32 gives float32
    Gemm {
        a: PathBuf,
        b: PathBuf,
        #[command(flatten)]
        common: CommonArgs,
    },
    /// Take the softmax of a .npy array along its last axis
    Softmax {
        x: PathBuf,
        #[command(flatten)]
        common: CommonArgs,
    },
    /// Generate text with a language model
    Decode {
        #[command(flatten)]
        decode: DecodeArgs,
        #[command(flatten)]
        common: CommonArgs,
    },
}

#[derive(clap::Args)]
pub(in crate::cli) struct CommonArgs {
    /// Write the result here: a .npy file, or a generation's transcript
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Write the signed receipt here
    #[arg(long, value_name = "FILE")]
    receipt: Option<PathBuf>,
    /// What to minimise
    #[arg(long, value_parser = objective_parser(), default_value = "energy")]
    objective: Objective,
    /// Rule out these fabrics or kinds
    #[arg(long, value_name = "F", value_delimiter = ',')]
    exclude: Vec<String>,
    /// Use only a fabric that is expected to finish in this time
    #[arg(long, value_name = "MS")]
    deadline_ms: Option<u32>,
    /// Rule out a fabric this many times slower than the fastest; 0 is no cap [default: 10]
    #[arg(long, value_name = "TIMES", value_parser = finite)]
    max_slowdown: Option<f64>,
    /// Also run on a second fabric, and compare before answering
    #[arg(long)]
    cross_check: bool,
    /// Repeat the job, alone, until a counter has measured its energy
    #[arg(long)]
    measure: bool,
    /// Your own text, bound into the receipt
    #[arg(long, value_name = "TEXT")]
    nonce: Option<String>,
}

#[derive(clap::Args)]
pub(in crate::cli) struct DecodeArgs {
    /// OWNER/NAME[:QUANT] on Hugging Face, a folder, a GGUF file, or synthetic:tiny, :135m, :1b, :8b
    #[arg(long, value_name = "NAME")]
    model: String,
    prompt: String,
    /// Continue the prompt as it is, without the model's chat template
    #[arg(long)]
    raw: bool,
    /// The most tokens to generate
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = clap::value_parser!(u32).range(1..))]
    max_tokens: u32,
    /// 0 is greedy
    #[arg(long, value_name = "T", default_value_t = 0.0, value_parser = finite)]
    temperature: f64,
    /// Sample from this many of the likeliest tokens; 0 keeps all
    #[arg(long, value_name = "K", default_value_t = 0)]
    top_k: u32,
    /// Sample from the likeliest tokens that make up this share
    #[arg(long, value_name = "P", default_value_t = 1.0, value_parser = finite)]
    top_p: f64,
    /// Makes sampling repeatable [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// End before this text; may be repeated
    #[arg(long, value_name = "TEXT")]
    stop: Vec<String>,
    /// Go on after the model's end token
    #[arg(long)]
    ignore_eos: bool,
    /// Run step i on entry i mod n of this list
    #[arg(long, value_name = "F,F,...", value_delimiter = ',')]
    fabric_schedule: Option<Vec<String>>,
}

fn objective_parser() -> impl TypedValueParser<Value = Objective> {
    PossibleValuesParser::new(["energy", "latency", "edp"])
        .try_map(|name| Objective::deserialize(StringDeserializer::<value::Error>::new(name)))
}

/// JSON would turn a NaN into null, and so into the default.
fn finite(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|number: &f64| number.is_finite()).ok_or("expected a finite number")
}

pub(super) fn run(mut settings: Settings, args: Args) -> Result<()> {
    let (task, common) = match args {
        Args::Gemm { a, b, common } => {
            (JobBody { a: Some(operand(&a)?), b: Some(operand(&b)?), ..tensor_body(Op::Gemm) }, common)
        }
        Args::Softmax { x, common } => (JobBody { x: Some(operand(&x)?), ..tensor_body(Op::Softmax) }, common),
        Args::Decode { decode, common } => {
            settings.engine.models = vec![decode.model.clone()];
            (decode_body(decode), common)
        }
    };
    let mut body = JobBody {
        fabric: settings.engine.fabric.clone(),
        exclude: Some(Strings::Many(common.exclude)),
        objective: Some(common.objective),
        deadline_ms: common.deadline_ms,
        max_slowdown: common.max_slowdown,
        cross_check: Some(common.cross_check),
        measure: Some(common.measure),
        nonce: common.nonce,
        ..task
    };
    ensure!(common.output.is_none() || common.output != common.receipt, "-o and --receipt name the same file");
    for path in common.output.iter().chain(&common.receipt) {
        check_writable(path)?;
    }

    let backend = Backend::reach(&settings.engine)?;
    body.model = body.model.map(|name| backend.model_id(&name)).transpose()?;
    let response = if body.op == Op::Decode && !settings.json {
        streamed::run(&backend, body, &settings.limits)?
    } else {
        backend.run(body, &settings.limits)?
    };
    if let Some(path) = &common.receipt {
        write(path, response.receipt.as_ref().context("the response has no receipt")?.to_string())?;
    }
    if let Some(path) = &common.output {
        write(path, output_file(&response).context("the response does not hold its output")?)?;
    }
    if settings.json { print(serde_json::to_string(&response)?) } else { summarise(&response) }
}

fn tensor_body(op: Op) -> JobBody {
    JobBody { op, output: Some(OutputForm::Base64), ..JobBody::default() }
}

fn decode_body(args: DecodeArgs) -> JobBody {
    JobBody {
        op: Op::Decode,
        model: Some(args.model),
        prompt: Some(PromptJson::Text(args.prompt)),
        chat: Some(!args.raw),
        max_tokens: Some(args.max_tokens),
        temperature: Some(args.temperature),
        top_k: Some(args.top_k),
        top_p: Some(args.top_p),
        seed: args.seed.map(Seed::Number),
        stop: Some(Strings::Many(args.stop)),
        ignore_eos: Some(args.ignore_eos),
        fabric_schedule: args.fabric_schedule,
        ..JobBody::default()
    }
}

fn operand(path: &Path) -> Result<TensorJson> {
    TensorJson::from_npy(&read(path)?).with_context(|| path.display().to_string())
}

/// Finds a mistyped path before the job's energy is spent.
fn check_writable(path: &Path) -> Result<()> {
    let folder = parent_dir(path);
    ensure!(folder.is_dir(), "cannot write {}: there is no folder {}", path.display(), folder.display());
    ensure!(!path.is_dir(), "cannot write {}: it is a folder", path.display());
    Ok(())
}

/// The subject of the response's receipt: a canonical `.npy` file, or a transcript.
fn output_file(response: &JobResponse) -> Option<Vec<u8>> {
    match &response.output {
        JobOutput::Tensor(output) => Some(npy::write(output.tensor()?)),
        JobOutput::Decode(_) => Some(response.transcript.as_ref()?.as_str().into()),
    }
}

fn summarise(response: &JobResponse) -> Result<()> {
    let JobResponse { id, fabric, route, energy, timing, .. } = response;
    for warning in &response.warnings {
        eprintln!("warning: {}", report::printable(warning));
    }
    let job_rows = report::job_rows(id, fabric, route, energy, *timing);
    match &response.output {
        JobOutput::Tensor(output) => {
            let TensorInfo { dtype, shape, digest } = &output.info;
            let sizes: Vec<String> = shape.iter().map(usize::to_string).collect();
            let rows = [("output", format!("{dtype} [{}]", sizes.join(","))), ("digest", digest.to_string())];
            print(report::table(&[report::labelled(rows), job_rows].concat()))
        }
        // Stdout has the text alone.
        JobOutput::Decode(output) => {
            let tokens = describe_tokens(output.tokens.len(), response);
            let rows = [("tokens", tokens), ("digest", report::printable(&output.digest))];
            eprintln!("\n{}", report::table(&[report::labelled(rows), job_rows].concat()));
            Ok(())
        }
    }
}

fn describe_tokens(count: usize, JobResponse { timing, seed, .. }: &JobResponse) -> String {
    let seed = report::printable(seed.as_deref().unwrap_or_default());
    if count < 2 {
        return format!("{count}; seed {seed}");
    }
    let decode_us = timing.run_us.saturating_sub(timing.prefill_us.unwrap_or(0));
    let rate = (count - 1) as f64 * 1e6 / decode_us as f64;
    format!("{count}, {rate:.1} a second after the first; seed {seed}")
}
