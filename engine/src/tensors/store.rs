//! Tensors kept in the data folder as canonical `.npy` files, named by their digests.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::PathBuf;

use joulemux_kernels::{Dtype, Tensor};
use serde::Serialize;
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

use super::npy::{self, Ref};
use crate::{Config, Error, JobError};

/// The answer to an upload.
#[derive(Debug, Serialize)]
pub struct StoredTensor {
    r#ref: Ref,
    dtype: Dtype,
    shape: Vec<usize>,
    warnings: Vec<String>,
}

pub(crate) struct Store {
    folder: PathBuf,
}

impl Store {
    pub(crate) fn open(config: &Config) -> Result<Self, Error> {
        let folder = config.data_dir.join("tensors");
        fs::create_dir_all(&folder).map_err(Error::file(&folder))?;
        Ok(Self { folder })
    }

    /// Converts and keeps an uploaded `.npy` file.
    pub(crate) fn upload(&self, file: &[u8]) -> Result<StoredTensor, JobError> {
        let mut warnings = Vec::new();
        let tensor = decode(file, &mut warnings)?;
        let name = Ref::of(&tensor);
        self.put(name, &tensor)?;
        Ok(StoredTensor { r#ref: name, dtype: tensor.dtype(), shape: tensor.shape().into(), warnings })
    }

    /// Returns once the tensor is durable. It is written even if it is there, which mends a damaged copy.
    pub(super) fn put(&self, name: Ref, tensor: &Tensor) -> Result<(), JobError> {
        let write = || {
            let mut file = NamedTempFile::new_in(&self.folder)?;
            file.write_all(&npy::canonical_header(tensor))?;
            file.write_all(tensor.bytes())?;
            file.as_file().sync_all()?;
            file.persist(self.path(name))?;
            File::open(&self.folder)?.sync_all()
        };
        write().map_err(|error| JobError::new("unavailable", format!("cannot store the tensor: {error}")))
    }

    /// The canonical file, checked against its name.
    pub(crate) fn file(&self, name: Ref) -> Result<Vec<u8>, JobError> {
        let missing =
            |state| JobError::new("not_found", format!("the tensor {name} is {state}; upload it to /v1/tensors"));
        match fs::read(self.path(name)) {
            Ok(file) if Sha256::digest(&file) == name.0 => Ok(file),
            Ok(_) => Err(missing("damaged")),
            Err(error) if error.kind() == ErrorKind::NotFound => Err(missing("not stored here")),
            Err(error) => Err(JobError::new("unavailable", format!("cannot read the tensor {name}: {error}"))),
        }
    }

    pub(super) fn get(&self, name: Ref) -> Result<Tensor, JobError> {
        decode(&self.file(name)?, &mut Vec::new())
    }

    fn path(&self, name: Ref) -> PathBuf {
        self.folder.join(format!("{}.npy", hex::encode(name.0)))
    }
}

fn decode(file: &[u8], warnings: &mut Vec<String>) -> Result<Tensor, JobError> {
    let array = npy::parse(file)?;
    array.element.decode(array.shape, &array.bytes, warnings)
}
