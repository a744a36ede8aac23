//! What a node keeps of each other node's log, as `peers/<origin>.json` in its data folder.

use std::path::Path;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::checkpoint::TreeHead;
use crate::public_keys::Node;
use crate::{Error, cosignature, files, json};

const PEERS_DIR: &str = "peers";
/// The path at which a log publishes its [`Witnessed`].
pub(crate) const WITNESSED: &str = "witnessed";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Peer {
    pub(crate) keys: Node,
    /// Its latest checkpoint that this node has cosigned.
    pub(crate) cosigned: Option<String>,
    /// A later checkpoint of its that did not extend that one.
    pub(crate) conflict: Option<String>,
    /// This node's latest checkpoint that it has cosigned.
    pub(crate) ours: Option<String>,
}

impl Peer {
    pub(crate) fn read_all(data_dir: &Path) -> Result<Vec<Self>, Error> {
        let mut paths = files::list(&data_dir.join(PEERS_DIR))?;
        paths.retain(|path| path.extension().is_some_and(|end| end == "json"));
        paths.sort();
        let parse = |text: &str| serde_json::from_str(text).map_err(|error| error.to_string());
        paths.iter().filter_map(|path| files::read_key(path, parse).transpose()).collect()
    }

    pub(crate) fn write(&self, data_dir: &Path) -> Result<(), Error> {
        let dir = data_dir.join(PEERS_DIR);
        files::create_dir(&dir)?;
        files::write(&dir, &format!("{}.json", self.keys.log_key.origin()), json::pretty(self), files::PUBLIC)
    }

    pub(crate) fn cosigned_head(&self) -> Option<TreeHead> {
        self.keys.log_key.open(self.cosigned.as_ref()?).ok()
    }
}

/// `note`, and under it each peer's cosignature that is for this very checkpoint.
pub(crate) fn with_cosignatures(note: String, peers: &[Peer]) -> String {
    let is_same = |ours: &&String| cosignature::split(ours).0 == cosignature::split(&note).0;
    let line = |peer: &Peer| Some(peer.keys.log_key.cosignature(peer.ours.as_ref().filter(is_same)?)?.0.to_owned());
    let lines: String = peers.iter().filter_map(line).collect();
    note + &lines
}

/// The checkpoints that a node holds of other logs, and the cosigned ones of its own.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Witnessed {
    /// When the list was made, in seconds since 1970. The checkpoint that comes with it is no older.
    pub(crate) at_s: u64,
    pub(crate) checkpoints: Vec<String>,
}

impl Witnessed {
    /// `None` for a node that has never met another.
    pub(crate) fn file(peers: &[Peer]) -> Option<String> {
        let checkpoints = peers.iter().flat_map(|peer| [&peer.cosigned, &peer.conflict, &peer.ours]).flatten();
        (!peers.is_empty()).then(|| json::pretty(&Self { at_s: now_s(), checkpoints: checkpoints.cloned().collect() }))
    }
}

pub(crate) fn now_s() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
