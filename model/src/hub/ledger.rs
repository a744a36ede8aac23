//! Which files of the shared cache joulemux has downloaded. No others are ever deleted.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::download::partial_path;
use super::gguf::files_under;
use super::id::ModelId;
use crate::files::{file_bytes, is_plain, locate, remove_if_present, write_to_cache};
use crate::{Error, Folders};

/// The downloads of one repository.
pub(super) struct Ledger<'a> {
    /// The repository's folder.
    pub(super) root: &'a Path,
}

/// What is noted of one blob.
#[derive(Default, Serialize, Deserialize)]
struct BlobNote {
    /// `None` until it is whole. A blob of another age was put there by another tool.
    modified: Option<SystemTime>,
    /// The links that joulemux made to it, as `COMMIT/FILE`, each with the model that it was made for.
    links: BTreeMap<String, Option<String>>,
}

impl Ledger<'_> {
    /// Notes a link that is about to be made, unless its blob is another tool's.
    pub(super) fn note_link(&self, etag: &str, link: String, model: String) -> Result<(), Error> {
        let mut note = self.read(etag);
        if self.blob(etag).exists() && !self.owns(etag, &note) {
            return Ok(());
        }
        note.links.insert(link, Some(model));
        self.write(etag, &note)
    }

    pub(super) fn note_download(&self, etag: &str) -> Result<(), Error> {
        self.write(etag, &BlobNote { modified: self.modified(etag), ..self.read(etag) })
    }

    fn owns(&self, etag: &str, note: &BlobNote) -> bool {
        note.modified.is_some() && note.modified == self.modified(etag)
    }

    fn modified(&self, etag: &str) -> Option<SystemTime> {
        fs::metadata(self.blob(etag)).and_then(|blob| blob.modified()).ok()
    }

    fn blob(&self, etag: &str) -> PathBuf {
        self.root.join("blobs").join(etag)
    }

    fn folder(&self) -> PathBuf {
        self.root.join(".joulemux/downloads")
    }

    fn read(&self, etag: &str) -> BlobNote {
        let json = fs::read(self.folder().join(etag)).unwrap_or_default();
        let mut note: BlobNote = serde_json::from_slice(&json).unwrap_or_default();
        // Other users may write to this cache, and must not lead a removal out of it.
        note.links.retain(|link, _| link.split('/').all(is_plain));
        note
    }

    fn write(&self, etag: &str, note: &BlobNote) -> Result<(), Error> {
        let path = self.folder().join(etag);
        let written = serde_json::to_vec(note).map_err(Into::into).and_then(|json| write_to_cache(&path, &json));
        written.map_err(Error::file(&path))
    }

    fn notes(&self) -> Vec<(String, BlobNote)> {
        let etags = files_under(&self.folder()).into_iter().filter(|etag| is_plain(etag));
        etags.map(|etag| (etag.clone(), self.read(&etag))).collect()
    }

    /// Whether a snapshot, or a file elsewhere that some model needs, leads to the blob.
    fn is_in_use(&self, etag: &str, needed: &BTreeSet<PathBuf>) -> bool {
        let Ok(blob) = self.blob(etag).canonicalize() else { return false };
        let snapshots = self.root.join("snapshots");
        let links = files_under(&snapshots).into_iter().map(|link| snapshots.join(link));
        links.chain(needed.iter().cloned()).any(|link| link.canonicalize().is_ok_and(|target| target == blob))
    }

    /// Once a commit has no file left, nothing may name it: other tools would take the cache for damaged.
    fn forget_if_empty(&self, commit: &str) -> Result<(), Error> {
        let snapshot = self.root.join("snapshots").join(commit);
        remove_empty_folders(&snapshot);
        if snapshot.exists() {
            return Ok(());
        }
        let references = self.root.join("refs");
        for path in files_under(&references).into_iter().map(|reference| references.join(reference)) {
            if fs::read_to_string(&path).is_ok_and(|named| named.trim() == commit) {
                remove_if_present(&path)?;
            }
        }
        let absent = self.root.join(".no_exist").join(commit);
        for note in files_under(&absent) {
            remove_if_present(&absent.join(note))?;
        }
        remove_if_present(&self.root.join(".joulemux/files").join(commit))?;
        Ok(())
    }
}

/// The bytes of weights, whole or not, that have been downloaded for each model.
pub(crate) fn downloaded_weights(folders: &Folders) -> BTreeMap<String, u64> {
    let mut models = BTreeMap::new();
    for repository in fs::read_dir(&folders.hub_cache).into_iter().flatten().flatten() {
        let ledger = Ledger { root: &repository.path() };
        for (etag, note) in ledger.notes() {
            let blob = ledger.blob(&etag);
            let bytes = file_bytes(&if ledger.owns(&etag, &note) { blob } else { partial_path(&blob) });
            let weights =
                note.links.into_iter().filter(|(link, _)| link.ends_with(".safetensors") || link.ends_with(".gguf"));
            for model in weights.filter_map(|(_, model)| model).filter(|_| bytes > 0) {
                *models.entry(model).or_default() += bytes;
            }
        }
    }
    models
}

/// Deletes what joulemux downloaded for a model, or among its `files`, except for those that others have `needed`.
/// Returns the bytes that this freed, or `None` if nothing was the model's.
pub(crate) fn remove_downloads(
    model: &str,
    files: &[PathBuf],
    needed: &BTreeSet<PathBuf>,
    folders: &Folders,
) -> Result<Option<u64>, Error> {
    let Some(id) = ModelId::parse(model) else { return Ok(None) };
    let ledger = Ledger { root: &folders.hub_cache.join(id.folder_name()) };
    let path_of = |link: &str| locate(&ledger.root.join("snapshots").join(link));
    let mut freed_bytes = 0;
    let mut commits = BTreeSet::new();
    for (etag, mut note) in ledger.notes() {
        let is_its =
            |link: &String, user: &mut Option<String>| user.as_deref() == Some(model) || files.contains(&path_of(link));
        let links: Vec<String> = note.links.extract_if(.., is_its).map(|(link, _)| link).collect();
        if links.is_empty() {
            continue;
        }
        let _lock = lock_blob(&folders.hub_cache.join(".locks").join(id.folder_name()), &etag, model)?;
        let blob = ledger.blob(&etag);
        let is_own = ledger.owns(&etag, &note);
        for link in links {
            commits.extend(link.split('/').next().map(String::from));
            let path = path_of(&link);
            if needed.contains(&path) {
                note.links.insert(link, None);
            } else if path.is_symlink() && (is_own || !path.exists()) {
                fs::remove_file(&path).map_err(Error::file(&path))?;
            }
        }
        if !note.links.is_empty() || (is_own && ledger.is_in_use(&etag, needed)) {
            ledger.write(&etag, &note)?;
            continue;
        }
        if is_own {
            freed_bytes += remove_if_present(&blob)?;
        }
        freed_bytes += remove_if_present(&partial_path(&blob))?;
        remove_if_present(&ledger.folder().join(&etag))?;
    }
    if commits.is_empty() {
        return Ok(None);
    }
    for commit in &commits {
        ledger.forget_if_empty(commit)?;
    }
    if files_under(ledger.root).is_empty() {
        remove_empty_folders(ledger.root);
    }
    Ok(Some(freed_bytes))
}

/// Takes the lock that a download holds.
fn lock_blob(locks: &Path, etag: &str, model: &str) -> Result<Option<File>, Error> {
    let Ok(lock) = File::open(locks.join(format!("{etag}.lock"))) else { return Ok(None) };
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => Err(Error::InUse(format!("{model} is being downloaded; stop that first"))),
        _ => Ok(Some(lock)),
    }
}

fn remove_empty_folders(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|file_type| file_type.is_dir()) {
            remove_empty_folders(&entry.path());
        }
    }
    // It fails for a folder that holds anything.
    let _ = fs::remove_dir(folder);
}
