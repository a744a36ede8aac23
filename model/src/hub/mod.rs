//! Downloads a model into the standard Hugging Face cache, where other tools find it too.
//!
//! A name stays pinned to the commit that it first had, so a model's answers never change unasked.
//!
//! The `hf-hub` crate (1.0) would leave most of this module to be written around it, for 229 more crates. It asks the
//! hub about a branch at every load and follows it, takes a token from the environment unless it is given one, sets no
//! timeout, starts a cut download again from nothing, and checks no digest of what it fetches over HTTP.

mod blob;
mod client;
mod download;
mod folders;
mod gguf;
mod id;
mod ledger;
mod pin;
mod retry;

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use joulemux_util::fs::parent_dir;
use serde_json::Value;

use self::client::{FileLookup, HubClient};
use self::download::Download;
pub use self::folders::Folders;
pub(crate) use self::gguf::{GgufSnapshot, suggest_tags};
use self::id::ModelId;
use self::ledger::Ledger;
pub(crate) use self::ledger::{downloaded_weights, remove_downloads};
use self::pin::RevisionPin;
use self::retry::retry;
use crate::files::{SIDE_FILES, write_to_cache};
use crate::shards::{self, INDEX_FILE, SINGLE_FILE};
use crate::{Error, Progress};

const CONFIG_FILE: &str = "config.json";
const TOKENIZER_FILE: &str = "tokenizer.json";

/// One commit of a model. Its files come in three steps, so that a model can be refused before its weights are fetched.
pub(crate) struct HubSnapshot<'a> {
    repository: Repository<'a>,
    commit: String,
    folder: PathBuf,
    /// `None` if the name gives the commit.
    pin: Option<RevisionPin>,
}

struct Repository<'a> {
    name: &'a str,
    id: ModelId<'a>,
    root: PathBuf,
    locks: PathBuf,
    /// `None` when offline.
    client: Option<HubClient<'a>>,
    progress: &'a dyn Fn(Progress<'_>),
}

/// Whether a name is `OWNER/NAME:QUANT`.
pub(crate) fn names_a_gguf_file(name: &str) -> bool {
    ModelId::parse(name).is_some_and(|id| id.tag.is_some())
}

/// What the catalog calls a model of the hub. `None` if the name is no id.
pub(crate) fn full_name(name: &str) -> Option<String> {
    Some(ModelId::parse(name)?.to_string())
}

/// Whether the cache has the model's repository but no longer pins the name to this commit, and the hub can be asked.
pub(crate) fn is_unpinned(name: &str, commit: &str, folders: &Folders) -> bool {
    let Ok((repository, Some(pin))) = Repository::new(name, folders, &|_| ()) else { return false };
    let is_pinned = pin.commit().is_ok_and(|pinned| pinned.as_deref() == Some(commit));
    !is_pinned && repository.client.is_some() && repository.root.join("blobs").exists()
}

impl<'a> HubSnapshot<'a> {
    /// Resolves the commit, and fetches `config.json`.
    pub(crate) fn open(name: &'a str, folders: &'a Folders, progress: &'a dyn Fn(Progress<'_>)) -> Result<Self, Error> {
        let snapshot = Self::resolve(name, folders, progress, Repository::latest_commit)?;
        if snapshot.fetch(CONFIG_FILE)? { Ok(snapshot) } else { Err(snapshot.repository.unknown()) }
    }

    /// `latest_commit` is asked only if the name neither gives a commit nor is pinned to one.
    fn resolve(
        name: &'a str,
        folders: &'a Folders,
        progress: &'a dyn Fn(Progress<'_>),
        latest_commit: impl FnOnce(&Repository<'a>) -> Result<String, Error>,
    ) -> Result<Self, Error> {
        let (repository, pin) = Repository::new(name, folders, progress)?;
        let commit = match &pin {
            Some(pin) => match pin.commit()? {
                Some(commit) => commit,
                None => latest_commit(&repository)?,
            },
            None => repository.id.revision.into(),
        };
        Ok(Self { folder: repository.root.join("snapshots").join(&commit), repository, commit, pin })
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    pub(crate) fn commit(&self) -> &str {
        &self.commit
    }

    /// Fetches `tokenizer.json`, and the side files that the model has. They come before the weights, so that an
    /// interrupted download cannot pass for a whole one when the cache is all there is.
    pub(crate) fn fetch_small_files(&self) -> Result<(), Error> {
        self.require(TOKENIZER_FILE)?;
        let Some(client) = &self.repository.client else { return Ok(()) };
        let is_here = |file: &String| self.folder.join(file).exists();
        let has_weights = shards::files(&self.folder).is_ok_and(|files| files.iter().all(is_here));
        for file in SIDE_FILES.iter().filter(|file| self.cached(file).is_none()) {
            if !has_weights {
                self.fetch(file)?;
                continue;
            }
            // A cache with all the weights serves while the hub is down, as it does offline.
            match client.look_up(self.repository.id.repository, &self.commit, file) {
                Ok(lookup) => self.store(file, lookup)?,
                Err(_) if self.is_listed(file) == Some(true) => self.fetch(file)?,
                Err(_) => break,
            };
        }
        Ok(())
    }

    /// Transformers would apply an adapter that the commit has beside its weights.
    pub(crate) fn refuse_adapter(&self) -> Result<(), Error> {
        if self.folder.join("adapter_config.json").exists() {
            return Err(Error::Unsupported(format!(
                "the model {} has an adapter, which is not supported; merge it into the weights",
                self.repository.name
            )));
        }
        Ok(())
    }

    /// A receipt names the commit, so the files must still be that commit's. One that differs may have been edited on
    /// purpose, and so is not replaced.
    pub(crate) fn check_small_files(&self) -> Result<(), Error> {
        for file in [CONFIG_FILE, TOKENIZER_FILE, INDEX_FILE].iter().chain(&SIDE_FILES) {
            let link = self.folder.join(file);
            let Ok(blob) = fs::canonicalize(&link) else { continue };
            let name = blob.file_name().unwrap_or_default().to_string_lossy();
            if !blob::fits_name(&blob, &name).map_err(Error::file(&link))? {
                let detail = format!(
                    "it differs from the hub's file; delete {} to download it again, or copy the folder and load that",
                    blob.display()
                );
                return Err(Error::malformed(&link, detail));
            }
        }
        Ok(())
    }

    /// The pin comes last, so that it never names half a model.
    pub(crate) fn fetch_weights(&self) -> Result<(), Error> {
        let is_sharded = self.folder.join(INDEX_FILE).exists();
        if !(is_sharded || self.fetch(SINGLE_FILE)? || self.fetch(INDEX_FILE)?) {
            return Err(shards::no_weights(self.repository.name));
        }
        for file in shards::files(&self.folder)? {
            self.require(&file)?;
        }
        self.save_pin()
    }

    fn save_pin(&self) -> Result<(), Error> {
        self.pin.as_ref().map_or(Ok(()), |pin| pin.save(&self.commit))
    }

    fn require(&self, file: &str) -> Result<(), Error> {
        if !self.fetch(file)? {
            return Err(Error::NotFound(format!("the model {} has no {file}", self.repository.name)));
        }
        Ok(())
    }

    /// Puts the file in the snapshot unless it is there, and returns whether the model has it.
    fn fetch(&self, file: &str) -> Result<bool, Error> {
        match self.cached(file) {
            Some(has_file) => Ok(has_file),
            None => self.store(file, self.repository.look_up(&self.commit, file)?),
        }
    }

    /// `true` if the file is here, `false` if the commit is known to lack it, and `None` if the hub must be asked.
    fn cached(&self, file: &str) -> Option<bool> {
        if self.folder.join(file).exists() {
            return Some(true);
        }
        if self.absence_note(file).exists() || self.is_listed(file) == Some(false) {
            return Some(false);
        }
        None
    }

    /// Whether the commit has the file, if `hf download` has left a list of its files.
    fn is_listed(&self, file: &str) -> Option<bool> {
        let path = self.repository.root.join("trees").join(format!("{}.json", self.commit));
        let tree: Value = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
        if tree["format_version"] != 1 {
            return None;
        }
        Some(tree["files"].as_object()?.contains_key(file))
    }

    fn absence_note(&self, file: &str) -> PathBuf {
        self.repository.root.join(".no_exist").join(&self.commit).join(file)
    }

    /// Acts on what the hub has said of a file, and returns whether the model has it.
    fn store(&self, file: &str, lookup: FileLookup) -> Result<bool, Error> {
        let Repository { id, root, locks, progress, .. } = &self.repository;
        let remote = match lookup {
            FileLookup::Found(remote) => remote,
            FileLookup::NotFound => return Ok(false),
            FileLookup::NotInCommit => {
                // The note merely saves a request, so a cache that cannot take it is no fault.
                let _ = write_to_cache(&self.absence_note(file), b"");
                return Ok(false);
            }
        };
        if remote.commit != self.commit {
            return Err(remote.failed(format!("the hub offers the file of another commit, {}", remote.commit)));
        }
        let blob = root.join("blobs").join(&remote.etag);
        let link = self.folder.join(file);
        let ledger = Ledger { root };
        ledger.note_link(&remote.etag, format!("{}/{file}", self.commit), id.to_string())?;
        if !blob.exists() {
            let client = self.repository.client(file)?;
            let task = &format!("downloading {file}");
            let lock = locks.join(format!("{}.lock", remote.etag));
            let download = Download { client, remote: &remote, task, progress };
            if download.save(&blob, &lock)? {
                ledger.note_download(&remote.etag)?;
            }
        }
        let to_root = "../".repeat(2 + file.matches('/').count());
        place_link(&link, &Path::new(&to_root).join("blobs").join(&remote.etag)).map_err(Error::file(&link))?;
        Ok(true)
    }
}

impl<'a> Repository<'a> {
    /// Also returns the pin of the name's revision, unless that is a commit.
    fn new(
        name: &'a str,
        folders: &'a Folders,
        progress: &'a dyn Fn(Progress<'_>),
    ) -> Result<(Self, Option<RevisionPin>), Error> {
        let Some(id) = ModelId::parse(name) else {
            return Err(Error::NotFound(format!(
                "the model `{name}` is not a folder, a Hugging Face id (OWNER/NAME, OWNER/NAME:QUANT or \
                 OWNER/NAME@REVISION), a GGUF file or a synthetic model (synthetic:tiny)"
            )));
        };
        if folders.hub_cache.as_os_str().as_encoded_bytes().starts_with(b"~") {
            return Err(Error::malformed(&folders.hub_cache, "`~USER` is not expanded; give the cache's whole path"));
        }
        let folder_name = id.folder_name();
        let pin = if id.names_a_commit() { None } else { Some(RevisionPin::new(folders, &folder_name, id.revision)) };
        let repository = Self {
            name,
            id,
            root: folders.hub_cache.join(&folder_name),
            locks: folders.hub_cache.join(".locks").join(&folder_name),
            client: HubClient::new(folders),
            progress,
        };
        Ok((repository, pin))
    }

    fn latest_commit(&self) -> Result<String, Error> {
        match self.look_up(self.id.revision, CONFIG_FILE)? {
            FileLookup::Found(remote) => Ok(remote.commit),
            FileLookup::NotInCommit | FileLookup::NotFound => Err(self.unknown()),
        }
    }

    fn look_up(&self, revision: &str, file: &str) -> Result<FileLookup, Error> {
        let client = self.client(file)?;
        retry(|| client.look_up(self.id.repository, revision, file))
    }

    fn client(&self, file: &str) -> Result<&HubClient<'_>, Error> {
        let offline = || format!("{file} of {} is not in the cache, and HF_HUB_OFFLINE is set", self.name);
        self.client.as_ref().ok_or_else(|| Error::NotFound(offline()))
    }

    fn unknown(&self) -> Error {
        Error::NotFound(format!("the hub has no model {} with a config.json, and there is no such folder", self.name))
    }
}

/// Replaces a dangling link, or one that another process has just made.
fn place_link(link: &Path, target: &Path) -> std::io::Result<()> {
    fs::create_dir_all(parent_dir(link))?;
    Ok(tempfile::Builder::new().make_in(parent_dir(link), |path| symlink(target, path))?.persist(link)?)
}
