//! `joulemux bench`: time and energy per fabric, operation and size.

mod findings;
mod html;
mod suite;
mod text;

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use joulemux_protocol::{BenchMode, BenchRequest, Benchmark, ErrorCode, FabricKind, FabricStatus};

use crate::cli::backend::Backend;
use crate::cli::error::{ApiError, UsageError};
use crate::cli::io::{print, write};
use crate::cli::settings::Settings;
use findings::{Findings, Skipped};
use suite::BenchCase;

/// The suite leaves out a size whose single run would take longer on a fabric.
const MAX_RUN_MS: u32 = 1000;

#[derive(clap::Args)]
#[command(subcommand_precedence_over_arg = true)]
pub(crate) struct Args {
    /// One case; without it, a suite of about a minute for each fabric
    #[command(subcommand)]
    case: Option<BenchCommand>,
    /// The least that a trial lasts; a counter may need longer
    #[arg(long, global = true, value_name = "MS", default_value_t = 1000, value_parser = clap::value_parser!(u32).range(..=60_000))]
    duration_ms: u32,
    /// Write the results as CSV, to FILE or to stdout
    #[arg(long, global = true, value_name = "FILE", num_args = 0..=1, default_missing_value = "-")]
    csv: Option<PathBuf>,
    /// Write one self-contained page with plots, to FILE or to stdout
    #[arg(long, global = true, value_name = "FILE", num_args = 0..=1, default_missing_value = "-")]
    html: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
enum BenchCommand {
    /// [M, K] × [K, N], with the right operand resident
    Gemm {
        m: usize,
        k: usize,
        n: usize,
        /// The operands' element type
        #[arg(long, value_parser = ["int8", "float32"], default_value = "int8")]
        dtype: String,
        /// Pack the right operand again in every run, as a job without a stored weight does
        #[arg(long)]
        repack: bool,
    },
    /// Softmax of each row
    Softmax { rows: usize, cols: usize },
    /// A model's decode step, and its prefill of 128 tokens
    Decode {
        /// OWNER/NAME[:QUANT] on Hugging Face, a folder, a GGUF file, or synthetic:tiny, :135m, :1b, :8b
        #[arg(long, value_name = "NAME")]
        model: String,
    },
}

impl BenchCommand {
    fn cases(&self) -> Vec<BenchCase> {
        match *self {
            Self::Gemm { m, k, n, ref dtype, repack } => {
                let benchmark =
                    if dtype == "int8" { Benchmark::GemmI8([m, k, n]) } else { Benchmark::GemmF32([m, k, n]) };
                vec![BenchCase::new(benchmark, if repack { BenchMode::Repack } else { BenchMode::Kernel })]
            }
            Self::Softmax { rows, cols } => vec![BenchCase::new(Benchmark::Softmax([rows, cols]), BenchMode::Kernel)],
            Self::Decode { ref model } => suite::model_cases(model).into(),
        }
    }
}

pub(super) fn bench(mut settings: Settings, args: Args) -> Result<()> {
    let files = [&args.csv, &args.html].into_iter().flatten();
    let to_stdout = files.clone().filter(|path| is_stdout(path)).count() + usize::from(settings.json);
    if to_stdout > 1 {
        return Err(UsageError("only one of --json, --csv and --html can go to stdout; name a file".into()).into());
    }
    // A mistyped path is found before the minutes are spent.
    for path in files.filter(|path| !is_stdout(path)) {
        let opened = File::options().append(true).create(true).open(path);
        opened.with_context(|| format!("cannot write {}", path.display()))?;
    }
    if let Some(BenchCommand::Decode { model }) = &args.case {
        settings.engine.models = vec![model.clone()];
    }
    let cases = args.case.as_ref().map_or_else(suite::whole, BenchCommand::cases);
    let findings = measure(&settings, &args, &cases)?;

    if let Some(path) = &args.csv {
        write_report(path, &text::csv(&findings)?)?;
    }
    if let Some(path) = &args.html {
        write_report(path, &html::page(&findings)?)?;
    }
    if settings.json {
        print(serde_json::to_string(&findings)?)?;
    } else if to_stdout == 0 {
        print(text::table(&findings))?;
    }
    ensure!(findings.digests_agree, "the fabrics' outputs differ; run `joulemux conform`");
    if let Some(Skipped { fabric, operation, size, reason, .. }) = findings.skipped.iter().find(|case| case.failed) {
        bail!("{fabric} failed at {operation} {size}: {reason}");
    }
    ensure!(!findings.results.is_empty(), "no fabric could run it");
    Ok(())
}

fn is_stdout(path: &Path) -> bool {
    path == Path::new("-")
}

fn write_report(path: &Path, text: &str) -> Result<()> {
    if is_stdout(path) { print(text.trim_end()) } else { write(path, text) }
}

fn measure(settings: &Settings, args: &Args, cases: &[BenchCase]) -> Result<Findings> {
    let backend = Backend::reach(&settings.engine)?;
    backend.load_models()?;
    let mut fabrics = backend.fabrics()?;
    fabrics.retain(|fabric| match &settings.engine.fabric {
        Some(name) => *name == fabric.id || *name == fabric.kind.to_string(),
        None => fabric.kind != FabricKind::Reference,
    });
    let admitted: Vec<&str> =
        fabrics.iter().filter(|fabric| fabric.status == FabricStatus::Admitted).map(|fabric| &*fabric.id).collect();
    ensure!(!admitted.is_empty(), "no such fabric is admitted; `joulemux fabrics` says why");

    let total = admitted.len() * cases.len();
    let style = ProgressStyle::with_template("{msg:44} {wide_bar} {pos}/{len} {eta}")?;
    let bar = ProgressBar::new(total as u64).with_style(style);
    let mut results = vec![Vec::new(); cases.len()];
    let mut skipped = Vec::new();
    for fabric in admitted {
        for (case, case_results) in cases.iter().zip(&mut results) {
            bar.set_message(format!("{fabric}: {} {}", case.operation, case.size));
            if bar.is_hidden() && cases.len() > 2 {
                eprintln!("[{}/{total}] {}", bar.position() + 1, bar.message());
            }
            let request = BenchRequest {
                fabric: fabric.into(),
                benchmark: case.benchmark.clone(),
                mode: case.mode,
                duration_ms: args.duration_ms,
                longest_run_ms: args.case.is_none().then_some(MAX_RUN_MS),
            };
            match backend.bench(&request) {
                Ok(result) => case_results.push(result),
                Err(error) => skipped.push(skip(fabric, case, error)?),
            }
            bar.inc(1);
        }
    }
    bar.finish_and_clear();
    Ok(Findings::new(cases, &results, skipped, fabrics))
}

/// A fabric that is too slow for a case, or fails at it, leaves the rest to run. Any other error ends the command.
fn skip(fabric: &str, case: &BenchCase, error: anyhow::Error) -> Result<Skipped> {
    let ApiError(error) = error.downcast()?;
    let failed = match error.code {
        ErrorCode::DeadlineUnreachable => false,
        ErrorCode::FabricUnavailable => true,
        _ => return Err(ApiError(error).into()),
    };
    let size = case.size.clone();
    Ok(Skipped { fabric: fabric.into(), operation: case.operation, size, reason: error.detail, failed })
}
