//! Settings come from flags, then `JOULEMUX_*` variables, then the config file, then defaults.

mod file;
mod limits;

use std::num::{NonZeroU16, NonZeroU32};
use std::path::PathBuf;
use std::sync::Arc;

use joulemux_engine::{Config, SystemFabrics};
use joulemux_jobs::Limits;
use joulemux_protocol::is_cluster_fabric_name;

pub(super) use file::File;
pub(super) use limits::LimitFlags;

use super::error::UsageError;
use super::logging;

#[derive(clap::Args)]
#[command(next_help_heading = "Settings")]
pub(super) struct Flags {
    /// The folder for keys, the log and costs [default: the platform's data folder]
    #[arg(long, global = true, env = "JOULEMUX_DATA", value_name = "DIR")]
    data: Option<PathBuf>,
    /// A TOML file of settings
    #[arg(long, global = true, env = "JOULEMUX_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where to look for energy counters [default: /sys]
    #[arg(long, global = true, env = "JOULEMUX_SYSFS", value_name = "DIR")]
    sysfs: Option<PathBuf>,
    /// Use only this fabric or kind: reference, cpu, cuda, cuda:0, webgpu, ...
    #[arg(long, global = true, env = "JOULEMUX_FABRIC", value_name = "F")]
    fabric: Option<String>,
    /// Threads of the cpu fabric [default: one per core]
    #[arg(long, global = true, env = "JOULEMUX_THREADS", value_name = "N")]
    threads: Option<NonZeroU16>,
    /// The instruction set of the cpu fabric: avx512-vnni, avx-vnni, avx512, avx2, neon-i8mm, neon-dotprod, neon or
    /// portable
    #[arg(long, global = true, env = "JOULEMUX_ISA", value_name = "NAME")]
    isa: Option<String>,
    /// The share of jobs, from 0 to 1, to compute again on a second fabric [default: 0.002]
    #[arg(long, global = true, env = "JOULEMUX_CROSS_CHECK_RATE", value_name = "FRACTION", hide_short_help = true)]
    cross_check_rate: Option<f64>,
    /// Memory that each fabric may use to keep uploaded weights packed [default: 256]
    #[arg(long, global = true, env = "JOULEMUX_RESIDENT_WEIGHTS_MIB", value_name = "MIB", hide_short_help = true)]
    resident_weights_mib: Option<u32>,
    /// Memory that the weights of all models may take; idle ones give way [default: 80% of the machine's]
    #[arg(long, global = true, env = "JOULEMUX_MAX_MODEL_MEMORY_MIB", value_name = "MIB", hide_short_help = true)]
    max_model_memory_mib: Option<NonZeroU32>,
    /// The form of the log on stderr [default: auto]
    #[arg(long, global = true, env = "JOULEMUX_LOG_FORMAT", value_name = "FORMAT", hide_short_help = true)]
    log_format: Option<logging::Format>,
    /// How much to log [default: info for serve, else warn]
    #[arg(long, global = true, env = "JOULEMUX_LOG_LEVEL", value_name = "LEVEL", hide_short_help = true)]
    log_level: Option<logging::Level>,
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    limits: LimitFlags<Limits>,
}

pub(super) struct Settings {
    /// Without models: each command names those that it needs.
    pub(super) engine: Config,
    pub(super) limits: Limits,
    pub(super) json: bool,
    pub(super) log: logging::Options,
    /// For the keys that only one command reads.
    pub(super) file: File,
}

impl Settings {
    pub(super) fn resolve(flags: Flags) -> Result<Self, UsageError> {
        let mut file = match flags.config {
            Some(path) => File::read(&path)
                .map_err(|error| UsageError(format!("the config file {}: {error:#}", path.display())))?,
            None => File::default(),
        };
        let data_dir = flags.data.or(file.data.take()).or_else(|| Some(dirs::data_dir()?.join("joulemux")));
        let data_dir = data_dir.ok_or_else(|| UsageError("there is no home folder; pass --data DIR".into()))?;
        let mut engine = Config::new(&data_dir);
        engine.sysfs = flags.sysfs.or(file.sysfs.take()).unwrap_or(engine.sysfs);
        engine.fabric = flags.fabric.or(file.fabric.take()).map(fabric_name).transpose()?;
        engine.fabric_source = Arc::new(SystemFabrics {
            threads: flags.threads.or(file.threads).map(Into::into),
            isa: flags.isa.or(file.isa.take()).map(|name| name.parse()).transpose().map_err(UsageError)?,
        });
        if let Some(rate) = flags.cross_check_rate.or(file.cross_check_rate) {
            engine.cross_check_ppm = cross_check_ppm(rate)?;
        }
        if let Some(mib) = flags.resident_weights_mib.or(file.resident_weights_mib) {
            engine.resident_weight_bytes = u64::from(mib) << 20;
        }
        if let Some(mib) = flags.max_model_memory_mib.or(file.max_model_memory_mib) {
            engine.model_memory_bytes = u64::from(mib.get()) << 20;
        }
        let log = logging::Options {
            format: flags.log_format.or(file.log_format).unwrap_or_default(),
            level: flags.log_level.or(file.log_level),
        };
        Ok(Self { engine, limits: flags.limits.resolve(&file.limits), json: flags.json, log, file })
    }
}

fn fabric_name(name: String) -> Result<String, UsageError> {
    if is_cluster_fabric_name(&name) {
        return Ok(name);
    }
    Err(UsageError(format!("`{name}` is no fabric; use reference, cpu, cuda, webgpu, or an id such as cuda:0")))
}

fn cross_check_ppm(rate: f64) -> Result<u32, UsageError> {
    if !(0.0..=1.0).contains(&rate) {
        let fix = "must be from 0 to 1; one job in a hundred is 0.01";
        return Err(UsageError(format!("the cross-check rate is {rate}, but {fix}")));
    }
    let ppm = (rate * 1e6).round() as u32;
    // A tiny rate is not rounded to never.
    Ok(if rate > 0.0 { ppm.max(1) } else { 0 })
}
