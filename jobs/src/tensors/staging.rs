//! A tensor's file before it has its name. That is the tensor's digest, and writing need not wait for the hash.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use joulemux_engine::PreparedJob;
use joulemux_kernels::Tensor;
use joulemux_protocol::npy;
use joulemux_storage::create_private_dir;
use joulemux_util::fs::{AtomicFile, FileMode, parent_dir, sync_dir};
use joulemux_util::{LruCache, spawn_named};

/// A smaller tensor is hashed in less time than a thread repays.
const MIN_EARLY_BYTES: usize = 512 << 10;
/// Results that agree in this many bytes at both ends are likely to be the same.
const SAMPLED_BYTES: usize = 4096;
const MAX_RECENT_RESULTS: u64 = 1024;

/// Writes the canonical file into `folder`, and returns once its contents are durable.
pub(super) fn stage(folder: &Path, tensor: &Tensor) -> io::Result<AtomicFile> {
    if !folder.exists() {
        create_private_dir(folder)?;
        sync_dir(parent_dir(folder))?;
    }
    let mut file = AtomicFile::create(&folder.join("unnamed"), FileMode::Private)?;
    file.write_all(&npy::canonical_header(tensor))?;
    file.write_all(tensor.bytes())?;
    file.sync()?;
    Ok(file)
}

/// Samples of the latest large results. A job that is repeated has its result stored already, and writes nothing.
#[derive(Clone)]
pub(super) struct RecentResults(Arc<Mutex<LruCache<u64, ()>>>);

impl RecentResults {
    pub(super) fn new() -> Self {
        Self(Arc::new(Mutex::new(LruCache::new(MAX_RECENT_RESULTS))))
    }

    /// Returns whether none of them looks like this one.
    fn insert(&self, folder: &Path, bytes: &[u8]) -> bool {
        let mut hasher = DefaultHasher::new();
        (folder, bytes.len(), &bytes[..SAMPLED_BYTES], &bytes[bytes.len() - SAMPLED_BYTES..]).hash(&mut hasher);
        let mut recent = self.0.lock().unwrap();
        let is_new = !recent.contains(&hasher.finish());
        recent.insert(hasher.finish(), (), 1);
        is_new
    }
}

/// A job's first result, which is staged while the engine hashes it. Dropping it removes the file.
#[derive(Default)]
pub struct EarlyWrite(Arc<Mutex<Option<Started>>>);

struct Started {
    tensor: Tensor,
    thread: JoinHandle<io::Result<AtomicFile>>,
}

impl EarlyWrite {
    pub(super) fn of(job: &mut PreparedJob, folder: PathBuf, recent: RecentResults) -> Self {
        let early = Self::default();
        let slot = Arc::clone(&early.0);
        job.on_result_to_store(move |tensor| {
            let mut slot = slot.lock().unwrap();
            if slot.is_none() && tensor.bytes().len() >= MIN_EARLY_BYTES && recent.insert(&folder, tensor.bytes()) {
                let own = tensor.clone();
                let folder = folder.clone();
                // Without a thread, the file is written after the hash.
                let thread = spawn_named("store", move || stage(&folder, &own)).ok();
                *slot = thread.map(|thread| Started { tensor: tensor.clone(), thread });
            }
        });
        early
    }

    /// Waits for the file. There is none unless it holds this very tensor.
    pub(super) fn finish(self, tensor: &Tensor) -> Option<io::Result<AtomicFile>> {
        let started = self.0.lock().unwrap().take()?;
        // A panic there has already been printed.
        started.thread.join().ok().filter(|_| started.tensor.is_clone_of(tensor))
    }
}

impl Drop for EarlyWrite {
    /// The room that was reserved for the file must outlast it.
    fn drop(&mut self) {
        if let Some(started) = self.0.lock().unwrap().take() {
            _ = started.thread.join();
        }
    }
}
