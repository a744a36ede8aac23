//! The fabrics and their admission.

use axum::extract::State;
use axum::response::Response;
use serde_json::json;
use utoipa_axum::routes;

use super::{Routes, Service, json};

pub(super) fn routes() -> Routes {
    Routes::default().routes(routes!(list_fabrics))
}

/// List the fabrics, with the reason and the fix for each that is missing
#[utoipa::path(get, path = "/v1/fabrics", tag = "fabrics", responses((status = 200, description = "Every fabric")))]
async fn list_fabrics(State(service): State<Service>) -> Response {
    json(&json!({"fabrics": service.engine.fabrics()}))
}
