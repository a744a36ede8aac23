//! How a command finds and calls the service that holds the data folder.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use joulemux_protocol::{JobError, ProblemDetails};
use joulemux_receipts::PublicKeys;
use joulemux_storage::{TOKEN_FILE, URL_FILE};
use joulemux_util::fs::{Durability, FileMode, write_atomic};
use serde::Serialize;
use serde::de::DeserializeOwned;
use ureq::http::Response;
use ureq::{Agent, Body, RequestBuilder};

use super::error::ApiError;

const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

/// The files that tell commands which find the folder locked how to reach its service. They go when this is dropped.
pub(super) struct AddressFiles {
    data_dir: PathBuf,
}

impl AddressFiles {
    pub(super) fn write(data_dir: &Path, url: &str, token: Option<&str>) -> Result<Self> {
        let files = Self { data_dir: data_dir.into() };
        // The token comes first, since a command that finds the URL reads it at once.
        if let Some(token) = token {
            files.write_one(TOKEN_FILE, token)?;
        }
        files.write_one(URL_FILE, url)?;
        Ok(files)
    }

    fn write_one(&self, name: &str, text: &str) -> Result<()> {
        write_atomic(&self.data_dir.join(name), text.as_bytes(), FileMode::Private, Durability::Volatile)
            .with_context(|| format!("cannot write the service's address into {}", self.data_dir.display()))
    }
}

impl Drop for AddressFiles {
    /// A file that stays does no harm, since the next process to lock the folder removes it.
    fn drop(&mut self) {
        for name in [URL_FILE, TOKEN_FILE] {
            let _ = fs::remove_file(self.data_dir.join(name));
        }
    }
}

/// Calls the service with an operator's rights.
pub(super) struct ServiceClient {
    url: String,
    token: Option<String>,
    agent: Agent,
}

impl ServiceClient {
    /// The service that holds this folder. An address left by a crash may have become another's.
    pub(super) fn find(data_dir: &Path) -> Option<Self> {
        let url = fs::read_to_string(data_dir.join(URL_FILE)).ok()?;
        let token = fs::read_to_string(data_dir.join(TOKEN_FILE)).ok();
        let agent: Agent = Agent::config_builder().proxy(None).http_status_as_error(false).build().into();
        let probe = agent.get(format!("{url}/v1/keys")).config().timeout_global(Some(PROBE_TIMEOUT)).build();
        let served_keys: PublicKeys = read_json(successful(probe.call()).ok()?).ok()?;
        let own_keys = PublicKeys::load(data_dir).ok()?;
        (served_keys.origin() == own_keys.origin()).then_some(Self { url, token, agent })
    }

    pub(super) fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        let request = self.authorize(self.agent.get(format!("{}{path}", self.url)));
        read_json(successful(request.call())?)
    }

    pub(super) fn post<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T> {
        read_json(self.post_for_stream(path, body)?)
    }

    pub(super) fn post_empty<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        read_json(self.send(path, &[])?)
    }

    /// Returns as soon as the answer begins.
    pub(super) fn post_for_stream(&self, path: &str, body: &impl Serialize) -> Result<Body> {
        self.send(path, &serde_json::to_vec(body)?)
    }

    fn send(&self, path: &str, json: &[u8]) -> Result<Body> {
        let request = self.authorize(self.agent.post(format!("{}{path}", self.url)));
        successful(request.content_type("application/json").send(json))
    }

    fn authorize<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        match &self.token {
            Some(token) => request.header("authorization", format!("Bearer {token}")),
            None => request,
        }
    }
}

fn read_json<T: DeserializeOwned>(mut body: Body) -> Result<T> {
    let json = body.with_config().limit(u64::MAX).read_to_vec()?;
    Ok(serde_json::from_slice(&json)?)
}

/// The body of a success, or else the problem as an [`ApiError`].
fn successful(response: Result<Response<Body>, ureq::Error>) -> Result<Body> {
    let (head, body) = response.context("cannot reach the service that holds the data folder")?.into_parts();
    if head.status.is_success() {
        return Ok(body);
    }
    let problem: ProblemDetails = read_json(body).with_context(|| format!("the service answered {}", head.status))?;
    Err(ApiError(JobError::new(problem.code, problem.detail)).into())
}
