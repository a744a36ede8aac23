//! Where the broker is, and how to be let in.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use async_nats::{ConnectOptions, ServerAddr};
use percent_encoding::percent_decode_str;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// How a node reaches its cluster.
#[derive(Clone)]
#[expect(missing_docs, reason = "their types describe them")]
pub struct Settings {
    pub servers: Servers,
    pub access: Access,
    /// How many NATS servers keep each stream. It counts only for the node that makes the streams.
    pub replicas: usize,
    /// Whether a server on another machine may be reached without TLS.
    pub allows_plaintext: bool,
}

/// One or more NATS URLs, separated by commas. Their credentials are never shown.
#[derive(Clone)]
pub struct Servers(Vec<ServerAddr>);

/// Credentials and TLS, as the `nats` tool takes them. The files are read at each connection.
#[derive(Clone, Default)]
#[expect(missing_docs, reason = "described above")]
pub struct Access {
    pub user_and_password: Option<(String, String)>,
    pub token: Option<String>,
    pub creds: Option<PathBuf>,
    pub nkey: Option<PathBuf>,
    pub ca: Option<PathBuf>,
    pub certificate_and_key: Option<(PathBuf, PathBuf)>,
}

impl FromStr for Servers {
    type Err = String;

    fn from_str(urls: &str) -> Result<Self, String> {
        let server = |url: &str| {
            let server = url.trim().parse::<ServerAddr>().ok();
            server.filter(|server| !server.is_websocket() && !server.host().is_empty())
        };
        let servers = urls.split(',').map(server).collect::<Option<_>>();
        servers.map(Self).ok_or("expected nats://HOST:PORT or tls://HOST:PORT, or several with commas".into())
    }
}

impl fmt::Display for Servers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown: Vec<_> = self.0.iter().map(|server| format!("{}:{}", server.host(), server.port())).collect();
        f.write_str(&shown.join(", "))
    }
}

impl Servers {
    pub(crate) fn addresses(&self) -> &[ServerAddr] {
        &self.0
    }
}

fn is_this_machine(host: &str) -> bool {
    let is_local = |address: IpAddr| address.is_loopback() || address.is_unspecified();
    host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(|address: IpAddr| is_local(address.to_canonical()))
}

impl Settings {
    /// Fails if prompts would cross a network unencrypted, or if a file is unreadable or does not hold what it should.
    pub fn check(&self) -> Result<(), String> {
        self.options().map(drop)
    }

    pub(crate) fn options(&self) -> Result<ConnectOptions, String> {
        let Access { user_and_password, token, creds, nkey, ca, certificate_and_key } = self.access.clone();
        let is_exposed = |server: &&ServerAddr| !server.tls_required() && !is_this_machine(server.host());
        if !(self.allows_plaintext || ca.is_some() || certificate_and_key.is_some())
            && let Some(server) = self.servers.0.iter().find(is_exposed)
        {
            return Err(format!(
                "prompts and credentials would travel to the NATS server at {} unencrypted; \
                 use a tls:// URL, or --nats-plaintext on a network that you trust",
                server.host()
            ));
        }
        let read = |path: &PathBuf| {
            std::fs::read_to_string(path).map_err(|error| format!("cannot read {}: {error}", path.display()))
        };
        let check_pem = |path: &PathBuf| match read(path)?.contains("-----BEGIN ") {
            true => Ok(()),
            false => Err(format!("{} is not a PEM file", path.display())),
        };
        // A server that another one announces has not been through the check above.
        let mut options = ConnectOptions::new().connection_timeout(CONNECT_TIMEOUT).ignore_discovered_servers();
        // In a URL, a user without a password is a token.
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let in_url = self.servers.0.iter().find_map(|server| Some((server.username()?, server.password())));
        let given =
            user_and_password.map(|(user, password)| (user, Some(password))).or(token.map(|token| (token, None)));
        options = match in_url.map(|(user, password)| (decode(user), password.map(decode))).or(given) {
            Some((user, Some(password))) => options.user_and_password(user, password),
            Some((token, None)) => options.token(token),
            None => options,
        };
        if let Some(path) = creds {
            let unfit = |error| format!("{} is not a NATS credentials file: {error}", path.display());
            options = options.credentials(&read(&path)?).map_err(unfit)?;
        }
        if let Some(path) = nkey {
            let seed = read(&path)?.lines().map(str::trim).find(|line| line.starts_with("SU")).map(String::from);
            options = options.nkey(seed.ok_or_else(|| format!("{} holds no user's NKey seed", path.display()))?);
        }
        if let Some(path) = ca {
            check_pem(&path)?;
            options = options.add_root_certificates(path).require_tls(true);
        }
        if let Some((certificate, key)) = certificate_and_key {
            check_pem(&certificate).and(check_pem(&key))?;
            options = options.add_client_certificate(certificate, key).require_tls(true);
        }
        Ok(options)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(urls: &str, allows_plaintext: bool) -> Result<(), String> {
        Settings { servers: urls.parse().unwrap(), access: Access::default(), replicas: 1, allows_plaintext }.check()
    }

    #[test]
    fn only_this_machine_is_reached_without_tls_unless_the_operator_says_so() {
        for urls in ["nats://127.0.0.1", "127.9.9.9:1", "nats://LOCALHOST:1", "nats://[::1]:1", "tls://broker.invalid"]
        {
            assert_eq!(check(urls, false), Ok(()), "{urls}");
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
            let refusal = check(urls, false).unwrap_err();
            assert!(refusal.contains("unencrypted") && !refusal.contains("secret"), "{urls}: {refusal}");
            assert_eq!(check(urls, true), Ok(()), "{urls}");
        }
    }
}
