//! Where the broker is, and how to be let in.

use std::fmt;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use async_nats::{ConnectOptions, ServerAddr};
use percent_encoding::percent_decode_str;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// How a node reaches its cluster.
#[derive(Clone)]
pub struct NatsSettings {
    /// Where the broker is.
    pub servers: NatsServers,
    /// How to be let in.
    pub credentials: NatsCredentials,
    /// How many NATS servers keep each stream. It counts only for the node that makes the streams.
    pub replicas: usize,
    /// Whether a server on another machine may be reached without TLS.
    pub allows_plaintext: bool,
}

/// One or more NATS URLs, separated by commas. Their credentials are never shown.
#[derive(Clone)]
pub struct NatsServers(Vec<ServerAddr>);

/// Credentials and TLS, as the `nats` tool takes them. The files are read at each connection.
#[derive(Clone, Default)]
#[expect(missing_docs, reason = "described above")]
pub struct NatsCredentials {
    pub user_and_password: Option<(String, String)>,
    pub token: Option<String>,
    pub creds: Option<PathBuf>,
    pub nkey: Option<PathBuf>,
    pub ca: Option<PathBuf>,
    pub certificate_and_key: Option<(PathBuf, PathBuf)>,
}

impl FromStr for NatsServers {
    type Err = String;

    fn from_str(urls: &str) -> Result<Self, String> {
        let servers = urls.split(',').map(parse_server).collect::<Option<_>>();
        servers.map(Self).ok_or("expected nats://HOST:PORT or tls://HOST:PORT, or several with commas".into())
    }
}

fn parse_server(url: &str) -> Option<ServerAddr> {
    let server: ServerAddr = url.trim().parse().ok()?;
    (!server.is_websocket() && !server.host().is_empty()).then_some(server)
}

impl fmt::Display for NatsServers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown: Vec<_> = self.0.iter().map(|server| format!("{}:{}", server.host(), server.port())).collect();
        f.write_str(&shown.join(", "))
    }
}

impl NatsServers {
    pub(super) fn addresses(&self) -> &[ServerAddr] {
        &self.0
    }
}

impl NatsSettings {
    /// Fails if prompts would cross a network unencrypted, or if a file is unreadable or does not hold what it should.
    pub fn check(&self) -> Result<(), String> {
        self.options()?;
        Ok(())
    }

    pub(super) fn options(&self) -> Result<ConnectOptions, String> {
        self.check_encrypted()?;
        // A server that another one announces has not been through that check.
        let options = ConnectOptions::new().connection_timeout(CONNECT_TIMEOUT).ignore_discovered_servers();
        let mut options = self.with_login(options);
        if let Some(path) = &self.credentials.creds {
            options = options
                .credentials(&read_file(path)?)
                .map_err(|error| format!("{} is not a NATS credentials file: {error}", path.display()))?;
        }
        if let Some(path) = &self.credentials.nkey {
            let seed = read_file(path)?.lines().map(str::trim).find(|line| line.starts_with("SU")).map(String::from);
            options = options.nkey(seed.ok_or_else(|| format!("{} holds no user's NKey seed", path.display()))?);
        }
        if let Some(path) = &self.credentials.ca {
            check_pem(path)?;
            options = options.add_root_certificates(path.clone()).require_tls(true);
        }
        if let Some((certificate, key)) = &self.credentials.certificate_and_key {
            check_pem(certificate)?;
            check_pem(key)?;
            options = options.add_client_certificate(certificate.clone(), key.clone()).require_tls(true);
        }
        Ok(options)
    }

    fn check_encrypted(&self) -> Result<(), String> {
        let requires_tls = self.credentials.ca.is_some() || self.credentials.certificate_and_key.is_some();
        if self.allows_plaintext || requires_tls {
            return Ok(());
        }
        match self.servers.0.iter().find(|server| !server.tls_required() && !is_this_machine(server.host())) {
            Some(server) => Err(format!(
                "prompts and credentials would travel to the NATS server at {} unencrypted; \
                 use a tls:// URL, or --nats-plaintext on a network that you trust",
                server.host()
            )),
            None => Ok(()),
        }
    }

    /// A URL's credentials come first. There, a user without a password is a token.
    fn with_login(&self, options: ConnectOptions) -> ConnectOptions {
        let in_url = self.servers.0.iter().find_map(|server| Some((server.username()?, server.password())));
        match (in_url, &self.credentials.user_and_password, &self.credentials.token) {
            (Some((user, Some(password))), ..) => options.user_and_password(unescape(user), unescape(password)),
            (Some((token, None)), ..) => options.token(unescape(token)),
            (None, Some((user, password)), _) => options.user_and_password(user.clone(), password.clone()),
            (None, None, Some(token)) => options.token(token.clone()),
            (None, None, None) => options,
        }
    }
}

fn is_this_machine(host: &str) -> bool {
    match host.parse().map(|address: IpAddr| address.to_canonical()) {
        Ok(address) => address.is_loopback() || address.is_unspecified(),
        Err(_) => host.eq_ignore_ascii_case("localhost"),
    }
}

fn unescape(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

fn read_file(path: &Path) -> Result<String, String> {
    std::fs::read_to_string(path).map_err(|error| format!("cannot read {}: {error}", path.display()))
}

fn check_pem(path: &Path) -> Result<(), String> {
    if !read_file(path)?.contains("-----BEGIN ") {
        return Err(format!("{} is not a PEM file", path.display()));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(urls: &str) -> NatsSettings {
        let servers = urls.parse().unwrap();
        NatsSettings { servers, credentials: NatsCredentials::default(), replicas: 1, allows_plaintext: false }
    }

    #[test]
    fn only_this_machine_is_reached_without_tls_unless_the_operator_says_so() {
        for urls in ["nats://127.0.0.1", "127.9.9.9:1", "nats://LOCALHOST:1", "nats://[::1]:1", "tls://broker.invalid"]
        {
            assert_eq!(settings(urls).check(), Ok(()), "{urls}");
        }
        for urls in [
            "nats://joule:secret@broker.invalid",
            "broker.invalid:4222",
            "nats://192.0.2.1",
            "nats://[2001:db8::1]:1",
            "nats://localhost.invalid",
            "nats://127.0.0.1@broker.invalid",
            "tls://broker.invalid,nats://127.0.0.1,nats://second.invalid",
        ] {
            let refusal = settings(urls).check().unwrap_err();
            assert!(refusal.contains("unencrypted") && !refusal.contains("secret"), "{urls}: {refusal}");
            assert_eq!(NatsSettings { allows_plaintext: true, ..settings(urls) }.check(), Ok(()), "{urls}");
        }
    }
}
