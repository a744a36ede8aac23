//! The requests that a download needs. Redirects are followed here, so that the token goes to
//! the hub's own origin and never to a storage host.

use std::env;
use std::io::ErrorKind;
use std::time::Duration;

use serde::Deserialize;
use ureq::http::{Method, Request, Response};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy};

use super::Folders;
use super::retry::RequestError;
use crate::Error;
use crate::files::is_plain;

const MAX_REDIRECTS: usize = 5;
/// In the order in which `ureq` tries them.
const PROXY_VARIABLES: [&str; 6] = ["ALL_PROXY", "all_proxy", "HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"];

pub(super) struct HubClient<'a> {
    agent: Agent,
    hub_url: &'a str,
    token: Option<&'a str>,
}

/// What the hub says of one file.
pub(super) enum FileLookup {
    Found(RemoteFile),
    /// The commit exists, and has no such file.
    NotInCommit,
    /// Any other 404. It may come from a proxy or an outage, so it must not be remembered.
    NotFound,
}

pub(super) struct RemoteFile {
    url: String,
    pub(super) commit: String,
    pub(super) etag: String,
}

/// What the hub says of one revision.
#[derive(Deserialize)]
pub(super) struct RepoListing {
    sha: Option<String>,
    siblings: Vec<ListedFile>,
}

#[derive(Deserialize)]
struct ListedFile {
    rfilename: String,
}

impl RepoListing {
    pub(super) fn commit(&self) -> Option<&str> {
        self.sha.as_deref().filter(|commit| is_plain(commit))
    }

    pub(super) fn files(self) -> Vec<String> {
        self.siblings.into_iter().map(|sibling| sibling.rfilename).collect()
    }
}

impl RemoteFile {
    pub(super) fn failed(&self, detail: impl Into<String>) -> Error {
        failed(&self.url, detail)
    }
}

impl<'a> HubClient<'a> {
    /// `None` when offline.
    pub(super) fn new(folders: &'a Folders) -> Option<Self> {
        let hub_url = folders.hub_url.as_deref()?.trim_end_matches('/');
        let timeout = Some(folders.hub_timeout);
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(timeout)
            .timeout_connect(timeout)
            .timeout_per_read(timeout)
            .timeout_per_write(timeout)
            .user_agent(concat!("joulemux/", env!("CARGO_PKG_VERSION")));
        Some(Self { agent: config.build().into(), hub_url, token: folders.hub_token.as_deref() })
    }

    pub(super) fn look_up(&self, repository: &str, revision: &str, file: &str) -> Result<FileLookup, RequestError> {
        let url = format!("{}/{repository}/resolve/{}/{file}", self.hub_url, revision.replace('/', "%2F"));
        let mut response = self.follow(Method::HEAD, &url, 0)?;
        // The hub gives a reason for each 404. Mirrors may not, and then the list of files decides, or a second 404.
        if response.status() == 404 && header(&response, "x-error-code").is_none() {
            match self.is_listed(repository, revision, file) {
                Some(true) => return Err(self.refusal(&url, &response)),
                Some(false) => return Ok(FileLookup::NotInCommit),
                None => response = self.follow(Method::HEAD, &url, 0)?,
            }
        }
        match (response.status().as_u16(), commit_and_etag(&response)) {
            (404, _) if header(&response, "x-error-code") == Some("EntryNotFound") => Ok(FileLookup::NotInCommit),
            (404, _) => Ok(FileLookup::NotFound),
            (200..=399, Some((commit, etag))) => {
                Ok(FileLookup::Found(RemoteFile { commit: commit.into(), etag: etag.into(), url }))
            }
            (200..=399, None) => Err(failed(&url, "the hub's answer does not name the file; check HF_ENDPOINT").into()),
            _ => Err(self.refusal(&url, &response)),
        }
    }

    /// `None` if the hub gives no list of the revision's files.
    fn is_listed(&self, repository: &str, revision: &str, file: &str) -> Option<bool> {
        Some(self.list(repository, revision).ok()??.files().iter().any(|listed| listed == file))
    }

    /// `None` if the hub has no such revision.
    pub(super) fn list(&self, repository: &str, revision: &str) -> Result<Option<RepoListing>, RequestError> {
        let url = format!("{}/api/models/{repository}/revision/{}", self.hub_url, revision.replace('/', "%2F"));
        let response = self.follow(Method::GET, &url, 0)?;
        let body = match response.status().as_u16() {
            200 => response.into_body().read_to_vec().map_err(|error| no_response(&url, &error))?,
            404 => return Ok(None),
            _ => return Err(self.refusal(&url, &response)),
        };
        let no_list = |_| failed(&url, "the hub's answer lists no files; check HF_ENDPOINT").into();
        serde_json::from_slice(&body).map(Some).map_err(no_list)
    }

    /// The file from `first_byte` on, or all of it if the server will not do that. Returns where the body begins.
    pub(super) fn get(&self, remote: &RemoteFile, first_byte: u64) -> Result<(u64, Body), RequestError> {
        let response = self.follow(Method::GET, &remote.url, first_byte)?;
        let range = header(&response, "content-range").unwrap_or_default();
        match response.status().as_u16() {
            200 => Ok((0, response.into_body())),
            206 if range.starts_with(&format!("bytes {first_byte}-")) => Ok((first_byte, response.into_body())),
            // Nothing is left to send, as when the last run ended while it checked the digest.
            416 if first_byte > 0 => Ok((first_byte, Body::builder().data([]))),
            206 if first_byte > 0 => self.get(remote, 0),
            _ => Err(self.refusal(&remote.url, &response)),
        }
    }

    /// The first response that is no redirect, or that tells a `HEAD` request what it needs.
    fn follow(&self, method: Method, first_url: &str, first_byte: u64) -> Result<Response<Body>, RequestError> {
        check_proxy().map_err(|detail| failed(first_url, detail))?;
        let mut url = first_url.to_owned();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = Request::builder().method(&method).uri(&url);
            if let Some(token) = self.token
                && origin(&url).eq_ignore_ascii_case(origin(self.hub_url))
            {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if first_byte > 0 {
                request = request.header("range", format!("bytes={first_byte}-"));
            }
            let invalid = |error| failed(first_url, format!("{error}; check HF_ENDPOINT and HF_TOKEN"));
            let response =
                self.agent.run(request.body(()).map_err(invalid)?).map_err(|error| no_response(first_url, &error))?;
            // The headers that name the blob are on the redirect to the storage host.
            let is_enough = method == Method::HEAD && commit_and_etag(&response).is_some();
            url = match header(&response, "location") {
                Some(location) if response.status().is_redirection() && !is_enough => resolve(&url, location),
                _ => return Ok(response),
            };
        }
        Err(failed(first_url, "too many redirects").into())
    }

    fn refusal(&self, url: &str, response: &Response<Body>) -> RequestError {
        let detail = match (response.status().as_u16(), self.token) {
            (401 | 403, None) => "there is no such model, or it is private or gated and needs HF_TOKEN".into(),
            (401, Some(_)) => "the hub does not accept the token; check HF_TOKEN".into(),
            (403, Some(_)) => "the token has no access to this model; accept its terms on the hub".into(),
            // A 404 comes here only for a file that the hub has just named.
            (status @ (404 | 408 | 429 | 500..), _) => {
                let pause = header(response, "retry-after").and_then(|seconds| seconds.parse().ok());
                let error = failed(url, format!("the hub answered {status}; try again later"));
                return RequestError::Transient(error, pause.map(Duration::from_secs));
            }
            (status, _) => format!("the hub answered {status}"),
        };
        failed(url, detail).into()
    }
}

fn failed(url: &str, detail: impl Into<String>) -> Error {
    Error::Download { url: url.into(), detail: detail.into() }
}

/// For a request that got no response.
fn no_response(url: &str, cause: &ureq::Error) -> RequestError {
    use ureq::Error::{ConnectProxyFailed, ConnectionFailed, HostNotFound, Io, Protocol, Timeout};
    let error = failed(url, format!("{cause}; to use only the cache, set HF_HUB_OFFLINE=1"));
    match cause {
        // This is how a certificate is refused.
        Io(cause) if cause.kind() == ErrorKind::InvalidData => error.into(),
        Io(_) | Timeout(_) | HostNotFound | ConnectionFailed | ConnectProxyFailed(_) | Protocol(_) => {
            RequestError::Transient(error, None)
        }
        _ => error.into(),
    }
}

/// `ureq` passes over a proxy that it cannot use, and would connect directly. The address may hold a password.
fn check_proxy() -> Result<(), String> {
    let set = |name| Some((name, env::var_os(name).filter(|value| !value.is_empty())?));
    match PROXY_VARIABLES.into_iter().find_map(set) {
        Some((name, address)) if address.to_str().is_none_or(|address| Proxy::new(address).is_err()) => {
            Err(format!("{name} is not the address of an HTTP or SOCKS proxy"))
        }
        _ => Ok(()),
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn commit_and_etag(response: &Response<Body>) -> Option<(&str, &str)> {
    let etag =
        header(response, "x-linked-etag").or(header(response, "etag"))?.trim_start_matches("W/").trim_matches('"');
    Some((header(response, "x-repo-commit")?, etag)).filter(|(commit, etag)| is_plain(commit) && is_plain(etag))
}

/// The scheme, host and port, as they are spelled. Another spelling of the hub only loses the token.
fn origin(url: &str) -> &str {
    let host_start = url.find("://").map_or(0, |scheme_end| scheme_end + 3);
    &url[..url[host_start..].find('/').map_or(url.len(), |host_bytes| host_start + host_bytes)]
}

/// The hub redirects to whole addresses and to paths of its own.
fn resolve(url: &str, location: &str) -> String {
    if location.starts_with('/') { format!("{}{location}", origin(url)) } else { location.into() }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use ureq::http::Uri;

    use super::*;

    proptest! {
        #![proptest_config(joulemux_testing::proptest_config(1024))]

        #[test]
        fn what_has_the_hubs_origin_has_its_scheme_host_and_port(
            location in "(https?://(hub\\.test)?|/)[@:./?#a1\\\\]{0,6}(hub\\.test)?[:/1]{0,2}",
        ) {
            let url = resolve("https://hub.test/owner/name", &location);
            if origin(&url) == "https://hub.test" && let Ok(uri) = url.parse::<Uri>() {
                let parts = (uri.scheme_str(), uri.host(), uri.port_u16());
                prop_assert_eq!(parts, (Some("https"), Some("hub.test"), None));
            }
            prop_assert!(!location.starts_with('/') || origin(&url) == "https://hub.test");
        }
    }
}
