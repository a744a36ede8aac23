//! What a log publishes. Reading needs no private key and never delays the writer.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::bundle::DsseEnvelope;
use crate::envelope::Envelope;
use crate::json::{self, parse_decimal};
use crate::peers::{self, Peer, WITNESSED, Witnessed};
use crate::store::Store;
use crate::tile::{self, FULL, Layer, Tile};
use crate::{Error, Filter, Listed};

/// Reads a data folder's log, whether or not a process is appending to it.
pub struct Reader {
    data_dir: PathBuf,
    store: Mutex<Store>,
}

/// One file of the tiled log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Published {
    /// The contents.
    pub bytes: Vec<u8>,
    /// Whether its path will always give these bytes.
    pub is_immutable: bool,
}

impl Reader {
    /// Opens the log that is in `data_dir`.
    pub fn open(data_dir: &Path) -> Result<Self, Error> {
        Ok(Self { data_dir: data_dir.into(), store: Mutex::new(Store::open_to_read(data_dir)?) })
    }

    /// Up to `limit` matching entries, newest first. A predicate may be large, so each entry is
    /// reduced by `keep` before the next is read.
    pub fn list<T>(&self, filter: &Filter<'_>, limit: usize, keep: impl Fn(Listed) -> T) -> Result<Vec<T>, Error> {
        let indices = self.store().newest(filter, limit)?;
        indices.into_iter().map(|index| self.store().listed(index, filter.caller).map(&keep)).collect()
    }

    /// How many entries the log has.
    pub fn size(&self) -> Result<u64, Error> {
        Ok(self.store().latest_checkpoint()?.head.size)
    }

    /// The latest checkpoint, without cosignatures.
    pub fn checkpoint(&self) -> Result<String, Error> {
        Ok(self.store().latest_checkpoint()?.note)
    }

    /// The file at a path such as `checkpoint`, `witnessed`, `tile/0/000.p/5` or `envelopes/000`.
    ///
    /// For a reader who has no checkpoint at hand, `envelopes/N` also takes a plain number, and
    /// gives what there is so far of a tile that is not full yet.
    pub fn get(&self, path: &str) -> Result<Option<Published>, Error> {
        let changing = |text: String| Published { bytes: text.into_bytes(), is_immutable: false };
        if path == WITNESSED {
            return Ok(Some(changing(Witnessed::file(&Peer::read_all(&self.data_dir)?))));
        }
        let latest = self.store().latest_checkpoint()?;
        if path == tile::CHECKPOINT {
            return Ok(Some(changing(peers::with_cosignatures(latest.note, &Peer::read_all(&self.data_dir)?))));
        }
        let number = path.strip_prefix("envelopes/").and_then(parse_decimal);
        let by_number = number.map(|number| Tile { layer: Layer::Envelopes, number, width: FULL });
        let Some(asked) = Tile::parse(path).or(by_number) else { return Ok(None) };
        let found = match asked {
            Tile { layer: Layer::Envelopes, number, width: FULL } => asked.layer.tile(number, latest.head.size),
            _ => asked.is_within(latest.head.size).then_some(asked),
        };
        found.map(|tile| Ok(Published { bytes: self.tile(tile)?, is_immutable: tile == asked })).transpose()
    }

    pub(crate) fn tile(&self, tile: Tile) -> Result<Vec<u8>, Error> {
        Ok(match tile.layer {
            Layer::Hashes(_) => self.store().hashes(tile.layer.tree_level(), tile.items())?.concat(),
            Layer::Leaves => tile::join_leaves(&self.store().leaves(tile.items())?),
            Layer::Envelopes => {
                let envelopes = self.store().envelopes(tile.items())?;
                let line = |Envelope { payload, signature, key_id, .. }| {
                    json::compact(&DsseEnvelope::new(payload, signature, key_id)) + "\n"
                };
                envelopes.into_iter().map(line).collect::<String>().into_bytes()
            }
        })
    }

    pub(crate) fn data_dir(&self) -> &Path {
        &self.data_dir
    }

    pub(crate) fn store(&self) -> MutexGuard<'_, Store> {
        self.store.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
