//! The files of `web-ui/` that a browser loads, as they were when the binary was built.

use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, ETAG, IF_NONE_MATCH, REFERRER_POLICY};
use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use axum::routing::get;
use joulemux_protocol::ErrorCode;
use rust_embed::{Embed, EmbeddedFile};

use crate::http::problem::Problem;
use crate::http::reply::Reply;
use crate::http::service::Routes;

/// Nothing inline and nothing from elsewhere. With no Trusted Types policy, no string can become markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

#[derive(Embed)]
#[folder = "web-ui/src"]
#[prefix = "src/"]
struct Sources;

#[derive(Embed)]
#[folder = "web-ui/vendor"]
#[prefix = "vendor/"]
struct Vendored;

pub(super) fn routes() -> Routes {
    Routes::default().route("/", get(get_page)).route("/ui/{*path}", get(get_file))
}

async fn get_page(headers: HeaderMap) -> Reply {
    serve("src/index.html", &headers)
}

async fn get_file(path: Result<Path<String>, PathRejection>, headers: HeaderMap) -> Reply {
    let Path(path) = path?;
    serve(&path, &headers)
}

/// A browser asks again on each load, so that it never mixes the modules of two versions.
fn serve(path: &str, request: &HeaderMap) -> Reply {
    let Some(file) = find(path) else {
        return Err(Problem::new(ErrorCode::NotFound, format!("the web UI has no file {path:?}")));
    };
    let tag = format!("\"{}\"", hex::encode(&file.metadata.sha256_hash()[..16]));
    let headers = [
        (CONTENT_TYPE, content_type(path)),
        (CONTENT_SECURITY_POLICY, POLICY),
        (REFERRER_POLICY, "no-referrer"),
        (CACHE_CONTROL, "no-cache"),
        (ETAG, &tag),
    ];
    let cached_tags = request.get(IF_NONE_MATCH).and_then(|tags| tags.to_str().ok());
    if cached_tags.is_some_and(|tags| tags.contains(&tag)) {
        return Ok((StatusCode::NOT_MODIFIED, headers).into_response());
    }
    Ok((headers, file.data).into_response())
}

fn find(path: &str) -> Option<EmbeddedFile> {
    // Only the type checker reads these.
    if path.ends_with(".d.ts") {
        return None;
    }
    Sources::get(path).or_else(|| Vendored::get(path))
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
