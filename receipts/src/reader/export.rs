//! Copies the log to a folder, as the files that the service publishes.
//!
//! Rows are only ever added, so what one checkpoint covers is a consistent snapshot without any
//! lock on the log. The checkpoint is written after the tiles: until then, the folder is the earlier export.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::Path;

use joulemux_util::fs::{FileMode, parent_dir};

use super::LogReader;
use crate::checkpoint::LogKey;
use crate::peers::{self, PeerRecord, WITNESSED, WitnessedCheckpoints};
use crate::tile::{CHECKPOINT, FULL_WIDTH, LogTile, TileLayer};
use crate::{Error, files, private_keys};

/// What an export holds.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct ExportSummary {
    /// The name of the log.
    pub origin: String,
    /// The entries that the folder now holds.
    pub entries: u64,
    /// Those of them that an earlier export had not put there.
    pub new_entries: u64,
}

/// A new folder appears whole or not at all.
pub(super) fn create(reader: &LogReader, dir: &Path) -> Result<ExportSummary, Error> {
    let dir = std::path::absolute(dir).map_err(Error::io("create", dir))?;
    let parent = dir.parent().unwrap_or(&dir);
    files::create_dir(parent)?;
    let staging = tempfile::Builder::new().prefix(".export").tempdir_in(parent).map_err(Error::io("create", &dir))?;
    let exported = update(reader, staging.path())?;
    fs::rename(staging.path(), &dir).map_err(Error::io("create", &dir))?;
    files::sync_dir(parent)?;
    Ok(exported)
}

pub(super) fn update(reader: &LogReader, dir: &Path) -> Result<ExportSummary, Error> {
    private_keys::refuse_export_to(dir)?;
    // Two exports take turns, so that the older checkpoint cannot be written last. Not every
    // file system can lock a folder.
    let _lock = lock_dir(dir);
    let log_key = reader.store().identity()?.log_key;
    let peers = PeerRecord::read_all(reader.data_dir())?;
    let latest = reader.store().latest_checkpoint()?;
    let size = latest.head.size;
    let old_size = exported_size(reader, dir, &log_key, size)?;

    let mut written = Vec::new();
    for tile in TileLayer::all().flat_map(|layer| layer.tiles(size)) {
        let path = dir.join(tile.to_string());
        // No checkpoint vouches for what an interrupted export left, so that is written again.
        if !(tile.is_within(old_size) && path.exists()) {
            files::create_dir(parent_dir(&path))?;
            files::write(&path, reader.tile(tile)?, FileMode::Public)?;
            written.push(tile);
        }
    }
    files::write(&dir.join(CHECKPOINT), peers::with_cosignatures(latest.note, &peers), FileMode::Public)?;
    if !peers.is_empty() {
        files::write(&dir.join(WITNESSED), WitnessedCheckpoints::file(&peers), FileMode::Public)?;
    }
    for tile in written {
        if tile.width == FULL_WIDTH {
            remove_partials(dir, tile)?;
        }
    }
    Ok(ExportSummary { origin: log_key.origin().to_owned(), entries: size, new_entries: size - old_size })
}

/// The size of the export in `dir`. One that this log does not extend is evidence, and is kept.
fn exported_size(reader: &LogReader, dir: &Path, log_key: &LogKey, size: u64) -> Result<u64, Error> {
    let path = dir.join(CHECKPOINT);
    let note = match fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(0),
        note => note.map_err(Error::io("read", &path))?,
    };
    let detail = match log_key.open(&String::from_utf8_lossy(&note)) {
        Err(cause) => format!("its checkpoint is not one of {}: {cause}", log_key.origin()),
        Ok(old) if old.size > size => {
            format!("it has {} entries and the log only {size}, so the log was rolled back", old.size)
        }
        Ok(old) if old.root != reader.store().root(old.size)? => {
            format!("its {} entries are not the log's, so the log has forked", old.size)
        }
        Ok(old) => return Ok(old.size),
    };
    Err(Error::ExportConflict { dir: dir.to_owned(), detail })
}

fn lock_dir(dir: &Path) -> io::Result<File> {
    let folder = File::open(dir)?;
    folder.lock()?;
    Ok(folder)
}

/// A reader with an older checkpoint falls back on the full tile.
fn remove_partials(dir: &Path, full: LogTile) -> Result<(), Error> {
    let partials = dir.join(format!("{full}.p"));
    match fs::remove_dir_all(&partials) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(Error::io("remove", &partials)(error)),
        _ => Ok(()),
    }
}
