//! The cached models by name: what each takes on disk, and removing one.

mod entry;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;

use serde::Serialize;

pub(crate) use self::entry::Entry;
use crate::convert::is_converted_file;
use crate::files::{file_bytes, remove_if_present};
use crate::{Error, Folders, hub};

/// A model in the caches. Files that two names share count for both.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct CachedModel {
    /// A hub's id or a whole path. Converted weights that no name has are called by their file's name.
    pub name: String,
    /// The sum of the next two.
    pub bytes: u64,
    /// In joulemux's own cache.
    pub converted_bytes: u64,
    /// In the Hugging Face cache.
    pub hub_bytes: u64,
    /// The file of converted weights, if there is one.
    pub file: Option<PathBuf>,
    /// The hub's commit.
    pub commit: Option<String>,
}

/// What removing a model did.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct RemovedModel {
    /// As it was listed.
    pub name: String,
    /// What was deleted.
    pub freed_bytes: u64,
    /// What stays in the caches, because another name needs it or joulemux did not download it.
    pub kept_bytes: u64,
}

impl CachedModel {
    /// Every model, in the order of their names.
    pub fn list(folders: &Folders) -> Vec<Self> {
        let named: Vec<Self> = Entry::all(folders).iter().map(|entry| Self::of(entry, folders)).collect();
        let mut models = BTreeMap::new();
        for (name, hub_bytes) in hub::downloaded_weights(folders) {
            models.insert(name.clone(), Self { name, bytes: hub_bytes, hub_bytes, ..Self::default() });
        }
        for file in fs::read_dir(&folders.converted).into_iter().flatten().flatten() {
            let name = file.file_name().to_string_lossy().into_owned();
            let bytes = file_bytes(&file.path());
            let file = Some(file.path());
            if is_converted_file(&name) && named.iter().all(|model| model.file != file) {
                models.insert(name.clone(), Self { name, bytes, converted_bytes: bytes, file, ..Self::default() });
            }
        }
        models.extend(named.into_iter().map(|model| (model.name.clone(), model)));
        models.into_values().collect()
    }

    /// A model that has been loaded under this name.
    pub fn find(name: &str, folders: &Folders) -> Option<Self> {
        Some(Self::of(&Entry::find(name, folders)?, folders))
    }

    fn of(entry: &Entry, folders: &Folders) -> Self {
        let file = folders.converted.join(&entry.record.converted);
        let converted_bytes = file_bytes(&file) + entry.size_bytes();
        let hub_bytes = hub_files(entry).iter().map(|path| file_bytes(path)).sum();
        Self {
            name: entry.record.name.clone(),
            bytes: converted_bytes + hub_bytes,
            converted_bytes,
            hub_bytes,
            file: file.exists().then_some(file),
            commit: entry.record.commit.clone(),
        }
    }

    /// Deletes a model's converted weights and what joulemux downloaded for it, unless another name needs them.
    /// A folder or a file that was named by its path is never touched.
    pub fn remove(name: &str, folders: &Folders) -> Result<RemovedModel, Error> {
        let mut others = Entry::all(folders);
        // What `list` prints counts too, even if a folder here has that name.
        let listed = others.iter().position(|entry| entry.record.name == name);
        let found = || {
            let found = Entry::find(name, folders)?;
            others.iter().position(|entry| entry.record.name == found.record.name)
        };
        let Some(index) = found().or(listed) else { return remove_unnamed(name, &others, folders) };
        let entry = others.swap_remove(index);
        let name = entry.record.name.clone();
        let mut freed_bytes =
            hub::remove_downloads(&name, hub_files(&entry), &needed_files(&others), folders)?.unwrap_or(0);
        let converted = folders.converted.join(&entry.record.converted);
        if others.iter().all(|other| other.record.converted != entry.record.converted) {
            freed_bytes += remove_if_present(&converted)?;
        }
        let kept_bytes = hub_files(&entry).iter().chain([&converted]).map(|path| file_bytes(path)).sum();
        freed_bytes += entry.remove()?;
        Ok(RemovedModel { name, freed_bytes, kept_bytes })
    }
}

/// Converted weights that no name has, or a download that was never converted.
fn remove_unnamed(name: &str, entries: &[Entry], folders: &Folders) -> Result<RemovedModel, Error> {
    if let Some(user) = entries.iter().find(|entry| entry.record.converted == name) {
        return Err(Error::InUse(format!("{name} holds the weights of {}; remove that", user.record.name)));
    }
    let converted = folders.converted.join(name);
    let freed_bytes = match hub::full_name(name) {
        Some(name) => hub::remove_downloads(&name, &[], &needed_files(entries), folders)?,
        None if is_converted_file(name) && converted.exists() => Some(remove_if_present(&converted)?),
        None => None,
    };
    let unknown =
        || Error::NotFound(format!("the cache has no model {name}; `joulemux models list` names those it has"));
    Ok(RemovedModel { name: name.into(), freed_bytes: freed_bytes.ok_or_else(unknown)?, kept_bytes: 0 })
}

fn hub_files(entry: &Entry) -> &[PathBuf] {
    if entry.record.commit.is_some() { &entry.record.originals } else { &[] }
}

fn needed_files(entries: &[Entry]) -> BTreeSet<PathBuf> {
    entries.iter().flat_map(|entry| entry.record.originals.iter().cloned()).collect()
}
