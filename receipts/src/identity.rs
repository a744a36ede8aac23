//! A log's identity: its key, and each receipt key with the entries that it may sign.

use std::borrow::Cow;
use std::path::Path;

use serde::{Deserialize, Serialize};
use utoipa::openapi::{RefOr, Schema};
use utoipa::{PartialSchema, ToSchema};

use crate::checkpoint::LogKey;
use crate::envelope::ReceiptKey;
use crate::{Error, files, json};

/// A receipt key, and the entries of its log that it may sign.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "KeyRangeJson", try_from = "KeyRangeJson")]
pub struct KeyRange {
    pub(crate) key: ReceiptKey,
    pub(crate) first_index: u64,
    /// Absent while the key is in use.
    pub(crate) last_index: Option<u64>,
}

/// A receipt key, and the entries of its log that it may sign.
#[derive(Serialize, Deserialize, ToSchema)]
struct KeyRangeJson {
    /// The OpenSSH fingerprint
    id: String,
    /// The public ECDSA P-256 key
    pem: String,
    /// The first entry that it may sign
    first_index: u64,
    /// The last entry that it may sign. It is absent while the key is in use.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    last_index: Option<u64>,
}

impl From<KeyRange> for KeyRangeJson {
    fn from(KeyRange { key, first_index, last_index }: KeyRange) -> Self {
        Self { id: key.id().to_owned(), pem: key.pem(), first_index, last_index }
    }
}

impl TryFrom<KeyRangeJson> for KeyRange {
    type Error = String;

    fn try_from(KeyRangeJson { id, pem, first_index, last_index }: KeyRangeJson) -> Result<Self, String> {
        let key = ReceiptKey::from_pem(&pem)?;
        if key.id() != id {
            return Err(format!("the key with id {} is labelled {id:?}", key.id()));
        }
        Ok(Self { key, first_index, last_index })
    }
}

impl PartialSchema for KeyRange {
    fn schema() -> RefOr<Schema> {
        KeyRangeJson::schema()
    }
}

impl ToSchema for KeyRange {
    fn name() -> Cow<'static, str> {
        "ReceiptKey".into()
    }
}

impl KeyRange {
    /// The key's OpenSSH fingerprint.
    pub fn key_id(&self) -> &str {
        self.key.id()
    }

    pub(crate) fn starting(key: ReceiptKey, first_index: u64) -> Self {
        Self { key, first_index, last_index: None }
    }

    pub(crate) fn check(&self, index: u64) -> Result<(), String> {
        let id = self.key.id();
        let first = self.first_index;
        match self.last_index {
            Some(last) if index > last => Err(format!("{id} signed entry {index}, but was retired at entry {last}")),
            _ if index < first => Err(format!("{id} signed entry {index}, but came into use at entry {first}")),
            _ => Ok(()),
        }
    }
}

/// One log and the keys that sign its entries.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub(crate) struct LogIdentity {
    /// The key that signs checkpoints, as a signed-note verifier key
    #[schema(value_type = String)]
    pub(crate) log_key: LogKey,
    pub(crate) receipt_key: KeyRange,
    pub(crate) past_receipt_keys: Vec<KeyRange>,
}

impl LogIdentity {
    pub(crate) fn read(path: &Path) -> Result<Option<Self>, Error> {
        files::read_key(path, json::parse_key_file)
    }

    /// Oldest first.
    pub(crate) fn key_ranges(&self) -> impl Iterator<Item = &KeyRange> {
        self.past_receipt_keys.iter().chain([&self.receipt_key])
    }

    /// Whether nothing but rotations leads from `earlier` to these keys.
    pub(crate) fn follows(&self, earlier: &Self) -> bool {
        let successor = self.key_ranges().nth(earlier.past_receipt_keys.len());
        self.log_key == earlier.log_key
            && self.past_receipt_keys.starts_with(&earlier.past_receipt_keys)
            && successor.is_some_and(|range| KeyRange { last_index: None, ..range.clone() } == earlier.receipt_key)
    }
}
