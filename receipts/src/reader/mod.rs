//! What a log publishes. Reading needs no private key and never delays the writer.

mod export;

use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use self::export::ExportSummary;
use crate::bundle::DsseEnvelope;
use crate::envelope::Envelope;
use crate::json::{self, parse_decimal};
use crate::peers::{self, PeerRecord, WITNESSED, WitnessedCheckpoints};
use crate::store::LogStore;
use crate::tile::{self, FULL_WIDTH, LogTile, TileLayer};
use crate::{EntryFilter, Error, ListedEntry};

/// Reads a data folder's log, whether or not a process is appending to it.
pub struct LogReader {
    data_dir: PathBuf,
    store: Mutex<LogStore>,
}

/// One file of the tiled log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogFile {
    /// The contents.
    pub bytes: Vec<u8>,
    /// Whether its path will always give these bytes.
    pub is_immutable: bool,
}

impl LogFile {
    fn mutable(text: String) -> Self {
        Self { bytes: text.into_bytes(), is_immutable: false }
    }
}

impl LogReader {
    /// Opens the log that is in `data_dir`.
    pub fn open(data_dir: &Path) -> Result<Self, Error> {
        Ok(Self { data_dir: data_dir.into(), store: Mutex::new(LogStore::open_to_read(data_dir)?) })
    }

    /// Up to `limit` matching entries, newest first. A predicate may be large, so each entry is
    /// reduced by `keep` before the next is read.
    pub fn list<T>(
        &self,
        filter: &EntryFilter<'_>,
        limit: usize,
        keep: impl Fn(ListedEntry) -> T,
    ) -> Result<Vec<T>, Error> {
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
    pub fn get(&self, path: &str) -> Result<Option<LogFile>, Error> {
        if path == WITNESSED {
            return Ok(Some(LogFile::mutable(WitnessedCheckpoints::file(&PeerRecord::read_all(&self.data_dir)?))));
        }
        let latest = self.store().latest_checkpoint()?;
        if path == tile::CHECKPOINT {
            return Ok(Some(LogFile::mutable(peers::with_cosignatures(
                latest.note,
                &PeerRecord::read_all(&self.data_dir)?,
            ))));
        }
        let number = path.strip_prefix("envelopes/").and_then(parse_decimal);
        let by_number = number.map(|number| LogTile { layer: TileLayer::Envelopes, number, width: FULL_WIDTH });
        let Some(asked) = LogTile::parse(path).or(by_number) else { return Ok(None) };
        let found = match asked {
            LogTile { layer: TileLayer::Envelopes, number, width: FULL_WIDTH } => {
                asked.layer.tile(number, latest.head.size)
            }
            _ => asked.is_within(latest.head.size).then_some(asked),
        };
        let Some(tile) = found else { return Ok(None) };
        Ok(Some(LogFile { bytes: self.tile(tile)?, is_immutable: tile == asked }))
    }

    /// Makes an export in `dir`, or adds to the one that is there.
    pub fn export(&self, dir: &Path) -> Result<ExportSummary, Error> {
        if dir.exists() { export::update(self, dir) } else { export::create(self, dir) }
    }

    fn tile(&self, tile: LogTile) -> Result<Vec<u8>, Error> {
        Ok(match tile.layer {
            TileLayer::Hashes(_) => self.store().hashes(tile.layer.tree_level(), tile.items())?.concat(),
            TileLayer::Leaves => tile::join_leaves(&self.store().leaves(tile.items())?),
            TileLayer::Envelopes => {
                let envelopes = self.store().envelopes(tile.items())?;
                envelopes.into_iter().map(envelope_line).collect::<String>().into_bytes()
            }
        })
    }

    pub(crate) fn data_dir(&self) -> &Path {
        &self.data_dir
    }

    pub(crate) fn store(&self) -> MutexGuard<'_, LogStore> {
        self.store.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn envelope_line(Envelope { payload, signature, key_id, .. }: Envelope) -> String {
    json::compact(&DsseEnvelope::new(payload, signature, key_id)) + "\n"
}
