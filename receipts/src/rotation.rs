//! A change of receipt key, as two neighbouring entries: the old key's last and the new key's first.
//!
//! Both give each key with its range. They differ only in `id` and `signer`, because every entry
//! must have a digest of its own.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::LogStatement;
use crate::envelope::ReceiptKey;
use crate::identity::{KeyRange, LogIdentity};
use crate::merkle::sha256;

pub(crate) const KIND: &str = "key_rotation";

/// The predicate of urn:joulemux:key_rotation:v1, which each of the two keys signs
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct KeyRotation {
    /// The entry's id in the log
    pub id: String,
    #[schema(inline)]
    signer: RotationSigner,
    /// By the node's own clock
    #[schema(format = DateTime)]
    pub rotated_at: String,
    /// The key whose range ends
    pub old_key: KeyRange,
    /// The key whose range begins
    pub new_key: KeyRange,
}

/// Which of the two keys signed this entry
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum RotationSigner {
    OldKey,
    NewKey,
}

/// What the two entries have in common.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub(crate) struct Rotation {
    pub(crate) old_key: KeyRange,
    pub(crate) new_key: KeyRange,
    rotated_at: String,
}

impl Rotation {
    /// The rotation whose first entry will have `index`.
    pub(crate) fn at(index: u64, identity: &LogIdentity, new_key: ReceiptKey) -> Self {
        Self {
            old_key: KeyRange { last_index: Some(index), ..identity.receipt_key.clone() },
            new_key: KeyRange::starting(new_key, index + 1),
            rotated_at: jiff::Timestamp::now().to_string(),
        }
    }

    /// For the old key to sign, and for the new.
    pub(crate) fn statements(&self) -> [LogStatement; 2] {
        [self.statement(RotationSigner::OldKey), self.statement(RotationSigner::NewKey)]
    }

    fn statement(&self, signer: RotationSigner) -> LogStatement {
        let Self { old_key, new_key, rotated_at } = self.clone();
        let id = match signer {
            RotationSigner::OldKey => format!("rotation-{}-old_key", new_key.first_index),
            RotationSigner::NewKey => format!("rotation-{}-new_key", new_key.first_index),
        };
        let predicate = KeyRotation { id: id.clone(), signer, rotated_at, old_key, new_key };
        LogStatement {
            id,
            kind: KIND,
            subject_name: "receipt.pem".into(),
            subject_sha256: sha256(&[self.new_key.key.pem().as_bytes()]),
            predicate: serde_json::to_value(predicate).expect("our types have only string keys"),
        }
    }

    pub(crate) fn apply(self, identity: &mut LogIdentity) {
        identity.past_receipt_keys.push(self.old_key);
        identity.receipt_key = self.new_key;
    }
}
