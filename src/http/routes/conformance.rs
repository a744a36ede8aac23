//! The conformance corpus, for a WebGPU device that is not the service's own.

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use joulemux_engine::{LaunchList, LaunchListIndex, LaunchLists};
use utoipa_axum::routes;

use crate::http::reply::{Reply, json};
use crate::http::service::{Routes, Service};

pub(super) fn routes() -> Routes {
    Routes::default().routes(routes!(get_shaders)).routes(routes!(get_launch_list))
}

/// Fetch a set of WGSL kernels, and the index of the corpus
#[utoipa::path(get, path = "/v1/conformance/{kernels}", tag = "fabrics",
    params(("kernels" = String, Path, description = "`invocation` or `workgroup`", example = "workgroup")),
    responses((status = 200, description = "Shaders and lists", body = LaunchListIndex)))]
async fn get_shaders(State(service): State<Service>, kernels: Result<Path<String>, PathRejection>) -> Reply {
    let lists = LaunchLists::new(&kernels?.0)?;
    service.blocking(move |_| Ok(json(&lists.index()))).await
}

/// Fetch the launches of a conformance case, and what they must give
#[utoipa::path(get, path = "/v1/conformance/{kernels}/{number}", tag = "fabrics",
    params(
        ("kernels" = String, Path, description = "`invocation` or `workgroup`", example = "workgroup"),
        ("number" = usize, Path, description = "A place in the index's `lists`", example = 1)),
    responses((status = 200, description = "One list", body = LaunchList)))]
async fn get_launch_list(State(service): State<Service>, path: Result<Path<(String, usize)>, PathRejection>) -> Reply {
    let Path((kernels, number)) = path?;
    let lists = LaunchLists::new(&kernels)?;
    service.blocking(move |_| Ok(json(&lists.list(number)?))).await
}
