//! What is kept under one model's name: which converted file is its own, and all else that a load needs.
//!
//! An entry is a folder. Its record is written last and holds the other files' checksums, so half an entry is noticed.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::convert::{Conversion, ModelCheckpoint, Outline, OutlineIndex, is_converted_file};
use crate::digests::sha256_hex;
use crate::files::{SIDE_FILES, SmallFile, locate, remove_if_present, write_to_cache};
use crate::shards::INDEX_FILE;
use crate::{Error, Folders, hub};

const RECORD_FILE: &str = "record.json";
const OUTLINE_FILE: &str = "outline.bin";

pub(crate) struct Entry {
    folder: PathBuf,
    pub(crate) record: Record,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    /// A whole path, or a hub's id.
    pub(crate) name: String,
    /// `None` for a folder or a file.
    pub(crate) commit: Option<String>,
    /// The name of the file of converted weights.
    pub(super) converted: String,
    /// The model's own files.
    pub(super) originals: Vec<PathBuf>,
    pub(crate) outline: OutlineIndex,
    /// The BLAKE3 of each file beside the record.
    checksums: BTreeMap<String, String>,
}

impl Entry {
    /// The entry of a name as a user gives it. As in a load, a path wins over a hub's id.
    pub(crate) fn find(name: &str, folders: &Folders) -> Option<Self> {
        let read = |name: &str| Self::read(folder_of(name, folders));
        let local = read(locate(Path::new(name)).to_str()?);
        if Path::new(name).exists() { local } else { local.or_else(|| read(&hub::full_name(name)?)) }
    }

    pub(super) fn all(folders: &Folders) -> Vec<Self> {
        let entries = fs::read_dir(&folders.catalog).into_iter().flatten().flatten();
        entries.filter_map(|entry| Self::read(entry.path())).collect()
    }

    fn read(folder: PathBuf) -> Option<Self> {
        let record: Record = serde_json::from_slice(&fs::read(folder.join(RECORD_FILE)).ok()?).ok()?;
        is_converted_file(&record.converted).then_some(Self { folder, record })
    }

    /// Notes a load. `source` is the folder of its small files, if it has any.
    pub(crate) fn save(
        name: &str,
        commit: Option<&str>,
        source: Option<&Path>,
        Conversion { file_name, outline }: Conversion,
        folders: &Folders,
    ) -> Result<(), Error> {
        let name =
            commit.and_then(|_| hub::full_name(name)).unwrap_or_else(|| locate(Path::new(name)).display().to_string());
        let mut originals: Vec<PathBuf> = outline.index.paths().map(PathBuf::from).collect();
        let mut files = vec![(OUTLINE_FILE, outline.bytes)];
        if let Some(source) = source {
            for file in ["config.json", "tokenizer.json", INDEX_FILE].into_iter().chain(SIDE_FILES) {
                let Some(SmallFile { path, bytes }) = SmallFile::read_optional(source, file)? else { continue };
                originals.push(locate(&path));
                files.push((file, bytes));
            }
        }
        let folder = folder_of(&name, folders);
        let record = Record {
            name,
            commit: commit.map(String::from),
            converted: file_name,
            originals,
            outline: outline.index,
            checksums: files.iter().map(|(file, bytes)| (file.to_string(), checksum(bytes))).collect(),
        };
        if Self::read(folder.clone()).is_some_and(|old| old.record == record && old.check().is_ok()) {
            return Ok(());
        }
        for stale in SIDE_FILES.into_iter().filter(|file| !record.checksums.contains_key(*file)) {
            remove_if_present(&folder.join(stale))?;
        }
        files.push((RECORD_FILE, serde_json::to_vec(&record).map_err(|error| Error::malformed(&folder, error))?));
        for (file, bytes) in files {
            write_to_cache(&folder.join(file), &bytes).map_err(Error::file(&folder))?;
        }
        Ok(())
    }

    /// Whether all the weights are gone, and no others have taken their place.
    pub(crate) fn lacks_originals(&self) -> bool {
        let is_weights =
            |name: &str| name.ends_with(".safetensors") || name.ends_with(".gguf") || name.starts_with("pytorch_model");
        let has_other_weights = |folder: &Path| {
            let mut files = fs::read_dir(folder).into_iter().flatten().flatten();
            files.any(|file| is_weights(&file.file_name().to_string_lossy()) && file.path().exists())
        };
        let is_replaced = |path: &Path| path.is_file() || has_other_weights(path);
        !self.record.outline.paths().any(Path::exists) && !self.local_path().is_some_and(is_replaced)
    }

    fn local_path(&self) -> Option<&Path> {
        self.record.commit.is_none().then_some(Path::new(&self.record.name))
    }

    /// The model's own folder while that has small files, since they may have been edited; or else their copies.
    pub(crate) fn small_files(&self) -> &Path {
        self.local_path().filter(|folder| folder.join("config.json").exists()).unwrap_or(&self.folder)
    }

    /// Fails unless every file is as it was written.
    pub(crate) fn check(&self) -> Result<(), Error> {
        for file in self.record.checksums.keys() {
            self.read_file(file)?;
        }
        Ok(())
    }

    pub(crate) fn outline(&self) -> Result<Outline, Error> {
        Ok(Outline { index: self.record.outline.clone(), bytes: self.read_file(OUTLINE_FILE)? })
    }

    pub(crate) fn checkpoint(&self) -> Result<ModelCheckpoint, Error> {
        self.outline()?.checkpoint(Path::new(&self.record.name))
    }

    fn read_file(&self, name: &str) -> Result<Vec<u8>, Error> {
        let file = SmallFile::read(&self.folder, name)?;
        if self.record.checksums.get(name) != Some(&checksum(&file.bytes)) {
            return Err(file.malformed("it is damaged"));
        }
        Ok(file.bytes)
    }

    pub(super) fn size_bytes(&self) -> u64 {
        let files = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        files.filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum()
    }

    /// Returns the bytes that this freed.
    pub(super) fn remove(self) -> Result<u64, Error> {
        let size_bytes = self.size_bytes();
        fs::remove_dir_all(&self.folder).map_err(Error::file(&self.folder))?;
        Ok(size_bytes)
    }
}

fn folder_of(name: &str, folders: &Folders) -> PathBuf {
    folders.catalog.join(sha256_hex(name.as_bytes()))
}

fn checksum(bytes: &[u8]) -> String {
    blake3::hash(bytes).to_string()
}
