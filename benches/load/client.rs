//! One keep-alive connection to loopback.

use std::collections::BTreeMap;
use std::time::Duration;

use ureq::http::Response;
use ureq::{Agent, Body, RequestBuilder};

/// Bounds every wait, so that a run ends even if the service hangs.
pub(crate) const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Debug)]
pub(crate) enum Fault {
    /// A 429, which is a fair answer to load.
    Overloaded,
    Error(String),
}

impl std::fmt::Display for Fault {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Overloaded => f.write_str("429"),
            Self::Error(cause) => f.write_str(cause),
        }
    }
}

impl std::error::Error for Fault {}

impl From<ureq::Error> for Fault {
    fn from(error: ureq::Error) -> Self {
        Self::Error(error.to_string())
    }
}

pub(crate) struct Client {
    agent: Agent,
    url: String,
    credentials: Option<String>,
    pub(crate) statuses: BTreeMap<u16, u64>,
}

impl Client {
    pub(crate) fn new(port: u16, token: Option<&str>) -> Self {
        // With a global timeout, ureq would start a thread to resolve the address of each request.
        let config = Agent::config_builder()
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .timeout_connect(Some(PATIENCE))
            .timeout_send_body(Some(PATIENCE))
            .timeout_recv_response(Some(PATIENCE))
            .timeout_recv_body(Some(PATIENCE));
        Self {
            agent: config.build().into(),
            url: format!("http://127.0.0.1:{port}"),
            credentials: token.map(|token| format!("Bearer {token}")),
            statuses: BTreeMap::new(),
        }
    }

    pub(crate) fn get(&mut self, path: &str) -> Result<String, Fault> {
        self.read(self.authorize(self.agent.get(format!("{}{path}", self.url))).call()?)
    }

    pub(crate) fn post(&mut self, path: &str, headers: &[(&str, &str)], body: &[u8]) -> Result<String, Fault> {
        let request = self.authorize(self.agent.post(format!("{}{path}", self.url)));
        self.read(headers.iter().fold(request, |request, (name, value)| request.header(*name, *value)).send(body)?)
    }

    fn authorize<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        self.credentials.iter().fold(request, |request, value| request.header("authorization", value))
    }

    fn read(&mut self, mut response: Response<Body>) -> Result<String, Fault> {
        let status = response.status().as_u16();
        *self.statuses.entry(status).or_default() += 1;
        let text = response.body_mut().read_to_string()?;
        match status {
            200..300 => Ok(text),
            429 => Err(Fault::Overloaded),
            _ => Err(Fault::Error(text)),
        }
    }
}
