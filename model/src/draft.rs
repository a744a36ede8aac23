//! A file that appears whole or not at all, however its writer ends.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::TempPath;

/// Before the umask, so that whoever shares a cache can read it.
const MODE: u32 = 0o666;

/// On Linux a draft has no name until it is published, so that even a killed process leaves nothing.
/// Where that is not possible it has a temporary name, which is removed when the draft is dropped.
pub(crate) struct Draft {
    file: File,
    temporary_name: Option<TempPath>,
    path: PathBuf,
}

impl Draft {
    /// Starts the file that is to be `path`, making its folder if need be.
    pub(crate) fn of(path: &Path) -> io::Result<Self> {
        fs::create_dir_all(folder_of(path))?;
        if let Ok(file) = unnamed::create(folder_of(path)) {
            return Ok(Self { file, temporary_name: None, path: path.into() });
        }
        let named = tempfile::Builder::new().permissions(Permissions::from_mode(MODE)).tempfile_in(folder_of(path))?;
        let (file, name) = named.into_parts();
        Ok(Self { file, temporary_name: Some(name), path: path.into() })
    }

    /// Puts the file in its place, replacing what was there.
    pub(crate) fn publish(self) -> io::Result<()> {
        self.file.sync_all()?;
        // A link cannot replace a file, so it gets a temporary name and is renamed.
        let link = || tempfile::Builder::new().make_in(folder_of(&self.path), |name| unnamed::link(&self.file, name));
        let name = match self.temporary_name {
            Some(name) => name,
            None => link()?.into_temp_path(),
        };
        Ok(name.persist(&self.path)?)
    }
}

impl Write for Draft {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

/// Writes a small file in one go.
pub(crate) fn write_whole(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut draft = Draft::of(path)?;
    draft.write_all(bytes)?;
    draft.publish()
}

pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().expect("cached files lie in folders")
}

#[cfg(target_os = "linux")]
mod unnamed {
    use std::ffi::CString;
    use std::fs::{self, File};
    use std::io;
    use std::os::fd::AsRawFd;
    use std::os::unix::ffi::OsStrExt;
    use std::os::unix::fs::OpenOptionsExt;
    use std::path::Path;

    pub(super) fn create(folder: &Path) -> io::Result<File> {
        let file = File::options().write(true).mode(super::MODE).custom_flags(libc::O_TMPFILE).open(folder)?;
        // Without /proc the file could never be given a name.
        fs::metadata(in_proc(&file))?;
        Ok(file)
    }

    pub(super) fn link(file: &File, name: &Path) -> io::Result<()> {
        let (from, to) = (CString::new(in_proc(file))?, CString::new(name.as_os_str().as_bytes())?);
        // SAFETY: Both paths end in a zero byte and outlive the call, which only reads them.
        let status = unsafe {
            libc::linkat(libc::AT_FDCWD, from.as_ptr(), libc::AT_FDCWD, to.as_ptr(), libc::AT_SYMLINK_FOLLOW)
        };
        if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    fn in_proc(file: &File) -> String {
        format!("/proc/self/fd/{}", file.as_raw_fd())
    }
}

#[cfg(not(target_os = "linux"))]
mod unnamed {
    use std::fs::File;
    use std::io;
    use std::path::Path;

    pub(super) fn create(_folder: &Path) -> io::Result<File> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(super) fn link(_file: &File, _name: &Path) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
