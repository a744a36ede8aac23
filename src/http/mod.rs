//! The HTTP API. Tokio only moves bytes here: whatever blocks or computes goes to a plain thread.

mod problem;

use std::sync::Arc;

use axum::Router;
use axum::body::{Body, Bytes, HttpBody};
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE};
use axum::http::{HeaderMap, Method, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use joulemux_engine::{Engine, JobError, Request};
use serde::Serialize;
use serde_json::json;
use tokio::sync::Semaphore;

use problem::Problem;

const MAX_BODY_BYTES: usize = 512 << 20;
/// Each request in flight holds a thread, and at most one place in one fabric's queue.
const MAX_REQUESTS_IN_FLIGHT: usize = 256;
const JSON: &str = "application/json";

#[derive(Clone)]
struct Service {
    engine: Arc<Engine>,
    in_flight: Arc<Semaphore>,
}

type Answer = Result<Response, Problem>;

pub(crate) fn router(engine: Arc<Engine>) -> Router {
    Router::new()
        .route("/v1/jobs", post(run_job))
        .route("/v1/route", post(route_job))
        .route("/v1/tensors", post(upload_tensor))
        .route("/v1/tensors/{ref}", get(download_tensor))
        .route("/v1/receipts/{id}", get(receipt))
        .route(
            "/v1/fabrics",
            get(async |State(service): State<Service>| json(&json!({"fabrics": service.engine.fabrics()}))),
        )
        .route("/v1/keys", get(async |State(service): State<Service>| json(service.engine.public_keys())))
        .route("/healthz", get(async || json(&json!({"status": "alive"}))))
        .route("/readyz", get(ready))
        .fallback(async |uri: Uri| {
            Problem::new("not_found", format!("there is no route {}; jobs go to POST /v1/jobs", uri.path()))
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            Problem::new("method_not_allowed", format!("{} does not take {method}; see the Allow header", uri.path()))
        })
        .with_state(Service { engine, in_flight: Arc::new(Semaphore::new(MAX_REQUESTS_IN_FLIGHT)) })
}

async fn run_job(State(service): State<Service>, headers: HeaderMap, body: Body) -> Answer {
    let body = read_body(body).await?;
    service.blocking(move |engine| Ok(json(&engine.run(parse_job(&headers, body)?)?))).await
}

async fn route_job(State(service): State<Service>, headers: HeaderMap, body: Body) -> Answer {
    let body = read_body(body).await?;
    let decide = move |engine: &Engine| {
        let route = engine.route(parse_job(&headers, body)?)?;
        Ok(json(&json!({"fabric": route.fabric, "route": route})))
    };
    service.blocking(decide).await
}

async fn upload_tensor(State(service): State<Service>, body: Body) -> Answer {
    let body = read_body(body).await?;
    service.blocking(move |engine| Ok(json(&engine.upload_tensor(&body)?))).await
}

async fn download_tensor(State(service): State<Service>, name: Result<Path<String>, PathRejection>) -> Answer {
    let Path(name) = name?;
    service
        .blocking(move |engine| Ok(([(CONTENT_TYPE, "application/x-npy")], engine.tensor(&name)?).into_response()))
        .await
}

async fn receipt(State(service): State<Service>, id: Result<Path<String>, PathRejection>) -> Answer {
    let Path(id) = id?;
    service.blocking(move |engine| Ok(([(CONTENT_TYPE, JSON)], engine.receipt(&id)?).into_response())).await
}

async fn ready(State(service): State<Service>) -> Answer {
    service.engine.check_ready()?;
    Ok(json(&json!({"status": "ready"})))
}

impl Service {
    async fn blocking(self, work: impl FnOnce(&Engine) -> Result<Response, JobError> + Send + 'static) -> Answer {
        let busy = |_| {
            Problem::new("overloaded", format!("{MAX_REQUESTS_IN_FLIGHT} requests are in flight; try again shortly"))
        };
        let permit = self.in_flight.try_acquire_owned().map_err(busy)?;
        // The permit goes with the work, which goes on even if the client leaves.
        let answer = tokio::task::spawn_blocking(move || (work(&self.engine), permit).0).await;
        Ok(answer
            .map_err(|_| Problem::new("internal", "the request hit a bug; the service's log has the details"))??)
    }
}

/// Takes the body, so that its memory is free while the job runs.
fn parse_job(headers: &HeaderMap, body: Bytes) -> Result<Request, JobError> {
    // Credentials are not checked here, but they do tell callers apart.
    let caller = headers.get(AUTHORIZATION).map(|value| value.as_bytes().escape_ascii().to_string());
    Ok(Request::parse(&body)?.with_caller(caller.unwrap_or_default()))
}

/// Any content type is accepted, because `curl -d` claims to send a form.
async fn read_body(body: Body) -> Result<Bytes, Problem> {
    let too_large = || Problem::new("too_large", format!("the body is over {MAX_BODY_BYTES} bytes; split the job"));
    if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
        return Err(too_large());
    }
    axum::body::to_bytes(body, MAX_BODY_BYTES).await.map_err(|error| match error.to_string() {
        cause if cause.contains("length limit") => too_large(),
        cause => Problem::new("malformed", format!("the body did not arrive whole: {cause}")),
    })
}

fn json(value: &impl Serialize) -> Response {
    let mut body = serde_json::to_vec(value).expect("answers are plain data");
    body.push(b'\n');
    ([(CONTENT_TYPE, JSON)], body).into_response()
}
