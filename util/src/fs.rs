//! Files that appear whole or not at all, however their writer ends.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tempfile::TempPath;

/// Who may use a new file, from its first byte. The umask can narrow it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileMode {
    /// Only its owner.
    Private = 0o600,
    /// Anyone may read it.
    Public = 0o644,
    /// Whoever the umask allows, as for a cache that several users share.
    Shared = 0o666,
}

/// What a written file survives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    /// The end of the process.
    Volatile,
    /// A loss of power.
    Durable,
}

/// Creates or replaces a file in one step.
pub fn write_atomic(path: &Path, contents: &[u8], mode: FileMode, durability: Durability) -> io::Result<()> {
    let mut file = AtomicFile::create(path, mode)?;
    file.write_all(contents)?;
    file.commit(durability)
}

/// Makes the names in a folder durable. Only Unix can open a folder to do so.
pub fn sync_dir(dir: &Path) -> io::Result<()> {
    if cfg!(unix) {
        File::open(dir)?.sync_all()?;
    }
    Ok(())
}

/// The folder that a file is in.
pub fn parent_dir(path: &Path) -> &Path {
    match path.parent() {
        Some(dir) if !dir.as_os_str().is_empty() => dir,
        _ => Path::new("."),
    }
}

/// A file that takes its name when it is committed, and is removed if it is dropped before.
#[derive(Debug)]
pub struct AtomicFile {
    file: File,
    temporary_name: Option<TempPath>,
    path: PathBuf,
}

impl AtomicFile {
    /// Starts the file that is to be `path`, under a name beside it that begins with `.tmp`.
    pub fn create(path: &Path, mode: FileMode) -> io::Result<Self> {
        let mut builder = tempfile::Builder::new();
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(mode as u32));
        let (file, name) = builder.tempfile_in(parent_dir(path))?.into_parts();
        Ok(Self { file, temporary_name: Some(name), path: path.into() })
    }

    /// Starts it under no name where the system can, so that even a killed process leaves nothing behind.
    pub fn create_unnamed(path: &Path, mode: FileMode) -> io::Result<Self> {
        match unnamed::create(parent_dir(path), mode) {
            Ok(file) => Ok(Self { file, temporary_name: None, path: path.into() }),
            Err(_) => Self::create(path, mode),
        }
    }

    /// Makes the contents durable. With a volatile commit and then [`sync_dir`] this is a durable commit in steps,
    /// for a caller that holds a lock only while the name changes.
    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_all()
    }

    /// Gives it another name to take, on the same file system.
    pub fn set_path(&mut self, path: PathBuf) {
        self.path = path;
    }

    /// Puts the file in its place, replacing what was there.
    pub fn commit(self, durability: Durability) -> io::Result<()> {
        if durability == Durability::Durable {
            self.sync()?;
        }
        let dir = parent_dir(&self.path);
        let name = match self.temporary_name {
            Some(name) => name,
            // A link cannot replace a file, so it gets a temporary name and is renamed.
            None => tempfile::Builder::new().make_in(dir, |name| unnamed::link(&self.file, name))?.into_temp_path(),
        };
        name.persist(&self.path)?;
        if durability == Durability::Durable {
            sync_dir(dir)?;
        }
        Ok(())
    }
}

impl Write for AtomicFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

#[cfg(target_os = "linux")]
mod unnamed {
    use std::fs::{self, File};
    use std::io;
    use std::os::fd::AsRawFd;
    use std::path::Path;

    use rustix::fs::{AtFlags, CWD, Mode, OFlags};

    pub(super) fn create(dir: &Path, mode: super::FileMode) -> io::Result<File> {
        let flags = OFlags::WRONLY | OFlags::TMPFILE | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(dir, flags, Mode::from_raw_mode(mode as u32))?);
        // Without /proc the file could never be given a name.
        fs::metadata(proc_path(&file))?;
        Ok(file)
    }

    pub(super) fn link(file: &File, name: &Path) -> io::Result<()> {
        Ok(rustix::fs::linkat(CWD, proc_path(file), CWD, name, AtFlags::SYMLINK_FOLLOW)?)
    }

    fn proc_path(file: &File) -> String {
        format!("/proc/self/fd/{}", file.as_raw_fd())
    }
}

#[cfg(not(target_os = "linux"))]
mod unnamed {
    use std::fs::File;
    use std::io;
    use std::path::Path;

    pub(super) fn create(_dir: &Path, _mode: super::FileMode) -> io::Result<File> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(super) fn link(_file: &File, _name: &Path) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

#[cfg(all(test, unix))]
mod tests {
    use std::fs;
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_file_changes_only_when_it_is_committed_and_leaves_nothing_beside_it() {
        for create in [AtomicFile::create, AtomicFile::create_unnamed] {
            let dir = tempfile::tempdir().unwrap();
            let path = dir.path().join("file");
            write_atomic(&path, b"old", FileMode::Public, Durability::Volatile).unwrap();

            let mut abandoned = create(&path, FileMode::Private).unwrap();
            abandoned.write_all(b"lost").unwrap();
            drop(abandoned);
            let mut file = create(&path, FileMode::Private).unwrap();
            file.write_all(b"new").unwrap();
            assert_eq!(fs::read(&path).unwrap(), b"old");

            file.commit(Durability::Durable).unwrap();
            assert_eq!(fs::read(&path).unwrap(), b"new");
            assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
            assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
        }
    }

    #[test]
    fn a_bare_name_is_in_the_working_folder() {
        assert_eq!(parent_dir(Path::new("file")), Path::new("."));
    }
}
