//! A change of receipt key, as two neighbouring entries: the old key's last and the new key's first.
//!
//! Both give each key with its range. They differ only in `id` and `signer`, because every entry
//! must have a digest of its own.

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::Statement;
use crate::envelope::ReceiptKey;
use crate::merkle::sha256;
use crate::public_keys::{Node, Tenure};

pub(crate) const KIND: &str = "key_rotation";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Rotation {
    pub(crate) old_key: Tenure,
    pub(crate) new_key: Tenure,
    rotated_at: String,
}

impl Rotation {
    /// The rotation whose first entry will have `index`.
    pub(crate) fn at(index: u64, node: &Node, new_key: ReceiptKey) -> Self {
        Self {
            old_key: Tenure { last_index: Some(index), ..node.receipt_key.clone() },
            new_key: Tenure::starting(new_key, index + 1),
            rotated_at: jiff::Timestamp::now().to_string(),
        }
    }

    /// For the old key to sign, and for the new.
    pub(crate) fn statements(&self) -> [Statement; 2] {
        ["old_key", "new_key"].map(|signer| {
            let mut predicate = json!(self);
            predicate["signer"] = signer.into();
            Statement {
                id: format!("rotation-{}-{signer}", self.new_key.first_index),
                kind: KIND,
                subject_name: "receipt.pem".into(),
                subject_sha256: sha256(&[self.new_key.key.pem().as_bytes()]),
                predicate,
            }
        })
    }

    pub(crate) fn apply(self, node: &mut Node) {
        node.past_receipt_keys.push(self.old_key);
        node.receipt_key = self.new_key;
    }
}
