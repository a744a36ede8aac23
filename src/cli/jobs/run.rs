//! `joulemux run`: one routed job.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use joulemux_engine::{npy_to_operand, output_to_npy};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::streamed;
use crate::cli::backend::Backend;
use crate::cli::settings::Settings;
use crate::cli::{print, read, report};

#[derive(clap::Subcommand)]
pub(in crate::cli) enum Job {
    /// Multiply two .npy matrices: int8 gives int32, and float32 gives float32
    Gemm {
        a: PathBuf,
        b: PathBuf,
        #[command(flatten)]
        common: Common,
    },
    /// Take the softmax of a .npy array along its last axis
    Softmax {
        x: PathBuf,
        #[command(flatten)]
        common: Common,
    },
    /// Generate text with a language model
    Decode {
        #[command(flatten)]
        decode: Generation,
        #[command(flatten)]
        common: Common,
    },
}

/// Serializes as the job's options.
#[derive(clap::Args, Serialize)]
pub(in crate::cli) struct Common {
    /// Write the result here: a .npy file, or a generation's transcript
    #[arg(short, long, value_name = "FILE")]
    #[serde(skip)]
    output: Option<PathBuf>,
    /// Write the signed receipt here
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    receipt: Option<PathBuf>,
    /// What to minimise
    #[arg(long, value_parser = ["energy", "latency", "edp"], default_value = "energy")]
    objective: String,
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

/// Serializes as the job's own fields.
#[derive(clap::Args, Serialize)]
pub(in crate::cli) struct Generation {
    /// A Hugging Face id, a folder, or synthetic:tiny, synthetic:135m, synthetic:1b, synthetic:8b
    #[arg(long, value_name = "NAME")]
    model: String,
    prompt: String,
    /// Continue the prompt as it is, without the model's chat template
    #[arg(long = "raw", action = clap::ArgAction::SetFalse)]
    chat: bool,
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

/// JSON would turn a NaN into null, and so into the default.
fn finite(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|number: &f64| number.is_finite()).ok_or("expected a finite number")
}

/// The parts of a response that are written to files as they are.
#[derive(Deserialize)]
struct Files<'a> {
    #[serde(borrow)]
    output: &'a RawValue,
    receipt: &'a RawValue,
    transcript: Option<String>,
}

pub(super) fn run(mut settings: Settings, job: Job) -> Result<()> {
    let (mut body, op, common) = match job {
        Job::Gemm { a, b, common } => {
            (json!({"a": operand(&a)?, "b": operand(&b)?, "output": "base64"}), "gemm", common)
        }
        Job::Softmax { x, common } => (json!({"x": operand(&x)?, "output": "base64"}), "softmax", common),
        Job::Decode { decode, common } => {
            settings.engine.models = vec![decode.model.clone()];
            (json!(decode), "decode", common)
        }
    };
    json!(common).as_object().into_iter().flatten().for_each(|(option, value)| body[option] = value.clone());
    (body["op"], body["fabric"]) = (json!(op), json!(settings.engine.fabric));
    ensure!(common.output.is_none() || common.output != common.receipt, "-o and --receipt name the same file");
    common.output.iter().chain(&common.receipt).try_for_each(|path| check_writable(path))?;

    let backend = Backend::reach(&settings.engine)?;
    let text = if op == "decode" && !settings.json { streamed::run(&backend, &body) } else { backend.run(&body) }?;
    let files: Files<'_> = serde_json::from_str(&text)?;
    if let Some(path) = &common.receipt {
        write(path, files.receipt.get().as_bytes())?;
    }
    if let Some(path) = &common.output {
        write(
            path,
            &files.transcript.map_or_else(|| output_to_npy(files.output.get()), |transcript| Ok(transcript.into()))?,
        )?;
    }
    if settings.json { print(&text) } else { summarise(&serde_json::from_str(&text)?) }
}

fn operand(path: &Path) -> Result<Value> {
    npy_to_operand(&read(path)?).with_context(|| path.display().to_string())
}

/// Finds a mistyped path before the job's energy is spent.
fn check_writable(path: &Path) -> Result<()> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    ensure!(folder.is_dir(), "cannot write {}: there is no folder {}", path.display(), folder.display());
    ensure!(!path.is_dir(), "cannot write {}: it is a folder", path.display());
    Ok(())
}

fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    fs::write(path, bytes).with_context(|| format!("cannot write {}", path.display()))
}

fn summarise(response: &Value) -> Result<()> {
    for warning in response["warnings"].as_array().into_iter().flatten() {
        eprintln!("warning: {}", report::text(warning));
    }
    let (output, mut rows) = (&response["output"], report::job_rows(response));
    rows.insert(0, vec!["digest".into(), report::text(&output["digest"])]);
    let Some(tokens) = output["tokens"].as_array().map(Vec::len) else {
        rows.insert(0, vec!["output".into(), format!("{} {}", report::text(&output["dtype"]), output["shape"])]);
        return print(report::table(&rows));
    };
    let microseconds = |field: &str| response["timing"][field].as_f64().unwrap_or(0.0);
    let rate = (tokens as f64 - 1.0) * 1e6 / (microseconds("run_us") - microseconds("prefill_us"));
    let rate = if tokens > 1 { format!(", {rate:.1} a second after the first") } else { String::new() };
    rows.insert(0, vec!["tokens".into(), format!("{tokens}{rate}; seed {}", report::text(&response["seed"]))]);
    eprintln!("\n{}", report::table(&rows));
    Ok(())
}
