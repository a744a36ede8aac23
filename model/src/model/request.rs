//! What a load is asked for, whatever the format of the model.

use std::path::Path;

use crate::catalog::Entry;
use crate::convert::Conversion;
use crate::digests::LoaderVersion;
use crate::{Error, Folders, Progress};

#[derive(Clone, Copy)]
pub(super) struct LoadRequest<'a> {
    pub(super) name: &'a str,
    pub(super) folders: &'a Folders,
    pub(super) loader: LoaderVersion,
    pub(super) max_weight_bytes: u64,
    pub(super) progress: &'a (dyn Fn(Progress<'_>) + Sync),
}

impl LoadRequest<'_> {
    pub(super) fn check_fit(&self, weight_bytes: u64) -> Result<(), Error> {
        if weight_bytes > self.max_weight_bytes {
            return Err(Error::TooLarge { weight_bytes, limit_bytes: self.max_weight_bytes });
        }
        Ok(())
    }

    /// Enters the model in the catalog. A cache that is read-only still serves it.
    pub(super) fn record(&self, commit: Option<&str>, small_files: Option<&Path>, conversion: Conversion) {
        if self.loader == LoaderVersion::Current
            && let Err(error) = Entry::save(self.name, commit, small_files, conversion, self.folders)
        {
            tracing::warn!("{} will not be listed, and needs its own files at each load: {error}", self.name);
        }
    }
}
