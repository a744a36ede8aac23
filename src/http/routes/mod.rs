//! The handlers of joulemux's own routes, and the router that holds every route.

#[cfg(feature = "webgpu")]
mod conformance;
mod fabrics;
mod health;
mod jobs;
mod log;
mod metrics;
mod models;
mod openapi;
mod page;
mod tensors;
mod ui;

use axum::Router;
use axum::http::{Method, Uri};
use joulemux_protocol::ErrorCode;

use super::openai;
use super::problem::Problem;
use super::service::Service;

pub(super) fn router() -> Router<Service> {
    let routes = jobs::routes()
        .merge(tensors::routes())
        .merge(openai::routes())
        .merge(models::routes())
        .merge(fabrics::routes())
        .merge(log::routes())
        .merge(health::routes())
        .merge(metrics::routes())
        .merge(ui::routes());
    #[cfg(feature = "webgpu")]
    let routes = routes.merge(conformance::routes());
    openapi::with_description(routes).fallback(no_route).method_not_allowed_fallback(wrong_method)
}

async fn no_route(uri: Uri) -> Problem {
    Problem::new(ErrorCode::NotFound, format!("there is no route {}; /openapi.json lists the routes", uri.path()))
}

async fn wrong_method(method: Method, uri: Uri) -> Problem {
    Problem::new(ErrorCode::MethodNotAllowed, format!("{} does not take {method}; see the Allow header", uri.path()))
}
