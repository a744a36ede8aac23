//! The public keys, as a server publishes them and as an auditor is handed them.

use std::borrow::Cow;
use std::fs;
use std::path::Path;

use joulemux_util::fs::FileMode;
use serde::{Deserialize, Serialize};
use utoipa::openapi::{RefOr, Schema};
use utoipa::{PartialSchema, ToSchema};

use crate::checkpoint::LogKey;
use crate::identity::{KeyRange, LogIdentity};
use crate::peers::PeerRecord;
use crate::private_keys::{self, KEYS_DIR, NEXT_KEY_FILE, PUBLIC_FILE};
use crate::store::LogStore;
use crate::trust::{LOG_VKEY, NODES_DIR, RANGES, RECEIPT_PEM};
use crate::trusted_root::TrustedRoot;
use crate::{Error, Trust, files, json};

const TRUSTED_ROOT: &str = "trusted_root.json";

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
            LogStore::open_to_read(data_dir)?.identity()?
        } else {
            LogIdentity::read(&keys_dir.join(PUBLIC_FILE))?
                .ok_or_else(|| Error::NoKeys { data_dir: data_dir.to_owned() })?
        };
        Ok(Self { own, peers: PeerRecord::read_all(data_dir)?.into_iter().map(|peer| peer.keys).collect() })
    }

    /// Trusts these keys, as loading their export would.
    pub fn trust(&self) -> Trust {
        Trust::of(self.identities())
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
        private_keys::refuse_export_to(dir)?;
        for identity in self.identities() {
            let origin = identity.log_key.origin();
            let node_dir = dir.join(NODES_DIR).join(origin);
            // A node that has been apart may have rotated its key, and exported it here itself.
            if *identity != self.own
                && let Some(exported) = read_exported(&node_dir)
                && !identity.follows(&exported)
            {
                if exported.follows(identity) {
                    continue;
                }
                let detail = format!("it has other keys for {origin} than this node has met");
                return Err(Error::BadTrust { dir: dir.to_owned(), detail });
            }
            export_identity(identity, &node_dir)?;
        }
        export_log_key(&self.own.log_key, dir)?;
        files::write(&dir.join(RECEIPT_PEM), self.own.receipt_key.key.pem(), FileMode::Public)?;
        files::write(&dir.join(TRUSTED_ROOT), json::pretty(&self.trusted_root()), FileMode::Public)
    }

    fn identities(&self) -> impl Iterator<Item = &LogIdentity> {
        std::iter::once(&self.own).chain(&self.peers)
    }

    fn trusted_root(&self) -> TrustedRoot {
        TrustedRoot::new(self.identities().map(|identity| &identity.log_key))
    }
}

fn export_identity(identity: &LogIdentity, node_dir: &Path) -> Result<(), Error> {
    files::create_dir(node_dir)?;
    export_log_key(&identity.log_key, node_dir)?;
    let ranges: Vec<&KeyRange> = identity.key_ranges().collect();
    files::write(&node_dir.join(RANGES), json::pretty(&ranges), FileMode::Public)?;
    for KeyRange { key, .. } in ranges {
        files::write(&node_dir.join(key.file_name()), key.pem(), FileMode::Public)?;
    }
    Ok(())
}

fn export_log_key(key: &LogKey, dir: &Path) -> Result<(), Error> {
    files::write(&dir.join(LOG_VKEY), format!("{key}\n"), FileMode::Public)
}

/// What [`export_identity`] wrote, if it can be read.
fn read_exported(node_dir: &Path) -> Option<LogIdentity> {
    let ranges = fs::read_to_string(node_dir.join(RANGES)).ok()?;
    let log_key = fs::read_to_string(node_dir.join(LOG_VKEY)).ok()?;
    let mut past_receipt_keys: Vec<KeyRange> = serde_json::from_str(&ranges).ok()?;
    let receipt_key = past_receipt_keys.pop()?;
    Some(LogIdentity { log_key: LogKey::parse(&log_key).ok()?, receipt_key, past_receipt_keys })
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
