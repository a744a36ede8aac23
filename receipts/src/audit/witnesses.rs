//! Holds a log against the checkpoints that other nodes have kept of it.

use serde::Serialize;

use super::{Audit, AuditError, Source, source};
use crate::Trust;
use crate::peers::{WITNESSED, Witnessed};

/// Three checkpoints for each of ten thousand nodes.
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
    /// Checks that the log extends each of its checkpoints in `all`. `own` is the list that came with the log.
    /// What the log's key did not sign is passed over, so a witness cannot make up a fault.
    pub fn check_witnessed(
        &mut self,
        own: &Witnessed,
        all: &[Witnessed],
        trust: &Trust,
    ) -> Result<Vec<Cosigned>, AuditError> {
        let mut found: Vec<Cosigned> = Vec::new();
        for note in all.iter().flat_map(|list| &list.checkpoints) {
            let Ok(head) = self.log.key.open(note) else { continue };
            let witness = trust.logs().find_map(|log| Some((log.key.origin(), log.key.cosignature(note)?.1)));
            let is_newer = head.size > self.size() && witness.is_some_and(|(_, at_s)| (1..=at_s).contains(&own.at_s));
            if !is_newer {
                let holder = witness.map_or("another node holds".into(), |(name, _)| format!("{name} cosigned"));
                self.check_begins_with(head, &format!("the checkpoint that {holder}"))?;
            }
            let cosigned =
                |(name, _): (&str, _)| Cosigned { witness: name.into(), entries: head.size, checked: !is_newer };
            found.extend(witness.map(cosigned));
        }
        found.sort_by(|a, b| (&a.witness, a.checked, b.entries).cmp(&(&b.witness, b.checked, a.entries)));
        found.dedup_by(|a, b| a.witness == b.witness && a.checked == b.checked);
        Ok(found)
    }
}
