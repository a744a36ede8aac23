//! The settings that only `serve` has.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::builder::BoolishValueParser;
use joulemux_engine::Config;

use crate::cli::io::read_text;
use crate::cli::settings::{File, LimitFlags, Settings};
use crate::http::{self, Access, Tls, Tokens};

const DEFAULT_PORT: u16 = 7878;

#[derive(clap::Args)]
pub(in crate::cli) struct Args {
    /// Any address but loopback needs --tokens; port 0 picks a free one [default: 127.0.0.1:7878]
    #[arg(long, env = "JOULEMUX_LISTEN", value_name = "ADDRESS")]
    listen: Option<String>,
    /// Serve this Hugging Face id (OWNER/NAME[:QUANT]), folder, GGUF file or synthetic model, as ALIAS if written
    /// ALIAS=NAME; may be repeated
    #[arg(long = "model", env = "JOULEMUX_MODEL", value_name = "NAME", value_delimiter = ',')]
    models: Vec<String>,
    /// KV memory that each model may keep for later prompts [default: 32, or an eighth of its weights]
    #[arg(long, env = "JOULEMUX_PREFIX_CACHE_MIB", value_name = "MIB")]
    prefix_cache_mib: Option<u32>,
    /// Do not measure the fabrics' power when the machine is idle; `calibrate` still does
    #[arg(long, env = "JOULEMUX_NO_IDLE_CALIBRATION", value_parser = BoolishValueParser::new())]
    no_idle_calibration: bool,
    /// Require bearer tokens, from a file with lines of `NAME TOKEN [operator] [auditor]`
    #[arg(long, env = "JOULEMUX_TOKENS", value_name = "FILE")]
    tokens: Option<PathBuf>,
    /// Serve HTTPS with this PEM certificate chain
    #[arg(long, env = "JOULEMUX_TLS_CERT", value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// The certificate's PEM private key
    #[arg(long, env = "JOULEMUX_TLS_KEY", value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// Without tokens, also answer to this host name, as behind a proxy; may be repeated
    #[arg(long = "allow-host", env = "JOULEMUX_ALLOW_HOST", value_name = "NAME", value_delimiter = ',')]
    allow_hosts: Vec<String>,
    #[command(flatten)]
    cluster: super::cluster::Flags,
    #[command(flatten)]
    limits: LimitFlags<http::Limits>,
}

pub(super) struct Options {
    pub(super) engine: Config,
    pub(super) address: SocketAddr,
    pub(super) access: AccessFiles,
    /// The config file, if the list of models comes from there. SIGHUP reads it again.
    pub(super) models_file: Option<PathBuf>,
    pub(super) http_limits: http::Limits,
    pub(super) job_limits: joulemux_jobs::Limits,
    #[cfg(feature = "cluster")]
    pub(super) nats: Option<joulemux_cluster::NatsSettings>,
}

/// Where the rules of the public listener come from. They are read again on SIGHUP.
pub(super) struct AccessFiles {
    tokens: Option<PathBuf>,
    /// The certificate and its key.
    tls: Option<(PathBuf, PathBuf)>,
    hosts: Vec<String>,
}

impl Options {
    pub(super) fn resolve(Settings { mut engine, limits: job_limits, file, .. }: Settings, args: Args) -> Result<Self> {
        #[cfg(not(feature = "cluster"))]
        args.cluster.refuse(&file)?;
        #[cfg(feature = "cluster")]
        let nats = {
            let (node, nats) = args.cluster.resolve(&file)?.unzip();
            engine.machine_name = node;
            nats
        };
        let models_file = file.path.filter(|_| args.models.is_empty());
        engine.models = first_given(args.models, file.models);
        engine.calibrate_when_idle = !(args.no_idle_calibration || file.no_idle_calibration);
        engine.prefix_cache_bytes = args.prefix_cache_mib.or(file.prefix_cache_mib).map(|mib| u64::from(mib) << 20);

        let address = match args.listen.or(file.listen) {
            Some(text) => text.replace("localhost", "127.0.0.1").parse().ok().with_context(|| {
                format!("cannot listen on `{text}`: expected an address and a port, such as 127.0.0.1:7878")
            })?,
            None => SocketAddr::from((Ipv4Addr::LOCALHOST, DEFAULT_PORT)),
        };
        let tokens = args.tokens.or(file.tokens);
        ensure!(
            address.ip().is_loopback() || tokens.is_some(),
            "{address} is not a loopback address, so callers need tokens; pass --tokens FILE, or listen on 127.0.0.1"
        );
        let certificate = args.tls_cert.or(file.tls_cert);
        let key = args.tls_key.or(file.tls_key);
        ensure!(certificate.is_some() == key.is_some(), "HTTPS needs both --tls-cert and --tls-key");
        let hosts = first_given(args.allow_hosts, file.allow_hosts);
        ensure!(!hosts.concat().contains('/'), "--allow-host takes a name alone, such as joulemux.example");
        Ok(Self {
            engine,
            address,
            access: AccessFiles { tokens, tls: certificate.zip(key), hosts },
            models_file,
            http_limits: args.limits.resolve(&file.limits),
            job_limits,
            #[cfg(feature = "cluster")]
            nats,
        })
    }
}

fn first_given(from_flags: Vec<String>, from_file: Vec<String>) -> Vec<String> {
    if from_flags.is_empty() { from_file } else { from_flags }
}

pub(super) fn read_models(path: &Path) -> Result<Vec<String>> {
    Ok(File::read(path).with_context(|| format!("the config file {}", path.display()))?.models)
}

impl AccessFiles {
    pub(super) fn has_secrets(&self) -> bool {
        self.tokens.is_some() || self.tls.is_some()
    }

    pub(super) fn read(&self) -> Result<Access> {
        let tokens = self.tokens.as_deref().map(read_tokens).transpose()?;
        let tls = self.tls.as_ref().map(|(certificate, key)| read_tls(certificate, key)).transpose()?;
        Ok(Access { tokens, tls, hosts: self.hosts.clone() })
    }
}

fn read_tokens(path: &Path) -> Result<Tokens> {
    Tokens::parse(&read_secret(path)?).with_context(|| format!("the token file {}", path.display()))
}

fn read_tls(certificate: &Path, key: &Path) -> Result<Tls> {
    let chain = read_text(certificate).with_context(|| format!("cannot read {}", certificate.display()))?;
    Tls::from_pem(&chain, &read_secret(key)?)
        .with_context(|| format!("cannot serve HTTPS with {} and {}", certificate.display(), key.display()))
}

fn read_secret(path: &Path) -> Result<String> {
    if path.metadata().is_ok_and(|file| file.permissions().mode() & 0o006 != 0) {
        tracing::warn!("every user of this machine may use {0}; run `chmod o= {0}`", path.display());
    }
    read_text(path).with_context(|| format!("cannot read {}", path.display()))
}
