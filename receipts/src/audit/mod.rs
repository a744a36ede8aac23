//! Checks a whole log from its published files, trusting nothing but the auditor's keys.
//!
//! Trust flows down. The log key vouches for the checkpoint, the checkpoint for the hash tiles, those
//! for the leaves, and each leaf for its envelope. So an entry is proven before it is handed on, a
//! fault has a place, and only a few tiles are in memory at a time.

mod custody;
mod entries;
mod fault;
mod seen;
mod source;
mod tree;
mod witnesses;

pub use entries::Entry;
pub use fault::{AuditError, Fault, FaultKind};
pub use source::{Folder, Source};
pub use witnesses::Cosigned;

use self::custody::Custody;
use self::entries::TileEntries;
use self::seen::Seen;
use self::tree::Tree;
use crate::Trust;
use crate::checkpoint::{Checkpoint, TreeHead};
use crate::tile::{CHECKPOINT, Layer};
use crate::trust::TrustedLog;

/// Far more than a checkpoint with the signatures of many witnesses.
const MAX_CHECKPOINT_BYTES: u64 = 64 << 10;

/// A log at one checkpoint, which a trusted key signed.
///
/// ```
/// use joulemux_receipts::{Audit, AuditError, Folder, Log, Trust};
///
/// # let scratch = tempfile::tempdir()?;
/// # let [data_dir, trust_dir, export_dir] = ["data", "trust", "export"].map(|name| scratch.path().join(name));
/// # let log = Log::open(&data_dir)?;
/// # log.rotate()?.export(&trust_dir)?;
/// # log.reader().export(&export_dir)?;
/// let (source, trust) = (Folder(export_dir), Trust::load(&trust_dir)?);
/// let mut audit = Audit::open(&source, &trust)?;
/// audit.check_entries(|entry| {
///     println!("{} is a {}", entry.index, entry.predicate_type);
///     Ok::<_, AuditError>(())
/// })?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Audit<'a> {
    source: &'a dyn Source,
    log: &'a TrustedLog,
    checkpoint: Checkpoint,
    tree: Tree<'a>,
}

impl<'a> Audit<'a> {
    /// Fetches the checkpoint, and checks its signature and its root.
    pub fn open(source: &'a dyn Source, trust: &'a Trust) -> Result<Self, AuditError> {
        let missing = || source::unreadable(CHECKPOINT, "there is none, so this is not a log or its export");
        let file = source::open(source, CHECKPOINT)?.ok_or_else(missing)?;
        let note = String::from_utf8(source::read(file, CHECKPOINT, MAX_CHECKPOINT_BYTES)?)
            .map_err(|_| FaultKind::Edited.in_log("the checkpoint is not text"))?;
        let origin = note.lines().next().unwrap_or_default();
        let log = trust.log_named(origin).ok_or_else(|| {
            FaultKind::Untrusted
                .in_log(format!("the log {origin:?} is not in the trust folder; use the keys that its node exported"))
        })?;
        let head = log
            .key
            .open(&note)
            .map_err(|cause| FaultKind::Edited.in_log(format!("the checkpoint is not sound: {cause}")))?;
        Ok(Self { source, log, tree: Tree::open(source, head)?, checkpoint: Checkpoint { head, note } })
    }

    /// The name of the log, a bare host name.
    pub fn origin(&self) -> &str {
        self.log.key.origin()
    }

    /// The number of entries.
    pub fn size(&self) -> u64 {
        self.checkpoint.head.size
    }

    /// The signed checkpoint. Keep it once every check has passed.
    pub fn checkpoint(&self) -> &str {
        &self.checkpoint.note
    }

    /// Checks that the log begins with all that it held at an earlier checkpoint, and returns how
    /// many entries that was.
    pub fn check_extends(&mut self, earlier: &str) -> Result<u64, AuditError> {
        let old = self.log.key.open(earlier).map_err(|cause| AuditError::BadEarlier {
            origin: self.origin().to_owned(),
            cause: crate::error::printable(cause),
        })?;
        self.check_begins_with(old, "the earlier checkpoint").map(|()| old.size)
    }

    fn check_begins_with(&mut self, old: TreeHead, which: &str) -> Result<(), AuditError> {
        let (old_size, size) = (old.size, self.size());
        if old_size > size {
            return Err(
                FaultKind::Rollback.in_log(format!("the log has {size} entries, but had {old_size} at {which}"))
            );
        }
        if self.tree.root(old_size)? != old.root {
            return Err(FaultKind::Fork.in_log(format!(
                "the first {old_size} entries are not those of {which}, and the log key signed both"
            )));
        }
        Ok(())
    }

    /// Checks every entry, on all cores, and hands each to `visit` in order. Stops at the first fault.
    pub fn check_entries<E: From<AuditError>>(
        &mut self,
        mut visit: impl FnMut(Entry) -> Result<(), E>,
    ) -> Result<(), E> {
        let (mut custody, seen) = (Custody::default(), Seen::new()?);
        for tile in Layer::Hashes(0).tiles(self.size()) {
            let leaf_hashes = self.tree.hashes(0, tile.number)?.to_vec();
            let mut entries = TileEntries::open(self.source, self.log, tile, leaf_hashes)?;
            while let Some(group) = entries.next_group()? {
                for entry in group {
                    let entry = entry?;
                    seen.insert(&entry)?;
                    custody.follow(&entry)?;
                    visit(entry)?;
                }
            }
        }
        Ok(custody.finish()?)
    }
}
