//! What a supervisor or a load balancer asks. Neither route takes a thread or a token.

use axum::extract::State;
use axum::response::Response;
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::routes;

use crate::http::reply::{Reply, json};
use crate::http::service::{Routes, Service};

/// The result of a health check that has passed.
#[derive(Serialize, ToSchema)]
struct Health {
    #[schema(inline)]
    status: HealthStatus,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum HealthStatus {
    Alive,
    Ready,
}

pub(super) fn routes() -> Routes {
    Routes::default().routes(routes!(alive)).routes(routes!(ready))
}

/// Whether the process answers
#[utoipa::path(get, path = "/healthz", tag = "service",
    responses((status = 200, description = "It is alive", body = Health)))]
async fn alive() -> Response {
    json(&Health { status: HealthStatus::Alive })
}

/// Whether a fabric is admitted and the models are loaded
#[utoipa::path(get, path = "/readyz", tag = "service",
    responses((status = 200, description = "It is ready for jobs", body = Health)))]
async fn ready(State(service): State<Service>) -> Reply {
    service.engine.check_ready()?;
    Ok(json(&Health { status: HealthStatus::Ready }))
}
