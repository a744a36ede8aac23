//! Downloads a model into the standard Hugging Face cache, where other tools find it too.
//!
//! A cached model is used as it is, without asking the hub, so its answers never change unasked.

mod client;
mod id;

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use self::client::Client;
use self::id::ModelId;
use crate::config::Config;
use crate::draft::{folder_of, write_whole};
use crate::model::{is_plain, read_optional};
use crate::shards::{self, INDEX_FILE, SINGLE_FILE};
use crate::{Error, Folders, Progress};

const OPTIONAL_FILES: [&str; 3] = ["generation_config.json", "tokenizer_config.json", "chat_template.jinja"];

/// The folder that holds the model's files.
pub(crate) fn snapshot(name: &str, folders: &Folders, progress: &dyn Fn(Progress<'_>)) -> Result<PathBuf, Error> {
    let Some(id) = ModelId::parse(name) else {
        return Err(Error::NotFound(format!(
            "the model `{name}` is not a folder, a Hugging Face id (OWNER/NAME or OWNER/NAME@REVISION) \
             or a synthetic model (synthetic:tiny)"
        )));
    };
    let root = folders.hub_cache.join(format!("models--{}", id.repository.replace('/', "--")));
    let client = folders.hub_url.as_deref().map(|url| Client::new(url, folders.hub_token.as_deref()));
    let repository = Repository { name, id, root, client, progress };

    let reference = repository.root.join("refs").join(repository.id.revision);
    let known = match repository.id.names_a_commit() {
        true => Some(repository.id.revision.to_owned()),
        false => read_optional(&reference)?.map(|commit| commit.trim().to_owned()).filter(|commit| is_plain(commit)),
    };
    if let Some(commit) = known {
        return repository.complete(&commit);
    }
    let commit = repository.look_up(repository.id.revision, "config.json")?.ok_or_else(|| repository.unknown())?.commit;
    let folder = repository.complete(&commit)?;
    // The reference comes last, so that it never points at half a model.
    write_whole(&reference, commit.as_bytes()).map_err(Error::file(&reference))?;
    Ok(folder)
}

struct Repository<'a> {
    name: &'a str,
    id: ModelId<'a>,
    root: PathBuf,
    /// `None` when offline.
    client: Option<Client<'a>>,
    progress: &'a dyn Fn(Progress<'_>),
}

impl Repository<'_> {
    /// Downloads what the commit's snapshot lacks, and returns its folder.
    fn complete(&self, commit: &str) -> Result<PathBuf, Error> {
        let folder = self.root.join("snapshots").join(commit);
        let require = |file: &str| match self.fetch(commit, file)? {
            true => Ok(()),
            false => Err(Error::NotFound(format!("the model {} has no {file}", self.name))),
        };
        // An unsupported model is refused before its weights are downloaded.
        if !self.fetch(commit, "config.json")? {
            return Err(self.unknown());
        }
        Config::read(&folder)?;
        require("tokenizer.json")?;
        // A model answers differently without these. They come before the weights, so that an
        // interrupted download cannot pass for a whole one offline, where the cache is all there is.
        for file in OPTIONAL_FILES.into_iter().filter(|_| self.client.is_some()) {
            self.fetch(commit, file)?;
        }
        let sharded = || folder.join(INDEX_FILE).exists();
        if !(sharded() || self.fetch(commit, SINGLE_FILE)? || self.fetch(commit, INDEX_FILE)?) {
            return Err(shards::no_weights(self.name));
        }
        shards::files(&folder)?.iter().try_for_each(|file| require(file))?;
        Ok(folder)
    }

    /// Puts the file in the snapshot unless it is there, and returns whether the model has it.
    fn fetch(&self, commit: &str, file: &str) -> Result<bool, Error> {
        let folder = self.root.join("snapshots").join(commit);
        let (link, known_missing) = (folder.join(file), self.root.join(".no_exist").join(commit).join(file));
        if link.exists() || known_missing.exists() {
            return Ok(link.exists());
        }
        let Some(remote) = self.look_up(commit, file)? else {
            // Only a commit that exists can be known to lack a file. The note merely saves a request,
            // so a cache that cannot take it is no fault.
            if folder.exists() {
                let _ = write_whole(&known_missing, b"");
            }
            return Ok(false);
        };
        if remote.commit != commit {
            let detail = format!("the hub offers {file} of commit {}, not of {commit}", remote.commit);
            return Err(Error::Download { url: self.name.into(), detail });
        }
        let blob = self.root.join("blobs").join(&remote.etag);
        if !blob.exists() {
            self.client(file)?.download(&remote, &format!("downloading {file}"), &blob, self.progress)?;
        }
        place_link(&link, &Path::new("../../blobs").join(&remote.etag)).map_err(Error::file(&link))?;
        Ok(true)
    }

    fn look_up(&self, revision: &str, file: &str) -> Result<Option<client::Remote>, Error> {
        self.client(file)?.look_up(self.id.repository, revision, file)
    }

    fn client(&self, file: &str) -> Result<&Client<'_>, Error> {
        let offline = || format!("{file} of {} is not in the cache, and HF_HUB_OFFLINE is set", self.name);
        self.client.as_ref().ok_or_else(|| Error::NotFound(offline()))
    }

    fn unknown(&self) -> Error {
        Error::NotFound(format!("the hub has no model {} with a config.json, and there is no such folder", self.name))
    }
}

/// Replaces a dangling link, or one that another process has just made.
fn place_link(link: &Path, target: &Path) -> std::io::Result<()> {
    fs::create_dir_all(folder_of(link))?;
    Ok(tempfile::Builder::new().make_in(folder_of(link), |path| symlink(target, path))?.persist(link)?)
}
