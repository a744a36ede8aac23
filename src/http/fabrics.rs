//! The fabrics: their admission, their costs, and measuring them.

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use joulemux_engine::{BenchRequest, JobError};
use serde_json::json;
use utoipa_axum::routes;

use super::{Answer, Caller, JsonPayload, Role, Routes, Service, json};

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(list_fabrics))
        .routes(routes!(readmit_fabric))
        .routes(routes!(list_costs))
        .routes(routes!(statistics))
        .routes(routes!(calibrate))
        .routes(routes!(bench))
}

fn fabrics(service: &Service) -> Response {
    let engine = &service.engine;
    let fabrics = [engine.fabrics(), engine.remote_fabrics()].concat();
    let mut list = json!({"fabrics": fabrics, "calibration_faults": engine.calibration_faults()});
    engine.membership().into_iter().for_each(|membership| list["cluster"] = json!(membership));
    json(&list)
}

/// List the fabrics, with the reason and the fix for each that is missing
#[utoipa::path(get, path = "/v1/fabrics", tag = "fabrics",
    responses((status = 200, description = "Every fabric", body = ref("#/components/schemas/Fabrics"))))]
async fn list_fabrics(State(service): State<Service>) -> Response {
    fabrics(&service)
}

/// Test a quarantined fabric again, and give it work if it passes (operators)
#[utoipa::path(post, path = "/v1/fabrics/{id}/readmit", tag = "fabrics", params(("id" = String, Path, example = "cpu")),
    responses((status = 200, description = "It is admitted", body = ref("#/components/schemas/Fabrics"))))]
async fn readmit_fabric(
    State(service): State<Service>,
    caller: Caller,
    id: Result<Path<String>, PathRejection>,
) -> Answer {
    caller.require(Role::Operator)?;
    let Path(id) = id?;
    service.blocking(move |service| Ok(service.engine.readmit(&id).map(|()| fabrics(service))?)).await
}

/// List what the router has learned, by fabric, operation, size and thread count
#[utoipa::path(get, path = "/v1/costs", tag = "fabrics",
    responses((status = 200, description = "Every cost", body = ref("#/components/schemas/Costs"))))]
async fn list_costs(State(service): State<Service>) -> Response {
    json(&json!({"costs": service.engine.costs()}))
}

/// Totals since the service started, and their last hour
#[utoipa::path(get, path = "/v1/statistics", tag = "fabrics",
    responses((status = 200, description = "Energy, jobs and load", body = ref("#/components/schemas/Statistics"))))]
async fn statistics(State(service): State<Service>) -> Response {
    json(&service.engine.statistics())
}

/// Calibrate every fabric afresh, whenever the machine is idle (operators)
#[utoipa::path(post, path = "/v1/calibrate", tag = "fabrics",
    responses((status = 202, description = "`calibrating` shows the progress", body = ref("#/components/schemas/Fabrics"))))]
async fn calibrate(State(service): State<Service>, caller: Caller) -> Answer {
    caller.require(Role::Operator)?;
    let start = |service: &Service| {
        service.engine.calibrate();
        Ok((StatusCode::ACCEPTED, fabrics(service)).into_response())
    };
    service.blocking(start).await
}

/// Measure one piece of work alone on one fabric, while jobs wait (operators)
#[utoipa::path(post, path = "/v1/bench", tag = "fabrics", request_body = ref("#/components/schemas/BenchRequest"),
    responses((status = 200, description = "Its time and energy", body = ref("#/components/schemas/BenchResult"))))]
async fn bench(State(service): State<Service>, caller: Caller, body: JsonPayload) -> Answer {
    caller.require(Role::Operator)?;
    let parse = |json: &[u8]| {
        serde_json::from_slice::<BenchRequest>(json).map_err(|error| {
            JobError::new(
                if error.is_data() { "invalid" } else { "malformed" },
                format!("the body is no benchmark: {error}"),
            )
        })
    };
    service.blocking(move |service| Ok(json(&service.engine.bench(&body.parse(parse)?)?))).await
}
