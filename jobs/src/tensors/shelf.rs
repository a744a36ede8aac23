//! What one caller has stored, and what its unfinished jobs have claimed.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use joulemux_kernels::Dtype;
use serde::Serialize;

use super::TensorRef;
use crate::JobError;
use crate::data_folder::DiskClaim;

/// A smaller tensor counts as this much, which bounds the number of files and the memory of this index.
const MIN_CHARGE_BYTES: u64 = 64 << 10;

#[derive(Default)]
pub(super) struct Shelf {
    entries: BTreeMap<TensorRef, Entry>,
    stored_bytes: u64,
    reserved_bytes: u64,
    /// How many leases hold each tensor.
    pins: BTreeMap<TensorRef, u32>,
}

#[derive(Clone)]
pub(super) struct Entry {
    pub(super) dtype: Dtype,
    pub(super) shape: Vec<usize>,
    /// Also the time of its file, from which it is read after a restart.
    pub(super) used_at: SystemTime,
}

/// A stored tensor, as a caller sees it.
#[derive(Debug, Serialize)]
pub struct StoredTensor {
    r#ref: TensorRef,
    dtype: Dtype,
    shape: Vec<usize>,
    expires_at: String,
}

/// Some of a caller's tensors, and how much of its quota is in use.
#[derive(Debug, Serialize)]
pub struct TensorPage {
    tensors: Vec<StoredTensor>,
    next_cursor: Option<TensorRef>,
    used_bytes: u64,
    quota_bytes: u64,
}

impl Entry {
    pub(super) fn size_bytes(&self) -> u64 {
        self.shape.iter().product::<usize>() as u64 * if self.dtype == Dtype::Int8 { 1 } else { 4 }
    }

    pub(super) fn describe(&self, name: TensorRef, lifetime: Duration) -> StoredTensor {
        let expires_at = jiff::Timestamp::try_from(self.used_at + lifetime).unwrap_or(jiff::Timestamp::MAX);
        StoredTensor {
            r#ref: name,
            dtype: self.dtype,
            shape: self.shape.clone(),
            expires_at: format!("{expires_at:.3}"),
        }
    }
}

fn charge(size_bytes: u64) -> u64 {
    if size_bytes == 0 { 0 } else { size_bytes.max(MIN_CHARGE_BYTES) }
}

impl Shelf {
    pub(super) fn entry(&mut self, name: TensorRef) -> Result<&mut Entry, JobError> {
        self.entries.get_mut(&name).ok_or_else(|| missing(name, "not stored here, or has expired"))
    }

    pub(super) fn insert(&mut self, name: TensorRef, entry: Entry) {
        self.remove(name);
        self.stored_bytes += charge(entry.size_bytes());
        self.entries.insert(name, entry);
    }

    pub(super) fn remove(&mut self, name: TensorRef) {
        self.stored_bytes -= self.entries.remove(&name).map_or(0, |entry| charge(entry.size_bytes()));
    }

    pub(super) fn is_pinned(&self, name: TensorRef) -> bool {
        self.pins.contains_key(&name)
    }

    pub(super) fn last_uses(&self) -> impl Iterator<Item = (TensorRef, SystemTime)> {
        self.entries.iter().map(|(&name, entry)| (name, entry.used_at))
    }

    pub(super) fn page(&self, after: Option<TensorRef>, limit: usize, lifetime: Duration, quota_bytes: u64) -> TensorPage {
        let mut rest = self.entries.range((after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded));
        let tensors: Vec<_> = rest.by_ref().take(limit).map(|(&name, entry)| entry.describe(name, lifetime)).collect();
        let next_cursor = rest.next().and(tensors.last()).map(|last| last.r#ref);
        TensorPage { tensors, next_cursor, used_bytes: self.stored_bytes + self.reserved_bytes, quota_bytes }
    }
}

pub(super) fn missing(name: TensorRef, state: &str) -> JobError {
    JobError::new(ErrorCode::NotFound, format!("the tensor {name} is {state}; upload it to /v1/tensors"))
}

/// Keeps a job's operands from expiring, and room for its result, until it is dropped.
pub(crate) struct Lease {
    shelf: Arc<Mutex<Shelf>>,
    pinned: Vec<TensorRef>,
    reserved_bytes: u64,
    disk: Option<DiskClaim>,
}

impl Lease {
    pub(super) fn take(
        shared: Arc<Mutex<Shelf>>,
        pinned: &[TensorRef],
        size_bytes: u64,
        quota_bytes: u64,
    ) -> Result<Self, JobError> {
        let (mut shelf, reserved_bytes) = (shared.lock().unwrap(), charge(size_bytes));
        let used_bytes = shelf.stored_bytes + shelf.reserved_bytes;
        if reserved_bytes > quota_bytes.saturating_sub(used_bytes) {
            let cause = format!("storing {reserved_bytes} bytes beside your {used_bytes} would pass the quota");
            let fix = "free some with DELETE /v1/tensors/{ref}, or wait until they expire";
            return Err(JobError::new(ErrorCode::TooLarge, format!("{cause} of {quota_bytes} (--max-stored-mib); {fix}")));
        }
        shelf.reserved_bytes += reserved_bytes;
        pinned.iter().for_each(|&name| *shelf.pins.entry(name).or_default() += 1);
        drop(shelf);
        Ok(Self { shelf: shared, pinned: pinned.into(), reserved_bytes, disk: None })
    }

    pub(super) fn with_disk(mut self, claim: DiskClaim) -> Self {
        self.disk = Some(claim);
        self
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Ok(mut shelf) = self.shelf.lock() else { return };
        shelf.reserved_bytes -= self.reserved_bytes;
        for &name in &self.pinned {
            if let Some(count @ 2..) = shelf.pins.remove(&name) {
                shelf.pins.insert(name, count - 1);
            }
        }
    }
}
