//! What is on its way to a caller, with the memory that is reserved for it.

use joulemux_util::Reservation;
use serde::Serialize;

/// A job's response or state. It counts against `Limits::in_flight_bytes` until it is dropped.
#[derive(Debug)]
pub struct Answer<T> {
    /// What the caller gets.
    pub body: T,
    /// Whether an earlier request with the same idempotency key made it.
    pub is_repeat: bool,
    memory: Option<Reservation>,
}

impl<T> Answer<T> {
    /// An answer for which no memory is reserved, such as another machine's.
    pub fn new(body: T) -> Self {
        Self { body, is_repeat: false, memory: None }
    }

    pub(crate) fn reserved(body: T, memory: Option<Reservation>) -> Self {
        Self { body, is_repeat: false, memory }
    }

    pub(crate) fn repeated(self) -> Self {
        Self { is_repeat: true, ..self }
    }

    pub(crate) fn map<U>(self, convert: impl FnOnce(T) -> U) -> Answer<U> {
        Answer { body: convert(self.body), is_repeat: self.is_repeat, memory: self.memory }
    }
}

impl<T: Serialize> Answer<T> {
    /// Its JSON and a newline. Only the memory of those stays reserved.
    pub fn into_json(self) -> ReservedBytes {
        let mut json = serde_json::to_vec(&self.body).expect("an answer is plain data");
        json.push(b'\n');
        drop(self.body);
        ReservedBytes::new(json, self.memory)
    }
}

/// Bytes that count against `Limits::in_flight_bytes` until they are dropped.
#[derive(Debug)]
pub struct ReservedBytes {
    bytes: Vec<u8>,
    _memory: Option<Reservation>,
}

impl ReservedBytes {
    pub(crate) fn new(bytes: Vec<u8>, mut memory: Option<Reservation>) -> Self {
        if let Some(memory) = &mut memory {
            memory.shrink_to(bytes.len() as u64);
        }
        Self { bytes, _memory: memory }
    }
}

impl AsRef<[u8]> for ReservedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
