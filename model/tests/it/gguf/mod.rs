//! GGUF files: llama.cpp's own, hostile ones that are written here, and those on a hub.

mod blocks;
mod damage;
mod file;
mod hub;
mod settings;
mod text;
mod tools;

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use joulemux_model::{Folders, Model};
use tempfile::TempDir;

use self::file::GgufFile;

/// A folder for a test's files and caches.
struct Scratch(TempDir);

impl Scratch {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, bytes: &[u8]) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, bytes).unwrap();
        path
    }

    /// Offline.
    fn folders(&self) -> Folders {
        Folders {
            hub_cache: self.path("hub"),
            hub_url: None,
            hub_token: None,
            hub_timeout: Duration::from_secs(60),
            converted: self.path("converted"),
            catalog: self.path("catalog"),
        }
    }

    fn load(&self, name: &str) -> Result<Model, String> {
        Model::load(self.path(name).to_str().unwrap(), &self.folders(), &|_| ()).map_err(|error| error.to_string())
    }

    fn load_bytes(&self, bytes: &[u8]) -> Result<Model, String> {
        self.write("model.gguf", bytes);
        self.load("model.gguf")
    }
}

/// A model that has been loaded reads on from its open files.
fn load(file: &GgufFile) -> Result<Model, String> {
    Scratch::new().load_bytes(&file.bytes())
}

#[track_caller]
fn assert_refused(loaded: Result<Model, String>, cause: &str) {
    let Err(error) = loaded else { panic!("the model was loaded despite {cause}") };
    assert!(error.contains(cause), "{error} does not say {cause}");
}
