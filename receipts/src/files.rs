//! Writing files so that a crash leaves each one whole or absent.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::Error;

pub(crate) const PRIVATE: u32 = 0o600;
pub(crate) const PUBLIC: u32 = 0o644;

/// Creates or replaces a file. It has `mode` from its first byte, and is durable on return.
pub(crate) fn write(dir: &Path, name: &str, contents: impl AsRef<[u8]>, mode: u32) -> Result<(), Error> {
    let path = dir.join(name);
    let replace = || -> io::Result<()> {
        let mut builder = tempfile::Builder::new();
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(mode));
        let mut file = builder.tempfile_in(dir)?;
        file.write_all(contents.as_ref())?;
        file.as_file().sync_all()?;
        file.persist(&path)?;
        Ok(())
    };
    replace().map_err(Error::io("write", &path))?;
    sync_dir(dir)
}

/// Creates an empty private file, unless the name is taken.
pub(crate) fn create_private(path: &Path) -> Result<(), Error> {
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, PRIVATE);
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
    missing.into_iter().filter_map(Path::parent).try_for_each(sync_dir)
}

/// Makes the names in a folder durable. Only Unix can open a folder to do so.
pub(crate) fn sync_dir(dir: &Path) -> Result<(), Error> {
    if cfg!(unix) {
        File::open(dir).and_then(|folder| folder.sync_all()).map_err(Error::io("sync", dir))?;
    }
    Ok(())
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
