//! A checkpoint without its matrices. With the converted weights, it stands in for files that have been deleted.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::checkpoint::ModelCheckpoint;
use super::layout::Layout;
use super::shard::{Shard, ShardBytes};
use crate::Error;
use crate::files::locate;

/// The headers and the vectors of a checkpoint's files.
pub(crate) struct Outline {
    pub(crate) index: OutlineIndex,
    /// The spans of each shard in turn.
    pub(crate) bytes: Vec<u8>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct OutlineIndex {
    pub(crate) is_gguf: bool,
    matrices: MatrixFacts,
    shards: Vec<ShardIndex>,
}

/// What a load would learn by reading the matrices.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct MatrixFacts {
    pub(super) fingerprint: [u8; 32],
    pub(super) is_head_tied: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct ShardIndex {
    name: String,
    path: PathBuf,
    file_bytes: u64,
    /// The header's comes first.
    spans: Vec<Range<u64>>,
}

impl OutlineIndex {
    /// Where the checkpoint's files were.
    pub(crate) fn paths(&self) -> impl Iterator<Item = &Path> {
        self.shards.iter().map(|shard| shard.path.as_path())
    }
}

impl Outline {
    pub(super) fn of(checkpoint: &ModelCheckpoint, matrices: MatrixFacts) -> Result<Self, Error> {
        let mut bytes = Vec::new();
        let mut shards = Vec::new();
        for shard in &checkpoint.shards {
            let header_bytes = shard.tensors.values().map(|tensor| tensor.span.start).min().unwrap_or(shard.file_bytes);
            let vectors = shard.tensors.values().filter(|tensor| tensor.shape.len() == 1 && !tensor.span.is_empty());
            let spans: Vec<_> =
                std::iter::once(0..header_bytes).chain(vectors.map(|tensor| tensor.span.clone())).collect();
            for span in &spans {
                bytes.extend(shard.read(span.start, (span.end - span.start) as usize)?);
            }
            let path = locate(&shard.path);
            shards.push(ShardIndex { name: shard.name.clone(), path, file_bytes: shard.file_bytes, spans });
        }
        Ok(Self { index: OutlineIndex { is_gguf: checkpoint.layout == Layout::Gguf, matrices, shards }, bytes })
    }

    /// A checkpoint in which only the matrices cannot be read. `path` is what errors call it.
    pub(crate) fn checkpoint(&self, path: &Path) -> Result<ModelCheckpoint, Error> {
        let layout = if self.index.is_gguf { Layout::Gguf } else { Layout::Safetensors };
        let mut rest = &self.bytes[..];
        let mut shards = Vec::new();
        for ShardIndex { name, path, file_bytes, spans } in self.index.shards.iter().cloned() {
            let mut kept = BTreeMap::new();
            for span in spans {
                let bytes = rest.split_off(..span.end.saturating_sub(span.start) as usize);
                kept.insert(
                    span.start,
                    bytes.ok_or_else(|| Error::malformed(&path, "its outline is cut short"))?.into(),
                );
            }
            shards.push(match layout {
                Layout::Safetensors => Shard::from_safetensors(name, &path, file_bytes, ShardBytes::Kept(kept))?,
                Layout::Gguf => Shard::from_kept_gguf(name, path, file_bytes, kept)?,
            });
        }
        if !rest.is_empty() {
            return Err(Error::malformed(path, "its outline does not match its record"));
        }
        let mut checkpoint = ModelCheckpoint::new(layout, path, shards)?;
        checkpoint.absent_matrices = Some(self.index.matrices);
        Ok(checkpoint)
    }
}
