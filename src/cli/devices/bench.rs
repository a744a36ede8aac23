//! `joulemux bench`: one kernel's time on each fabric.

use anyhow::{Result, ensure};
use joulemux_engine::{BenchMode, BenchRequest, BenchResult, Benchmark, Engine, Kind, Status};
use serde_json::json;

use crate::cli::settings::Settings;
use crate::cli::{print, report};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    kernel: Kernel,
    /// How long to repeat the kernel on each fabric
    #[arg(long, global = true, value_name = "MS", default_value_t = 1000)]
    duration_ms: u32,
    /// Pack the right operand again in every run, as a job does
    #[arg(long, global = true)]
    repack: bool,
}

#[derive(clap::Subcommand)]
enum Kernel {
    /// [M, K] × [K, N], with the right operand resident
    Gemm {
        m: usize,
        k: usize,
        n: usize,
        /// The operands' element type
        #[arg(long, value_parser = ["int8", "float32"], default_value = "int8")]
        dtype: String,
    },
    /// Softmax of each row
    Softmax { rows: usize, cols: usize },
}

pub(super) fn bench(settings: Settings, args: Args) -> Result<()> {
    let product = |sizes: &[usize]| sizes.iter().map(|&size| size as f64).product::<f64>();
    let (benchmark, work, unit) = match args.kernel {
        Kernel::Gemm { m, k, n, dtype } if dtype == "int8" => {
            (Benchmark::GemmI8([m, k, n]), product(&[2, m, k, n]), "GOP/s")
        }
        Kernel::Gemm { m, k, n, .. } => (Benchmark::GemmF32([m, k, n]), product(&[2, m, k, n]), "GFLOP/s"),
        Kernel::Softmax { rows, cols } => (Benchmark::Softmax([rows, cols]), product(&[rows, cols]), "G values/s"),
    };
    let (engine, mode) =
        (Engine::start(settings.engine)?, if args.repack { BenchMode::Repack } else { BenchMode::Kernel });
    engine.wait_for_fabrics();
    let fabrics = engine.fabrics();
    let wanted = fabrics.iter().filter(|fabric| fabric.status == Status::Admitted);
    let wanted = wanted.filter(|fabric| fabric.kind != Kind::Reference || fabrics.len() == 1);
    let request = |fabric: String| BenchRequest {
        fabric,
        benchmark: benchmark.clone(),
        mode,
        duration_ms: args.duration_ms,
        longest_run_ms: None,
    };
    let results = wanted.map(|fabric| engine.bench(&request(fabric.id.clone()))).collect::<Result<Vec<_>, _>>()?;
    ensure!(!results.is_empty(), "no such fabric is admitted; `joulemux fabrics` says why");
    let digests_agree = results.iter().all(|result| result.digest == results[0].digest);
    if settings.json {
        print(json!({"results": results, "digests_agree": digests_agree}))?;
    } else {
        let time = |ns: u64| report::quantity(&ns.div_ceil(1000).into(), "s");
        let row = |result: &BenchResult| {
            let (range, rate) =
                (format!("{} to {}", time(result.min_ns), time(result.max_ns)), work / result.median_ns as f64);
            vec![
                result.fabric.clone(),
                time(result.median_ns),
                range,
                format!("{rate:.2}"),
                result.device_ns.map_or("-".into(), time),
                result.digest[..23].into(),
                result.device.clone(),
            ]
        };
        let header = ["FABRIC", "MEDIAN", "RANGE", unit, "NO TRANSFERS", "DIGEST", "DEVICE"].map(String::from).into();
        print(report::table(&std::iter::once(header).chain(results.iter().map(row)).collect::<Vec<_>>()))?;
    }
    ensure!(digests_agree, "the fabrics' outputs differ; run `joulemux conform`");
    Ok(())
}
