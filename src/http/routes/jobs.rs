//! Running, routing, polling and cancelling jobs.

use std::num::NonZeroUsize;

use axum::body::Bytes;
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query, State};
use axum::http::header::{CONTENT_TYPE, LOCATION, RETRY_AFTER};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use joulemux_engine::{Cancel, Job, random_seed};
use joulemux_jobs::{Answer, IdempotencyKey, Submission};
use joulemux_protocol::{
    JobBody, JobPage, JobRequest, JobResponse, JobState, JobStatus, JobSummary, RouteResponse, Transcript,
};
use serde::{Deserialize, Serialize};
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::page::page_entries;
use crate::http::access::Caller;
use crate::http::cancel::CancelOnDrop;
use crate::http::payload::JsonPayload;
use crate::http::problem::Problem;
use crate::http::reply::{JSON, REPLAYED, Reply, json};
use crate::http::service::{Routes, Service};

const POLL_AFTER_S: &str = "1";

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(run_job, list_jobs))
        .routes(routes!(get_job, cancel_job))
        .routes(routes!(get_transcript))
        .routes(routes!(route_job))
}

/// Run a job
#[utoipa::path(post, path = "/v1/jobs", tag = "jobs", request_body = JobBody,
    params(
        ("Prefer" = Option<String>, Header, nullable = false, description = "`respond-async` queues the job"),
        ("Idempotency-Key" = Option<String>, Header, nullable = false, description = "A repeat gets the first answer")),
    responses(
        (status = 200, description = "The result", body = JobResponse),
        (status = 202, description = "Queued; poll `Location`", body = JobSummary)))]
async fn run_job(State(service): State<Service>, caller: Caller, headers: HeaderMap, body: JsonPayload) -> Reply {
    let is_async = headers.get_all("prefer").iter().any(|value| prefers(value.as_bytes(), "respond-async"));
    let key_header = headers.get("idempotency-key").cloned();
    if is_async {
        let enqueue = move |service: &Service| body.parse(|json| enqueue(service, &caller, json, key_header));
        return service.blocking(enqueue).await;
    }
    let cancel = Cancel::default();
    // A client that sent a key may be back for the answer.
    let _guard = if key_header.is_none() { Some(CancelOnDrop(cancel.clone())) } else { None };
    let run = move |service: &Service| {
        let (job, key) =
            body.parse(|json| Ok((read_job(&caller, json, random_seed()?)?, read_key(key_header, json)?)))?;
        Ok(answer_response(service.jobs.run(Job { cancel, ..job }, key)?))
    };
    service.blocking(run).await
}

fn enqueue(service: &Service, caller: &Caller, json_body: &[u8], key_header: Option<HeaderValue>) -> Reply {
    let seed = random_seed()?;
    let job = read_job(caller, json_body, seed)?;
    let key = read_key(key_header, json_body)?;
    let summary = service.jobs.enqueue(Submission { job, json: json_body, seed, key })?;
    let location = [(LOCATION, format!("/v1/jobs/{}", summary.id))];
    let hints = [(RETRY_AFTER.as_str(), POLL_AFTER_S), ("preference-applied", "respond-async")];
    Ok((StatusCode::ACCEPTED, location, hints, json(&summary)).into_response())
}

/// Where a job would run now
#[utoipa::path(post, path = "/v1/route", tag = "jobs", request_body = JobBody,
    responses((status = 200, description = "The route", body = RouteResponse)))]
async fn route_job(State(service): State<Service>, caller: Caller, body: JsonPayload) -> Reply {
    let decide = move |service: &Service| {
        let job = body.parse(|json| read_job(&caller, json, random_seed()?))?;
        Ok(json(&RouteResponse::from(service.jobs.route(job)?)))
    };
    service.blocking(decide).await
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct JobQuery {
    /// Only jobs with this status
    #[param(inline)]
    status: Option<JobStatus>,
    /// The `next_cursor` of the page before
    cursor: Option<String>,
    /// 100 by default, and at most 1,000
    #[param(value_type = Option<usize>, minimum = 1)]
    limit: Option<NonZeroUsize>,
}

/// List your jobs, the newest first
#[utoipa::path(get, path = "/v1/jobs", tag = "jobs", params(JobQuery),
    responses((status = 200, description = "A page", body = JobPage)))]
async fn list_jobs(
    State(service): State<Service>,
    caller: Caller,
    query: Result<Query<JobQuery>, QueryRejection>,
) -> Reply {
    let Query(JobQuery { status, cursor, limit }) = query?;
    let list = move |service: &Service| {
        Ok(json(&service.api.jobs(caller.name(), status, cursor.as_deref(), page_entries(limit))?))
    };
    service.blocking(list).await
}

/// Poll a job
#[utoipa::path(get, path = "/v1/jobs/{id}", tag = "jobs", params(("id" = String, Path)),
    responses((status = 200, description = "Its status, or its result", body = JobState)))]
async fn get_job(State(service): State<Service>, caller: Caller, id: Result<Path<String>, PathRejection>) -> Reply {
    let Path(id) = id?;
    service.blocking(move |service| Ok(state_response(service.api.job(caller.name(), &id)?))).await
}

/// Cancel a job
#[utoipa::path(delete, path = "/v1/jobs/{id}", tag = "jobs", params(("id" = String, Path)),
    responses((status = 200, description = "The job as it now stands", body = JobState)))]
async fn cancel_job(State(service): State<Service>, caller: Caller, id: Result<Path<String>, PathRejection>) -> Reply {
    let Path(id) = id?;
    service.blocking(move |service| Ok(state_response(service.api.cancel(caller.name(), &id)?))).await
}

/// Fetch the transcript of a generation
#[utoipa::path(get, path = "/v1/jobs/{id}/transcript", tag = "jobs", params(("id" = String, Path)),
    responses((status = 200, description = "The receipt's subject", body = Transcript)))]
async fn get_transcript(
    State(service): State<Service>,
    caller: Caller,
    id: Result<Path<String>, PathRejection>,
) -> Reply {
    let Path(id) = id?;
    let transcript = service.blocking(move |service| Ok(service.api.transcript(caller.name(), &id)?)).await?;
    Ok(([(CONTENT_TYPE, JSON)], transcript.as_str().to_owned()).into_response())
}

fn read_job(caller: &Caller, json: &[u8], seed_if_absent: u64) -> Result<Job, Problem> {
    let request = JobRequest::parse(json, seed_if_absent)?;
    caller.authorize(&request)?;
    Ok(Job::new(caller.name(), request)?)
}

fn read_key(header: Option<HeaderValue>, json: &[u8]) -> Result<Option<IdempotencyKey>, Problem> {
    let Some(header) = header else { return Ok(None) };
    Ok(Some(IdempotencyKey::new(header.as_bytes(), "/v1/jobs", json)?))
}

fn answer_response(answer: Answer<impl Serialize>) -> Response {
    let replayed = answer.is_repeat.then_some(REPLAYED);
    (replayed, [(CONTENT_TYPE, JSON)], Bytes::from_owner(answer.into_json())).into_response()
}

fn state_response(answer: Answer<JobState>) -> Response {
    if answer.body.status().is_final() {
        return answer_response(answer);
    }
    ([(RETRY_AFTER, POLL_AFTER_S)], answer_response(answer)).into_response()
}

/// Whether an RFC 7240 `Prefer` header lists a preference. A comma inside quotes divides nothing.
fn prefers(header: &[u8], name: &str) -> bool {
    let mut is_quoted = false;
    let mut is_escaped = false;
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
        #![proptest_config(joulemux_testing::proptest_config(256))]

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
