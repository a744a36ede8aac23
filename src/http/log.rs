//! Receipts, keys and the tiled log.

use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query, State};
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use joulemux_engine::JobError;
use joulemux_receipts::{Filter, Listed, Published};
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::{Answer, Caller, JSON, Problem, Role, Routes, Service, json};

const DEFAULT_LIMIT: usize = 50;
const MAX_LIMIT: usize = 500;
const NEVER_CACHED: &str = "no-store";

/// What a list repeats of each predicate that has it.
const SUMMARY_FIELDS: [&str; 6] = ["id", "caller", "op", "fabric", "status", "finished_at"];
const SUMMARY_PARTS: [(&str, &[&str]); 3] = [
    ("energy", &["method", "above_idle_uj", "total_uj", "uncertainty_uj"]),
    ("timing", &["run_us"]),
    ("model", &["name"]),
];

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
struct ListQuery {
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

/// List receipts, newest first
#[utoipa::path(get, path = "/v1/receipts", tag = "log", params(ListQuery),
    responses((status = 200, description = "A page of summaries", body = ref("#/components/schemas/ReceiptList"))))]
async fn list_receipts(
    State(service): State<Service>,
    caller: Caller,
    query: Result<Query<ListQuery>, QueryRejection>,
) -> Answer {
    let Query(query) = query?;
    let limit = query.limit.unwrap_or(DEFAULT_LIMIT);
    if !(1..=MAX_LIMIT).contains(&limit) {
        return Err(Problem::new("invalid", format!("limit: {limit} is not from 1 to {MAX_LIMIT}")));
    }
    let not_a_cursor = |_| Problem::new("invalid", "cursor: it is not a cursor; pass the `next_cursor` of a page");
    let before = query.cursor.as_deref().map(str::parse).transpose().map_err(not_a_cursor)?;
    if query.caller.as_deref().is_some_and(|asked| asked != caller.name()) {
        caller.require(Role::Auditor)?;
    }
    let list = move |service: &Service| {
        let filter = Filter {
            kind: Some(query.kind.as_deref().unwrap_or("receipt")).filter(|kind| *kind != "all"),
            caller: None,
            op: query.op.as_deref(),
            fabric: query.fabric.as_deref(),
            status: query.status.as_deref(),
            method: query.method.as_deref(),
            before,
        };
        let mut receipts = Vec::new();
        for caller in query.caller.as_deref().map_or_else(|| visible_to(&caller), |asked| vec![Some(asked)]) {
            // One more than a page tells whether there is another.
            let listed = service.engine.log().reader().list(&Filter { caller, ..filter }, limit + 1, summary);
            receipts.extend(listed.map_err(JobError::from)?);
        }
        receipts.sort_by_key(|summary| std::cmp::Reverse(summary["log_index"].as_u64()));
        let next_cursor = (receipts.len() > limit).then(|| receipts[limit - 1]["log_index"].to_string());
        receipts.truncate(limit);
        Ok(json(&json!({"receipts": receipts, "next_cursor": next_cursor})))
    };
    service.blocking(list).await
}

fn summary(Listed { index, kind, predicate }: Listed) -> Value {
    let pick = |object: &Value, fields: &[&str]| -> Value {
        let present = fields.iter().filter_map(|&field| Some((field.to_owned(), object.get(field)?.clone())));
        Value::Object(present.collect())
    };
    let mut summary = pick(&predicate, &SUMMARY_FIELDS);
    for (part, fields) in SUMMARY_PARTS.into_iter().filter(|(part, _)| predicate[part].is_object()) {
        summary[part] = pick(&predicate[part], fields);
    }
    (summary["kind"], summary["log_index"]) = (json!(kind), json!(index));
    summary
}

/// The names whose entries a caller may see. `None` is everybody, and the machine's own entries have an empty name.
fn visible_to(caller: &Caller) -> Vec<Option<&str>> {
    match (caller.has(Role::Auditor), caller.has(Role::Operator)) {
        (true, _) => vec![None],
        (false, true) => vec![Some(caller.name()), Some("")],
        (false, false) => vec![Some(caller.name())],
    }
}

/// Fetch the receipt of a job, or another entry of the log
#[utoipa::path(get, path = "/v1/receipts/{id}", tag = "log", params(("id" = String, Path, description = "The job's or the entry's id")),
    responses((status = 200, description = "A Sigstore bundle", body = ref("#/components/schemas/Bundle"))))]
async fn get_receipt(
    State(service): State<Service>,
    caller: Caller,
    id: Result<Path<String>, PathRejection>,
) -> Answer {
    let Path(id) = id?;
    let find = move |service: &Service| {
        let bundle = visible_to(&caller).into_iter().find_map(|name| service.engine.receipt(&id, name).transpose());
        bundle
            .transpose()?
            .ok_or_else(|| Problem::new("not_found", format!("no receipt has the id {id:?}; /v1/receipts lists yours")))
    };
    Ok(([(CONTENT_TYPE, JSON)], service.blocking(find).await?).into_response())
}

/// Fetch the keys that receipts are checked with
#[utoipa::path(get, path = "/v1/keys", tag = "log",
    responses((status = 200, description = "The public keys", body = ref("#/components/schemas/Keys"))))]
async fn get_keys(State(service): State<Service>) -> Response {
    ([(CACHE_CONTROL, NEVER_CACHED)], json(&service.engine.public_keys())).into_response()
}

/// Replace the receipt key (operators)
#[utoipa::path(post, path = "/v1/keys/rotate", tag = "log",
    responses((status = 200, description = "The public keys, with the new one", body = ref("#/components/schemas/Keys"))))]
async fn rotate_keys(State(service): State<Service>, caller: Caller) -> Answer {
    caller.require(Role::Operator)?;
    let rotate = |service: &Service| {
        let keys = service.engine.log().rotate().map_err(JobError::from)?;
        tracing::info!(key_id = keys.key_id(), first_index = keys.first_index(), "rotated the receipt key");
        Ok(json(&service.engine.public_keys()))
    };
    service.blocking(rotate).await
}

/// Fetch the latest checkpoint
#[utoipa::path(get, path = "/log/checkpoint", tag = "log",
    responses((status = 200, description = "A C2SP signed note", content_type = "text/plain", body = String)))]
async fn get_checkpoint(State(service): State<Service>) -> Answer {
    log_file(service, "checkpoint".into(), "text/plain; charset=utf-8", "public").await
}

/// Fetch the checkpoints that this node and the others have cosigned for each other
#[utoipa::path(get, path = "/log/witnessed", tag = "log",
    responses((status = 200, description = "Signed notes", body = ref("#/components/schemas/Witnessed"))))]
async fn get_witnessed(State(service): State<Service>) -> Answer {
    log_file(service, "witnessed".into(), JSON, "public").await
}

/// Fetch a tile of hashes or of leaves
#[utoipa::path(get, path = "/log/tile/{*path}", tag = "log",
    params(("path" = String, Path, description = "`L/N` or `entries/N`, with `.p/W` for a partial tile", example = "0/000.p/1")),
    responses((status = 200, description = "A C2SP tile", content_type = "application/octet-stream")))]
async fn get_tile(State(service): State<Service>, path: Result<Path<String>, PathRejection>) -> Answer {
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
) -> Answer {
    caller.require(Role::Auditor)?;
    log_file(service, format!("envelopes/{}", tile?.0), "application/jsonl", "private").await
}

async fn log_file(service: Service, path: String, content_type: &'static str, cache_scope: &'static str) -> Answer {
    let read = move |service: &Service| {
        let Some(Published { bytes, is_immutable }) =
            service.engine.log().reader().get(&path).map_err(JobError::from)?
        else {
            // The tile may exist a moment later, so no cache may keep this answer.
            let detail =
                format!("the log has no {path}; a tile that is not full has a path such as tile/0/000.p/WIDTH");
            return Ok(([(CACHE_CONTROL, NEVER_CACHED)], Problem::new("not_found", detail)).into_response());
        };
        let caching = if is_immutable { &format!("{cache_scope}, max-age=31536000, immutable") } else { NEVER_CACHED };
        Ok(([(CONTENT_TYPE, content_type), (CACHE_CONTROL, caching)], bytes).into_response())
    };
    service.blocking(read).await
}
