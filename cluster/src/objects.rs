//! The object store, and how a value of any size fits into a message.

use std::time::{Duration, SystemTime};

use async_nats::jetstream::object_store::{DeleteErrorKind, GetErrorKind, InfoErrorKind, ObjectStore};
use bytes::Bytes;
use sha2::{Digest, Sha256};
use tokio::io::AsyncReadExt;
use tokio::time::timeout;

use crate::layout::{Fault, Layout};

/// An object that is replaced or expires while it is read sends no more chunks, and no error.
const CHUNK_TIMEOUT: Duration = Duration::from_secs(10);
/// A larger message would hold up the pulses and tokens behind it.
const MAX_INLINE_BYTES: usize = 256 << 10;
/// For a message's headers.
const HEADROOM_BYTES: usize = 1024;
/// A message that begins with this holds only the name of its parcel.
const PARCEL_MARK: &str = "@";

pub(crate) struct Objects {
    store: ObjectStore,
    /// Zero is for ever.
    lifetime: Duration,
}

impl Objects {
    pub(crate) fn new(store: ObjectStore, lifetime: Duration) -> Self {
        Self { store, lifetime }
    }

    /// Whether it is there, with at least half of its life left.
    pub(crate) async fn is_fresh(&self, name: &str) -> Result<bool, Fault> {
        let info = match self.store.info(name).await {
            Err(error) if error.kind() == InfoErrorKind::NotFound => return Ok(false),
            info => info?,
        };
        let age = info.modified.map(|at| SystemTime::from(at).elapsed().unwrap_or_default());
        Ok(!info.deleted && (self.lifetime.is_zero() || age.is_some_and(|age| age < self.lifetime / 2)))
    }

    pub(crate) async fn put(&self, name: &str, mut contents: &[u8]) -> Result<(), Fault> {
        Ok(self.store.put(name, &mut contents).await.map(drop)?)
    }

    pub(crate) async fn get(&self, name: &str) -> Result<Option<Vec<u8>>, Fault> {
        let mut object = match self.store.get(name).await {
            Err(error) if error.kind() == GetErrorKind::NotFound => return Ok(None),
            object => object?,
        };
        let mut contents = Vec::new();
        contents.try_reserve_exact(object.info.size + 1)?;
        while timeout(CHUNK_TIMEOUT, object.read_buf(&mut contents)).await?? > 0 {}
        Ok(Some(contents))
    }

    pub(crate) async fn delete(&self, name: &str) -> Result<(), Fault> {
        match self.store.delete(name).await {
            Err(error) if error.kind() != DeleteErrorKind::NotFound => Err(error.into()),
            _ => Ok(()),
        }
    }
}

fn parcel_name(message: &[u8]) -> Option<&str> {
    str::from_utf8(message.strip_prefix(PARCEL_MARK.as_bytes())?).ok()
}

impl Layout {
    pub(crate) fn fits_inline(&self, value: &[u8]) -> bool {
        let most_bytes = MAX_INLINE_BYTES.min(self.client.max_payload().saturating_sub(HEADROOM_BYTES));
        value.len() <= most_bytes && !value.starts_with(PARCEL_MARK.as_bytes())
    }

    /// The message for a value: the value itself, or the digest under which it is now stored.
    pub(crate) async fn wrap(&self, value: &[u8]) -> Result<Bytes, Fault> {
        if self.fits_inline(value) {
            return Ok(Bytes::copy_from_slice(value));
        }
        let name = format!("sha256-{}", hex::encode(Sha256::digest(value)));
        if !self.parcels.is_fresh(&name).await? {
            self.parcels.put(&name, value).await?;
        }
        Ok(format!("{PARCEL_MARK}{name}").into())
    }

    pub(crate) fn is_inline(message: &[u8]) -> bool {
        parcel_name(message).is_none()
    }

    /// `None` if its parcel is gone.
    pub(crate) async fn unwrap(&self, message: &[u8]) -> Result<Option<Vec<u8>>, Fault> {
        match parcel_name(message) {
            Some(name) => self.parcels.get(name).await,
            None => Ok(Some(message.into())),
        }
    }

    /// For a message that nobody will read again. A parcel that stays expires soon.
    pub(crate) async fn discard(&self, message: &[u8]) {
        if let Some(name) = parcel_name(message) {
            let _ = self.parcels.delete(name).await;
        }
    }
}
