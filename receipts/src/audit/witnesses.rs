//! Holds a log against the checkpoints that other nodes have kept of it.

use serde::Serialize;

use super::{Audit, AuditError, Source, source};
use crate::Trust;
use crate::checkpoint::LogKey;
use crate::peers::{WITNESSED, Witnessed};

/// Forty checkpoints for each of a thousand nodes.
const MAX_FILE_BYTES: u64 = 16 << 20;

/// The largest checkpoint of a log that one witness is known to have cosigned.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Cosigned {
    /// The name of the witness's own log.
    pub witness: String,
    /// The checkpoint's size.
    pub entries: u64,
    /// False if it is newer than the audited copy of the log, which therefore could not be held against it.
    pub checked: bool,
}

impl Witnessed {
    /// Fetch it before the audit is opened, so that the log cannot be older than what it lists.
    pub fn fetch(source: &dyn Source) -> Result<Self, AuditError> {
        let Some(file) = source::open(source, WITNESSED)? else { return Ok(Self::default()) };
        serde_json::from_slice(&source::read(file, WITNESSED, MAX_FILE_BYTES)?)
            .map_err(|cause| source::unreadable(WITNESSED, cause))
    }
}

impl Audit<'_> {
    /// Checks that the log extends each of its checkpoints in `all`. What the log's key did not sign is passed
    /// over, so a witness cannot make up a fault.
    ///
    /// A copy that was made before a checkpoint looks like a log that was cut. It passes if it `may_be_behind`,
    /// unless a witness has seen the log contradict itself.
    pub fn check_witnessed(
        &mut self,
        all: &[Witnessed],
        trust: &Trust,
        may_be_behind: bool,
    ) -> Result<Vec<Cosigned>, AuditError> {
        let (key, mut found) = (self.log.key.clone(), Vec::<Cosigned>::new());
        let is_disputed = all.iter().flat_map(|list| &list.conflicts).any(|note| key.open(note).is_ok());
        for note in all.iter().flat_map(|list| list.checkpoints.iter().rev().chain(&list.conflicts)) {
            let Ok(head) = key.open(note) else { continue };
            let mut others = trust.logs().map(|log| &log.key).filter(|other| **other != key);
            let witness = others.find(|other| other.cosignature(note).is_some()).map(LogKey::origin);
            let checked = head.size <= self.size() || is_disputed || !may_be_behind;
            if checked {
                let holder = witness.map_or("another node holds".into(), |name| format!("{name} cosigned"));
                self.check_begins_with(head, &format!("the checkpoint that {holder}"))?;
            }
            found.extend(witness.map(|name| Cosigned { witness: name.into(), entries: head.size, checked }));
        }
        found.sort_by(|a, b| (&a.witness, a.checked, b.entries).cmp(&(&b.witness, b.checked, a.entries)));
        found.dedup_by(|a, b| a.witness == b.witness && a.checked == b.checked);
        Ok(found)
    }
}
