//! Request bodies, read within the service's limits.

use std::ops::Deref;

use axum::body::{Bytes, HttpBody};
use axum::extract::{FromRequest, Request};

use super::{Problem, Service};

const MAX_BODY_BYTES: usize = 512 << 20;

/// A whole body. Any content type is accepted, because `curl -d` claims to send a form.
pub(super) struct Payload(Bytes);

/// A body that is to be parsed as JSON.
pub(super) struct JsonPayload(Payload);

impl Deref for Payload {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl JsonPayload {
    /// Gives `parser` the text without a byte-order mark, and frees the body's memory afterwards.
    pub(super) fn parse<T, E: Into<Problem>>(self, parser: impl FnOnce(&[u8]) -> Result<T, E>) -> Result<T, Problem> {
        parser(self.0.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.0)).map_err(Into::into)
    }
}

impl FromRequest<Service> for Payload {
    type Rejection = Problem;

    async fn from_request(request: Request, _: &Service) -> Result<Self, Problem> {
        let too_large = || Problem::new("too_large", format!("the body is over {MAX_BODY_BYTES} bytes; split the job"));
        if request.body().size_hint().lower() > MAX_BODY_BYTES as u64 {
            return Err(too_large());
        }
        axum::body::to_bytes(request.into_body(), MAX_BODY_BYTES).await.map(Self).map_err(|error| {
            match error.to_string() {
                cause if cause.contains("length limit") => too_large(),
                cause => Problem::new("malformed", format!("the body did not arrive whole: {cause}")),
            }
        })
    }
}

impl FromRequest<Service> for JsonPayload {
    type Rejection = Problem;

    async fn from_request(request: Request, service: &Service) -> Result<Self, Problem> {
        Payload::from_request(request, service).await.map(Self)
    }
}
