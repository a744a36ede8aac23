//! The two requests that a download needs. Redirects are followed here, so that the token goes to
//! the hub's own origin and never to a storage host.

use std::io::{Read, Write};
use std::path::Path;
use std::time::Duration;

use sha2::{Digest, Sha256};
use ureq::http::{Method, Request, Response};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::draft::Draft;
use crate::model::is_plain;
use crate::{Error, Progress};

const MAX_REDIRECTS: usize = 5;

pub(super) struct Client<'a> {
    agent: Agent,
    hub_url: &'a str,
    token: Option<&'a str>,
}

/// What the hub says of one file.
pub(super) struct Remote {
    url: String,
    pub(super) commit: String,
    pub(super) etag: String,
}

impl<'a> Client<'a> {
    pub(super) fn new(hub_url: &'a str, token: Option<&'a str>) -> Self {
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_connect(Some(Duration::from_secs(20)))
            .timeout_recv_response(Some(Duration::from_secs(300)))
            .user_agent(concat!("joulemux/", env!("CARGO_PKG_VERSION")));
        Self { agent: config.build().into(), hub_url: hub_url.trim_end_matches('/'), token }
    }

    /// `None` if the repository, the revision or the file does not exist.
    pub(super) fn look_up(&self, repository: &str, revision: &str, file: &str) -> Result<Option<Remote>, Error> {
        let url = format!("{}/{repository}/resolve/{}/{file}", self.hub_url, revision.replace('/', "%2F"));
        let failed = |detail: String| Error::Download { url: url.clone(), detail };
        // The headers that name the blob are on the redirect to the storage host, so that is not followed.
        let response = self.follow(Method::HEAD, &url, |response| commit_and_etag(response).is_some());
        let response =
            response.map_err(|error| failed(format!("{error}; to use only the cache, set HF_HUB_OFFLINE=1")))?;
        match (response.status().as_u16(), commit_and_etag(&response)) {
            (404, _) => Ok(None),
            (200..=399, Some((commit, etag))) => Ok(Some(Remote { commit: commit.into(), etag: etag.into(), url })),
            (200..=399, None) => Err(failed("the hub's answer does not name the file; check HF_ENDPOINT".into())),
            (status, _) => Err(failed(self.explain(status))),
        }
    }

    pub(super) fn download(
        &self,
        remote: &Remote,
        task: &str,
        blob: &Path,
        progress: &dyn Fn(Progress<'_>),
    ) -> Result<(), Error> {
        let failed = |detail: String| Error::Download { url: remote.url.clone(), detail };
        let response = self.follow(Method::GET, &remote.url, |_| false).map_err(failed)?;
        if response.status() != 200 {
            return Err(failed(self.explain(response.status().as_u16())));
        }
        let total_bytes = response.body().content_length().unwrap_or(0);
        let (mut body, mut draft) = (response.into_body().into_reader(), Draft::of(blob).map_err(Error::file(blob))?);
        let (mut digest, mut buffer, mut done_bytes) = (Sha256::new(), vec![0; 1 << 20], 0);
        while let read @ 1.. = body.read(&mut buffer).map_err(|error| failed(format!("{error}; try again")))? {
            draft.write_all(&buffer[..read]).map_err(Error::file(blob))?;
            digest.update(&buffer[..read]);
            done_bytes += read as u64;
            progress(Progress { task, done_bytes, total_bytes: total_bytes.max(done_bytes) });
        }
        // A large file's name is its SHA-256. A small one's is a git id, and TLS has to vouch for it.
        if remote.etag.len() == 64 && hex::encode(digest.finalize()) != remote.etag {
            return Err(failed("the file arrived damaged; try again".into()));
        }
        draft.publish().map_err(Error::file(blob))
    }

    /// The first response that is `enough`, or that is no redirect.
    fn follow(&self, method: Method, url: &str, enough: fn(&Response<Body>) -> bool) -> Result<Response<Body>, String> {
        let mut url = url.to_owned();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = Request::builder().method(&method).uri(&url);
            if let Some(token) = self.token.filter(|_| origin(&url).eq_ignore_ascii_case(origin(self.hub_url))) {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            let request = request.body(()).map_err(|error| format!("{error}; check HF_ENDPOINT and HF_TOKEN"))?;
            let response = self.agent.run(request).map_err(|error| error.to_string())?;
            url = match header(&response, "location").filter(|_| response.status().is_redirection()) {
                Some(location) if !enough(&response) => resolve(&url, location),
                _ => return Ok(response),
            };
        }
        Err("too many redirects".into())
    }

    fn explain(&self, status: u16) -> String {
        match (status, self.token) {
            (401 | 403, None) => "there is no such model, or it is private or gated and needs HF_TOKEN".into(),
            (401, Some(_)) => "the hub does not accept the token; check HF_TOKEN".into(),
            (403, Some(_)) => "the token has no access to this model; accept its terms on the hub".into(),
            _ => format!("the hub answered {status}"),
        }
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
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn what_has_the_hubs_origin_has_its_scheme_host_and_port(
            location in "(https?://(hub\\.test)?|/)[@:./?#a1\\\\]{0,6}(hub\\.test)?[:/1]{0,2}",
        ) {
            let url = resolve("https://hub.test/owner/name", &location);
            if let (true, Ok(uri)) = (origin(&url) == "https://hub.test", url.parse::<Uri>()) {
                let parts = (uri.scheme_str(), uri.host(), uri.port_u16());
                prop_assert_eq!(parts, (Some("https"), Some("hub.test"), None));
            }
            prop_assert!(!location.starts_with('/') || origin(&url) == "https://hub.test");
        }
    }
}
