//! Copies the log to a folder, as the files that the service publishes.
//!
//! Rows are only ever added, so what one checkpoint covers is a consistent snapshot without any
//! lock on the log. The checkpoint is written after the tiles: until then, the folder is the earlier export.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;

use crate::checkpoint::LogKey;
use crate::peers::{self, Peer, WITNESSED, Witnessed};
use crate::private_keys::{KEYS_DIR, RECEIPT_KEY_FILE};
use crate::tile::{CHECKPOINT, FULL, Layer, Tile};
use crate::{Error, Reader, files};

/// What an export holds.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Exported {
    /// The name of the log.
    pub origin: String,
    /// The entries that the folder now holds.
    pub entries: u64,
    /// Those of them that an earlier export had not put there.
    pub new_entries: u64,
}

impl Reader {
    /// Makes an export in `dir`, or adds to the one that is there.
    pub fn export(&self, dir: &Path) -> Result<Exported, Error> {
        if dir.exists() {
            return self.update(dir);
        }
        let dir = std::path::absolute(dir).map_err(Error::io("create", dir))?;
        let parent = dir.parent().unwrap_or(&dir);
        files::create_dir(parent)?;
        let staging =
            tempfile::Builder::new().prefix(".export").tempdir_in(parent).map_err(Error::io("create", &dir))?;
        let exported = self.update(staging.path())?;
        fs::rename(staging.path(), &dir).map_err(Error::io("create", &dir))?;
        files::sync_dir(parent).map(|()| exported)
    }

    fn update(&self, dir: &Path) -> Result<Exported, Error> {
        if dir.join(KEYS_DIR).join(RECEIPT_KEY_FILE).exists() || dir.join(RECEIPT_KEY_FILE).exists() {
            return Err(Error::ExportOverKeys { dir: dir.to_owned() });
        }
        // Two exports take turns, so that the older checkpoint cannot be written last. Not every
        // file system can lock a folder.
        let _turn = File::open(dir).and_then(|folder| folder.lock().map(|()| folder));
        let log_key = self.store().identity()?.log_key;
        let peers = Peer::read_all(self.data_dir())?;
        let latest = self.store().latest_checkpoint()?;
        let size = latest.head.size;
        let old_size = self.exported_size(dir, &log_key, size)?;

        let mut written = Vec::new();
        for tile in Layer::all().flat_map(|layer| layer.tiles(size)) {
            let path = dir.join(tile.to_string());
            // No checkpoint vouches for what an interrupted export left, so that is written again.
            if !(tile.is_within(old_size) && path.exists()) {
                let (folder, name) = (path.parent().unwrap_or(dir), path.file_name().unwrap_or_default());
                files::create_dir(folder)?;
                files::write(folder, &name.to_string_lossy(), self.tile(tile)?, files::PUBLIC)?;
                written.push(tile);
            }
        }
        files::write(dir, CHECKPOINT, peers::with_cosignatures(latest.note, &peers), files::PUBLIC)?;
        if !peers.is_empty() {
            files::write(dir, WITNESSED, Witnessed::file(&peers), files::PUBLIC)?;
        }
        written.into_iter().filter(|tile| tile.width == FULL).try_for_each(|tile| remove_partials(dir, tile))?;
        Ok(Exported { origin: log_key.origin().to_owned(), entries: size, new_entries: size - old_size })
    }

    /// The size of the export in `dir`. One that this log does not extend is evidence, and is kept.
    fn exported_size(&self, dir: &Path, log_key: &LogKey, size: u64) -> Result<u64, Error> {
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
            Ok(old) if old.root != self.store().root(old.size)? => {
                format!("its {} entries are not the log's, so the log has forked", old.size)
            }
            Ok(old) => return Ok(old.size),
        };
        Err(Error::ExportConflict { dir: dir.to_owned(), detail })
    }
}

/// A reader with an older checkpoint falls back on the full tile.
fn remove_partials(dir: &Path, full: Tile) -> Result<(), Error> {
    let partials = dir.join(format!("{full}.p"));
    match fs::remove_dir_all(&partials) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(Error::io("remove", &partials)(error)),
        _ => Ok(()),
    }
}
