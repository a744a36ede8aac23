//! Reads a model's small files, and writes files into its caches.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use joulemux_util::fs::{AtomicFile, Durability, FileMode, parent_dir};
use joulemux_util::text::strip_bom;
use serde::Deserialize;

use crate::Error;
use crate::digests::sha256_hex;

/// The files that a model may leave out, but answers differently with.
pub(crate) const SIDE_FILES: [&str; 6] = [
    "adapter_config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
];

/// A file that is read once, so that its digest is of the bytes that were used.
pub(crate) struct SmallFile {
    pub(crate) path: PathBuf,
    pub(crate) bytes: Vec<u8>,
}

impl SmallFile {
    pub(crate) fn read(folder: &Path, name: &str) -> Result<Self, Error> {
        let path = folder.join(name);
        let bytes = fs::read(&path).map_err(Error::file(&path))?;
        refuse_lfs_pointer(&path, &bytes)?;
        Ok(Self { path, bytes })
    }

    /// A link that leads nowhere is an error, since the model was meant to have that file.
    pub(crate) fn read_optional(folder: &Path, name: &str) -> Result<Option<Self>, Error> {
        match Self::read(folder, name) {
            Err(Error::File { path, error }) if error.kind() == ErrorKind::NotFound && !path.is_symlink() => Ok(None),
            file => file.map(Some),
        }
    }

    /// Without a byte-order mark.
    pub(crate) fn text(&self) -> Result<&str, Error> {
        str::from_utf8(strip_bom(&self.bytes)).map_err(|error| self.malformed(error))
    }

    pub(crate) fn json<'a, T: Deserialize<'a>>(&'a self) -> Result<T, Error> {
        serde_json::from_str(self.text()?).map_err(|error| self.malformed(error))
    }

    pub(crate) fn digest(&self) -> String {
        sha256_hex(&self.bytes)
    }

    pub(crate) fn malformed(&self, detail: impl ToString) -> Error {
        Error::malformed(&self.path, detail)
    }
}

/// A clone that was made without Git LFS has a few lines of text in place of each large file.
pub(crate) fn refuse_lfs_pointer(path: &Path, first_bytes: &[u8]) -> Result<(), Error> {
    if first_bytes.starts_with(b"version https://git-lfs.") {
        let detail = "it is a Git LFS pointer, not the file itself; install Git LFS and run `git lfs pull` there";
        return Err(Error::malformed(path, detail));
    }
    Ok(())
}

/// Whether a name from the user, the hub or a model's files is safe as one part of a path or an address.
pub(crate) fn is_plain(name: &str) -> bool {
    !name.is_empty()
        && !name.starts_with('.')
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

/// A text file that may be absent, without a byte-order mark and with CRLF as LF.
pub(crate) fn read_optional_text(path: &Path) -> Result<Option<String>, Error> {
    match fs::read(path) {
        Ok(bytes) => Ok(Some(SmallFile { path: path.into(), bytes }.text()?.replace("\r\n", "\n"))),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Error::file(path)(error)),
    }
}

/// Starts a file in a cache that other users may share, and makes its folder if need be.
pub(crate) fn create_in_cache(path: &Path) -> io::Result<AtomicFile> {
    fs::create_dir_all(parent_dir(path))?;
    AtomicFile::create_unnamed(path, FileMode::Shared)
}

/// A loss of power may lose the file's name, which costs a cache little, but never leaves it half written.
pub(crate) fn commit_to_cache(file: AtomicFile) -> io::Result<()> {
    file.sync()?;
    file.commit(Durability::Volatile)
}

/// Writes a small file in one go.
pub(crate) fn write_to_cache(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = create_in_cache(path)?;
    file.write_all(bytes)?;
    commit_to_cache(file)
}

/// The whole path of a file or a folder, which stays the same once that has been deleted. A link is not followed.
pub(crate) fn locate(path: &Path) -> PathBuf {
    match path.file_name() {
        Some(name) => parent_dir(path).canonicalize().unwrap_or_else(|_| locate(parent_dir(path))).join(name),
        None => path.canonicalize().unwrap_or_else(|_| path.into()),
    }
}

/// 0 if there is no such file.
pub(crate) fn file_bytes(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |file| file.len())
}

/// Returns the bytes that this freed.
pub(crate) fn remove_if_present(path: &Path) -> Result<u64, Error> {
    let size_bytes = file_bytes(path);
    match fs::remove_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(Error::file(path)(error)),
        _ => Ok(size_bytes),
    }
}

/// Waits for a lock that other processes honour too, and holds it until the file is dropped.
pub(crate) fn lock_file(path: &Path) -> io::Result<File> {
    fs::create_dir_all(parent_dir(path))?;
    let file = File::options().read(true).append(true).create(true).open(path)?;
    match file.lock() {
        // Lustre is often mounted without locks. There, a digest catches a second writer.
        Err(error) if error.kind() != ErrorKind::Unsupported => Err(error),
        _ => Ok(file),
    }
}
