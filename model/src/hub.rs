//! Downloads a model into the standard Hugging Face cache, where other tools find it too.
//!
//! A cached model is used as it is, without asking the hub, so its answers never change unasked.

use std::fs;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig};

use crate::config::Config;
use crate::model::read_optional;
use crate::{Error, Folders, Progress};

const OPTIONAL_FILES: [&str; 3] = ["generation_config.json", "tokenizer_config.json", "chat_template.jinja"];
const MAX_REDIRECTS: usize = 5;

/// The folder that holds the model's files.
pub(crate) fn snapshot(name: &str, folders: &Folders, progress: &dyn Fn(Progress<'_>)) -> Result<PathBuf, Error> {
    let Some((owner, model)) = name.split_once('/').filter(|(owner, model)| is_plain(owner) && is_plain(model)) else {
        return Err(Error::NotFound(format!(
            "the model `{name}` is not a folder, a Hugging Face id (OWNER/NAME) or a synthetic model (synthetic:tiny)"
        )));
    };
    let agent = Agent::config_builder()
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
        .http_status_as_error(false)
        .timeout_connect(Some(Duration::from_secs(20)))
        .timeout_recv_response(Some(Duration::from_secs(300)))
        .user_agent(concat!("joulemux/", env!("CARGO_PKG_VERSION")));
    let root = folders.hub_cache.join(format!("models--{owner}--{model}"));
    let repository =
        Repository { name, root, hub_url: folders.hub_url.as_deref(), agent: agent.build().into(), progress };

    let commit = repository.commit()?;
    let snapshot = repository.root.join("snapshots").join(&commit);
    let require = |file| match repository.fetch(&commit, file)? {
        true => Ok(()),
        false => Err(Error::NotFound(format!("the model {name} has no {file}"))),
    };
    // An unsupported model is refused before its weights are downloaded.
    require("config.json")?;
    Config::read(&snapshot)?;
    require("tokenizer.json")?;
    require("model.safetensors")?;
    for file in OPTIONAL_FILES {
        match repository.fetch(&commit, file) {
            // Offline, the cache is all there is. Online, a failed download must not pass for a missing
            // file, because the model would then answer differently.
            Ok(_) | Err(Error::NotFound(_)) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(snapshot)
}

/// Whether a name from the user or the hub is safe as one part of a path.
fn is_plain(name: &str) -> bool {
    !name.is_empty()
        && !name.starts_with('.')
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

struct Repository<'a> {
    name: &'a str,
    root: PathBuf,
    hub_url: Option<&'a str>,
    agent: Agent,
    progress: &'a dyn Fn(Progress<'_>),
}

/// What the hub says of one file.
struct Remote {
    url: String,
    commit: String,
    etag: String,
}

impl Repository<'_> {
    fn commit(&self) -> Result<String, Error> {
        let path = self.root.join("refs/main");
        if let Some(commit) = read_optional(&path)?.filter(|commit| is_plain(commit.trim())) {
            return Ok(commit.trim().into());
        }
        let missing = || Error::NotFound(format!("the hub has no model {}, and there is no such folder", self.name));
        let commit = self.look_up("main", "config.json")?.ok_or_else(missing)?.commit;
        let mut file = temporary_beside(&path)?;
        file.write_all(commit.as_bytes()).and_then(|()| Ok(file.persist(&path)?)).map_err(Error::file(&path))?;
        Ok(commit)
    }

    /// Puts the file in the snapshot unless it is there, and returns whether the model has it.
    fn fetch(&self, commit: &str, file: &str) -> Result<bool, Error> {
        let link = self.root.join("snapshots").join(commit).join(file);
        let known_missing = self.root.join(".no_exist").join(commit).join(file);
        if link.exists() || known_missing.exists() {
            return Ok(link.exists());
        }
        let Some(remote) = self.look_up(commit, file)? else {
            // The note only saves a request, so a cache that cannot take it is no fault.
            let _ = temporary_beside(&known_missing).map(|empty| empty.persist(&known_missing));
            return Ok(false);
        };
        let blob = self.root.join("blobs").join(&remote.etag);
        if !blob.exists() {
            self.download(&remote, file, &blob)?;
        }
        let target = Path::new("../../blobs").join(&remote.etag);
        let place = || {
            let folder = link.parent().expect("a snapshot is a folder");
            fs::create_dir_all(folder)?;
            let new_link =
                tempfile::Builder::new().make_in(folder, |path| std::os::unix::fs::symlink(&target, path))?;
            Ok(new_link.persist(&link)?)
        };
        place().map_err(Error::file(&link))?;
        Ok(true)
    }

    fn look_up(&self, revision: &str, file: &str) -> Result<Option<Remote>, Error> {
        let Some(hub_url) = self.hub_url.map(|url| url.trim_end_matches('/')) else {
            let detail = format!("{file} of {} is not in the cache, and HF_HUB_OFFLINE is set", self.name);
            return Err(Error::NotFound(detail));
        };
        let mut url = format!("{hub_url}/{}/resolve/{revision}/{file}", self.name);
        for _ in 0..MAX_REDIRECTS {
            let failed = |detail: String| Error::Download { url: url.clone(), detail };
            // The headers that name the blob are on the redirect to the storage host, so it is not followed.
            let request = self.agent.head(&url).config().max_redirects(0).build();
            let response = request.call();
            let response =
                response.map_err(|error| failed(format!("{error}; to use only the cache, set HF_HUB_OFFLINE=1")))?;
            let header = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
            let etag =
                header("x-linked-etag").or(header("etag")).map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
            match (response.status().as_u16(), header("x-repo-commit").zip(etag), header("location")) {
                (404, ..) => return Ok(None),
                (401 | 403, ..) => return Err(failed("there is no such model, or it is private or gated".into())),
                (200..=399, Some((commit, etag)), _) if is_plain(commit) && is_plain(etag) => {
                    return Ok(Some(Remote { url, commit: commit.into(), etag: etag.into() }));
                }
                (300..=399, _, Some(renamed)) if renamed.starts_with('/') => url = format!("{hub_url}{renamed}"),
                (status, ..) => return Err(failed(format!("the hub answered {status} without naming the file"))),
            }
        }
        Err(Error::Download { url, detail: "too many redirects".into() })
    }

    fn download(&self, remote: &Remote, file: &str, blob: &Path) -> Result<(), Error> {
        let failed = |detail: String| Error::Download { url: remote.url.clone(), detail };
        let response = self.agent.get(&remote.url).call().map_err(|error| failed(error.to_string()))?;
        if response.status() != 200 {
            return Err(failed(format!("the hub answered {}", response.status())));
        }
        let (task, total_bytes) = (format!("downloading {file}"), response.body().content_length().unwrap_or(0));
        let (mut body, mut partial) = (response.into_body().into_reader(), temporary_beside(blob)?);
        let (mut digest, mut buffer, mut done_bytes) = (Sha256::new(), vec![0; 1 << 20], 0);
        while let read @ 1.. = body.read(&mut buffer).map_err(|error| failed(error.to_string()))? {
            partial.write_all(&buffer[..read]).map_err(Error::file(blob))?;
            digest.update(&buffer[..read]);
            done_bytes += read as u64;
            (self.progress)(Progress { task: &task, done_bytes, total_bytes: total_bytes.max(done_bytes) });
        }
        // A large file's name is its SHA-256. A small one's is a git id, and TLS has to vouch for it.
        if remote.etag.len() == 64 && hex::encode(digest.finalize()) != remote.etag {
            return Err(failed("the file arrived damaged; try again".into()));
        }
        partial.as_file().sync_all().and_then(|()| Ok(partial.persist(blob)?)).map_err(Error::file(blob))?;
        Ok(())
    }
}

/// A file that is removed unless it is persisted, readable by whoever shares the cache.
fn temporary_beside(path: &Path) -> Result<NamedTempFile, Error> {
    use std::os::unix::fs::PermissionsExt;
    let folder = path.parent().expect("cache files lie in folders");
    let create = || tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o666)).tempfile_in(folder);
    fs::create_dir_all(folder).and_then(|()| create()).map_err(Error::file(folder))
}
