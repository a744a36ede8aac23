//! Running and routing jobs.

use axum::extract::State;
use joulemux_engine::Request;
use serde_json::json;
use utoipa_axum::routes;

use super::{Answer, Caller, JsonPayload, Routes, Service, json};

pub(super) fn routes() -> Routes {
    Routes::default().routes(routes!(run_job)).routes(routes!(route_job))
}

/// Run a job
#[utoipa::path(post, path = "/v1/jobs", tag = "jobs", responses((status = 200, description = "The result")))]
async fn run_job(State(service): State<Service>, caller: Caller, body: JsonPayload) -> Answer {
    let run = move |service: &Service| {
        Ok(json(&service.engine.run(body.parse(Request::parse)?.with_caller(caller.name().into()))?))
    };
    service.blocking(run).await
}

/// Where a job would run now
#[utoipa::path(post, path = "/v1/route", tag = "jobs", responses((status = 200, description = "The route")))]
async fn route_job(State(service): State<Service>, caller: Caller, body: JsonPayload) -> Answer {
    let decide = move |service: &Service| {
        let route = service.engine.route(body.parse(Request::parse)?.with_caller(caller.name().into()))?;
        Ok(json(&json!({"fabric": route.fabric, "route": route})))
    };
    service.blocking(decide).await
}
