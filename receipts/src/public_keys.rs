//! The public keys, as a server publishes them and as an auditor is handed them.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::checkpoint::LogKey;
use crate::envelope::ReceiptKey;
use crate::json::Base64;
use crate::private_keys::{KEYS_DIR, PUBLIC_FILE, RECEIPT_KEY_FILE};
use crate::{Error, files};

pub(crate) const RECEIPT_PEM: &str = "receipt.pem";
pub(crate) const LOG_VKEY: &str = "log.vkey";
pub(crate) const NODES_DIR: &str = "keys";
const TRUSTED_ROOT: &str = "trusted_root.json";

/// One log and the keys that sign its entries.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Node {
    pub(crate) log_key: LogKey,
    pub(crate) receipt_key: ReceiptKey,
    pub(crate) past_receipt_keys: Vec<ReceiptKey>,
}

impl Node {
    pub(crate) fn read(path: &Path) -> Result<Option<Self>, Error> {
        files::read_key(path, |text| serde_json::from_str(text).map_err(|error| error.to_string()))
    }

    fn write_log_key(&self, dir: &Path) -> Result<(), Error> {
        files::write(dir, LOG_VKEY, &format!("{}\n", self.log_key), files::PUBLIC)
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
    own: Node,
    peers: Vec<Node>,
}

impl PublicKeys {
    pub(crate) fn new(own: Node) -> Self {
        Self { own, peers: Vec::new() }
    }

    /// Reads a data folder's public keys. It writes nothing and takes no lock, so it works while
    /// a server runs.
    pub fn load(data_dir: &Path) -> Result<Self, Error> {
        let node = Node::read(&data_dir.join(KEYS_DIR).join(PUBLIC_FILE))?;
        node.map(Self::new).ok_or_else(|| Error::NoKeys { data_dir: data_dir.to_owned() })
    }

    /// The name of this node's log.
    pub fn origin(&self) -> &str {
        self.own.log_key.origin()
    }

    /// The OpenSSH fingerprint of the key that signs this node's receipts now.
    pub fn key_id(&self) -> &str {
        self.own.receipt_key.id()
    }

    /// Writes the folder that [`Trust::load`](crate::Trust::load) and `cosign` read. Keys that an
    /// earlier export left in its `keys` folder stay there, and stay trusted.
    pub fn export(&self, dir: &Path) -> Result<(), Error> {
        if dir.join(KEYS_DIR).join(RECEIPT_KEY_FILE).exists() || dir.join(RECEIPT_KEY_FILE).exists() {
            return Err(Error::ExportOverKeys { dir: dir.to_owned() });
        }
        for node in self.nodes() {
            let node_dir = dir.join(NODES_DIR).join(node.log_key.origin());
            files::create_dir(&node_dir)?;
            node.write_log_key(&node_dir)?;
            for key in node.past_receipt_keys.iter().chain([&node.receipt_key]) {
                files::write(&node_dir, &key.file_name(), &key.pem(), files::PUBLIC)?;
            }
        }
        self.own.write_log_key(dir)?;
        files::write(dir, RECEIPT_PEM, &self.own.receipt_key.pem(), files::PUBLIC)?;
        files::write(dir, TRUSTED_ROOT, &crate::json::pretty(&self.trusted_root()), files::PUBLIC)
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
