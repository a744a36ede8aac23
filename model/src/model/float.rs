//! Opens a model's own files for a float32 pass.

use std::path::Path;

use crate::config::ModelConfig;
use crate::convert::ModelCheckpoint;
use crate::digests::LoaderVersion;
use crate::files::SmallFile;
use crate::hub::{self, GgufSnapshot, HubSnapshot};
use crate::{Error, FloatModel, Folders, Progress, gguf};

impl FloatModel {
    /// Takes the names that [`crate::Model::load`] takes, and downloads the weights if they are not in the cache.
    pub fn open(name: &str, folders: &Folders, progress: &(dyn Fn(Progress<'_>) + Sync)) -> Result<Self, Error> {
        let path = Path::new(name);
        if name.starts_with("synthetic:") {
            return Err(Error::Unsupported(format!("{name} is made of integers, and has no floats to compare with")));
        }
        if path.is_file() {
            return Self::open_gguf(path);
        }
        if path.is_dir() {
            return Self::open_folder(path);
        }
        if hub::names_a_gguf_file(name) {
            let snapshot = GgufSnapshot::open(name, folders, progress)?;
            snapshot.fetch()?;
            return Self::open_gguf(&snapshot.path());
        }
        let snapshot = HubSnapshot::open(name, folders, progress)?;
        snapshot.fetch_weights()?;
        Self::open_folder(snapshot.folder())
    }

    fn open_gguf(path: &Path) -> Result<Self, Error> {
        let parts = gguf::open(path)?;
        let config = ModelConfig::from_gguf(&parts[0].header)?;
        Ok(Self::new(ModelCheckpoint::from_gguf(path, parts)?, config))
    }

    fn open_folder(folder: &Path) -> Result<Self, Error> {
        let config = ModelConfig::parse(&SmallFile::read(folder, "config.json")?, LoaderVersion::Current)?;
        Ok(Self::new(ModelCheckpoint::open_safetensors(folder)?, config))
    }
}
