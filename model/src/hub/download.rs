//! Bringing one file into the cache, over as many requests and runs as it takes.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use joulemux_util::fs::parent_dir;

use super::blob;
use super::client::{HubClient, RemoteFile};
use super::retry::{RequestError, retry};
use crate::files::lock_file;
use crate::{Error, Progress};

const BUFFER_BYTES: usize = 1 << 20;

pub(super) struct Download<'a> {
    pub(super) client: &'a HubClient<'a>,
    pub(super) remote: &'a RemoteFile,
    pub(super) task: &'a str,
    pub(super) progress: &'a dyn Fn(Progress<'_>),
}

/// The bytes that have arrived. They get the blob's name only when they are whole.
struct PartialFile {
    file: File,
    path: PathBuf,
}

impl Download<'_> {
    /// Makes sure that `blob` exists. Other processes that want it wait on `lock`, as Python's client does.
    /// Returns whether it was this call that fetched it.
    pub(super) fn save(&self, blob: &Path, lock: &Path) -> Result<bool, Error> {
        let _lock = lock_file(lock).map_err(Error::file(lock))?;
        if blob.exists() {
            return Ok(false);
        }
        let path = partial_path(blob);
        let partial = PartialFile { file: open(&path).map_err(Error::file(&path))?, path };
        // What an earlier run left may be at fault, so a wrong digest earns one fresh start.
        for _ in 0..2 {
            let mut furthest_bytes = partial.bytes()?;
            retry(|| self.continue_once(&partial, &mut furthest_bytes))?;
            if blob::fits_name(&partial.path, &self.remote.etag).map_err(Error::file(&partial.path))? {
                partial.file.sync_all().map_err(Error::file(blob))?;
                fs::rename(&partial.path, blob).map_err(Error::file(blob))?;
                return Ok(true);
            }
            partial.clear()?;
        }
        fs::remove_file(&partial.path).map_err(Error::file(&partial.path))?;
        Err(self.remote.failed("the file arrived damaged twice; try again"))
    }

    /// One request, for all that is missing. `furthest_bytes` is the furthest that any has come.
    fn continue_once(&self, partial: &PartialFile, furthest_bytes: &mut u64) -> Result<(), RequestError> {
        // Only a digest can tell that the pieces fit together.
        let can_resume = blob::is_digest(&self.remote.etag);
        let (mut done_bytes, body) = self.client.get(self.remote, if can_resume { partial.bytes()? } else { 0 })?;
        if done_bytes == 0 {
            partial.clear()?;
        }
        let total_bytes = done_bytes + body.content_length().unwrap_or(0);
        let mut body = body.into_reader();
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            let read_bytes = match body.read(&mut buffer) {
                Ok(0) => return Ok(()),
                Ok(read_bytes) => read_bytes,
                Err(_) if can_resume && done_bytes > *furthest_bytes => {
                    *furthest_bytes = done_bytes;
                    return Err(RequestError::Interrupted);
                }
                Err(error) => {
                    return Err(RequestError::Transient(self.remote.failed(format!("{error}; try again")), None));
                }
            };
            (&partial.file).write_all(&buffer[..read_bytes]).map_err(Error::file(&partial.path))?;
            done_bytes += read_bytes as u64;
            (self.progress)(Progress { task: self.task, done_bytes, total_bytes: total_bytes.max(done_bytes) });
        }
    }
}

impl PartialFile {
    fn bytes(&self) -> Result<u64, Error> {
        Ok(self.file.metadata().map_err(Error::file(&self.path))?.len())
    }

    fn clear(&self) -> Result<(), Error> {
        self.file.set_len(0).map_err(Error::file(&self.path))
    }
}

fn open(path: &Path) -> io::Result<File> {
    fs::create_dir_all(parent_dir(path))?;
    File::options().read(true).append(true).create(true).open(path)
}

/// Where a blob's bytes are until they are whole.
pub(super) fn partial_path(blob: &Path) -> PathBuf {
    blob.with_added_extension("joulemux.incomplete")
}
