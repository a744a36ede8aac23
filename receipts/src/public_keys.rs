//! The public keys, as a server publishes them and as an auditor is handed them.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::checkpoint::LogKey;
use crate::envelope::ReceiptKey;
use crate::json::Base64;
use crate::peers::Peer;
use crate::private_keys::{KEYS_DIR, NEXT_KEY_FILE, PUBLIC_FILE, RECEIPT_KEY_FILE};
use crate::store::Store;
use crate::{Error, Trust, files};

pub(crate) const RECEIPT_PEM: &str = "receipt.pem";
pub(crate) const LOG_VKEY: &str = "log.vkey";
pub(crate) const NODES_DIR: &str = "keys";
pub(crate) const RANGES: &str = "ranges.json";
const TRUSTED_ROOT: &str = "trusted_root.json";

/// A receipt key, and the entries of its log that it may sign.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Tenure {
    #[serde(flatten)]
    pub(crate) key: ReceiptKey,
    pub(crate) first_index: u64,
    /// Absent while the key is in use.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) last_index: Option<u64>,
}

impl Tenure {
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
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Node {
    pub(crate) log_key: LogKey,
    pub(crate) receipt_key: Tenure,
    pub(crate) past_receipt_keys: Vec<Tenure>,
}

impl Node {
    pub(crate) fn read(path: &Path) -> Result<Option<Self>, Error> {
        files::read_key(path, |text| serde_json::from_str(text).map_err(|error| error.to_string()))
    }

    fn exported_in(node_dir: &Path) -> Option<Self> {
        let read = |name| std::fs::read_to_string(node_dir.join(name)).ok();
        let mut past_receipt_keys: Vec<Tenure> = serde_json::from_str(&read(RANGES)?).ok()?;
        let (log_key, receipt_key) = (LogKey::parse(&read(LOG_VKEY)?).ok()?, past_receipt_keys.pop()?);
        Some(Self { log_key, receipt_key, past_receipt_keys })
    }

    /// Oldest first.
    pub(crate) fn tenures(&self) -> impl Iterator<Item = &Tenure> {
        self.past_receipt_keys.iter().chain([&self.receipt_key])
    }

    /// Whether nothing but rotations leads from `earlier` to these keys.
    pub(crate) fn follows(&self, earlier: &Self) -> bool {
        let now = self.tenures().nth(earlier.past_receipt_keys.len());
        self.log_key == earlier.log_key
            && self.past_receipt_keys.starts_with(&earlier.past_receipt_keys)
            && now.is_some_and(|now| Tenure { last_index: None, ..now.clone() } == earlier.receipt_key)
    }

    fn write_log_key(&self, dir: &Path) -> Result<(), Error> {
        files::write(dir, LOG_VKEY, format!("{}\n", self.log_key), files::PUBLIC)
    }

    /// This log's entry in a Sigstore trusted root.
    fn tlog(&self) -> Value {
        json!({
            "baseUrl": format!("https://{}", self.log_key.origin()),
            "hashAlgorithm": "SHA2_256",
            "logId": {"keyId": Base64(self.log_key.id())},
            "publicKey": {
                "rawBytes": Base64(self.log_key.der()),
                "keyDetails": "PKIX_ED25519",
                // The format requires a start, but entries carry no log time to compare it with.
                "validFor": {"start": "1970-01-01T00:00:00Z"},
            },
        })
    }
}

/// Everything public about a node's keys, and the body of `GET /v1/keys`.
///
/// Deserializing checks every key, and derives `origin` and `trusted_root` afresh from them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "PublicKeysJson", from = "PublicKeysJson")]
pub struct PublicKeys {
    pub(crate) own: Node,
    pub(crate) peers: Vec<Node>,
}

impl PublicKeys {
    pub(crate) fn new(own: Node) -> Self {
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
            Node::read(&keys_dir.join(PUBLIC_FILE))?.ok_or_else(|| Error::NoKeys { data_dir: data_dir.to_owned() })?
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
            match Node::exported_in(&node_dir).filter(|there| *node != self.own && !node.follows(there)) {
                Some(there) if there.follows(node) => continue,
                Some(_) => {
                    let detail = format!("it has other keys for {} than this node has met", node.log_key.origin());
                    return Err(Error::BadTrust { dir: dir.to_owned(), detail });
                }
                None => {}
            }
            files::create_dir(&node_dir)?;
            node.write_log_key(&node_dir)?;
            files::write(&node_dir, RANGES, crate::json::pretty(&node.tenures().collect::<Vec<_>>()), files::PUBLIC)?;
            for Tenure { key, .. } in node.tenures() {
                files::write(&node_dir, &key.file_name(), key.pem(), files::PUBLIC)?;
            }
        }
        self.own.write_log_key(dir)?;
        files::write(dir, RECEIPT_PEM, self.own.receipt_key.key.pem(), files::PUBLIC)?;
        files::write(dir, TRUSTED_ROOT, crate::json::pretty(&self.trusted_root()), files::PUBLIC)
    }

    fn nodes(&self) -> impl Iterator<Item = &Node> {
        std::iter::once(&self.own).chain(&self.peers)
    }

    fn trusted_root(&self) -> Value {
        json!({
            "mediaType": "application/vnd.dev.sigstore.trustedroot+json;version=0.1",
            "tlogs": self.nodes().map(Node::tlog).collect::<Vec<_>>(),
        })
    }
}

#[derive(Serialize, Deserialize)]
struct PublicKeysJson {
    #[serde(skip_deserializing)]
    origin: String,
    #[serde(flatten)]
    own: Node,
    peers: Vec<Node>,
    #[serde(skip_deserializing)]
    trusted_root: Value,
}

impl From<PublicKeys> for PublicKeysJson {
    fn from(keys: PublicKeys) -> Self {
        let (origin, trusted_root) = (keys.origin().to_owned(), keys.trusted_root());
        Self { origin, own: keys.own, peers: keys.peers, trusted_root }
    }
}

impl From<PublicKeysJson> for PublicKeys {
    fn from(json: PublicKeysJson) -> Self {
        Self { own: json.own, peers: json.peers }
    }
}
