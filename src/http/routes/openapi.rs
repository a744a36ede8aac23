//! `/openapi.json`, which is derived from the handlers' annotations and the types that they name.

use axum::Router;
use axum::body::Bytes;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use joulemux_protocol::ProblemDetails;
use utoipa::openapi::path::Operation;
use utoipa::openapi::schema::AnyOf;
use utoipa::openapi::security::{HttpAuthScheme, HttpBuilder, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{Content, OpenApi, PathItem, Ref, RefOr, ResponseBuilder, Schema};
use utoipa::{OpenApi as _, ToSchema};

use crate::http::access::is_open;
use crate::http::openai::StreamEvent;
use crate::http::problem::PROBLEM_JSON;
use crate::http::reply::JSON;
use crate::http::service::{Routes, Service};

const PROBLEM_RESPONSE: &str = "Problem";
const TOKEN_SCHEME: &str = "token";

/// Its `info` comes from the package.
#[derive(utoipa::OpenApi)]
#[openapi(components(schemas(ProblemDetails, StreamEvent)))]
struct Base;

/// Adds the route that describes the others.
pub(super) fn with_description(routes: Routes) -> Router<Service> {
    let (router, mut document) = Routes::with_openapi(Base::openapi()).merge(routes).split_for_parts();
    add_components(&mut document);
    for (route, mut item) in std::mem::take(&mut document.paths.paths) {
        for operation in operations(&mut item) {
            add_shared_parts(&route, operation);
        }
        // OpenAPI has no wildcards.
        document.paths.paths.insert(route.replace("{*", "{"), item);
    }
    let document = Bytes::from(document.to_json().expect("the description is plain data") + "\n");
    router.route("/openapi.json", get(async || ([(CONTENT_TYPE, JSON)], document)))
}

fn add_components(document: &mut OpenApi) {
    let components = document.components.get_or_insert_default();
    let problem = ResponseBuilder::new()
        .description("Why there is no result. A 429 or 503 comes with `Retry-After`.")
        .content(PROBLEM_JSON, Content::new(Some(Ref::from_schema_name(ProblemDetails::name()))));
    components.responses.insert(PROBLEM_RESPONSE.into(), problem.into());

    let token = HttpBuilder::new()
        .scheme(HttpAuthScheme::Bearer)
        .description(Some("Needed if the service was started with `--tokens`"));
    components.add_security_scheme(TOKEN_SCHEME, SecurityScheme::Http(token.build()));

    // utoipa describes every enum with `oneOf`, but a value may fit several variants of an untagged one.
    for schema in components.schemas.values_mut() {
        if let RefOr::T(Schema::OneOf(variants)) = schema {
            let mut any_of = AnyOf::new();
            any_of.items = std::mem::take(&mut variants.items);
            any_of.description = variants.description.take();
            *schema = RefOr::T(Schema::AnyOf(any_of));
        }
    }
}

fn operations(item: &mut PathItem) -> impl Iterator<Item = &mut Operation> {
    [&mut item.get, &mut item.post, &mut item.put, &mut item.patch, &mut item.delete].into_iter().flatten()
}

fn add_shared_parts(route: &str, operation: &mut Operation) {
    for statuses in ["4XX", "5XX"] {
        operation.responses.responses.insert(statuses.into(), Ref::from_response_name(PROBLEM_RESPONSE).into());
    }
    let security = operation.security.insert(Vec::new());
    if !is_open(route) {
        security.push(SecurityRequirement::new(TOKEN_SCHEME, Vec::<String>::new()));
    }
}
