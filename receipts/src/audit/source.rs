//! Where an audit gets the log's files. Every read has a bound, since the source may be hostile.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::PathBuf;

use super::{AuditError, LogFaultKind};
use crate::error::printable;
use crate::tile::{FULL_WIDTH, LogTile, TileLayer};

/// The files of a tiled log.
pub trait LogSource {
    /// The file at a path such as `checkpoint` or `tile/0/000`, or `None` if there is none.
    fn fetch(&self, path: &str) -> io::Result<Option<Box<dyn Read>>>;
}

/// A folder that `log export` wrote.
#[derive(Clone, Debug)]
pub struct ExportFolder(pub PathBuf);

impl LogSource for ExportFolder {
    fn fetch(&self, path: &str) -> io::Result<Option<Box<dyn Read>>> {
        let path = self.0.join(path);
        match fs::metadata(&path) {
            Ok(metadata) if metadata.is_file() => Ok(Some(Box::new(File::open(path)?))),
            // Opening a named pipe would wait for ever.
            Ok(_) => Err(io::Error::other("it is not a plain file")),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }
}

pub(super) struct TileFile {
    pub(super) contents: Box<dyn Read>,
    /// The log has grown, and this is the full tile in place of the partial one.
    pub(super) has_grown: bool,
}

pub(super) fn open(source: &dyn LogSource, path: &str) -> Result<Option<Box<dyn Read>>, AuditError> {
    source.fetch(path).map_err(|cause| unreadable(path, cause))
}

pub(super) fn open_tile(source: &dyn LogSource, tile: LogTile) -> Result<TileFile, AuditError> {
    if let Some(contents) = open(source, &tile.to_string())? {
        return Ok(TileFile { contents, has_grown: false });
    }
    if tile.width < FULL_WIDTH
        && let Some(contents) = open(source, &tile.filled().to_string())?
    {
        return Ok(TileFile { contents, has_grown: true });
    }
    let detail = format!("{} is missing", tile.describe());
    Err(match tile.layer {
        TileLayer::Hashes(_) => LogFaultKind::Dropped.in_log(detail),
        TileLayer::Leaves | TileLayer::Envelopes => LogFaultKind::Dropped.at(tile.items().start, detail),
    })
}

pub(super) fn read(contents: impl Read, path: impl fmt::Display, max_bytes: u64) -> Result<Vec<u8>, AuditError> {
    let mut bytes = Vec::new();
    contents.take(max_bytes + 1).read_to_end(&mut bytes).map_err(|cause| unreadable(&path, cause))?;
    if bytes.len() as u64 > max_bytes {
        return Err(LogFaultKind::Edited.in_log(format!("{path} is longer than {max_bytes} bytes")));
    }
    Ok(bytes)
}

pub(super) fn unreadable(path: impl fmt::Display, cause: impl fmt::Display) -> AuditError {
    AuditError::Unreadable { path: path.to_string(), cause: printable(cause) }
}
