//! Running, routing, polling and cancelling jobs.

use std::num::NonZeroUsize;

use axum::body::Bytes;
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query, State};
use axum::http::header::{CONTENT_TYPE, LOCATION, RETRY_AFTER};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use joulemux_engine::{Cancel, IdempotencyKey, JobStatus, JobSummary, Request};
use serde::Deserialize;
use serde_json::json;
use utoipa_axum::routes;

use super::{Answer, Caller, JSON, JsonPayload, Problem, REPLAYED, Role, Routes, Service, json};

const DEFAULT_PAGE_ENTRIES: usize = 100;
const MAX_PAGE_ENTRIES: usize = 1000;
const POLL_AFTER_S: &str = "1";

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(run_job, list_jobs))
        .routes(routes!(get_job, cancel_job))
        .routes(routes!(get_transcript))
        .routes(routes!(route_job))
}

/// Run a job
#[utoipa::path(post, path = "/v1/jobs", tag = "jobs", request_body = ref("#/components/schemas/Job"),
    params(
        ("Prefer" = Option<String>, Header, nullable = false, description = "`respond-async` queues the job"),
        ("Idempotency-Key" = Option<String>, Header, nullable = false, description = "A repeat gets the first answer")),
    responses(
        (status = 200, description = "The result", body = ref("#/components/schemas/JobResult")),
        (status = 202, description = "Queued; poll `Location`", body = ref("#/components/schemas/JobSummary"))))]
async fn run_job(State(service): State<Service>, caller: Caller, headers: HeaderMap, body: JsonPayload) -> Answer {
    let is_async = headers.get_all("prefer").iter().any(|value| prefers(value.as_bytes(), "respond-async"));
    let key_header = headers.get("idempotency-key").cloned();
    // Hyper drops this future when the client leaves.
    let attendance = CancelOnDrop::default();
    let cancel = attendance.0.clone();
    let run = move |service: &Service| {
        let read = |json: &[u8]| -> Result<_, Problem> {
            let key = key_header.as_ref().map(|value| IdempotencyKey::new(value.as_bytes(), "/v1/jobs", json));
            Ok((parse_job(service, json, &caller)?, key.transpose()?))
        };
        if is_async {
            return body.parse(|json| -> Answer {
                let (request, key) = read(json)?;
                Ok(accepted(&service.desk.enqueue(request, json, key)?))
            });
        }
        let (request, key) = body.parse(read)?;
        // A client that sent a key may be back for the answer.
        let request = if key.is_none() { request.with_cancel(cancel) } else { request };
        Ok(respond(service.desk.run(request, key)?))
    };
    service.blocking(run).await
}

/// Where a job would run now
#[utoipa::path(post, path = "/v1/route", tag = "jobs", request_body = ref("#/components/schemas/Job"),
    responses((status = 200, description = "The route", body = ref("#/components/schemas/JobRoute"))))]
async fn route_job(State(service): State<Service>, caller: Caller, body: JsonPayload) -> Answer {
    let decide = move |service: &Service| {
        let route = service.desk.route(body.parse(|json| parse_job(service, json, &caller))?)?;
        Ok(json(&json!({"fabric": route.fabric, "route": route})))
    };
    service.blocking(decide).await
}

#[derive(Deserialize)]
struct JobQuery {
    status: Option<JobStatus>,
    cursor: Option<String>,
    limit: Option<NonZeroUsize>,
}

/// List your jobs, the newest first
#[utoipa::path(get, path = "/v1/jobs", tag = "jobs",
    params(
        ("status" = Option<String>, Query, description = "Only jobs with this status"),
        ("cursor" = Option<String>, Query, description = "The `next_cursor` of the page before"),
        ("limit" = Option<usize>, Query, minimum = 1, description = "100 by default, and at most 1,000")),
    responses((status = 200, description = "A page", body = ref("#/components/schemas/JobPage"))))]
async fn list_jobs(
    State(service): State<Service>,
    caller: Caller,
    query: Result<Query<JobQuery>, QueryRejection>,
) -> Answer {
    let Query(JobQuery { status, cursor, limit }) = query?;
    let list = move |service: &Service| {
        Ok(json(&service.desk.jobs(caller.name(), status, cursor.as_deref(), page_entries(limit))?))
    };
    service.blocking(list).await
}

/// Poll a job
#[utoipa::path(get, path = "/v1/jobs/{id}", tag = "jobs", params(("id" = String, Path)),
    responses((status = 200, description = "Its status, or its result", body = ref("#/components/schemas/JobState"))))]
async fn get_job(State(service): State<Service>, caller: Caller, id: Result<Path<String>, PathRejection>) -> Answer {
    let Path(id) = id?;
    service.blocking(move |service| Ok(respond(service.desk.job(caller.name(), &id)?))).await
}

/// Cancel a job
#[utoipa::path(delete, path = "/v1/jobs/{id}", tag = "jobs", params(("id" = String, Path)),
    responses((status = 200, description = "The job as it now stands", body = ref("#/components/schemas/JobState"))))]
async fn cancel_job(State(service): State<Service>, caller: Caller, id: Result<Path<String>, PathRejection>) -> Answer {
    let Path(id) = id?;
    service.blocking(move |service| Ok(respond(service.desk.cancel(caller.name(), &id)?))).await
}

/// Fetch the transcript of a generation
#[utoipa::path(get, path = "/v1/jobs/{id}/transcript", tag = "jobs", params(("id" = String, Path)),
    responses((status = 200, description = "The receipt's subject", body = ref("#/components/schemas/Transcript"))))]
async fn get_transcript(
    State(service): State<Service>,
    caller: Caller,
    id: Result<Path<String>, PathRejection>,
) -> Answer {
    let Path(id) = id?;
    let transcript = service.blocking(move |service| Ok(service.desk.transcript(caller.name(), &id)?)).await?;
    Ok(([(CONTENT_TYPE, JSON)], transcript).into_response())
}

pub(super) fn page_entries(limit: Option<NonZeroUsize>) -> usize {
    limit.map_or(DEFAULT_PAGE_ENTRIES, |limit| limit.get().min(MAX_PAGE_ENTRIES))
}

fn parse_job(service: &Service, json: &[u8], caller: &Caller) -> Result<Request, Problem> {
    let request = service.engine.parse(json)?;
    if request.needs_operator() {
        caller.require(Role::Operator)?;
    }
    Ok(request.with_caller(caller.name().into()))
}

fn respond(answer: joulemux_engine::Answer) -> Response {
    let repeat = answer.is_repeat().then_some(REPLAYED);
    let poll = (!answer.is_final()).then_some([(RETRY_AFTER, POLL_AFTER_S)]);
    (repeat, poll, [(CONTENT_TYPE, JSON)], Bytes::from_owner(answer)).into_response()
}

fn accepted(job: &JobSummary) -> Response {
    let location = [(LOCATION, format!("/v1/jobs/{}", job.id()))];
    let hints = [(RETRY_AFTER.as_str(), POLL_AFTER_S), ("preference-applied", "respond-async")];
    (StatusCode::ACCEPTED, location, hints, json(job)).into_response()
}

#[derive(Default)]
struct CancelOnDrop(Cancel);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

/// Whether an RFC 7240 `Prefer` header lists a preference. A comma inside quotes divides nothing.
fn prefers(header: &[u8], name: &str) -> bool {
    let (mut is_quoted, mut is_escaped) = (false, false);
    let divides = |&byte: &u8| {
        is_quoted ^= byte == b'"' && !is_escaped;
        is_escaped = is_quoted && byte == b'\\' && !is_escaped;
        byte == b',' && !is_quoted
    };
    let mut names = header.split(divides).filter_map(|preference| preference.split(|byte| b"=;".contains(byte)).next());
    names.any(|listed| listed.trim_ascii().eq_ignore_ascii_case(name.as_bytes()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::http::seeded())]

        #[test]
        fn a_preference_counts_only_as_a_name_in_the_list(
            mut listed in prop::collection::vec(r#" ?(wait=10|x-respond-async|a; respond-async|a="(\\"|\\\\|b)*, respond-async, ") ?"#, 0..4),
            wanted in "[ \t]?(?i-u:respond-async)( |;a=b|=)?",
            place in any::<prop::sample::Index>(),
        ) {
            prop_assert!(!prefers(listed.join(",").as_bytes(), "respond-async"));
            listed.insert(place.index(listed.len() + 1), wanted);
            prop_assert!(prefers(listed.join(",").as_bytes(), "respond-async"));
        }
    }
}
