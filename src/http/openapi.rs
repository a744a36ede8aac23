//! `/openapi.json`: paths from the handlers' annotations, and bodies from the JSON Schemas in `schemas/`.

use axum::Router;
use axum::body::Bytes;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use serde_json::{Map, Value, json};

use super::{JSON, Routes, Service};

/// Each file maps names to schemas, which a handler names as `ref("#/components/schemas/NAME")`.
const SCHEMAS: [&str; 6] = [
    include_str!("schemas/service.json"),
    include_str!("schemas/jobs.json"),
    include_str!("schemas/tensors.json"),
    include_str!("schemas/openai.json"),
    include_str!("schemas/fabrics.json"),
    include_str!("schemas/log.json"),
];

/// Adds the route that describes the others.
pub(super) fn describe(routes: Routes) -> Router<Service> {
    let (router, description) = routes.split_for_parts();
    let mut document = json!(description);
    let schemas: Map<String, Value> = SCHEMAS
        .into_iter()
        .flat_map(|file| serde_json::from_str::<Map<String, Value>>(file).expect("a schema file is a JSON object"))
        .collect();
    document["components"]["schemas"] = schemas.into();
    let document = Bytes::from(format!("{document}\n"));
    router.route("/openapi.json", get(async || ([(CONTENT_TYPE, JSON)], document)))
}
