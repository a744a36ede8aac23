//! The HTTP API. Tokio only moves bytes here: whatever blocks or computes goes to a plain thread.

mod access;
mod fabrics;
mod health;
mod jobs;
mod limits;
mod log;
mod memory;
mod metrics;
pub(crate) mod openai;
mod openapi;
mod payload;
mod problem;
mod server;
mod service;
mod tensors;
mod ui;

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::http::{Method, Uri};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use utoipa_axum::router::OpenApiRouter;

pub(crate) use access::{Access, Tls, Tokens};
use access::{Caller, Role};
pub(crate) use limits::Limits;
use payload::{JsonPayload, Payload};
use problem::Problem;
pub(crate) use server::{Server, bind};
pub(crate) use service::Service;

const JSON: &str = "application/json";
/// Marks the answer that an earlier request with the same idempotency key got.
const REPLAYED: [(&str, &str); 1] = [("idempotent-replayed", "true")];

type Answer = Result<Response, Problem>;
type Routes = OpenApiRouter<Service>;

fn router() -> Router<Service> {
    let modules = [
        jobs::routes,
        tensors::routes,
        openai::routes,
        fabrics::routes,
        log::routes,
        health::routes,
        metrics::routes,
        ui::routes,
    ];
    openapi::describe(modules.into_iter().fold(Routes::default(), |all, routes| all.merge(routes())))
        .fallback(async |uri: Uri| {
            Problem::new("not_found", format!("there is no route {}; /openapi.json lists the routes", uri.path()))
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            Problem::new("method_not_allowed", format!("{} does not take {method}; see the Allow header", uri.path()))
        })
}

fn json(value: &impl Serialize) -> Response {
    let mut body = serde_json::to_vec(value).expect("answers are plain data");
    body.push(b'\n');
    ([(CONTENT_TYPE, JSON)], body).into_response()
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}
