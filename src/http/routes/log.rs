//! Receipts, keys and the tiled log.

use std::cmp::Reverse;

use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query, State};
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use joulemux_engine::log_error;
use joulemux_protocol::{EnergySummary, ErrorCode, JobError};
use joulemux_receipts::{Bundle, EntryFilter, ListedEntry, LogFile, PublicKeys, WitnessedCheckpoints};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use crate::http::access::{Caller, Role};
use crate::http::problem::Problem;
use crate::http::reply::{JSON, Reply, json};
use crate::http::service::{Routes, Service};

const DEFAULT_LIMIT: usize = 50;
const MAX_LIMIT: usize = 500;
const NEVER_CACHED: &str = "no-store";

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(list_receipts))
        .routes(routes!(get_receipt))
        .routes(routes!(get_keys))
        .routes(routes!(rotate_keys))
        .routes(routes!(get_checkpoint))
        .routes(routes!(get_witnessed))
        .routes(routes!(get_tile))
        .routes(routes!(get_envelopes))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct ReceiptQuery {
    /// The kind of entry, or `all`. The default is `receipt`, a job's.
    kind: Option<String>,
    /// Such as `gemm`
    op: Option<String>,
    /// A fabric's id, or a kind such as `cuda`
    fabric: Option<String>,
    /// Such as `failed`
    status: Option<String>,
    /// The energy's method, such as `measured`
    method: Option<String>,
    /// A caller's name. Only auditors see another's receipts.
    caller: Option<String>,
    /// The `next_cursor` of the page before
    #[param(pattern = "^[0-9]{1,18}$")]
    cursor: Option<String>,
    /// The most entries on the page
    #[param(minimum = 1, maximum = 500, default = 50)]
    limit: Option<usize>,
}

/// Some entries of the log, the newest first.
#[derive(Serialize, ToSchema)]
struct ReceiptList {
    receipts: Vec<ReceiptSummary>,
    /// Pass it as `cursor` for the next page. It is null on the last.
    #[schema(required)]
    next_cursor: Option<String>,
}

/// An entry of the log, in brief.
#[derive(Serialize, ToSchema)]
struct ReceiptSummary {
    /// Such as `receipt` or `admission`.
    kind: String,
    /// Its place in the log.
    log_index: u64,
    #[serde(flatten)]
    #[schema(inline)]
    predicate: PredicateSummary,
}

/// An unsigned copy of those of these fields that the entry's predicate has.
#[derive(Serialize, Deserialize, ToSchema)]
struct PredicateSummary {
    id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    caller: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    op: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    fabric: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    finished_at: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    energy: Option<EnergySummary>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(inline)]
    timing: Option<TimingSummary>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(inline)]
    model: Option<ModelSummary>,
}

#[derive(Serialize, Deserialize, ToSchema)]
struct TimingSummary {
    run_us: u64,
}

#[derive(Serialize, Deserialize, ToSchema)]
struct ModelSummary {
    name: String,
}

/// List receipts, newest first
#[utoipa::path(get, path = "/v1/receipts", tag = "log", params(ReceiptQuery),
    responses((status = 200, description = "A page of summaries", body = ReceiptList)))]
async fn list_receipts(
    State(service): State<Service>,
    caller: Caller,
    query: Result<Query<ReceiptQuery>, QueryRejection>,
) -> Reply {
    let Query(query) = query?;
    let limit = query.limit.unwrap_or(DEFAULT_LIMIT);
    if !(1..=MAX_LIMIT).contains(&limit) {
        return Err(JobError::invalid(format!("{limit} is not from 1 to {MAX_LIMIT}")).in_field("limit").into());
    }
    let not_a_cursor = |_| JobError::invalid("it is not a cursor; pass the `next_cursor` of a page").in_field("cursor");
    let before = query.cursor.as_deref().map(str::parse).transpose().map_err(not_a_cursor)?;
    if query.caller.as_deref().is_some_and(|asked| asked != caller.name()) {
        caller.require(Role::Auditor)?;
    }
    let list = move |service: &Service| {
        let filter = EntryFilter {
            kind: Some(query.kind.as_deref().unwrap_or("receipt")).filter(|kind| *kind != "all"),
            caller: None,
            op: query.op.as_deref(),
            fabric: query.fabric.as_deref(),
            status: query.status.as_deref(),
            method: query.method.as_deref(),
            before,
        };
        let callers = match &query.caller {
            Some(asked) => vec![Some(asked.as_str())],
            None => visible_to(&caller),
        };
        let mut receipts = Vec::new();
        for caller in callers {
            // One more than a page tells whether there is another.
            let listed = service.engine.log().reader().list(&EntryFilter { caller, ..filter }, limit + 1, summarize);
            for summary in listed.map_err(log_error)? {
                receipts.push(summary?);
            }
        }
        Ok(json(&first_page(receipts, limit)))
    };
    service.blocking(list).await
}

fn summarize(ListedEntry { index, kind, predicate }: ListedEntry) -> Result<ReceiptSummary, Problem> {
    let predicate = PredicateSummary::deserialize(predicate).map_err(|error| {
        Problem::new(ErrorCode::Internal, format!("entry {index} of the log cannot be read: {error}"))
    })?;
    Ok(ReceiptSummary { kind, log_index: index, predicate })
}

fn first_page(mut receipts: Vec<ReceiptSummary>, limit: usize) -> ReceiptList {
    receipts.sort_by_key(|summary| Reverse(summary.log_index));
    let next_cursor = if receipts.len() > limit { Some(receipts[limit - 1].log_index.to_string()) } else { None };
    receipts.truncate(limit);
    ReceiptList { receipts, next_cursor }
}

/// The names whose entries a caller may see. `None` is everybody, and the machine's own entries have an empty name.
fn visible_to(caller: &Caller) -> Vec<Option<&str>> {
    if caller.has(Role::Auditor) {
        vec![None]
    } else if caller.has(Role::Operator) {
        vec![Some(caller.name()), Some("")]
    } else {
        vec![Some(caller.name())]
    }
}

/// Fetch the receipt of a job, or another entry of the log
#[utoipa::path(get, path = "/v1/receipts/{id}", tag = "log", params(("id" = String, Path, description = "The job's or the entry's id")),
    responses((status = 200, description = "A Sigstore bundle", body = Bundle)))]
async fn get_receipt(State(service): State<Service>, caller: Caller, id: Result<Path<String>, PathRejection>) -> Reply {
    let Path(id) = id?;
    let find = move |service: &Service| {
        for name in visible_to(&caller) {
            if let Some(bundle) = service.jobs.receipt(&id, name)? {
                return Ok(([(CONTENT_TYPE, JSON)], bundle.to_string()).into_response());
            }
        }
        Err(Problem::new(ErrorCode::NotFound, format!("no receipt has the id {id:?}; /v1/receipts lists yours")))
    };
    service.blocking(find).await
}

/// Fetch the keys that receipts are checked with
#[utoipa::path(get, path = "/v1/keys", tag = "log",
    responses((status = 200, description = "The public keys", body = PublicKeys)))]
async fn get_keys(State(service): State<Service>) -> Response {
    ([(CACHE_CONTROL, NEVER_CACHED)], json(&service.api.public_keys())).into_response()
}

/// Replace the receipt key (operators)
#[utoipa::path(post, path = "/v1/keys/rotate", tag = "log",
    responses((status = 200, description = "The public keys, with the new one", body = PublicKeys)))]
async fn rotate_keys(State(service): State<Service>, caller: Caller) -> Reply {
    caller.require(Role::Operator)?;
    let rotate = |service: &Service| {
        let keys = service.engine.log().rotate().map_err(log_error)?;
        tracing::info!(key_id = keys.key_id(), first_index = keys.first_index(), "rotated the receipt key");
        Ok(json(&service.api.public_keys()))
    };
    service.blocking(rotate).await
}

/// Fetch the latest checkpoint
#[utoipa::path(get, path = "/log/checkpoint", tag = "log",
    responses((status = 200, description = "A C2SP signed note", content_type = "text/plain", body = String)))]
async fn get_checkpoint(State(service): State<Service>) -> Reply {
    log_file(service, "checkpoint".into(), "text/plain; charset=utf-8", "public").await
}

/// Fetch the checkpoints that this node and the others have cosigned for each other
#[utoipa::path(get, path = "/log/witnessed", tag = "log",
    responses((status = 200, description = "Signed notes", body = WitnessedCheckpoints)))]
async fn get_witnessed(State(service): State<Service>) -> Reply {
    log_file(service, "witnessed".into(), JSON, "public").await
}

/// Fetch a tile of hashes or of leaves
#[utoipa::path(get, path = "/log/tile/{*path}", tag = "log",
    params(("path" = String, Path, description = "`L/N` or `entries/N`, with `.p/W` for a partial tile", example = "0/000.p/1")),
    responses((status = 200, description = "A C2SP tile", content_type = "application/octet-stream")))]
async fn get_tile(State(service): State<Service>, path: Result<Path<String>, PathRejection>) -> Reply {
    log_file(service, format!("tile/{}", path?.0), "application/octet-stream", "public").await
}

/// Fetch the envelopes of an entry tile (auditors)
#[utoipa::path(get, path = "/log/envelopes/{*tile}", tag = "log",
    params(("tile" = String, Path, description = "As in the entry tile's path, or a plain number", example = "0")),
    responses((status = 200, description = "One DSSE envelope on each line", content_type = "application/jsonl")))]
async fn get_envelopes(
    State(service): State<Service>,
    caller: Caller,
    tile: Result<Path<String>, PathRejection>,
) -> Reply {
    caller.require(Role::Auditor)?;
    log_file(service, format!("envelopes/{}", tile?.0), "application/jsonl", "private").await
}

async fn log_file(service: Service, path: String, content_type: &'static str, cache_scope: &'static str) -> Reply {
    let read = move |service: &Service| {
        let Some(LogFile { bytes, is_immutable }) = service.engine.log().reader().get(&path).map_err(log_error)? else {
            // The tile may exist a moment later, so no cache may keep this answer.
            let detail =
                format!("the log has no {path}; a tile that is not full has a path such as tile/0/000.p/WIDTH");
            return Ok(([(CACHE_CONTROL, NEVER_CACHED)], Problem::new(ErrorCode::NotFound, detail)).into_response());
        };
        let caching = if is_immutable { &format!("{cache_scope}, max-age=31536000, immutable") } else { NEVER_CACHED };
        Ok(([(CONTENT_TYPE, content_type), (CACHE_CONTROL, caching)], bytes).into_response())
    };
    service.blocking(read).await
}
