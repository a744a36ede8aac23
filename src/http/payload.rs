//! Request bodies, read within the service's limits.

use std::future::poll_fn;
use std::ops::Deref;
use std::pin::Pin;
use std::sync::Arc;

use axum::body::{Body, HttpBody};
use axum::extract::{FromRequest, Request};

use super::memory::Reservation;
use super::server::Client;
use super::{Problem, Service};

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
        let max_bytes = service.limits.body_bytes;
        let too_large = || {
            let fix = "upload tensors one by one, or start the service with a higher --max-body-mib";
            Problem::new("too_large", format!("the body is over {} MiB; {fix}", max_bytes >> 20))
        };
        let announced = body.size_hint();
        if announced.lower() > max_bytes {
            return Err(too_large());
        }
        service.body_memory.check_room(announced.lower())?;

        let most_bytes = announced.upper().unwrap_or(max_bytes) as usize;
        let mut payload = Self { bytes: Vec::new(), reservation: Reservation::new(&service.body_memory) };
        while let Some(frame) = poll_fn(|context| Pin::new(&mut body).poll_frame(context)).await {
            let frame = frame.map_err(|error| Problem::new("malformed", format!("the body is cut short: {error}")))?;
            let Some(data) = frame.data_ref() else { continue };
            let length = payload.bytes.len() + data.len();
            if length > most_bytes {
                return Err(too_large());
            }
            if length > payload.bytes.capacity() {
                let capacity = most_bytes.min(2 * length);
                payload.reservation.grow_to(capacity as u64)?;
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
    pub(super) fn parse<T, E: Into<Problem>>(self, parser: impl FnOnce(&[u8]) -> Result<T, E>) -> Result<T, Problem> {
        let text = self.payload.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.payload);
        if is_deeper(text, self.max_depth) {
            let detail = format!("the JSON is nested more than {} deep; send a tensor's data flat", self.max_depth);
            return Err(Problem::new("malformed", detail));
        }
        parser(text).map_err(Into::into)
    }
}

fn is_deeper(json: &[u8], max_depth: u64) -> bool {
    let (mut depth, mut is_in_string, mut bytes) = (0u64, false, json.iter());
    while let Some(byte) = bytes.next() {
        match (byte, is_in_string) {
            (b'"', _) => is_in_string = !is_in_string,
            (b'\\', true) => _ = bytes.next(),
            (b'[' | b'{', false) if depth == max_depth => return true,
            (b'[' | b'{', false) => depth += 1,
            (b']' | b'}', false) => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    false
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::Value;

    use super::is_deeper;

    fn depth(value: &Value) -> u64 {
        match value {
            Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
            Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
            _ => 0,
        }
    }

    fn values() -> impl Strategy<Value = Value> {
        const TEXT: &str = r#"[\[\]{}"\\é]{0,6}"#;
        TEXT.prop_map(Value::from).prop_recursive(8, 64, 4, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
                prop::collection::vec((TEXT, inner), 0..4).prop_map(Value::from_iter),
            ]
        })
    }

    proptest! {
        #![proptest_config(crate::http::seeded())]

        #[test]
        fn depth_is_that_of_the_parsed_value(value in values(), max_depth in 0..6u64) {
            prop_assert_eq!(is_deeper(value.to_string().as_bytes(), max_depth), depth(&value) > max_depth);
        }
    }
}
