//! Follows the receipt key through the log's own rotations.
//!
//! The trust folder has ranges too, but it may be older than a rotation. This is what stops a
//! retired key that such a folder still holds as current. It never adds trust in a key.

use super::{AuditError, AuditedEntry, LogFaultKind};
use crate::rotation::{self, Rotation};
use crate::statement::predicate_type;

#[derive(Default)]
pub(super) struct KeyChain {
    /// The key that must sign the next entry, and the index of its first.
    holder: Option<(String, u64)>,
    /// A rotation that the old key has signed, and the new key must sign next.
    announced: Option<Rotation>,
}

impl KeyChain {
    pub(super) fn follow(&mut self, entry: &AuditedEntry) -> Result<(), AuditError> {
        let AuditedEntry { index, ref key_id, .. } = *entry;
        let (holder, since) = self.holder.get_or_insert_with(|| (key_id.clone(), 0));
        if key_id != holder {
            let detail = format!("{key_id} signed it, but the log's key has been {holder} since entry {since}");
            return Err(LogFaultKind::KeyOutOfRange.at(index, detail));
        }
        let invalid = |detail: &str| LogFaultKind::Invalid.at(index, detail);
        let mut rotation = None;
        if entry.predicate_type == predicate_type(rotation::KIND) {
            let parsed = serde_json::from_str::<Rotation>(&entry.predicate);
            rotation = Some(parsed.map_err(|error| invalid(&format!("it is not a key rotation: {error}")))?);
        }
        match (self.announced.take(), rotation) {
            (announced, rotation) if announced == rotation => Ok(()),
            (None, Some(rotation)) => {
                let Rotation { old_key: old, new_key: new, .. } = &rotation;
                let old_key_ends_here =
                    old.key.id() == key_id && old.first_index == *since && old.last_index == Some(index);
                let new_key_starts_next = new.first_index == index + 1 && new.last_index.is_none();
                if !old_key_ends_here || !new_key_starts_next {
                    return Err(invalid("the keys or ranges of this rotation are not those of the log"));
                }
                self.holder = Some((new.key.id().to_owned(), new.first_index));
                self.announced = Some(rotation);
                Ok(())
            }
            _ => Err(invalid("the new key did not sign the rotation that comes before it")),
        }
    }

    /// Both halves of a rotation are committed together, so no checkpoint falls between them.
    pub(super) fn finish(self) -> Result<(), AuditError> {
        let Some(Rotation { new_key, .. }) = self.announced else { return Ok(()) };
        Err(LogFaultKind::Dropped.at(new_key.first_index, "the log ends before the new key has signed its rotation"))
    }
}
