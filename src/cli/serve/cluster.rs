//! The settings that make a service one node of several. A build without the `cluster` feature keeps their flags, to
//! say what it lacks.

use std::path::PathBuf;

#[cfg(feature = "cluster")]
use anyhow::{Context, anyhow, bail};
use anyhow::{Result, ensure};
use clap::builder::BoolishValueParser;
#[cfg(feature = "cluster")]
use joulemux_cluster::{NatsCredentials, NatsSettings};
#[cfg(feature = "cluster")]
use joulemux_protocol::is_node_name;

use crate::cli::settings::File;

/// As many as JetStream allows.
#[cfg(feature = "cluster")]
const MAX_REPLICAS: u8 = 5;

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster")]
pub(super) struct Flags {
    /// Join the nodes on this NATS server, or on these with commas; USER:PASSWORD@ or TOKEN@ may come before the host
    #[arg(long, env = "JOULEMUX_NATS", hide_env_values = true, value_name = "URL")]
    nats: Option<String>,
    /// This node's name, which the other nodes put before its fabrics, as in NAME/cpu
    #[arg(long, env = "JOULEMUX_NODE", value_name = "NAME")]
    node: Option<String>,
    /// A NATS credentials file
    #[arg(long, env = "NATS_CREDS", value_name = "FILE")]
    nats_creds: Option<PathBuf>,
    /// A file with a user's NKey seed
    #[arg(long, env = "NATS_NKEY", value_name = "FILE")]
    nats_nkey: Option<PathBuf>,
    /// Use TLS, and trust this PEM certificate for the NATS server
    #[arg(long, env = "NATS_CA", value_name = "FILE")]
    nats_ca: Option<PathBuf>,
    /// Use TLS, and show this PEM certificate to the NATS server
    #[arg(long, env = "NATS_CERT", value_name = "FILE")]
    nats_cert: Option<PathBuf>,
    /// That certificate's PEM private key
    #[arg(long, env = "NATS_KEY", value_name = "FILE")]
    nats_key: Option<PathBuf>,
    /// Allow a NATS server on another machine without TLS, so that whoever is on the network can read prompts
    #[arg(long, env = "JOULEMUX_NATS_PLAINTEXT", value_parser = BoolishValueParser::new())]
    nats_plaintext: bool,
    /// How many NATS servers keep the streams, if this node is the one that makes them [default: 1]
    #[arg(long, env = "JOULEMUX_NATS_REPLICAS", value_name = "N")]
    nats_replicas: Option<u8>,
}

impl Flags {
    #[cfg(not(feature = "cluster"))]
    pub(super) fn refuse(&self, file: &File) -> Result<()> {
        let is_asked_for = [&self.nats, &self.node, &file.nats, &file.node].into_iter().any(Option::is_some);
        ensure!(
            !is_asked_for,
            "this build cannot be a node; build with the `cluster` feature, or leave out --nats and --node"
        );
        Ok(())
    }

    /// The node's name and its way to the others, if it is to have any.
    #[cfg(feature = "cluster")]
    pub(super) fn resolve(self, file: &File) -> Result<Option<(String, NatsSettings)>> {
        let urls = self.nats.or(file.nats.clone());
        let node = self.node.or(file.node.clone());
        if urls.is_none() && node.is_none() {
            return Ok(None);
        }
        let (Some(urls), Some(node)) = (urls, node) else {
            bail!("a node of a cluster needs both --nats URL and --node NAME");
        };
        ensure!(is_node_name(&node), "--node is `{node}`; use up to 63 letters, digits, `-` and `_`, such as gpu-1");
        let servers = urls.parse().map_err(|cause: String| anyhow!(cause)).context("--nats is not usable")?;
        let replicas = self.nats_replicas.or(file.nats_replicas).unwrap_or(1);
        ensure!((1..=MAX_REPLICAS).contains(&replicas), "--nats-replicas is {replicas}; use 1 to {MAX_REPLICAS}");

        let certificate = self.nats_cert.or(file.nats_cert.clone());
        let key = self.nats_key.or(file.nats_key.clone());
        ensure!(certificate.is_some() == key.is_some(), "a client certificate needs both --nats-cert and --nats-key");
        let user = read_secret("NATS_USER");
        let password = read_secret("NATS_PASSWORD");
        ensure!(user.is_some() == password.is_some(), "set both NATS_USER and NATS_PASSWORD, or NATS_TOKEN alone");
        let credentials = NatsCredentials {
            user_and_password: user.zip(password),
            token: read_secret("NATS_TOKEN"),
            creds: self.nats_creds.or(file.nats_creds.clone()),
            nkey: self.nats_nkey.or(file.nats_nkey.clone()),
            ca: self.nats_ca.or(file.nats_ca.clone()),
            certificate_and_key: certificate.zip(key),
        };
        let allows_plaintext = self.nats_plaintext || file.nats_plaintext;
        let settings = NatsSettings { servers, credentials, replicas: replicas.into(), allows_plaintext };
        settings.check().map_err(|cause| anyhow!(cause))?;
        Ok(Some((node, settings)))
    }
}

/// Secrets have no flag, since other users can read a command line.
#[cfg(feature = "cluster")]
fn read_secret(variable: &str) -> Option<String> {
    std::env::var(variable).ok().filter(|value| !value.is_empty())
}
