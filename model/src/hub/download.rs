//! Bringing one file into the cache, over as many requests and runs as it takes.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::client::{Client, Remote};
use super::retry::{Failure, retry};
use crate::draft::folder_of;
use crate::{Error, Progress};

const BUFFER_BYTES: usize = 1 << 20;

pub(super) struct Download<'a> {
    pub(super) client: &'a Client<'a>,
    pub(super) remote: &'a Remote,
    pub(super) task: &'a str,
    pub(super) progress: &'a dyn Fn(Progress<'_>),
}

/// The bytes that have arrived. They get the blob's name only when they are whole.
struct Partial {
    file: File,
    path: PathBuf,
}

impl Download<'_> {
    /// Makes sure that `blob` exists. Other processes that want it wait on `lock`, as Python's client does.
    pub(super) fn save(&self, blob: &Path, lock: &Path) -> Result<(), Error> {
        let _lock = hold(lock).map_err(Error::file(lock))?;
        if blob.exists() {
            return Ok(());
        }
        let path = blob.with_added_extension("joulemux.incomplete");
        let partial = Partial { file: open(&path).map_err(Error::file(&path))?, path };
        // What an earlier run left may be at fault, so a wrong digest earns one fresh start.
        for _ in 0..2 {
            let mut most_bytes = partial.bytes()?;
            retry(|| self.continue_once(&partial, &mut most_bytes))?;
            if self.is_intact(&partial).map_err(Error::file(&partial.path))? {
                return partial
                    .file
                    .sync_all()
                    .and_then(|()| fs::rename(&partial.path, blob))
                    .map_err(Error::file(blob));
            }
            partial.clear()?;
        }
        fs::remove_file(&partial.path).map_err(Error::file(&partial.path))?;
        Err(self.remote.failed("the file arrived damaged twice; try again"))
    }

    /// One request, for all that is missing. `most_bytes` is the furthest that any has come.
    fn continue_once(&self, partial: &Partial, most_bytes: &mut u64) -> Result<(), Failure> {
        // Only a digest can tell that the pieces fit together.
        let can_resume = self.remote.sha256().is_some();
        let (mut done_bytes, body) = self.client.get(self.remote, if can_resume { partial.bytes()? } else { 0 })?;
        if done_bytes == 0 {
            partial.clear()?;
        }
        let total_bytes = done_bytes + body.content_length().unwrap_or(0);
        let (mut body, mut buffer) = (body.into_reader(), vec![0; BUFFER_BYTES]);
        loop {
            let read_bytes = match body.read(&mut buffer) {
                Ok(0) => return Ok(()),
                Ok(read_bytes) => read_bytes,
                Err(_) if can_resume && done_bytes > *most_bytes => {
                    *most_bytes = done_bytes;
                    return Err(Failure::Interrupted);
                }
                Err(error) => return Err(Failure::Transient(self.remote.failed(format!("{error}; try again")), None)),
            };
            (&partial.file).write_all(&buffer[..read_bytes]).map_err(Error::file(&partial.path))?;
            done_bytes += read_bytes as u64;
            (self.progress)(Progress { task: self.task, done_bytes, total_bytes: total_bytes.max(done_bytes) });
        }
    }

    fn is_intact(&self, partial: &Partial) -> io::Result<bool> {
        let Some(expected) = self.remote.sha256() else { return Ok(true) };
        let (mut file, mut digest, mut buffer) = (&partial.file, Sha256::new(), vec![0; BUFFER_BYTES]);
        file.rewind()?;
        while let read_bytes @ 1.. = file.read(&mut buffer)? {
            digest.update(&buffer[..read_bytes]);
        }
        Ok(hex::encode(digest.finalize()) == expected)
    }
}

impl Partial {
    fn bytes(&self) -> Result<u64, Error> {
        Ok(self.file.metadata().map_err(Error::file(&self.path))?.len())
    }

    fn clear(&self) -> Result<(), Error> {
        self.file.set_len(0).map_err(Error::file(&self.path))
    }
}

fn open(path: &Path) -> io::Result<File> {
    fs::create_dir_all(folder_of(path))?;
    File::options().read(true).append(true).create(true).open(path)
}

fn hold(lock: &Path) -> io::Result<File> {
    let file = open(lock)?;
    match file.lock() {
        // Lustre is often mounted without locks. There, the digest catches a second writer.
        Err(error) if error.kind() != ErrorKind::Unsupported => Err(error),
        _ => Ok(file),
    }
}
