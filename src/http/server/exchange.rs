//! What happens to every request: its id, its admission, its line in the log and its metrics.

use std::hash::{BuildHasher, RandomState};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll};
use std::time::Instant;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{MatchedPath, Request, State};
use axum::http::header::{CONNECTION, X_CONTENT_TYPE_OPTIONS};
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use hyper::body::{Frame, SizeHint};
use joulemux_protocol::ErrorCode;
use joulemux_util::Reservation;
use tracing::Instrument;

use crate::http::access::{Caller, is_health_check};
use crate::http::client::Client;
use crate::http::memory::no_room;
use crate::http::problem::Problem;
use crate::http::reply::Reply;
use crate::http::service::Service;

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const MAX_REQUEST_ID_BYTES: usize = 128;
/// What nginx logs for a client that left before its response began.
const CLIENT_LEFT: u16 = 499;

pub(super) async fn handle(State(service): State<Service>, request: Request, next: Next) -> Response {
    let mut exchange = Exchange::begin(service, &request);
    let span = tracing::error_span!("request", request_id = exchange.id);
    let reply = exchange.admit_and_run(request, next).instrument(span).await;
    exchange.send(reply)
}

/// Reports the request when it is dropped, which is after the last byte of the response or when the client leaves.
struct Exchange {
    service: Service,
    client: Arc<Client>,
    id: String,
    method: Method,
    route: Option<MatchedPath>,
    began: Instant,
    caller: Option<Caller>,
    status: Option<StatusCode>,
    error_code: Option<ErrorCode>,
}

impl Exchange {
    fn begin(service: Service, request: &Request) -> Self {
        let client: &Arc<Client> = request.extensions().get().expect("every request comes from a connection");
        client.lag.input_received();
        client.has_unread_body.store(!request.body().is_end_stream(), Ordering::Relaxed);
        Self {
            service,
            client: Arc::clone(client),
            id: request_id(request.headers()),
            method: request.method().clone(),
            route: request.extensions().get().cloned(),
            began: Instant::now(),
            caller: None,
            status: None,
            error_code: None,
        }
    }

    /// The route's pattern. The path itself is the client's text, and is never logged.
    fn route(&self) -> &str {
        self.route.as_ref().map_or("unknown", MatchedPath::as_str)
    }

    async fn admit_and_run(&mut self, mut request: Request, next: Next) -> Reply {
        if self.client.is_surplus && !is_health_check(self.route()) {
            let detail = format!("all {} connections are in use; try again shortly", self.service.limits.connections);
            return Err(Problem::new(ErrorCode::Overloaded, detail));
        }
        self.caller = self.client.access.borrow().admit(self.route(), request.headers(), &self.client.local_user)?;
        if let Some(caller) = &self.caller {
            request.extensions_mut().insert(caller.clone());
        }
        Ok(next.run(request).await)
    }

    fn send(mut self, reply: Reply) -> Response {
        let mut response = reply.into_response();
        let mut reservation = self.service.body_memory.empty_reservation();
        // A download can be asked for again, but the response to anything else stands for work done.
        if let Err(refusal) = reservation.grow_to(response.body().size_hint().lower())
            && self.method.is_safe()
        {
            response = no_room(refusal).into_response();
            reservation.shrink_to(0);
        }
        let headers = response.headers_mut();
        headers.insert(REQUEST_ID, HeaderValue::from_str(&self.id).expect("an id is plain text"));
        headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
        if self.client.has_unread_body.load(Ordering::Relaxed) {
            headers.insert(CONNECTION, HeaderValue::from_static("close"));
        }
        self.status = Some(response.status());
        self.error_code = response.extensions().get().copied();
        response.map(|body| Body::new(OutgoingBody { body, reservation: Arc::new(reservation), _exchange: self }))
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.client.lag.await_input();
        let status = self.status.map_or(CLIENT_LEFT, |status| status.as_u16());
        let route = self.route();
        let duration = self.began.elapsed();
        self.service.metrics.record(&self.method, route, status, duration);
        let is_routine = is_health_check(route) || (route == "/metrics" && status == 200);
        if !is_routine || tracing::enabled!(tracing::Level::DEBUG) {
            tracing::info!(
                request_id = self.id,
                peer = %self.client.peer,
                caller = self.caller.as_ref().map(Caller::name),
                method = self.method.as_str(),
                route,
                status,
                code = self.error_code.map(|code| code.to_string()),
                duration_us = duration.as_micros() as u64,
                "request"
            );
        }
    }
}

/// The client's own id if it is plain text, or else a random one.
fn request_id(headers: &HeaderMap) -> String {
    let given = headers.get(REQUEST_ID).and_then(|id| id.to_str().ok()).unwrap_or_default();
    let is_plain = given.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte));
    if is_plain && (1..=MAX_REQUEST_ID_BYTES).contains(&given.len()) {
        given.into()
    } else {
        format!("{:016x}", RandomState::new().hash_one(()))
    }
}

/// A response's body, which keeps its memory reserved and its exchange open until it has been sent.
struct OutgoingBody {
    body: Body,
    reservation: Arc<Reservation>,
    _exchange: Exchange,
}

/// Hyper keeps the bytes that it has not yet written after it has dropped their body.
struct UnwrittenBytes {
    bytes: Bytes,
    _reservation: Arc<Reservation>,
}

impl AsRef<[u8]> for UnwrittenBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl HttpBody for OutgoingBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        Pin::new(&mut self.body).poll_frame(context).map_ok(|frame| {
            frame.map_data(|bytes| {
                Bytes::from_owner(UnwrittenBytes { bytes, _reservation: Arc::clone(&self.reservation) })
            })
        })
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
