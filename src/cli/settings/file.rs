//! The config file.

use std::collections::BTreeMap;
use std::num::{NonZeroU16, NonZeroU32};
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Deserialize;

use crate::cli::io::read_text;
use crate::cli::logging::{Format, Level};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(in crate::cli) struct File {
    /// Where it was read from.
    #[serde(skip)]
    pub(in crate::cli) path: Option<PathBuf>,
    pub(super) data: Option<PathBuf>,
    pub(super) sysfs: Option<PathBuf>,
    pub(super) fabric: Option<String>,
    pub(super) threads: Option<NonZeroU16>,
    pub(super) isa: Option<String>,
    pub(super) cross_check_rate: Option<f64>,
    pub(super) resident_weights_mib: Option<u32>,
    pub(super) max_model_memory_mib: Option<NonZeroU32>,
    pub(super) log_format: Option<Format>,
    pub(super) log_level: Option<Level>,
    pub(in crate::cli) listen: Option<String>,
    pub(in crate::cli) models: Vec<String>,
    pub(in crate::cli) prefix_cache_mib: Option<u32>,
    pub(in crate::cli) no_idle_calibration: bool,
    pub(in crate::cli) tokens: Option<PathBuf>,
    pub(in crate::cli) tls_cert: Option<PathBuf>,
    pub(in crate::cli) tls_key: Option<PathBuf>,
    pub(in crate::cli) allow_hosts: Vec<String>,
    pub(in crate::cli) nats: Option<String>,
    pub(in crate::cli) node: Option<String>,
    pub(in crate::cli) nats_creds: Option<PathBuf>,
    pub(in crate::cli) nats_nkey: Option<PathBuf>,
    pub(in crate::cli) nats_ca: Option<PathBuf>,
    pub(in crate::cli) nats_cert: Option<PathBuf>,
    pub(in crate::cli) nats_key: Option<PathBuf>,
    pub(in crate::cli) nats_replicas: Option<u8>,
    pub(in crate::cli) nats_plaintext: bool,
    pub(in crate::cli) limits: BTreeMap<String, u64>,
}

impl File {
    /// Its paths are relative to its own folder, so that they mean the same to every command.
    pub(in crate::cli) fn read(path: &Path) -> Result<Self> {
        let mut file: Self = toml::from_str(&read_text(path)?)?;
        let Self {
            data, sysfs, tokens, tls_cert, tls_key, nats_creds, nats_nkey, nats_ca, nats_cert, nats_key, ..
        } = &mut file;
        let paths = [data, sysfs, tokens, tls_cert, tls_key, nats_creds, nats_nkey, nats_ca, nats_cert, nats_key];
        for setting in paths.into_iter().flatten() {
            *setting = path.parent().unwrap_or(path).join(&setting);
        }
        super::limits::check_keys(&file.limits)?;
        Ok(Self { path: Some(path.into()), ..file })
    }
}
