//! The requests of unfinished asynchronous jobs, one private file each. They may be too large to
//! pass through the database without holding up other jobs.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;

use tempfile::NamedTempFile;

use super::damaged;
use super::record::Order;
use crate::data_folder::{Checksum, checksum, create_private_dir};
use crate::{Error, JobError};

pub(super) struct Spool {
    folder: PathBuf,
}

impl Spool {
    pub(super) fn open(folder: PathBuf) -> Result<Self, Error> {
        create_private_dir(&folder).map_err(Error::file(&folder))?;
        Ok(Self { folder })
    }

    /// Returns the request's checksum once it is durable.
    pub(super) fn put(&self, id: &str, json: &[u8]) -> Result<Checksum, JobError> {
        let write = || {
            let mut file = NamedTempFile::new_in(&self.folder)?;
            file.write_all(json)?;
            file.as_file().sync_all()?;
            file.persist(self.path(id))?;
            File::open(&self.folder)?.sync_all()
        };
        write().map(|()| checksum([Some(json)])).map_err(fault)
    }

    pub(super) fn read(&self, id: &str, order: &Order) -> Result<Vec<u8>, JobError> {
        let json = fs::read(self.path(id)).map_err(fault)?;
        let is_intact = json.len() as u64 == order.request_bytes
            && order.request_checksum.is_none_or(|stored| stored == checksum([Some(&*json)]));
        if is_intact { Ok(json) } else { Err(damaged("request", id)) }
    }

    pub(super) fn remove(&self, id: &str) -> Result<(), JobError> {
        match fs::remove_file(self.path(id)) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(fault(error)),
            _ => Ok(()),
        }
    }

    /// Removes what a crash left of jobs that had ended, or had not been accepted.
    pub(super) fn keep_only(&self, ids: &[String]) -> Result<(), JobError> {
        let kept: HashSet<PathBuf> = ids.iter().map(|id| self.path(id)).collect();
        let remove_stray = |file: io::Result<fs::DirEntry>| match file?.path() {
            path if kept.contains(&path) => Ok(()),
            path => fs::remove_file(path),
        };
        fs::read_dir(&self.folder).and_then(|mut files| files.try_for_each(remove_stray)).map_err(fault)
    }

    fn path(&self, id: &str) -> PathBuf {
        self.folder.join(format!("{id}.json"))
    }
}

fn fault(error: io::Error) -> JobError {
    JobError::new(ErrorCode::Unavailable, format!("the queue's folder failed: {error}"))
}
