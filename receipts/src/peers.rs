//! What a node keeps of each other node's log, as `peers/<origin>.json` in its data folder.

use std::path::Path;

use joulemux_util::fs::FileMode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::checkpoint::{TreeHead, note_body};
use crate::identity::LogIdentity;
use crate::{Error, cosignature, files, json};

const PEERS_DIR: &str = "peers";
/// The path at which a log publishes its [`WitnessedCheckpoints`].
pub(crate) const WITNESSED: &str = "witnessed";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct PeerRecord {
    pub(crate) keys: LogIdentity,
    /// Some of its checkpoints that this node has cosigned, ending with the latest.
    pub(crate) cosigned: Vec<String>,
    /// A later checkpoint of its that did not extend the latest.
    pub(crate) conflict: Option<String>,
    /// This node's latest checkpoint that it has cosigned.
    pub(crate) ours: Option<String>,
}

impl PeerRecord {
    pub(crate) fn new(keys: LogIdentity) -> Self {
        Self { keys, cosigned: Vec::new(), conflict: None, ours: None }
    }

    pub(crate) fn read_all(data_dir: &Path) -> Result<Vec<Self>, Error> {
        let mut paths = files::list(&data_dir.join(PEERS_DIR))?;
        paths.retain(|path| path.extension().is_some_and(|end| end == "json"));
        paths.sort();
        paths.iter().filter_map(|path| files::read_key(path, json::parse_key_file).transpose()).collect()
    }

    /// As [`read_all`](Self::read_all), for a witness. One that took a damaged checkpoint for none
    /// would cosign a rollback.
    pub(crate) fn read_all_checked(data_dir: &Path) -> Result<Vec<Self>, Error> {
        let peers = Self::read_all(data_dir)?;
        match peers.iter().find(|peer| !peer.cosigned.is_empty() && peer.cosigned_head().is_none()) {
            Some(peer) => {
                let path = data_dir.join(PEERS_DIR).join(peer.file_name());
                Err(Error::BadKey { path, detail: "its last checkpoint does not match its key".into() })
            }
            None => Ok(peers),
        }
    }

    fn file_name(&self) -> String {
        format!("{}.json", self.keys.log_key.origin())
    }

    pub(crate) fn write(&self, data_dir: &Path) -> Result<(), Error> {
        let dir = data_dir.join(PEERS_DIR);
        files::create_private_dir(&dir)?;
        files::write(&dir.join(self.file_name()), json::pretty(self), FileMode::Public)
    }

    pub(crate) fn cosigned_head(&self) -> Option<TreeHead> {
        self.keys.log_key.open(self.cosigned.last()?).ok()
    }

    /// Earlier checkpoints thin out with age, so that a copy of the log that is a little behind still meets one.
    pub(crate) fn add_cosigned(&mut self, note: String) {
        let latest = tree_size(&note);
        self.cosigned.push(note);
        for index in (1..self.cosigned.len() - 1).rev() {
            let before = tree_size(&self.cosigned[index - 1]);
            let after = tree_size(&self.cosigned[index + 1]);
            if after - before <= 2 * (latest - after) {
                self.cosigned.remove(index);
            }
        }
    }
}

fn tree_size(note: &str) -> u64 {
    note.lines().nth(1).and_then(json::parse_decimal).unwrap_or(0)
}

/// `note`, and under it each peer's cosignature that is for this very checkpoint.
pub(crate) fn with_cosignatures(mut note: String, peers: &[PeerRecord]) -> String {
    for peer in peers {
        if let Some(ours) = &peer.ours
            && note_body(ours) == note_body(&note)
            && let Some(line) = cosignature::find(&peer.keys.log_key, ours)
        {
            note += line;
        }
    }
    note
}

/// The checkpoints that a node holds of other logs, and the cosigned ones of its own.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[schema(as = Witnessed)]
pub struct WitnessedCheckpoints {
    /// C2SP signed notes
    pub(crate) checkpoints: Vec<String>,
    /// Those that did not extend what had been cosigned.
    pub(crate) conflicts: Vec<String>,
}

impl WitnessedCheckpoints {
    pub(crate) fn file(peers: &[PeerRecord]) -> String {
        json::pretty(&Self {
            checkpoints: peers.iter().flat_map(|peer| peer.cosigned.iter().chain(&peer.ours)).cloned().collect(),
            conflicts: peers.iter().flat_map(|peer| peer.conflict.clone()).collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Log;

    #[test]
    fn few_checkpoints_are_kept_and_one_is_near_any_size() {
        let folder = tempfile::tempdir().unwrap();
        let mut peer = PeerRecord::new(Log::open(folder.path()).unwrap().public_keys().own.clone());
        for size in 1..=20_000 {
            peer.add_cosigned(format!("log\n{size}\n"));
        }
        let sizes: Vec<u64> = peer.cosigned.iter().map(|note| note[4..].trim().parse().unwrap()).collect();
        assert!(sizes.len() <= 20 && sizes.starts_with(&[1]) && sizes.ends_with(&[19_999, 20_000]), "{sizes:?}");
        assert!(sizes.windows(2).all(|pair| pair[1] - pair[0] <= 1 + 2 * (20_000 - pair[1])), "{sizes:?}");
    }
}
