//! Settings come from flags, then `JOULEMUX_*` variables, then the config file, then defaults.

use std::net::SocketAddr;
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};

use joulemux_engine::{Config, is_fabric_name};
use serde::Deserialize;

use super::UsageError;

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
    /// The instruction set of the cpu fabric: avx512-vnni, avx512, avx2, neon-dotprod, neon or portable
    #[arg(long, global = true, env = "JOULEMUX_ISA", value_name = "NAME")]
    isa: Option<String>,
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    data: Option<PathBuf>,
    sysfs: Option<PathBuf>,
    fabric: Option<String>,
    threads: Option<NonZeroU16>,
    isa: Option<String>,
    listen: Option<SocketAddr>,
    prefix_cache_mib: Option<u32>,
    #[serde(default)]
    models: Vec<String>,
}

pub(super) struct Settings {
    /// Without models: each command names those that it needs.
    pub(super) engine: Config,
    pub(super) json: bool,
    pub(super) listen: Option<SocketAddr>,
    pub(super) prefix_cache_mib: Option<u32>,
    pub(super) served_models: Vec<String>,
}

impl Settings {
    pub(super) fn resolve(flags: Flags) -> Result<Self, UsageError> {
        let file = flags.config.as_deref().map(File::read).transpose()?.unwrap_or_default();
        let data_dir = flags.data.or(file.data).or_else(|| Some(dirs::data_dir()?.join("joulemux")));
        let mut engine =
            Config::new(&data_dir.ok_or_else(|| UsageError("there is no home folder; pass --data DIR".into()))?);
        engine.sysfs = flags.sysfs.or(file.sysfs).unwrap_or(engine.sysfs);
        engine.fabric = flags.fabric.or(file.fabric);
        engine.threads = flags.threads.or(file.threads).map(Into::into);
        engine.isa = flags.isa.or(file.isa).map(|name| name.parse()).transpose().map_err(UsageError)?;
        if let Some(name) = engine.fabric.as_ref().filter(|name| !is_fabric_name(name)) {
            return Err(UsageError(format!(
                "`{name}` is no fabric; use reference, cpu, cuda, webgpu, or an id such as cuda:0"
            )));
        }
        Ok(Self {
            engine,
            json: flags.json,
            listen: file.listen,
            prefix_cache_mib: file.prefix_cache_mib,
            served_models: file.models,
        })
    }
}

impl File {
    fn read(path: &Path) -> Result<Self, UsageError> {
        let fault = |cause: String| UsageError(format!("the config file {}: {cause}", path.display()));
        let text = std::fs::read_to_string(path).map_err(|error| fault(error.to_string()))?;
        toml::from_str(&text).map_err(|error| fault(error.to_string()))
    }
}
