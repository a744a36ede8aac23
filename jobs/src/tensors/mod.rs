//! Tensors kept as canonical `.npy` files, named by their digests, in a folder for each caller.
//!
//! Callers share no file and no cache entry, so neither an answer nor its timing tells one what another has.

mod index;
mod staging;

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use joulemux_engine::{PreparedJob, UnsignedJob};
use joulemux_kernels::Tensor;
use joulemux_protocol::{ErrorCode, JobError, Operand, TensorPage, TensorRef, UploadedTensor, check_tensor_size, npy};
use joulemux_storage::{Disk, DiskReservation, DiskUse, StorageError, TENSORS, create_private_dir};
use joulemux_util::LruCache;
use joulemux_util::fs::{AtomicFile, Durability, sync_dir};
use sha2::{Digest, Sha256};

pub(crate) use self::index::TensorLease;
use self::index::{TensorEntry, TensorIndex, missing};
pub use self::staging::EarlyWrite;
use self::staging::{RecentResults, stage};
use crate::error::disk_full;
use crate::limits::Limits;

/// A use renews a tensor once this share of its lifetime has passed, which spares most jobs a write.
const RENEWALS_PER_LIFETIME: u32 = 1000;
/// Counted for each cached operand's bookkeeping, so that tiny tensors are bounded too.
const CACHE_ENTRY_BYTES: u64 = 1024;
const COMPARED_CHUNK_BYTES: usize = 1 << 20;

/// Each caller's uploads and large results.
pub struct TensorStore {
    folder: PathBuf,
    limits: Limits,
    disk: Disk,
    indexes: Mutex<HashMap<Owner, Arc<Mutex<TensorIndex>>>>,
    /// Nothing expires before this.
    next_expiry: Mutex<SystemTime>,
    /// So that a weight is read, hashed and narrowed once for all its jobs.
    cache: Mutex<LruCache<(Owner, TensorRef), Arc<Operand>>>,
    recent_results: RecentResults,
}

/// A digest of a caller's name, which need not be fit for a path.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Owner([u8; 16]);

impl Owner {
    fn of(caller: &str) -> Self {
        Self(*Sha256::digest(caller).first_chunk().expect("a digest has 32 bytes"))
    }
}

impl TensorStore {
    /// The folder's engine must be running, since it holds the folder's lock.
    pub fn open(data_dir: &Path, limits: &Limits) -> Result<Self, StorageError> {
        let folder = data_dir.join(TENSORS);
        let indexes = read_indexes(&folder).map_err(StorageError::file(&folder))?;
        Ok(Self {
            folder,
            limits: limits.clone(),
            disk: Disk::new(data_dir.into()),
            indexes: Mutex::new(indexes),
            next_expiry: Mutex::new(SystemTime::UNIX_EPOCH),
            cache: Mutex::new(LruCache::new(limits.tensor_cache_bytes)),
            recent_results: RecentResults::new(),
        })
    }

    /// Reads the name of a tensor that is asked for. What is no name is not found.
    pub fn parse_name(reference: &str) -> Result<TensorRef, JobError> {
        reference.parse().map_err(|error: JobError| JobError::new(ErrorCode::NotFound, error.detail))
    }

    /// Converts a `.npy` file, and stores it within the caller's quota. It is written even if it is there, which mends
    /// a damaged copy.
    pub fn upload(&self, caller: &str, file: &[u8]) -> Result<UploadedTensor, JobError> {
        npy::check_size(file, self.limits.tensor_bytes)?;
        let mut warnings = Vec::new();
        let tensor = npy::read(file, &mut warnings)?;
        let size_bytes = tensor.bytes().len() as u64;
        check_tensor_size(tensor.shape(), size_bytes, self.limits.tensor_bytes)?;

        let owner = Owner::of(caller);
        let name = TensorRef::of(&tensor);
        let added_bytes = if self.has(caller, name) { 0 } else { size_bytes };
        let _lease = TensorLease::new(self.index(owner), &[name], added_bytes, self.limits.stored_bytes)?;
        let _disk = self.disk.reserve(size_bytes, DiskUse::Upload).map_err(disk_full)?;
        let staged = stage(&self.folder_of(owner), &tensor).map_err(not_stored)?;
        let entry = self.commit(owner, name, &tensor, staged).map_err(not_stored)?;
        // A job usually follows, and need not read and hash it again.
        self.remember(owner, name, tensor);
        Ok(UploadedTensor { tensor: entry.describe(name, self.limits.tensor_lifetime()), warnings })
    }

    /// Has a job's large result written as soon as it is computed.
    pub fn write_early(&self, caller: &str, job: &mut PreparedJob) -> EarlyWrite {
        EarlyWrite::of(job, self.folder_of(Owner::of(caller)), self.recent_results.clone())
    }

    /// Stores a job's result if it is to be named by `ref`. If that fails, so does the job.
    pub fn store_result(&self, job: &mut UnsignedJob, early: EarlyWrite) {
        let Some((tensor, name)) = job.tensor_to_store() else { return };
        if let Err(error) = self.write_result(&job.receipt.caller, name, tensor, early) {
            job.fail(error);
        }
    }

    /// Stores a result that was made elsewhere. It is named by what it holds, so a damaged file is never taken for it.
    pub fn import_result(&self, caller: &str, file: &[u8]) -> Result<(), JobError> {
        let tensor = npy::read(file, &mut Vec::new())?;
        self.write_result(caller, TensorRef::of(&tensor), &tensor, EarlyWrite::default())
    }

    /// Whether the caller has the tensor here.
    pub fn has(&self, caller: &str, name: TensorRef) -> bool {
        self.entry(caller, name).is_ok()
    }

    /// The canonical file, checked against its name. One that fails is deleted, so that it is stored afresh.
    pub fn file(&self, caller: &str, name: TensorRef) -> Result<Vec<u8>, JobError> {
        let owner = Owner::of(caller);
        self.renew(owner, name)?;
        let state = match fs::read(self.path(owner, name)) {
            Ok(file) if Sha256::digest(&file) == name.0 => return Ok(file),
            Ok(_) => {
                tracing::error!(tensor = %name, "a stored tensor is damaged; check the disk");
                "damaged"
            }
            Err(error) if error.kind() == ErrorKind::NotFound => "no longer stored",
            Err(error) => {
                return Err(JobError::new(ErrorCode::Unavailable, format!("cannot read the tensor {name}: {error}")));
            }
        };
        self.remove(owner, &mut self.index(owner).lock().unwrap(), name)?;
        Err(missing(name, state))
    }

    /// Deletes a tensor, unless an unfinished job needs it.
    pub fn delete(&self, caller: &str, name: TensorRef) -> Result<(), JobError> {
        let owner = Owner::of(caller);
        let index = self.index(owner);
        let mut index = index.lock().unwrap();
        index.entry(name)?;
        if index.is_pinned(name) {
            let detail = format!("an unfinished job needs the tensor {name}; wait for that job, or cancel it");
            return Err(JobError::new(ErrorCode::Conflict, detail));
        }
        self.remove(owner, &mut index, name)
    }

    pub(crate) fn list(&self, caller: &str, after: Option<TensorRef>, limit: usize) -> TensorPage {
        let index = self.index(Owner::of(caller));
        index.lock().unwrap().page(after, limit, self.limits.tensor_lifetime(), self.limits.stored_bytes)
    }

    pub(crate) fn entry(&self, caller: &str, name: TensorRef) -> Result<TensorEntry, JobError> {
        self.index(Owner::of(caller)).lock().unwrap().entry(name).cloned()
    }

    pub(crate) fn is_cached(&self, caller: &str, name: TensorRef) -> bool {
        self.cache.lock().unwrap().contains(&(Owner::of(caller), name))
    }

    /// The tensor, through the cache.
    pub(crate) fn operand(&self, caller: &str, name: TensorRef) -> Result<Arc<Operand>, JobError> {
        let owner = Owner::of(caller);
        let cached = self.cache.lock().unwrap().get(&(owner, name)).cloned();
        if let Some(operand) = cached {
            self.renew(owner, name)?;
            return Ok(operand);
        }
        Ok(self.remember(owner, name, self.tensor(caller, name)?))
    }

    fn remember(&self, owner: Owner, name: TensorRef, tensor: Tensor) -> Arc<Operand> {
        let operand = Operand::new(tensor, Some(name));
        let size_bytes = CACHE_ENTRY_BYTES + operand.memory_bytes();
        self.cache.lock().unwrap().insert((owner, name), Arc::clone(&operand), size_bytes);
        operand
    }

    /// The tensor, from its file.
    pub(crate) fn tensor(&self, caller: &str, name: TensorRef) -> Result<Tensor, JobError> {
        npy::read(&self.file(caller, name)?, &mut Vec::new())
    }

    /// Pins a job's operands, and reserves room for a result of `result_bytes`.
    pub(crate) fn lease(
        &self,
        caller: &str,
        operands: &[TensorRef],
        result_bytes: u64,
    ) -> Result<TensorLease, JobError> {
        let lease = TensorLease::new(self.index(Owner::of(caller)), operands, result_bytes, self.limits.stored_bytes)?;
        if result_bytes == 0 {
            return Ok(lease);
        }
        Ok(lease.with_disk(self.reserve_disk(result_bytes)?))
    }

    /// The lease of a job that has been accepted, whatever the quota and the disk allow now.
    pub(crate) fn restore_lease(
        &self,
        caller: &str,
        operands: &[TensorRef],
        result_bytes: u64,
    ) -> Result<TensorLease, JobError> {
        let lease = TensorLease::new(self.index(Owner::of(caller)), operands, result_bytes, u64::MAX)?;
        Ok(lease.with_disk(self.disk.reserve_regardless(result_bytes)))
    }

    /// Reserves room for something that a job stores, beside what is promised to tensors.
    pub(crate) fn reserve_disk(&self, bytes: u64) -> Result<DiskReservation, JobError> {
        self.disk.reserve(bytes, DiskUse::Job).map_err(disk_full)
    }

    /// Deletes what has expired and has no lease. Queued jobs must have got theirs back first.
    pub(crate) fn delete_expired(&self) -> Result<(), JobError> {
        let now = SystemTime::now();
        let mut next_expiry = self.next_expiry.lock().unwrap();
        if now < *next_expiry {
            return Ok(());
        }
        let lifetime = self.limits.tensor_lifetime();
        let indexes = self.indexes.lock().unwrap().clone();
        let mut oldest_use = now;
        for (owner, index) in indexes {
            let mut index = index.lock().unwrap();
            for name in index.expired(now, lifetime) {
                self.remove(owner, &mut index, name)?;
            }
            oldest_use = oldest_use.min(index.oldest_use().unwrap_or(now));
        }
        *next_expiry = oldest_use + lifetime;
        Ok(())
    }

    /// The quota is not asked, since the energy has been spent: a lease kept room for the result.
    fn write_result(&self, caller: &str, name: TensorRef, tensor: &Tensor, early: EarlyWrite) -> Result<(), JobError> {
        let owner = Owner::of(caller);
        if self.renew(owner, name).is_ok() && file_holds(&self.path(owner, name), tensor).unwrap_or(false) {
            return Ok(());
        }
        let staged = early.finish(tensor).unwrap_or_else(|| stage(&self.folder_of(owner), tensor));
        staged.and_then(|file| self.commit(owner, name, tensor, file)).map_err(not_stored)?;
        Ok(())
    }

    /// Names a staged file, and returns once that is durable.
    fn commit(&self, owner: Owner, name: TensorRef, tensor: &Tensor, mut file: AtomicFile) -> io::Result<TensorEntry> {
        file.set_path(self.path(owner, name));
        // The index is locked while the name changes, and never while the disk is waited for.
        let entry = TensorEntry { dtype: tensor.dtype(), shape: tensor.shape().into(), used_at: SystemTime::now() };
        let index = self.index(owner);
        let mut index = index.lock().unwrap();
        file.commit(Durability::Volatile)?;
        index.insert(name, entry.clone());
        drop(index);
        sync_dir(&self.folder_of(owner))?;
        Ok(entry)
    }

    fn renew(&self, owner: Owner, name: TensorRef) -> Result<(), JobError> {
        let now = SystemTime::now();
        let index = self.index(owner);
        let mut index = index.lock().unwrap();
        let entry = index.entry(name)?;
        if entry.used_at + self.limits.tensor_lifetime() / RENEWALS_PER_LIFETIME < now {
            entry.used_at = now;
            let file = File::options().write(true).open(self.path(owner, name));
            if let Err(error) = file.and_then(|file| file.set_modified(now)) {
                tracing::warn!(%error, "cannot renew a tensor's file, so a restart may shorten its life");
            }
        }
        Ok(())
    }

    fn remove(&self, owner: Owner, index: &mut TensorIndex, name: TensorRef) -> Result<(), JobError> {
        if let Err(error) = fs::remove_file(self.path(owner, name))
            && error.kind() != ErrorKind::NotFound
        {
            return Err(JobError::new(ErrorCode::Unavailable, format!("cannot delete the tensor {name}: {error}")));
        }
        index.remove(name);
        self.cache.lock().unwrap().remove(&(owner, name));
        Ok(())
    }

    fn index(&self, owner: Owner) -> Arc<Mutex<TensorIndex>> {
        Arc::clone(self.indexes.lock().unwrap().entry(owner).or_default())
    }

    fn folder_of(&self, owner: Owner) -> PathBuf {
        self.folder.join(hex::encode(owner.0))
    }

    fn path(&self, owner: Owner, name: TensorRef) -> PathBuf {
        self.folder_of(owner).join(format!("{}.npy", hex::encode(name.0)))
    }
}

fn not_stored(error: io::Error) -> JobError {
    JobError::new(ErrorCode::Unavailable, format!("cannot store the tensor: {error}"))
}

/// Compares chunk by chunk, since the memory for a second copy has not been reserved.
fn file_holds(path: &Path, tensor: &Tensor) -> io::Result<bool> {
    let mut file = File::open(path)?;
    let header = npy::canonical_header(tensor);
    let mut stored = Vec::new();
    for chunk in [&*header].into_iter().chain(tensor.bytes().chunks(COMPARED_CHUNK_BYTES)) {
        stored.resize(chunk.len(), 0);
        file.read_exact(&mut stored)?;
        if stored != chunk {
            return Ok(false);
        }
    }
    Ok(file.read(&mut [0])? == 0)
}

/// Lists the files, and removes those that a crash left half written or whose header is damaged.
fn read_indexes(folder: &Path) -> io::Result<HashMap<Owner, Arc<Mutex<TensorIndex>>>> {
    create_private_dir(folder)?;
    let mut indexes = HashMap::new();
    for owner_folder in fs::read_dir(folder)? {
        let owner_folder = owner_folder?.path();
        let Some(owner) = digest_in_name(&owner_folder).map(Owner) else { continue };
        let mut index = TensorIndex::default();
        for file in fs::read_dir(&owner_folder)? {
            let path = file?.path();
            match (digest_in_name(&path).map(TensorRef), read_entry(&path)?) {
                (Some(name), Some(entry)) => index.insert(name, entry),
                _ => fs::remove_file(&path)?,
            }
        }
        indexes.insert(owner, Arc::new(Mutex::new(index)));
    }
    Ok(indexes)
}

fn digest_in_name<T: hex::FromHex>(path: &Path) -> Option<T> {
    T::from_hex(path.file_stem()?.as_encoded_bytes()).ok()
}

fn read_entry(path: &Path) -> io::Result<Option<TensorEntry>> {
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    let mut start = Vec::new();
    file.take(npy::MAX_CANONICAL_HEADER_BYTES).read_to_end(&mut start)?;
    let Some((dtype, shape)) = npy::read_canonical_header(&start, metadata.len()) else { return Ok(None) };
    Ok(Some(TensorEntry { dtype, shape, used_at: metadata.modified()? }))
}
