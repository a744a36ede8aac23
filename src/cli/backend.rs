//! Reaches whoever holds the data folder: a running service, or else an engine in this process.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, bail};
use joulemux_engine::{Config, Engine, Error, FabricReport, Request, Status, TOKEN_FILE, URL_FILE};
use joulemux_receipts::PublicKeys;
use serde::Deserialize;
use serde_json::Value;
use tempfile::NamedTempFile;
use ureq::http::Response;
use ureq::{Agent, RequestBuilder};

use super::progress;

const POLL: Duration = Duration::from_millis(100);

pub(super) enum Backend {
    Local(Box<Engine>),
    Service(Service),
}

/// The service that holds the data folder, reached with an operator's rights.
pub(super) struct Service {
    url: String,
    token: Option<String>,
    agent: Agent,
}

impl Service {
    pub(super) fn get(&self, path: &str) -> Result<String> {
        text(accepted(self.authorize(self.agent.get(format!("{}{path}", self.url))).call())?)
    }

    pub(super) fn post(&self, path: &str, json: &str) -> Result<String> {
        text(self.post_for_stream(path, json)?)
    }

    /// Returns as soon as the answer begins.
    pub(super) fn post_for_stream(&self, path: &str, json: &str) -> Result<ureq::Body> {
        let request = self.authorize(self.agent.post(format!("{}{path}", self.url)));
        accepted(request.content_type("application/json").send(json))
    }

    fn authorize<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        match &self.token {
            Some(token) => request.header("authorization", format!("Bearer {token}")),
            None => request,
        }
    }
}

/// The files that tell commands which find the folder locked how to reach its service. They go when this is dropped.
pub(super) struct Signpost(PathBuf);

impl Signpost {
    pub(super) fn put_up(data_dir: &Path, url: &str, token: Option<&str>) -> Result<Self> {
        let signpost = Self(data_dir.into());
        // A temporary file is its owner's alone, and appears whole.
        let write = |name: &str, text: &str| -> io::Result<()> {
            let mut file = NamedTempFile::new_in(data_dir)?;
            file.write_all(text.as_bytes())?;
            Ok(file.persist(data_dir.join(name)).map(drop)?)
        };
        let written = token.map_or(Ok(()), |token| write(TOKEN_FILE, token)).and_then(|()| write(URL_FILE, url));
        written.with_context(|| format!("cannot write the service's address into {}", data_dir.display()))?;
        Ok(signpost)
    }
}

impl Drop for Signpost {
    /// A file that stays does no harm, since the next process to lock the folder removes it.
    fn drop(&mut self) {
        for name in [URL_FILE, TOKEN_FILE] {
            let _ = fs::remove_file(self.0.join(name));
        }
    }
}

impl Backend {
    /// Waits while another command holds the folder.
    pub(super) fn reach(config: &Config) -> Result<Self> {
        let mut announced = false;
        loop {
            match Engine::start(config.clone()) {
                Ok(engine) => return Ok(Self::Local(Box::new(engine))),
                Err(Error::Locked(_)) => {}
                Err(error) => return Err(error.into()),
            }
            if let Some(service) = Self::service(&config.data_dir) {
                return Ok(service);
            }
            if !std::mem::replace(&mut announced, true) {
                eprintln!("waiting for the joulemux process that holds {}", config.data_dir.display());
            }
            thread::sleep(POLL);
        }
    }

    /// The service that holds this folder. An address left by a crash may now be another's.
    fn service(data_dir: &Path) -> Option<Self> {
        let url = fs::read_to_string(data_dir.join(URL_FILE)).ok()?;
        let token = fs::read_to_string(data_dir.join(TOKEN_FILE)).ok();
        let agent: Agent = Agent::config_builder().proxy(None).http_status_as_error(false).build().into();
        let request = agent.get(format!("{url}/v1/keys")).config().timeout_global(Some(Duration::from_secs(5))).build();
        let keys: PublicKeys = serde_json::from_str(&text(accepted(request.call()).ok()?).ok()?).ok()?;
        (keys.origin() == PublicKeys::load(data_dir).ok()?.origin()).then_some(Self::Service(Service {
            url,
            token,
            agent,
        }))
    }

    /// Runs a job, and returns the response's JSON.
    pub(super) fn run(&self, job: &Value) -> Result<String> {
        let job = job.to_string();
        match self {
            Self::Service(service) => service.post("/v1/jobs", &job),
            Self::Local(engine) => {
                let request = Request::parse(job.as_bytes()).map_err(|error| refusal(error.code, &error.detail))?;
                progress::load_models(engine)?;
                // One job is worth the wait for every candidate: there is no next one to do better.
                self.fabrics()?;
                let response = engine.run(request).map_err(|error| refusal(error.code, &error.detail))?;
                Ok(serde_json::to_string(&response)?)
            }
        }
    }

    /// Every fabric of this machine, once none is still starting.
    pub(super) fn fabrics(&self) -> Result<Vec<FabricReport>> {
        Ok(self.all_fabrics()?.into_iter().filter(|fabric| fabric.node.is_none()).collect())
    }

    /// Those, and the fabrics of the other nodes.
    pub(super) fn all_fabrics(&self) -> Result<Vec<FabricReport>> {
        #[derive(Deserialize)]
        struct List {
            fabrics: Vec<FabricReport>,
        }
        for poll in 0u32.. {
            let reports = match self {
                Self::Local(engine) => engine.fabrics(),
                Self::Service(service) => serde_json::from_str::<List>(&service.get("/v1/fabrics")?)?.fabrics,
            };
            match reports.iter().find(|report| report.status == Status::Starting && report.node.is_none()) {
                None => return Ok(reports),
                Some(_) if poll == 300 => {
                    eprintln!("testing and timing the fabrics; the results are kept for next time")
                }
                Some(_) => {}
            }
            thread::sleep(POLL / 10);
        }
        bail!("the fabrics never finished starting")
    }
}

/// One of the API's errors, from a service or from an engine in this process.
#[derive(Debug, Deserialize)]
pub(super) struct Refused {
    pub(super) code: String,
    pub(super) detail: String,
}

impl std::fmt::Display for Refused {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} ({})", self.detail, self.code)
    }
}

impl std::error::Error for Refused {}

pub(super) fn refusal(code: &str, detail: &str) -> anyhow::Error {
    Refused { code: code.into(), detail: detail.into() }.into()
}

fn text(mut body: ureq::Body) -> Result<String> {
    Ok(body.with_config().limit(u64::MAX).read_to_string()?)
}

fn accepted(response: Result<Response<ureq::Body>, ureq::Error>) -> Result<ureq::Body> {
    let (head, body) = response.context("cannot reach the service that holds the data folder")?.into_parts();
    if head.status.is_success() {
        return Ok(body);
    }
    let Refused { code, detail } =
        serde_json::from_str(&text(body)?).with_context(|| format!("the service answered {}", head.status))?;
    Err(refusal(&code, &detail))
}
