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
use axum::http::{HeaderName, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use hyper::body::{Frame, SizeHint};
use tracing::Instrument;

use super::Client;
use crate::http::access::is_health_check;
use crate::http::memory::Reservation;
use crate::http::problem::Code;
use crate::http::{Answer, Caller, Problem, Service};

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const MAX_REQUEST_ID_BYTES: usize = 128;
/// What nginx logs for a client that left before its answer began.
const CLIENT_LEFT: u16 = 499;

pub(super) async fn handle(State(service): State<Service>, request: Request, next: Next) -> Response {
    let mut exchange = Exchange::begin(service, &request);
    let span = tracing::error_span!("request", request_id = exchange.id);
    let answer = exchange.answer(request, next).instrument(span).await;
    exchange.send(answer)
}

/// Reports the request when it is dropped, which is after the last byte of the answer or when the client leaves.
struct Exchange {
    service: Service,
    client: Arc<Client>,
    id: String,
    method: Method,
    route: Option<MatchedPath>,
    began: Instant,
    caller: Option<Caller>,
    outcome: Option<(StatusCode, Option<Code>)>,
}

impl Exchange {
    fn begin(service: Service, request: &Request) -> Self {
        let client: &Arc<Client> = request.extensions().get().expect("every request comes from a connection");
        client.pace.input_has_come();
        client.owes_body.store(!request.body().is_end_stream(), Ordering::Relaxed);
        let is_plain = |id: &&str| {
            (1..=MAX_REQUEST_ID_BYTES).contains(&id.len())
                && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte))
        };
        let given_id = request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok()).filter(is_plain);
        Self {
            service,
            client: Arc::clone(client),
            id: given_id.map_or_else(|| format!("{:016x}", RandomState::new().hash_one(())), Into::into),
            method: request.method().clone(),
            route: request.extensions().get().cloned(),
            began: Instant::now(),
            caller: None,
            outcome: None,
        }
    }

    /// The route's pattern. The path itself is the client's text, and is never logged.
    fn route(&self) -> &str {
        self.route.as_ref().map_or("unknown", MatchedPath::as_str)
    }

    async fn answer(&mut self, mut request: Request, next: Next) -> Answer {
        if self.client.is_surplus && !is_health_check(self.route()) {
            let detail = format!("all {} connections are in use; try again shortly", self.service.limits.connections);
            return Err(Problem::new("overloaded", detail));
        }
        self.caller = self.client.access.borrow().admit(self.route(), request.headers(), &self.client.local_user)?;
        if let Some(caller) = &self.caller {
            request.extensions_mut().insert(caller.clone());
        }
        Ok(next.run(request).await)
    }

    fn send(mut self, answer: Answer) -> Response {
        let (mut response, mut reservation) = (answer.into_response(), Reservation::new(&self.service.body_memory));
        // A download can be asked for again, but the answer to anything else stands for work done.
        if let Err(problem) = reservation.grow_to(response.body().size_hint().lower())
            && self.method.is_safe()
        {
            (response, reservation) = (problem.into_response(), Reservation::new(&self.service.body_memory));
        }
        let headers = response.headers_mut();
        headers.insert(REQUEST_ID, HeaderValue::from_str(&self.id).expect("an id is plain text"));
        headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
        if self.client.owes_body.load(Ordering::Relaxed) {
            headers.insert(CONNECTION, HeaderValue::from_static("close"));
        }
        self.outcome = Some((response.status(), response.extensions().get().copied()));
        response.map(|body| Body::new(Sending { body, reservation: Arc::new(reservation), _exchange: self }))
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.client.pace.await_input();
        let (status, code) = self.outcome.map_or((CLIENT_LEFT, None), |(status, code)| (status.as_u16(), code));
        let (route, duration) = (self.route(), self.began.elapsed());
        self.service.metrics.count_request(&self.method, route, status, duration);
        let is_routine = is_health_check(route) || (route == "/metrics" && status == 200);
        if !is_routine || tracing::enabled!(tracing::Level::DEBUG) {
            tracing::info!(
                request_id = self.id,
                peer = %self.client.peer,
                caller = self.caller.as_ref().map(Caller::name),
                method = self.method.as_str(),
                route,
                status,
                code = code.map(|code| code.0),
                duration_us = duration.as_micros() as u64,
                "request"
            );
        }
    }
}

/// An answer on its way out.
struct Sending {
    body: Body,
    reservation: Arc<Reservation>,
    _exchange: Exchange,
}

/// Hyper keeps the bytes that it has not yet written after it has dropped their body.
struct Unwritten {
    bytes: Bytes,
    _reservation: Arc<Reservation>,
}

impl AsRef<[u8]> for Unwritten {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl HttpBody for Sending {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        Pin::new(&mut self.body).poll_frame(context).map_ok(|frame| {
            frame.map_data(|bytes| Bytes::from_owner(Unwritten { bytes, _reservation: Arc::clone(&self.reservation) }))
        })
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
