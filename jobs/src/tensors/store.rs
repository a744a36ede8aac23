//! Tensors kept as canonical `.npy` files, named by their digests, in a folder for each caller.
//!
//! Callers share no file and no cache entry, so neither an answer nor its timing tells one what another has.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use joulemux_kernels::Tensor;
use serde::Serialize;
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

use super::cache::{Cache, Operand};
use super::element::check_size;
use super::memory::Memory;
use super::shelf::{Entry, Shelf, missing};
use super::{Hold, Lease, Needs, Outgoing, TensorRef, StoredTensor, TensorPage, npy};
use crate::data_folder::{Disk, Purpose, TENSORS, create_private_dir};
use crate::{Config, Error, JobError, Limits};

/// A use renews a tensor once this share of its lifetime has passed, which spares most jobs a write.
const RENEWALS_PER_LIFETIME: u32 = 1000;

/// The answer to an upload.
#[derive(Debug, Serialize)]
pub struct Upload {
    #[serde(flatten)]
    tensor: StoredTensor,
    warnings: Vec<String>,
}

pub(crate) struct Store {
    folder: PathBuf,
    pub(crate) limits: Limits,
    pub(crate) disk: Disk,
    shelves: Mutex<HashMap<Owner, Arc<Mutex<Shelf>>>>,
    /// Nothing expires before this.
    next_expiry: Mutex<SystemTime>,
    cache: Cache,
    memory: Memory,
}

/// A digest of a caller's name, which need not be fit for a path.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Owner([u8; 16]);

impl Owner {
    fn of(caller: &str) -> Self {
        Self(*Sha256::digest(caller).first_chunk().expect("a digest has 32 bytes"))
    }

    fn key(self, name: TensorRef) -> TensorRef {
        TensorRef(Sha256::new_with_prefix(self.0).chain_update(name.0).finalize().into())
    }
}

impl Store {
    pub(crate) fn open(config: &Config) -> Result<Self, Error> {
        let (folder, limits) = (config.data_dir.join(TENSORS), config.limits.clone());
        let shelves = read_shelves(&folder).map_err(Error::file(&folder))?;
        Ok(Self {
            folder,
            disk: Disk::new(config.data_dir.clone()),
            shelves: Mutex::new(shelves),
            next_expiry: Mutex::new(SystemTime::UNIX_EPOCH),
            cache: Cache::new(limits.tensor_cache_bytes),
            memory: Memory::new(limits.in_flight_bytes),
            limits,
        })
    }

    /// The folder that the store was opened in.
    pub(crate) fn data_dir(&self) -> &Path {
        self.folder.parent().expect("the store is inside the data folder")
    }

    /// A name for the caller's copy of a tensor, which no other caller's has.
    pub(crate) fn private_key(caller: &str, name: TensorRef) -> TensorRef {
        Owner::of(caller).key(name)
    }

    pub(crate) fn hold_memory(&self, bytes: u64) -> Result<Hold, JobError> {
        self.memory.hold(bytes)
    }

    /// Claims a job's operands, and room for its result if that is to be stored.
    pub(crate) fn lease(&self, caller: &str, needs: &Needs) -> Result<Lease, JobError> {
        let (shelf, bytes) = (self.shelf(Owner::of(caller)), needs.stored_bytes());
        let lease = Lease::take(shelf, &needs.refs, bytes, self.limits.stored_bytes)?;
        Ok(if bytes == 0 { lease } else { lease.with_disk(self.disk.claim(bytes, Purpose::Job)?) })
    }

    /// [`Store::lease`] for a job that has been accepted, whatever the quota and the disk allow now.
    pub(crate) fn restore_lease(&self, caller: &str, needs: &Needs) -> Result<Lease, JobError> {
        let (shelf, bytes) = (self.shelf(Owner::of(caller)), needs.stored_bytes());
        Ok(Lease::take(shelf, &needs.refs, bytes, u64::MAX)?.with_disk(self.disk.claim_regardless(bytes)))
    }

    /// The file is written even if it is there, which mends a damaged copy.
    pub(super) fn upload(&self, caller: &str, file: &[u8]) -> Result<Upload, JobError> {
        let (array, mut warnings) = (npy::parse(file)?, Vec::new());
        array.element.check_size(&array.shape, self.limits.tensor_bytes)?;
        let tensor = array.into_tensor(&mut warnings)?;
        check_size(tensor.shape(), tensor.bytes().len() as u64, self.limits.tensor_bytes)?;

        let (owner, name) = (Owner::of(caller), TensorRef::of(&tensor));
        let added_bytes = if self.entry(owner, name).is_ok() { 0 } else { tensor.bytes().len() as u64 };
        let _room = Lease::take(self.shelf(owner), &[name], added_bytes, self.limits.stored_bytes)?;
        let _disk = self.disk.claim(tensor.bytes().len() as u64, Purpose::Upload)?;
        let entry = self.write(owner, name, &tensor)?;
        Ok(Upload { tensor: entry.describe(name, self.limits.tensor_lifetime()), warnings })
    }

    /// Stores a job's result. The quota is not asked, since the energy has been spent: a lease kept room for it.
    pub(super) fn keep_result(&self, caller: &str, name: TensorRef, tensor: &Tensor) -> Result<(), JobError> {
        let owner = Owner::of(caller);
        if self.renew(owner, name).is_ok() && file_holds(&self.path(owner, name), tensor).unwrap_or(false) {
            return Ok(());
        }
        self.write(owner, name, tensor).map(drop)
    }

    /// Stores another node's copy. It is named by what it holds, so a damaged one is never taken for the tensor.
    pub(crate) fn import(&self, caller: &str, file: &[u8], is_result: bool) -> Result<(), JobError> {
        if !is_result {
            return self.upload(caller, file).map(drop);
        }
        let tensor = npy::parse(file)?.into_tensor(&mut Vec::new())?;
        self.keep_result(caller, TensorRef::of(&tensor), &tensor)
    }

    pub(crate) fn has(&self, caller: &str, name: TensorRef) -> bool {
        self.entry(Owner::of(caller), name).is_ok()
    }

    pub(crate) fn file(&self, caller: &str, name: TensorRef) -> Result<Vec<u8>, JobError> {
        self.read(Owner::of(caller), name)
    }

    /// Returns once the tensor is durable.
    fn write(&self, owner: Owner, name: TensorRef, tensor: &Tensor) -> Result<Entry, JobError> {
        let (shelf, path) = (self.shelf(owner), self.path(owner, name));
        let folder = path.parent().expect("a tensor is inside its owner's folder");
        let write = || {
            if !folder.exists() {
                create_private_dir(folder)?;
                File::open(&self.folder)?.sync_all()?;
            }
            let mut file = NamedTempFile::new_in(folder)?;
            file.write_all(&npy::canonical_header(tensor))?;
            file.write_all(tensor.bytes())?;
            file.as_file().sync_all()?;
            let entry = Entry { dtype: tensor.dtype(), shape: tensor.shape().into(), used_at: SystemTime::now() };
            let mut shelf = shelf.lock().unwrap();
            file.persist(&path)?;
            shelf.insert(name, entry.clone());
            drop(shelf);
            File::open(folder)?.sync_all().map(|()| entry)
        };
        write().map_err(|error| JobError::new(ErrorCode::Unavailable, format!("cannot store the tensor: {error}")))
    }

    /// A tensor's shape, and the memory that a job needs to read it.
    pub(super) fn outline(&self, caller: &str, name: TensorRef) -> Result<(Vec<usize>, u64), JobError> {
        let owner = Owner::of(caller);
        let entry = self.entry(owner, name)?;
        let read_bytes = if self.cache.contains(owner.key(name)) { 0 } else { entry.size_bytes() };
        Ok((entry.shape, read_bytes))
    }

    pub(super) fn operand(&self, caller: &str, name: TensorRef) -> Result<Arc<Operand>, JobError> {
        let owner = Owner::of(caller);
        if let Some(operand) = self.cache.get(owner.key(name)) {
            return self.renew(owner, name).map(|()| operand);
        }
        let operand = Operand::new(self.tensor(caller, name)?, Some(name));
        self.cache.insert(owner.key(name), Arc::clone(&operand));
        Ok(operand)
    }

    pub(super) fn tensor(&self, caller: &str, name: TensorRef) -> Result<Tensor, JobError> {
        npy::parse(&self.read(Owner::of(caller), name)?)?.into_tensor(&mut Vec::new())
    }

    pub(super) fn download(&self, caller: &str, name: TensorRef) -> Result<Outgoing, JobError> {
        let owner = Owner::of(caller);
        let hold = self.memory.hold(self.entry(owner, name)?.size_bytes())?;
        Ok(Outgoing::new(self.read(owner, name)?, hold))
    }

    /// The canonical file, checked against its name. One that fails is dropped, so that it is stored afresh.
    fn read(&self, owner: Owner, name: TensorRef) -> Result<Vec<u8>, JobError> {
        self.renew(owner, name)?;
        let state = match fs::read(self.path(owner, name)) {
            Ok(file) if Sha256::digest(&file) == name.0 => return Ok(file),
            Ok(_) => {
                tracing::error!(tensor = %name, "a stored tensor is damaged; check the disk");
                "damaged"
            }
            Err(error) if error.kind() == ErrorKind::NotFound => "no longer stored",
            Err(error) => return Err(JobError::new(ErrorCode::Unavailable, format!("cannot read the tensor {name}: {error}"))),
        };
        self.discard(owner, &mut self.shelf(owner).lock().unwrap(), name)?;
        Err(missing(name, state))
    }

    fn renew(&self, owner: Owner, name: TensorRef) -> Result<(), JobError> {
        let (shelf, now) = (self.shelf(owner), SystemTime::now());
        let mut shelf = shelf.lock().unwrap();
        let entry = shelf.entry(name)?;
        if entry.used_at + self.limits.tensor_lifetime() / RENEWALS_PER_LIFETIME < now {
            entry.used_at = now;
            let file = File::options().write(true).open(self.path(owner, name));
            if let Err(error) = file.and_then(|file| file.set_modified(now)) {
                tracing::warn!(%error, "cannot renew a tensor's file, so a restart may shorten its life");
            }
        }
        Ok(())
    }

    pub(super) fn list(&self, caller: &str, after: Option<TensorRef>, limit: usize) -> TensorPage {
        let shelf = self.shelf(Owner::of(caller));
        shelf.lock().unwrap().page(after, limit, self.limits.tensor_lifetime(), self.limits.stored_bytes)
    }

    pub(crate) fn delete(&self, caller: &str, name: TensorRef) -> Result<(), JobError> {
        let owner = Owner::of(caller);
        let shelf = self.shelf(owner);
        let mut shelf = shelf.lock().unwrap();
        shelf.entry(name)?;
        if shelf.is_pinned(name) {
            let detail = format!("an unfinished job needs the tensor {name}; wait for that job, or cancel it");
            return Err(JobError::new(ErrorCode::Conflict, detail));
        }
        self.discard(owner, &mut shelf, name)
    }

    /// Deletes what has expired and has no lease. Only a desk calls this, as only it knows of queued jobs.
    pub(crate) fn sweep(&self) -> Result<(), JobError> {
        let (now, lifetime) = (SystemTime::now(), self.limits.tensor_lifetime());
        let mut next_expiry = self.next_expiry.lock().unwrap();
        if now < *next_expiry {
            return Ok(());
        }
        let (shelves, mut oldest) = (self.shelves.lock().unwrap().clone(), now);
        for (owner, shelf) in shelves {
            let mut shelf = shelf.lock().unwrap();
            let is_due = |&(name, used_at): &(TensorRef, SystemTime)| used_at + lifetime <= now && !shelf.is_pinned(name);
            for (name, _) in shelf.last_uses().filter(is_due).collect::<Vec<_>>() {
                self.discard(owner, &mut shelf, name)?;
            }
            oldest = shelf.last_uses().map(|(_, used_at)| used_at).fold(oldest, Ord::min);
        }
        *next_expiry = oldest + lifetime;
        Ok(())
    }

    fn discard(&self, owner: Owner, shelf: &mut Shelf, name: TensorRef) -> Result<(), JobError> {
        if let Err(error) = fs::remove_file(self.path(owner, name))
            && error.kind() != ErrorKind::NotFound
        {
            return Err(JobError::new(ErrorCode::Unavailable, format!("cannot delete the tensor {name}: {error}")));
        }
        shelf.remove(name);
        self.cache.remove(owner.key(name));
        Ok(())
    }

    fn entry(&self, owner: Owner, name: TensorRef) -> Result<Entry, JobError> {
        self.shelf(owner).lock().unwrap().entry(name).cloned()
    }

    fn shelf(&self, owner: Owner) -> Arc<Mutex<Shelf>> {
        Arc::clone(self.shelves.lock().unwrap().entry(owner).or_default())
    }

    fn path(&self, owner: Owner, name: TensorRef) -> PathBuf {
        self.folder.join(hex::encode(owner.0)).join(format!("{}.npy", hex::encode(name.0)))
    }
}

/// Compares piece by piece, since the memory for a second copy has not been set aside.
fn file_holds(path: &Path, tensor: &Tensor) -> io::Result<bool> {
    let (mut file, header) = (File::open(path)?, npy::canonical_header(tensor));
    let mut stored = Vec::new();
    for piece in [&*header].into_iter().chain(tensor.bytes().chunks(1 << 20)) {
        stored.resize(piece.len(), 0);
        file.read_exact(&mut stored)?;
        if stored != piece {
            return Ok(false);
        }
    }
    Ok(file.read(&mut [0])? == 0)
}

/// Lists the files, and removes those that a crash left half written or whose header is damaged.
fn read_shelves(folder: &Path) -> io::Result<HashMap<Owner, Arc<Mutex<Shelf>>>> {
    fn digest<T: hex::FromHex>(path: &Path) -> Option<T> {
        T::from_hex(path.file_stem()?.as_encoded_bytes()).ok()
    }
    create_private_dir(folder)?;
    let mut shelves = HashMap::new();
    for owner_folder in fs::read_dir(folder)? {
        let owner_folder = owner_folder?.path();
        let Some(owner) = digest(&owner_folder).map(Owner) else { continue };
        let mut shelf = Shelf::default();
        for file in fs::read_dir(&owner_folder)? {
            let path = file?.path();
            match (digest(&path).map(TensorRef), read_entry(&path)?) {
                (Some(name), Some(entry)) => shelf.insert(name, entry),
                _ => fs::remove_file(&path)?,
            }
        }
        shelves.insert(owner, Arc::new(Mutex::new(shelf)));
    }
    Ok(shelves)
}

fn read_entry(path: &Path) -> io::Result<Option<Entry>> {
    let (file, mut start) = (File::open(path)?, Vec::new());
    let metadata = file.metadata()?;
    file.take(npy::MAX_CANONICAL_HEADER_BYTES).read_to_end(&mut start)?;
    let used_at = metadata.modified()?;
    Ok(npy::read_canonical_header(&start, metadata.len()).map(|(dtype, shape)| Entry { dtype, shape, used_at }))
}
