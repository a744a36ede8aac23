//! Request bodies, read within the service's limits.

use std::future::poll_fn;
use std::ops::Deref;
use std::pin::Pin;
use std::sync::Arc;

use axum::body::{Body, HttpBody};
use axum::extract::{FromRequest, Request};
use joulemux_protocol::{ErrorCode, is_json_deeper};
use joulemux_util::Reservation;
use joulemux_util::text::strip_bom;
use serde::de::DeserializeOwned;

use super::client::Client;
use super::memory::no_room;
use super::problem::Problem;
use super::service::Service;

/// A whole body. Any content type is accepted, because `curl -d` claims to send a form.
pub(super) struct Payload {
    bytes: Vec<u8>,
    reservation: Reservation,
}

/// A body that is to be parsed as JSON.
pub(super) struct JsonPayload {
    payload: Payload,
    max_depth: u64,
}

impl Payload {
    async fn read(mut body: Body, service: &Service) -> Result<Self, Problem> {
        let limit_bytes = service.limits.body_bytes;
        let announced = body.size_hint();
        if announced.lower() > limit_bytes {
            return Err(too_large(limit_bytes));
        }
        // This reserves nothing, so that a client cannot hold memory by announcing a body and not sending it.
        service.body_memory.check(announced.lower()).map_err(no_room)?;

        let max_bytes = announced.upper().unwrap_or(limit_bytes) as usize;
        let mut payload = Self { bytes: Vec::new(), reservation: service.body_memory.empty_reservation() };
        while let Some(frame) = poll_fn(|context| Pin::new(&mut body).poll_frame(context)).await {
            let frame =
                frame.map_err(|error| Problem::new(ErrorCode::Malformed, format!("the body is cut short: {error}")))?;
            let Some(data) = frame.data_ref() else { continue };
            let length = payload.bytes.len() + data.len();
            if length > max_bytes {
                return Err(too_large(limit_bytes));
            }
            if length > payload.bytes.capacity() {
                let capacity = max_bytes.min(2 * length);
                payload.reservation.grow_to(capacity as u64).map_err(no_room)?;
                payload.bytes.reserve_exact(capacity - payload.bytes.len());
            }
            payload.bytes.extend_from_slice(data);
        }
        Ok(payload)
    }
}

impl Deref for Payload {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl JsonPayload {
    /// Gives `parser` the text without a byte-order mark, and frees the body's memory afterwards.
    pub(super) fn parse<T>(self, parser: impl FnOnce(&[u8]) -> Result<T, Problem>) -> Result<T, Problem> {
        let text = strip_bom(&self.payload);
        if is_json_deeper(text, self.max_depth) {
            let detail = format!("the JSON is nested more than {} deep; send a tensor's data flat", self.max_depth);
            return Err(Problem::new(ErrorCode::Malformed, detail));
        }
        parser(text)
    }

    /// `what` is the name of the type in an error.
    pub(super) fn parse_as<T: DeserializeOwned>(self, what: &str) -> Result<T, Problem> {
        self.parse(|json| {
            serde_json::from_slice(json).map_err(|error| {
                let code = if error.is_data() { ErrorCode::Invalid } else { ErrorCode::Malformed };
                Problem::new(code, format!("the body is no {what}: {error}"))
            })
        })
    }
}

fn too_large(limit_bytes: u64) -> Problem {
    let fix = "upload tensors one by one, or start the service with a higher --max-body-mib";
    Problem::new(ErrorCode::TooLarge, format!("the body is over {} MiB; {fix}", limit_bytes >> 20))
}

impl FromRequest<Service> for Payload {
    type Rejection = Problem;

    async fn from_request(mut request: Request, service: &Service) -> Result<Self, Problem> {
        let client: Arc<Client> = request.extensions_mut().remove().expect("every request comes from a connection");
        client.receive(Self::read(request.into_body(), service)).await
    }
}

impl FromRequest<Service> for JsonPayload {
    type Rejection = Problem;

    async fn from_request(request: Request, service: &Service) -> Result<Self, Problem> {
        Ok(Self { payload: Payload::from_request(request, service).await?, max_depth: service.limits.json_depth })
    }
}
