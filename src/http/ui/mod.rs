//! The web UI: its files, and the launch lists that let a browser run the conformance corpus.

#[cfg(feature = "webgpu")]
mod conformance;
mod files;

use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, ETAG, IF_NONE_MATCH, REFERRER_POLICY};
use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use axum::routing::get;
use sha2::{Digest, Sha256};

use super::{Answer, Problem, Routes};

/// Nothing inline and nothing from elsewhere. With no Trusted Types policy, no string can become markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

pub(super) fn routes() -> Routes {
    let page = async |headers: HeaderMap| file("src/index.html", &headers);
    let part = async |path: Result<Path<String>, PathRejection>, headers: HeaderMap| file(&path?.0, &headers);
    let routes = Routes::default().route("/", get(page)).route("/ui/{*path}", get(part));
    #[cfg(feature = "webgpu")]
    let routes = routes.merge(conformance::routes());
    routes
}

/// A browser asks again on each load, so that it never mixes the modules of two versions.
fn file(path: &str, request: &HeaderMap) -> Answer {
    let text =
        files::find(path).ok_or_else(|| Problem::new("not_found", format!("the web UI has no file {path:?}")))?;
    let tag =
        format!("\"{:x}\"", u128::from_be_bytes(*Sha256::digest(text).first_chunk().expect("a digest has 32 bytes")));
    let is_current =
        request.get(IF_NONE_MATCH).and_then(|tags| tags.to_str().ok()).is_some_and(|tags| tags.contains(&tag));
    let headers = [
        (CONTENT_TYPE, content_type(path)),
        (CONTENT_SECURITY_POLICY, POLICY),
        (REFERRER_POLICY, "no-referrer"),
        (CACHE_CONTROL, "no-cache"),
        (ETAG, &tag),
    ];
    Ok(if is_current { (StatusCode::NOT_MODIFIED, headers).into_response() } else { (headers, text).into_response() })
}

fn content_type(path: &str) -> &'static str {
    match path.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("js") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/plain; charset=utf-8",
    }
}
