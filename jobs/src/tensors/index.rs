//! What one caller has stored, and what its unfinished jobs have leased.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use joulemux_protocol::{Dtype, ErrorCode, JobError, StoredTensor, TensorPage, TensorRef};
use joulemux_storage::DiskReservation;

/// A smaller tensor counts as this much, which bounds the number of files and the memory of this index.
const MIN_CHARGE_BYTES: u64 = 64 << 10;

/// One caller's tensors.
#[derive(Default)]
pub(super) struct TensorIndex {
    entries: BTreeMap<TensorRef, TensorEntry>,
    stored_bytes: u64,
    reserved_bytes: u64,
    /// How many leases hold each tensor.
    pins: BTreeMap<TensorRef, u32>,
}

#[derive(Clone)]
pub(crate) struct TensorEntry {
    pub(super) dtype: Dtype,
    pub(crate) shape: Vec<usize>,
    /// Also the time of its file, from which it is read after a restart.
    pub(super) used_at: SystemTime,
}

/// Keeps a job's operands from expiring, and room for its result, until it is dropped.
pub(crate) struct TensorLease {
    index: Arc<Mutex<TensorIndex>>,
    pinned: Vec<TensorRef>,
    reserved_bytes: u64,
    disk: Option<DiskReservation>,
}

impl TensorEntry {
    pub(crate) fn size_bytes(&self) -> u64 {
        let value_bytes = if self.dtype == Dtype::Int8 { 1 } else { 4 };
        self.shape.iter().product::<usize>() as u64 * value_bytes
    }

    pub(super) fn describe(&self, name: TensorRef, lifetime: Duration) -> StoredTensor {
        let expires_at = jiff::Timestamp::try_from(self.used_at + lifetime).unwrap_or(jiff::Timestamp::MAX);
        let expires_at = format!("{expires_at:.3}");
        StoredTensor { r#ref: name, dtype: self.dtype, shape: self.shape.clone(), expires_at }
    }
}

impl TensorIndex {
    pub(super) fn entry(&mut self, name: TensorRef) -> Result<&mut TensorEntry, JobError> {
        self.entries.get_mut(&name).ok_or_else(|| missing(name, "not stored here, or has expired"))
    }

    pub(super) fn insert(&mut self, name: TensorRef, entry: TensorEntry) {
        self.remove(name);
        self.stored_bytes += charged_bytes(entry.size_bytes());
        self.entries.insert(name, entry);
    }

    pub(super) fn remove(&mut self, name: TensorRef) {
        if let Some(entry) = self.entries.remove(&name) {
            self.stored_bytes -= charged_bytes(entry.size_bytes());
        }
    }

    pub(super) fn is_pinned(&self, name: TensorRef) -> bool {
        self.pins.contains_key(&name)
    }

    /// The tensors that no lease holds, and whose lifetime is over by `now`.
    pub(super) fn expired(&self, now: SystemTime, lifetime: Duration) -> Vec<TensorRef> {
        let overdue = self.entries.iter().filter(|(_, entry)| entry.used_at + lifetime <= now);
        overdue.map(|(&name, _)| name).filter(|&name| !self.is_pinned(name)).collect()
    }

    pub(super) fn oldest_use(&self) -> Option<SystemTime> {
        self.entries.values().map(|entry| entry.used_at).min()
    }

    pub(super) fn page(
        &self,
        after: Option<TensorRef>,
        limit: usize,
        lifetime: Duration,
        quota_bytes: u64,
    ) -> TensorPage {
        let mut rest = self.entries.range((after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded));
        let tensors: Vec<_> = rest.by_ref().take(limit).map(|(&name, entry)| entry.describe(name, lifetime)).collect();
        let has_more = rest.next().is_some();
        let next_cursor = if has_more { tensors.last().map(|last| last.r#ref) } else { None };
        TensorPage { tensors, next_cursor, used_bytes: self.used_bytes(), quota_bytes }
    }

    fn used_bytes(&self) -> u64 {
        self.stored_bytes + self.reserved_bytes
    }
}

impl TensorLease {
    /// Pins some tensors, and reserves room for one more of `size_bytes`, unless that would pass the quota.
    pub(super) fn new(
        shared: Arc<Mutex<TensorIndex>>,
        pinned: &[TensorRef],
        size_bytes: u64,
        quota_bytes: u64,
    ) -> Result<Self, JobError> {
        let reserved_bytes = charged_bytes(size_bytes);
        let mut index = shared.lock().unwrap();
        let used_bytes = index.used_bytes();
        if reserved_bytes > quota_bytes.saturating_sub(used_bytes) {
            let cause = format!("storing {reserved_bytes} bytes beside your {used_bytes} would pass the quota");
            let fix = "free some with DELETE /v1/tensors/{ref}, or wait until they expire";
            let detail = format!("{cause} of {quota_bytes} (--max-stored-mib); {fix}");
            return Err(JobError::new(ErrorCode::TooLarge, detail));
        }
        index.reserved_bytes += reserved_bytes;
        for &name in pinned {
            *index.pins.entry(name).or_default() += 1;
        }
        drop(index);
        Ok(Self { index: shared, pinned: pinned.into(), reserved_bytes, disk: None })
    }

    pub(super) fn with_disk(mut self, disk: DiskReservation) -> Self {
        self.disk = Some(disk);
        self
    }
}

impl Drop for TensorLease {
    fn drop(&mut self) {
        let Ok(mut index) = self.index.lock() else { return };
        index.reserved_bytes -= self.reserved_bytes;
        for &name in &self.pinned {
            if let Some(count @ 2..) = index.pins.remove(&name) {
                index.pins.insert(name, count - 1);
            }
        }
    }
}

pub(super) fn missing(name: TensorRef, state: &str) -> JobError {
    JobError::new(ErrorCode::NotFound, format!("the tensor {name} is {state}; upload it to /v1/tensors"))
}

fn charged_bytes(size_bytes: u64) -> u64 {
    if size_bytes == 0 { 0 } else { size_bytes.max(MIN_CHARGE_BYTES) }
}
