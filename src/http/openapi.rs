//! `/openapi.json`: paths from the handlers' annotations, and bodies from the JSON Schemas in `schemas/`.

use axum::Router;
use axum::body::Bytes;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use serde_json::{Map, Value, json};

use super::{JSON, Routes, Service, access};

/// Each file maps names to schemas, which a handler names as `ref("#/components/schemas/NAME")`.
const SCHEMAS: [&str; 7] = [
    include_str!("schemas/service.json"),
    include_str!("schemas/jobs.json"),
    include_str!("schemas/tensors.json"),
    include_str!("schemas/openai.json"),
    include_str!("schemas/fabrics.json"),
    include_str!("schemas/log.json"),
    include_str!("schemas/ui.json"),
];

/// Adds the route that describes the others.
pub(super) fn describe(routes: Routes) -> Router<Service> {
    let (router, description) = routes.split_for_parts();
    let paths = description.paths.paths.into_iter().map(|(route, item)| describe_path(&route, json!(item)));
    let schemas = SCHEMAS
        .into_iter()
        .flat_map(|file| serde_json::from_str::<Map<String, Value>>(file).expect("a schema file is a JSON object"));
    let document = json!({
        "openapi": "3.1.0",
        "info": {
            "title": "joulemux",
            "version": env!("CARGO_PKG_VERSION"),
            "description": env!("CARGO_PKG_DESCRIPTION"),
            "license": {"name": env!("CARGO_PKG_LICENSE"), "identifier": env!("CARGO_PKG_LICENSE")},
        },
        "paths": Map::from_iter(paths),
        "components": {
            "schemas": Map::from_iter(schemas),
            "responses": {"Problem": {
                "description": "Why there is no result. A 429 or 503 comes with `Retry-After`.",
                "content": {"application/problem+json": {"schema": {"$ref": "#/components/schemas/Problem"}}},
            }},
            "securitySchemes": {"token": {
                "type": "http",
                "scheme": "bearer",
                "description": "Needed if the service was started with `--tokens`",
            }},
        },
    });
    let document = Bytes::from(format!("{document}\n"));
    router.route("/openapi.json", get(async || ([(CONTENT_TYPE, JSON)], document)))
}

/// Adds what all operations share.
fn describe_path(route: &str, mut item: Value) -> (String, Value) {
    for operation in item.as_object_mut().into_iter().flat_map(Map::values_mut) {
        for statuses in ["4XX", "5XX"] {
            operation["responses"][statuses] = json!({"$ref": "#/components/responses/Problem"});
        }
        operation["security"] = if access::is_open(route) { json!([]) } else { json!([{"token": []}]) };
    }
    // OpenAPI has no wildcards.
    (route.replace("{*", "{"), item)
}
