//! The fabrics: their admission, their costs, and measuring them.

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use joulemux_protocol::{BenchRequest, BenchResult, CostList, FabricList, Statistics};
use utoipa_axum::routes;

use crate::http::access::{Caller, Role};
use crate::http::payload::JsonPayload;
use crate::http::reply::{Reply, json};
use crate::http::service::{Routes, Service};

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(list_fabrics))
        .routes(routes!(readmit_fabric))
        .routes(routes!(list_costs))
        .routes(routes!(statistics))
        .routes(routes!(calibrate))
        .routes(routes!(bench))
}

/// List the fabrics, with the reason and the fix for each that is missing
#[utoipa::path(get, path = "/v1/fabrics", tag = "fabrics",
    responses((status = 200, description = "Every fabric", body = FabricList)))]
async fn list_fabrics(State(service): State<Service>) -> Response {
    json(&fabric_list(&service))
}

/// Test a quarantined fabric again, and give it work if it passes (operators)
#[utoipa::path(post, path = "/v1/fabrics/{id}/readmit", tag = "fabrics", params(("id" = String, Path, example = "cpu")),
    responses((status = 200, description = "It is admitted", body = FabricList)))]
async fn readmit_fabric(
    State(service): State<Service>,
    caller: Caller,
    id: Result<Path<String>, PathRejection>,
) -> Reply {
    caller.require(Role::Operator)?;
    let Path(id) = id?;
    service.blocking(move |service| Ok(service.engine.readmit(&id)?)).await?;
    Ok(json(&fabric_list(&service)))
}

/// List what the router has learned, by fabric, operation, size and thread count
#[utoipa::path(get, path = "/v1/costs", tag = "fabrics",
    responses((status = 200, description = "Every cost", body = CostList)))]
async fn list_costs(State(service): State<Service>) -> Response {
    json(&CostList { costs: service.engine.costs() })
}

/// Totals since the service started, and their last hour
#[utoipa::path(get, path = "/v1/statistics", tag = "fabrics",
    responses((status = 200, description = "Energy, jobs and load", body = Statistics)))]
async fn statistics(State(service): State<Service>) -> Response {
    json(&service.engine.statistics())
}

/// Calibrate every fabric afresh, whenever the machine is idle (operators)
#[utoipa::path(post, path = "/v1/calibrate", tag = "fabrics",
    responses((status = 202, description = "`calibrating` shows the progress", body = FabricList)))]
async fn calibrate(State(service): State<Service>, caller: Caller) -> Reply {
    caller.require(Role::Operator)?;
    let start = |service: &Service| {
        service.engine.calibrate();
        Ok((StatusCode::ACCEPTED, json(&fabric_list(service))).into_response())
    };
    service.blocking(start).await
}

/// Measure one piece of work alone on one fabric, while jobs wait (operators)
#[utoipa::path(post, path = "/v1/bench", tag = "fabrics", request_body = BenchRequest,
    responses((status = 200, description = "Its time and energy", body = BenchResult)))]
async fn bench(State(service): State<Service>, caller: Caller, body: JsonPayload) -> Reply {
    caller.require(Role::Operator)?;
    let measure = move |service: &Service| {
        let request: BenchRequest = body.parse_as("benchmark")?;
        Ok(json(&service.engine.bench(&request)?))
    };
    service.blocking(measure).await
}

fn fabric_list(service: &Service) -> FabricList {
    FabricList {
        fabrics: service.api.fabrics(),
        calibration_faults: service.engine.calibration_faults(),
        cluster: service.api.membership(),
    }
}
