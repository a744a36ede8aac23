//! The object stores, and how a value of any size fits into a message.

use std::time::{Duration, SystemTime};

use async_nats::Client;
use async_nats::jetstream::object_store::{GetErrorKind, InfoErrorKind, ObjectStore};
use async_nats::jetstream::stream::Stream;
use base64::prelude::{BASE64_URL_SAFE, Engine as _};
use bytes::Bytes;
use sha2::{Digest, Sha256};
use tokio::io::AsyncReadExt;
use tokio::time::timeout;

use super::NatsError;

/// An object that is replaced or expires while it is read sends no more chunks, and no error.
const CHUNK_TIMEOUT: Duration = Duration::from_secs(10);
/// A larger message would hold up the heartbeats and tokens behind it.
const MAX_INLINE_BYTES: usize = 256 << 10;
/// For a message's headers.
const HEADROOM_BYTES: usize = 1024;
/// A message that begins with this holds only the name of the object that has its payload.
const REFERENCE_PREFIX: &str = "@";

pub(super) struct Objects {
    bucket: &'static str,
    store: ObjectStore,
    stream: Stream,
}

impl Objects {
    pub(super) fn new(bucket: &'static str, store: ObjectStore, stream: Stream) -> Self {
        Self { bucket, store, stream }
    }

    /// Whether it is there, with at least half of its life left.
    pub(super) async fn is_fresh(&self, name: &str) -> Result<bool, NatsError> {
        let info = match self.store.info(name).await {
            Err(error) if error.kind() == InfoErrorKind::NotFound => return Ok(false),
            info => info?,
        };
        let age = info.modified.map(|at| SystemTime::from(at).elapsed().unwrap_or_default());
        // Zero is for ever.
        let lifetime = self.stream.cached_info().config.max_age;
        Ok(!info.deleted && (lifetime.is_zero() || age.is_some_and(|age| age < lifetime / 2)))
    }

    pub(super) async fn put(&self, name: &str, mut contents: &[u8]) -> Result<(), NatsError> {
        // The chunks of an object that does not fit would take up the room that is left, until they expire.
        if contents.len() > MAX_INLINE_BYTES {
            let info = self.stream.get_info().await?;
            let free_bytes =
                u64::try_from(info.config.max_bytes).map(|max_bytes| max_bytes.saturating_sub(info.state.bytes));
            if free_bytes.is_ok_and(|free_bytes| free_bytes < (contents.len() + contents.len() / 100) as u64) {
                return Err(format!("{} has no room for {} bytes", self.bucket, contents.len()).into());
            }
        }
        self.store.put(name, &mut contents).await?;
        Ok(())
    }

    pub(super) async fn get(&self, name: &str) -> Result<Option<Vec<u8>>, NatsError> {
        let mut object = match self.store.get(name).await {
            Err(error) if error.kind() == GetErrorKind::NotFound => return Ok(None),
            object => object?,
        };
        let mut contents = Vec::new();
        contents.try_reserve_exact(object.info.size + 1)?;
        while timeout(CHUNK_TIMEOUT, object.read_buf(&mut contents)).await?? > 0 {}
        Ok(Some(contents))
    }

    /// The library's own deletion first writes a marker, which a full stream refuses and which then takes room.
    pub(super) async fn delete(&self, name: &str) -> Result<(), NatsError> {
        let info = match self.store.info(name).await {
            Err(error) if error.kind() == InfoErrorKind::NotFound => return Ok(()),
            info => info?,
        };
        for subject in [format!("C.{}", info.nuid), format!("M.{}", BASE64_URL_SAFE.encode(name))] {
            if !self.stream.purge().filter(format!("$O.{}.{subject}", self.bucket)).await?.success {
                return Err(format!("an object of {} was not deleted", self.bucket).into());
            }
        }
        Ok(())
    }
}

/// Keeps whatever is too large for a message, which then only names it.
pub(super) struct LargePayloads {
    client: Client,
    objects: Objects,
}

impl LargePayloads {
    pub(super) fn new(client: Client, objects: Objects) -> Self {
        Self { client, objects }
    }

    pub(super) fn fits_inline(&self, value: &[u8]) -> bool {
        let max_bytes = MAX_INLINE_BYTES.min(self.client.max_payload().saturating_sub(HEADROOM_BYTES));
        value.len() <= max_bytes && !value.starts_with(REFERENCE_PREFIX.as_bytes())
    }

    /// The message for a value: the value itself, or the digest under which it is now stored.
    pub(super) async fn wrap(&self, value: &[u8]) -> Result<Bytes, NatsError> {
        if self.fits_inline(value) {
            return Ok(Bytes::copy_from_slice(value));
        }
        let name = format!("sha256-{}", hex::encode(Sha256::digest(value)));
        if !self.objects.is_fresh(&name).await? {
            self.objects.put(&name, value).await?;
        }
        Ok(format!("{REFERENCE_PREFIX}{name}").into())
    }

    /// The value of a message. `None` if it was stored, and is gone.
    pub(super) async fn resolve(&self, message: &[u8]) -> Result<Option<Vec<u8>>, NatsError> {
        match payload_name(message) {
            Some(name) => self.objects.get(name).await,
            None => Ok(Some(message.into())),
        }
    }

    /// Removes the payload of a message that nobody will read again.
    pub(super) async fn discard(&self, message: &[u8]) -> Result<(), NatsError> {
        match payload_name(message) {
            Some(name) => self.objects.delete(name).await,
            None => Ok(()),
        }
    }
}

pub(super) fn is_inline(message: &[u8]) -> bool {
    payload_name(message).is_none()
}

fn payload_name(message: &[u8]) -> Option<&str> {
    str::from_utf8(message.strip_prefix(REFERENCE_PREFIX.as_bytes())?).ok()
}
