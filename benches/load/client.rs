//! One keep-alive connection to loopback.

use std::collections::BTreeMap;
use std::time::Duration;

use ureq::http::Response;
use ureq::{Agent, Body, RequestBuilder};

/// Bounds every wait, so that a run ends even if the service hangs.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Debug)]
pub(crate) enum RequestError {
    /// A 429, which is a fair answer to load.
    Overloaded,
    Failed(String),
}

impl std::fmt::Display for RequestError {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Overloaded => f.write_str("429"),
            Self::Failed(cause) => f.write_str(cause),
        }
    }
}

impl std::error::Error for RequestError {}

impl From<ureq::Error> for RequestError {
    fn from(error: ureq::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

pub(crate) struct Connection {
    agent: Agent,
    url: String,
    credentials: Option<String>,
    pub(crate) statuses: BTreeMap<u16, u64>,
}

impl Connection {
    pub(crate) fn new(port: u16, token: Option<&str>) -> Self {
        // With a global timeout, ureq would start a thread to resolve the address of each request.
        let config = Agent::config_builder()
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .timeout_connect(Some(TIMEOUT))
            .timeout_send_body(Some(TIMEOUT))
            .timeout_recv_response(Some(TIMEOUT))
            .timeout_recv_body(Some(TIMEOUT));
        Self {
            agent: config.build().into(),
            url: format!("http://127.0.0.1:{port}"),
            credentials: token.map(|token| format!("Bearer {token}")),
            statuses: BTreeMap::new(),
        }
    }

    pub(crate) fn get(&mut self, path: &str) -> Result<String, RequestError> {
        self.read(self.authorize(self.agent.get(format!("{}{path}", self.url))).call()?)
    }

    pub(crate) fn post(&mut self, path: &str, headers: &[(&str, &str)], body: &[u8]) -> Result<String, RequestError> {
        let mut request = self.authorize(self.agent.post(format!("{}{path}", self.url)));
        for &(name, value) in headers {
            request = request.header(name, value);
        }
        self.read(request.send(body)?)
    }

    fn authorize<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        match &self.credentials {
            Some(credentials) => request.header("authorization", credentials),
            None => request,
        }
    }

    fn read(&mut self, mut response: Response<Body>) -> Result<String, RequestError> {
        let status = response.status().as_u16();
        *self.statuses.entry(status).or_default() += 1;
        let text = response.body_mut().read_to_string()?;
        match status {
            200..300 => Ok(text),
            429 => Err(RequestError::Overloaded),
            _ => Err(RequestError::Failed(text)),
        }
    }
}
