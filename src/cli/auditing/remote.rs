//! A log behind a URL: a service, or an export on any web server.

use std::io::{self, Read};
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Result, bail};
use flate2::read::MultiGzDecoder;
use joulemux_receipts::LogSource;
use ureq::http::{Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy};

use crate::cli::error::UsageError;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);
const FILE_TIMEOUT: Duration = Duration::from_secs(600);
/// A long audit of a busy service will meet a moment of overload.
const RETRY_DELAYS_S: [u64; 4] = [1, 2, 4, 8];

pub(super) struct RemoteLog {
    agent: Agent,
    base_url: String,
    token: Option<String>,
}

impl RemoteLog {
    /// Takes the URL of a service, or of the folder that holds `checkpoint`.
    pub(super) fn find(url: &str, token: Option<String>) -> Result<Self> {
        let uri: Uri = url.parse().map_err(|error| UsageError(format!("{url} is not a URL: {error}")))?;
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
        let is_local = host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback());
        let proxy = if is_local { None } else { Proxy::try_from_env() };
        let config = Agent::config_builder()
            .proxy(proxy)
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .http_status_as_error(false)
            .accept_encoding("gzip")
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_recv_response(Some(FILE_TIMEOUT))
            .timeout_recv_body(Some(FILE_TIMEOUT));
        let url = url.trim_end_matches("/checkpoint").trim_end_matches('/');
        let mut remote = Self { agent: config.build().into(), base_url: String::new(), token };
        let mut first_error = None;
        for base_url in [format!("{}/log", url.trim_end_matches("/log")), url.to_owned()] {
            remote.base_url = base_url;
            match remote.fetch("checkpoint") {
                Ok(Some(_)) => return Ok(remote),
                Ok(None) => {}
                // Some file servers answer 403 for what they do not have.
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        match first_error {
            Some(error) => bail!("cannot read the log at {url}: {error}"),
            None => bail!("there is no log at {url}: it has neither /log/checkpoint nor /checkpoint"),
        }
    }
}

impl LogSource for RemoteLog {
    fn fetch(&self, path: &str) -> io::Result<Option<Box<dyn Read>>> {
        let mut delays_s = RETRY_DELAYS_S.into_iter();
        loop {
            let mut request = self.agent.get(format!("{}/{path}", self.base_url));
            if let Some(token) = &self.token {
                request = request.header("Authorization", format!("Bearer {token}"));
            }
            let response = request.call().map_err(ureq::Error::into_io)?;
            let status = response.status();
            let advice = match status.as_u16() {
                200 => return decoded_body(response).map(Some),
                404 => return Ok(None),
                429 | 503 if let Some(delay_s) = delays_s.next() => {
                    std::thread::sleep(Duration::from_secs(delay_s));
                    continue;
                }
                401 | 403 => "; pass a token with the role `auditor` in --token or JOULEMUX_TOKEN",
                _ => "",
            };
            return Err(io::Error::other(format!("the server answered {status}{advice}")));
        }
    }
}

/// It inflates only what is read, so an audit's bound on each file is one on the inflated size.
fn decoded_body(response: Response<Body>) -> io::Result<Box<dyn Read>> {
    let encoding = response.headers().get("content-encoding").map(|name| name.as_bytes().to_ascii_lowercase());
    let body = response.into_body().into_reader();
    match encoding.as_deref() {
        None | Some(b"identity") => Ok(Box::new(body)),
        Some(b"gzip" | b"x-gzip") => Ok(Box::new(MultiGzDecoder::new(body))),
        Some(other) => {
            Err(io::Error::other(format!("it has the Content-Encoding {}; only gzip is read", other.escape_ascii())))
        }
    }
}
