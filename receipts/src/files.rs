//! Durable files and folders, with errors that name their paths.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use joulemux_util::fs::{Durability, FileMode, write_atomic};

use crate::Error;

/// Creates or replaces a file, durably.
pub(crate) fn write(path: &Path, contents: impl AsRef<[u8]>, mode: FileMode) -> Result<(), Error> {
    write_atomic(path, contents.as_ref(), mode, Durability::Durable).map_err(Error::io("write", path))
}

/// Creates an empty private file, unless the name is taken.
pub(crate) fn create_private(path: &Path) -> Result<(), Error> {
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, FileMode::Private as u32);
    match options.write(true).create_new(true).open(path) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(Error::io("create", path)(error)),
        _ => Ok(()),
    }
}

/// Creates a folder and its missing parents, durably.
pub(crate) fn create_dir(dir: &Path) -> Result<(), Error> {
    create_dir_with_mode(dir, 0o777)
}

pub(crate) fn create_private_dir(dir: &Path) -> Result<(), Error> {
    create_dir_with_mode(dir, 0o700)
}

fn create_dir_with_mode(dir: &Path, mode: u32) -> Result<(), Error> {
    let dir = std::path::absolute(dir).map_err(Error::io("create", dir))?;
    let missing: Vec<_> = dir.ancestors().take_while(|folder| !folder.exists()).collect();
    let mut builder = fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, mode);
    builder.recursive(true).create(&dir).map_err(Error::io("create", &dir))?;
    for parent in missing.into_iter().filter_map(Path::parent) {
        sync_dir(parent)?;
    }
    Ok(())
}

pub(crate) fn sync_dir(dir: &Path) -> Result<(), Error> {
    joulemux_util::fs::sync_dir(dir).map_err(Error::io("sync", dir))
}

/// Parses a key file, or gives `None` if there is none.
pub(crate) fn read_key<T>(path: &Path, parse: impl FnOnce(&str) -> Result<T, String>) -> Result<Option<T>, Error> {
    match fs::read(path) {
        Ok(bytes) => parse(&String::from_utf8_lossy(&bytes))
            .map(Some)
            .map_err(|detail| Error::BadKey { path: path.to_owned(), detail }),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Error::io("read", path)(error)),
    }
}

/// The paths in a folder. A missing folder has none.
pub(crate) fn list(dir: &Path) -> Result<Vec<PathBuf>, Error> {
    match fs::read_dir(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => {
            entries.and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect()).map_err(Error::io("list", dir))
        }
    }
}
