//! The `Idempotency-Key` header.

use joulemux_protocol::{ErrorCode, JobError};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

const MAX_KEY_BYTES: usize = 255;

/// A caller's name for one request, which makes it safe to send that request again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdempotencyKey {
    pub(crate) name: [u8; 32],
    /// Of the request, so that a key used for another one is noticed.
    pub(crate) fingerprint: [u8; 32],
}

impl IdempotencyKey {
    /// Reads the header's value, bare or as an RFC 8941 string, for a request with this route and body.
    pub fn new(header_value: &[u8], route: &str, body: &[u8]) -> Result<Self, JobError> {
        let key = unquote(header_value.trim_ascii()).filter(|key| is_valid(key)).ok_or_else(|| {
            let fix = format!("use 1 to {MAX_KEY_BYTES} printable ASCII characters, bare or in double quotes");
            JobError::new(ErrorCode::Malformed, format!("Idempotency-Key is `{}`; {fix}", header_value.escape_ascii()))
        })?;
        let fingerprint = Sha256::new_with_prefix(Sha256::digest(route)).chain_update(body).finalize().into();
        Ok(Self { name: Sha256::digest(key).into(), fingerprint })
    }

    /// A digest of the header's value.
    pub fn name(&self) -> [u8; 32] {
        self.name
    }

    /// The key of one of the request's several jobs. The first job has the request's own.
    #[must_use]
    pub fn of_job(self, index: usize) -> Self {
        // No caller's key has a zero byte, so none has this name.
        let name = Sha256::new_with_prefix([0]).chain_update(self.name).chain_update((index as u64).to_le_bytes());
        if index == 0 { self } else { Self { name: name.finalize().into(), ..self } }
    }

    /// The same key without a trace of its request, since a digest would confirm a guess at the prompt.
    #[must_use]
    pub(crate) fn without_fingerprint(self) -> Self {
        Self { fingerprint: [0; 32], ..self }
    }

    /// Refuses a key that `first` took for another request.
    pub fn check_repeats(&self, first: Option<Self>) -> Result<(), JobError> {
        if first != Some(*self) {
            return Err(JobError::invalid("this Idempotency-Key was used for a different request; use a new key"));
        }
        Ok(())
    }
}

fn is_valid(key: &[u8]) -> bool {
    (1..=MAX_KEY_BYTES).contains(&key.len()) && key.iter().all(|byte| (b' '..=b'~').contains(byte))
}

fn unquote(value: &[u8]) -> Option<Vec<u8>> {
    let Some(quoted) = value.strip_prefix(b"\"") else { return Some(value.into()) };
    let mut key = Vec::new();
    let mut bytes = quoted.iter().copied();
    loop {
        match bytes.next()? {
            b'"' => return bytes.next().is_none().then_some(key),
            b'\\' => key.push(bytes.next().filter(|escaped| b"\"\\".contains(escaped))?),
            byte => key.push(byte),
        }
    }
}
