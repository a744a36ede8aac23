//! The public keys, as a server publishes them and as an auditor is handed them.

use std::borrow::Cow;
use std::path::Path;

use serde::{Deserialize, Serialize};
use utoipa::openapi::{RefOr, Schema};
use utoipa::{PartialSchema, ToSchema};

use crate::checkpoint::LogKey;
use crate::envelope::ReceiptKey;
use crate::peers::Peer;
use crate::private_keys::{KEYS_DIR, NEXT_KEY_FILE, PUBLIC_FILE, RECEIPT_KEY_FILE};
use crate::store::Store;
use crate::trusted_root::TrustedRoot;
use crate::{Error, Trust, files};

pub(crate) const RECEIPT_PEM: &str = "receipt.pem";
pub(crate) const LOG_VKEY: &str = "log.vkey";
pub(crate) const NODES_DIR: &str = "keys";
pub(crate) const RANGES: &str = "ranges.json";
const TRUSTED_ROOT: &str = "trusted_root.json";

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
        let (id, first) = (self.key.id(), self.first_index);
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
        files::read_key(path, |text| serde_json::from_str(text).map_err(|error| error.to_string()))
    }

    fn exported_in(node_dir: &Path) -> Option<Self> {
        let read = |name| std::fs::read_to_string(node_dir.join(name)).ok();
        let mut past_receipt_keys: Vec<KeyRange> = serde_json::from_str(&read(RANGES)?).ok()?;
        let (log_key, receipt_key) = (LogKey::parse(&read(LOG_VKEY)?).ok()?, past_receipt_keys.pop()?);
        Some(Self { log_key, receipt_key, past_receipt_keys })
    }

    /// Oldest first.
    pub(crate) fn key_ranges(&self) -> impl Iterator<Item = &KeyRange> {
        self.past_receipt_keys.iter().chain([&self.receipt_key])
    }

    /// Whether nothing but rotations leads from `earlier` to these keys.
    pub(crate) fn follows(&self, earlier: &Self) -> bool {
        let now = self.key_ranges().nth(earlier.past_receipt_keys.len());
        self.log_key == earlier.log_key
            && self.past_receipt_keys.starts_with(&earlier.past_receipt_keys)
            && now.is_some_and(|now| KeyRange { last_index: None, ..now.clone() } == earlier.receipt_key)
    }

    fn write_log_key(&self, dir: &Path) -> Result<(), Error> {
        files::write(dir, LOG_VKEY, format!("{}\n", self.log_key), files::PUBLIC)
    }
}

/// Everything public about a node's keys, and the body of `GET /v1/keys`.
///
/// Deserializing checks every key, and derives `origin` and `trusted_root` afresh from them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "WrittenKeys", from = "ReadKeys")]
pub struct PublicKeys {
    pub(crate) own: LogIdentity,
    pub(crate) peers: Vec<LogIdentity>,
}

impl PublicKeys {
    pub(crate) fn new(own: LogIdentity) -> Self {
        Self { own, peers: Vec::new() }
    }

    /// Reads a data folder's public keys, and those of every node that it has met. It changes nothing
    /// and takes no lock, so it works while a server runs.
    pub fn load(data_dir: &Path) -> Result<Self, Error> {
        let keys_dir = data_dir.join(KEYS_DIR);
        let own = if keys_dir.join(NEXT_KEY_FILE).exists() {
            // Only the log knows whether this unfinished rotation took effect.
            Store::open_to_read(data_dir)?.identity()?
        } else {
            LogIdentity::read(&keys_dir.join(PUBLIC_FILE))?
                .ok_or_else(|| Error::NoKeys { data_dir: data_dir.to_owned() })?
        };
        Ok(Self { own, peers: Peer::read_all(data_dir)?.into_iter().map(|peer| peer.keys).collect() })
    }

    /// Trusts these keys, as loading their export would.
    pub fn trust(&self) -> Trust {
        Trust::of(self.nodes())
    }

    /// How many other nodes' keys it has.
    pub fn peer_count(&self) -> usize {
        self.peers.len()
    }

    /// The name of this node's log.
    pub fn origin(&self) -> &str {
        self.own.log_key.origin()
    }

    /// The OpenSSH fingerprint of the key that signs this node's receipts now.
    pub fn key_id(&self) -> &str {
        self.own.receipt_key.key.id()
    }

    /// The index of the first entry that the current key signed, or will sign.
    pub fn first_index(&self) -> u64 {
        self.own.receipt_key.first_index
    }

    /// Writes the folder that [`Trust::load`](crate::Trust::load) and `cosign` read. Keys that an
    /// earlier export left in its `keys` folder stay there, and stay trusted.
    pub fn export(&self, dir: &Path) -> Result<(), Error> {
        if dir.join(KEYS_DIR).join(RECEIPT_KEY_FILE).exists() || dir.join(RECEIPT_KEY_FILE).exists() {
            return Err(Error::ExportOverKeys { dir: dir.to_owned() });
        }
        for node in self.nodes() {
            let node_dir = dir.join(NODES_DIR).join(node.log_key.origin());
            // A node that has been apart may have rotated its key, and exported it here itself.
            match LogIdentity::exported_in(&node_dir).filter(|there| *node != self.own && !node.follows(there)) {
                Some(there) if there.follows(node) => continue,
                Some(_) => {
                    let detail = format!("it has other keys for {} than this node has met", node.log_key.origin());
                    return Err(Error::BadTrust { dir: dir.to_owned(), detail });
                }
                None => {}
            }
            files::create_dir(&node_dir)?;
            node.write_log_key(&node_dir)?;
            files::write(
                &node_dir,
                RANGES,
                crate::json::pretty(&node.key_ranges().collect::<Vec<_>>()),
                files::PUBLIC,
            )?;
            for KeyRange { key, .. } in node.key_ranges() {
                files::write(&node_dir, &key.file_name(), key.pem(), files::PUBLIC)?;
            }
        }
        self.own.write_log_key(dir)?;
        files::write(dir, RECEIPT_PEM, self.own.receipt_key.key.pem(), files::PUBLIC)?;
        files::write(dir, TRUSTED_ROOT, crate::json::pretty(&self.trusted_root()), files::PUBLIC)
    }

    fn nodes(&self) -> impl Iterator<Item = &LogIdentity> {
        std::iter::once(&self.own).chain(&self.peers)
    }

    fn trusted_root(&self) -> TrustedRoot {
        TrustedRoot::new(self.nodes().map(|node| &node.log_key))
    }
}

/// The keys that receipts are checked with.
#[derive(Serialize, ToSchema)]
struct WrittenKeys {
    /// The name of the log
    origin: String,
    /// The key that signs checkpoints, as a signed-note verifier key
    #[schema(value_type = String)]
    log_key: LogKey,
    receipt_key: KeyRange,
    past_receipt_keys: Vec<KeyRange>,
    /// The keys of each other node that this one has met
    #[schema(inline)]
    peers: Vec<LogIdentity>,
    /// The log key in the form that cosign reads
    #[schema(value_type = Object)]
    trusted_root: TrustedRoot,
}

/// [`WrittenKeys`] without what follows from the rest.
#[derive(Deserialize)]
struct ReadKeys {
    #[serde(flatten)]
    own: LogIdentity,
    peers: Vec<LogIdentity>,
}

impl From<PublicKeys> for WrittenKeys {
    fn from(keys: PublicKeys) -> Self {
        Self {
            origin: keys.origin().to_owned(),
            trusted_root: keys.trusted_root(),
            log_key: keys.own.log_key,
            receipt_key: keys.own.receipt_key,
            past_receipt_keys: keys.own.past_receipt_keys,
            peers: keys.peers,
        }
    }
}

impl From<ReadKeys> for PublicKeys {
    fn from(ReadKeys { own, peers }: ReadKeys) -> Self {
        Self { own, peers }
    }
}

impl PartialSchema for PublicKeys {
    fn schema() -> RefOr<Schema> {
        WrittenKeys::schema()
    }
}

impl ToSchema for PublicKeys {
    fn name() -> Cow<'static, str> {
        "Keys".into()
    }

    fn schemas(schemas: &mut Vec<(String, RefOr<Schema>)>) {
        WrittenKeys::schemas(schemas);
    }
}
