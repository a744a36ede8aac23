//! The types of the log's entries, against what earlier versions wrote and against the published schema.
//!
//! The checks themselves are tested through the binary, in the workspace's `tests/it/audit`.

mod entries;
mod schema;

use std::path::{Path, PathBuf};

fn repository_path(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}
