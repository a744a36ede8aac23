//! The requests of unfinished queued jobs, one private file each. They may be too large to pass through the database
//! without holding up other jobs.

use std::collections::HashSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::PathBuf;

use joulemux_protocol::{ErrorCode, JobError};
use joulemux_storage::{Checksum, StorageError, checksum, create_private_dir};
use joulemux_util::fs::{Durability, FileMode, write_atomic};

use crate::error::damaged;
use crate::record::QueueEntry;

pub(crate) struct RequestSpool {
    folder: PathBuf,
}

impl RequestSpool {
    pub(crate) fn open(folder: PathBuf) -> Result<Self, StorageError> {
        create_private_dir(&folder).map_err(StorageError::file(&folder))?;
        Ok(Self { folder })
    }

    /// Returns the request's checksum once it is durable.
    pub(crate) fn write(&self, id: &str, json: &[u8]) -> Result<Checksum, JobError> {
        write_atomic(&self.path(id), json, FileMode::Private, Durability::Durable).map_err(folder_error)?;
        Ok(checksum([Some(json)]))
    }

    pub(crate) fn read(&self, id: &str, entry: &QueueEntry) -> Result<Vec<u8>, JobError> {
        let json = fs::read(self.path(id)).map_err(folder_error)?;
        let is_intact = json.len() as u64 == entry.request_bytes
            && entry.request_checksum.is_none_or(|stored| stored == checksum([Some(&*json)]));
        if is_intact { Ok(json) } else { Err(damaged("request", id)) }
    }

    pub(crate) fn remove(&self, id: &str) -> Result<(), JobError> {
        match fs::remove_file(self.path(id)) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(folder_error(error)),
            _ => Ok(()),
        }
    }

    /// Removes what a crash left of jobs that had ended, or had not been accepted.
    pub(crate) fn keep_only(&self, ids: &[String]) -> Result<(), JobError> {
        let kept: HashSet<PathBuf> = ids.iter().map(|id| self.path(id)).collect();
        for file in fs::read_dir(&self.folder).map_err(folder_error)? {
            let path = file.map_err(folder_error)?.path();
            if !kept.contains(&path) {
                fs::remove_file(path).map_err(folder_error)?;
            }
        }
        Ok(())
    }

    fn path(&self, id: &str) -> PathBuf {
        self.folder.join(format!("{id}.json"))
    }
}

fn folder_error(error: io::Error) -> JobError {
    JobError::new(ErrorCode::Unavailable, format!("the queue's folder failed: {error}"))
}
