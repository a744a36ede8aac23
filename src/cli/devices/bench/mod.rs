//! `joulemux bench`: time and energy per fabric, operation and size.

mod findings;
mod html;
mod suite;
mod text;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use joulemux_engine::{BenchMode, BenchRequest, BenchResult, Benchmark, FabricKind, Status};

use crate::cli::backend::{Backend, Refused};
use crate::cli::settings::Settings;
use crate::cli::{print, progress};
use findings::{Findings, Skipped};
use suite::Case;

/// The suite leaves out a size whose single run would take longer on a fabric.
const LONGEST_RUN_MS: u32 = 1000;

#[derive(clap::Args)]
#[command(subcommand_precedence_over_arg = true)]
pub(crate) struct Args {
    /// One case; without it, a suite of about a minute for each fabric
    #[command(subcommand)]
    case: Option<Subject>,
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
enum Subject {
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
        /// A Hugging Face id, a folder, or synthetic:tiny, synthetic:135m, synthetic:1b, synthetic:8b
        #[arg(long, value_name = "NAME")]
        model: String,
    },
}

impl Subject {
    fn cases(&self) -> Vec<Case> {
        match *self {
            Self::Gemm { m, k, n, ref dtype, repack } => {
                let benchmark =
                    if dtype == "int8" { Benchmark::GemmI8([m, k, n]) } else { Benchmark::GemmF32([m, k, n]) };
                vec![Case::new(benchmark, if repack { BenchMode::Repack } else { BenchMode::Kernel })]
            }
            Self::Softmax { rows, cols } => vec![Case::new(Benchmark::Softmax([rows, cols]), BenchMode::Kernel)],
            Self::Decode { ref model } => suite::model_cases(model).into(),
        }
    }
}

pub(super) fn bench(mut settings: Settings, args: Args) -> Result<()> {
    let files = [&args.csv, &args.html].into_iter().flatten();
    let to_stdout = files.clone().filter(|path| is_stdout(path)).count() + usize::from(settings.json);
    if to_stdout > 1 {
        return Err(crate::cli::UsageError(
            "only one of --json, --csv and --html can go to stdout; name a file".into(),
        )
        .into());
    }
    for path in files.filter(|path| !is_stdout(path)) {
        // A mistyped path is found before the minutes are spent.
        std::fs::File::options()
            .append(true)
            .create(true)
            .open(path)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    if let Some(Subject::Decode { model }) = &args.case {
        settings.engine.models = vec![model.clone()];
    }
    let cases = args.case.as_ref().map_or_else(suite::whole, Subject::cases);
    let findings = measure(&settings, &args, &cases)?;

    args.csv.iter().try_for_each(|path| write(path, &text::csv(&findings)?))?;
    args.html.iter().try_for_each(|path| write(path, &html::page(&findings)?))?;
    match to_stdout {
        0 => print(text::table(&findings))?,
        _ if settings.json => print(serde_json::to_string(&findings)?)?,
        _ => {}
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

fn write(path: &Path, text: &str) -> Result<()> {
    if is_stdout(path) {
        return print(text.trim_end());
    }
    std::fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
}

fn measure(settings: &Settings, args: &Args, cases: &[Case]) -> Result<Findings> {
    let backend = Backend::reach(&settings.engine)?;
    if let Backend::Local(engine) = &backend {
        progress::load_models(engine)?;
    }
    let mut fabrics = backend.fabrics()?;
    let named = |id: &str, kind: FabricKind| {
        settings.engine.fabric.as_ref().map(|name| *name == id || *name == kind.to_string())
    };
    fabrics.retain(|fabric| named(&fabric.id, fabric.kind).unwrap_or(fabric.kind != FabricKind::Reference));
    let admitted: Vec<&str> =
        fabrics.iter().filter(|fabric| fabric.status == Status::Admitted).map(|fabric| &*fabric.id).collect();
    ensure!(!admitted.is_empty(), "no such fabric is admitted; `joulemux fabrics` says why");

    let bar = ProgressBar::new((admitted.len() * cases.len()) as u64)
        .with_style(ProgressStyle::with_template("{msg:44} {wide_bar} {pos}/{len} {eta}")?);
    let (mut results, mut skipped) = (Vec::new(), Vec::new());
    for (&fabric, case) in admitted.iter().flat_map(|fabric| cases.iter().map(move |case| (fabric, case))) {
        bar.set_message(format!("{fabric}: {} {}", case.operation, case.size));
        if bar.is_hidden() && cases.len() > 2 {
            eprintln!("[{}/{}] {}", bar.position() + 1, admitted.len() * cases.len(), bar.message());
        }
        let request = BenchRequest {
            fabric: fabric.into(),
            benchmark: case.benchmark.clone(),
            mode: case.mode,
            duration_ms: args.duration_ms,
            longest_run_ms: args.case.is_none().then_some(LONGEST_RUN_MS),
        };
        match run(&backend, &request) {
            Ok(result) => results.push((case, result)),
            Err(error) => match error.downcast_ref::<Refused>() {
                Some(Refused { code, detail }) if ["deadline_unreachable", "fabric_unavailable"].contains(&&**code) => {
                    skipped
                        .push(Skipped { failed: code != "deadline_unreachable", ..Skipped::new(fabric, case, detail) });
                }
                _ => return Err(error),
            },
        }
        bar.inc(1);
    }
    bar.finish_and_clear();
    Ok(Findings::new(cases, results, skipped, fabrics))
}

fn run(backend: &Backend, request: &BenchRequest) -> Result<BenchResult> {
    match backend {
        Backend::Local(engine) => {
            engine.bench(request).map_err(|error| crate::cli::backend::refusal(error.code, &error.detail))
        }
        Backend::Service(service) => {
            Ok(serde_json::from_str(&service.post("/v1/bench", &serde_json::to_string(request)?)?)?)
        }
    }
}
