//! Checks a whole log from its published files, trusting nothing but the auditor's keys.
//!
//! Trust flows down. The log key vouches for the checkpoint, the checkpoint for the hash tiles, those
//! for the leaves, and each leaf for its envelope. So an entry is proven before it is handed on, a
//! fault has a place, and only a few tiles are in memory at a time.

mod entries;
mod fault;
mod key_chain;
mod seen;
mod source;
mod tree;
mod witnesses;

pub use entries::AuditedEntry;
pub use fault::{AuditError, LogFault, LogFaultKind};
pub use source::{ExportFolder, LogSource};
pub use witnesses::WitnessReport;

use self::entries::TileEntries;
use self::key_chain::KeyChain;
use self::seen::SeenDigests;
use self::tree::TileTree;
use crate::checkpoint::{Checkpoint, TreeHead};
use crate::tile::{CHECKPOINT, TileLayer};
use crate::trust::TrustedLog;
use crate::{Trust, WitnessedCheckpoints};

/// Far more than a checkpoint with the signatures of many witnesses.
const MAX_CHECKPOINT_BYTES: u64 = 64 << 10;

/// A log at one checkpoint, which a trusted key signed.
///
/// ```
/// use joulemux_receipts::{Audit, AuditError, ExportFolder, Log, Trust};
///
/// # let scratch = tempfile::tempdir()?;
/// # let [data_dir, trust_dir, export_dir] = ["data", "trust", "export"].map(|name| scratch.path().join(name));
/// # let log = Log::open(&data_dir)?;
/// # log.rotate()?.export(&trust_dir)?;
/// # log.reader().export(&export_dir)?;
/// let source = ExportFolder(export_dir);
/// let trust = Trust::load(&trust_dir)?;
/// let mut audit = Audit::open(&source, &trust)?;
/// audit.check_entries(|entry| {
///     println!("{} is a {}", entry.index, entry.predicate_type);
///     Ok::<_, AuditError>(())
/// })?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Audit<'a> {
    source: &'a dyn LogSource,
    log: &'a TrustedLog,
    checkpoint: Checkpoint,
    tree: TileTree<'a>,
}

impl<'a> Audit<'a> {
    /// Fetches the checkpoint, and checks its signature and its root.
    pub fn open(source: &'a dyn LogSource, trust: &'a Trust) -> Result<Self, AuditError> {
        let missing = || source::unreadable(CHECKPOINT, "there is none, so this is not a log or its export");
        let file = source::open(source, CHECKPOINT)?.ok_or_else(missing)?;
        let note = String::from_utf8(source::read(file, CHECKPOINT, MAX_CHECKPOINT_BYTES)?)
            .map_err(|_| LogFaultKind::Edited.in_log("the checkpoint is not text"))?;
        let origin = note.lines().next().unwrap_or_default();
        let log = trust.log_named(origin).ok_or_else(|| {
            LogFaultKind::Untrusted
                .in_log(format!("the log {origin:?} is not in the trust folder; use the keys that its node exported"))
        })?;
        let head = log
            .key
            .open(&note)
            .map_err(|cause| LogFaultKind::Edited.in_log(format!("the checkpoint is not sound: {cause}")))?;
        Ok(Self { source, log, tree: TileTree::open(source, head)?, checkpoint: Checkpoint { head, note } })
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
        self.check_begins_with(old, "the earlier checkpoint")?;
        Ok(old.size)
    }

    /// Checks that the log extends each of its checkpoints in `all`. What the log's key did not sign is passed
    /// over, so a witness cannot make up a fault.
    ///
    /// A copy that was made before a checkpoint looks like a log that was cut. It passes if it `may_be_behind`,
    /// unless a witness has seen the log contradict itself.
    pub fn check_witnessed(
        &mut self,
        all: &[WitnessedCheckpoints],
        trust: &Trust,
        may_be_behind: bool,
    ) -> Result<Vec<WitnessReport>, AuditError> {
        let key = &self.log.key;
        let is_disputed = all.iter().flat_map(|list| &list.conflicts).any(|note| key.open(note).is_ok());
        let mut reports = Vec::new();
        for note in all.iter().flat_map(|list| list.checkpoints.iter().rev().chain(&list.conflicts)) {
            let Ok(head) = key.open(note) else { continue };
            let witness = witnesses::cosigner(note, key, trust);
            let checked = head.size <= self.size() || is_disputed || !may_be_behind;
            if checked {
                let holder = witness.map_or("another node holds".into(), |name| format!("{name} cosigned"));
                self.check_begins_with(head, &format!("the checkpoint that {holder}"))?;
            }
            if let Some(witness) = witness {
                reports.push(WitnessReport { witness: witness.into(), entries: head.size, checked });
            }
        }
        witnesses::keep_largest(&mut reports);
        Ok(reports)
    }

    fn check_begins_with(&mut self, old: TreeHead, which: &str) -> Result<(), AuditError> {
        let old_size = old.size;
        let size = self.size();
        if old_size > size {
            return Err(
                LogFaultKind::Rollback.in_log(format!("the log has {size} entries, but had {old_size} at {which}"))
            );
        }
        if self.tree.root(old_size)? != old.root {
            return Err(LogFaultKind::Fork.in_log(format!(
                "the first {old_size} entries are not those of {which}, and the log key signed both"
            )));
        }
        Ok(())
    }

    /// Checks every entry, on all cores, and hands each to `visit` in order. Stops at the first fault.
    pub fn check_entries<E: From<AuditError>>(
        &mut self,
        mut visit: impl FnMut(AuditedEntry) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut key_chain = KeyChain::default();
        let seen = SeenDigests::new()?;
        for tile in TileLayer::Hashes(0).tiles(self.size()) {
            let leaf_hashes = self.tree.hashes(0, tile.number)?.to_vec();
            let mut entries = TileEntries::open(self.source, self.log, tile, leaf_hashes)?;
            while let Some(group) = entries.next_group()? {
                for entry in group {
                    let entry = entry?;
                    seen.insert(&entry)?;
                    key_chain.follow(&entry)?;
                    visit(entry)?;
                }
            }
        }
        Ok(key_chain.finish()?)
    }
}
