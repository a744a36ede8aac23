//! The keys that an auditor has chosen to believe.

use std::path::Path;

use crate::checkpoint::LogKey;
use crate::envelope::ReceiptKey;
use crate::merkle::Hash;
use crate::public_keys::{LOG_VKEY, NODES_DIR, Node, RANGES, RECEIPT_PEM, Tenure};
use crate::{Error, files};

/// Trusted logs and receipt keys. A receipt key counts only in the log that it was exported with,
/// and only for its range of entries.
#[derive(Clone, Debug)]
pub struct Trust {
    logs: Vec<TrustedLog>,
}

#[derive(Clone, Debug)]
pub(crate) struct TrustedLog {
    pub(crate) key: LogKey,
    pub(crate) tenures: Vec<Tenure>,
}

impl TrustedLog {
    pub(crate) fn tenure(&self, key_id: &str) -> Option<&Tenure> {
        self.tenures.iter().find(|tenure| tenure.key.id() == key_id)
    }

    /// A key is trusted only while its PEM file is there, so deleting that file withdraws trust.
    fn load(node_dir: &Path, dir: &Path) -> Result<Self, Error> {
        let parse = |text: &str| serde_json::from_str(text).map_err(|error| error.to_string());
        let ranges: Vec<Tenure> = read(&node_dir.join(RANGES), parse, dir)?;
        let mut tenures = Vec::new();
        for path in files::list(node_dir)?.iter().filter(|path| path.extension().is_some_and(|end| end == "pem")) {
            let key = read(path, ReceiptKey::from_pem, dir)?;
            let Some(tenure) = ranges.iter().find(|tenure| tenure.key == key) else {
                return Err(bad_trust(dir, format!("{} has no range in {RANGES}", path.display())));
            };
            tenures.push(tenure.clone());
        }
        Ok(Self { key: read(&node_dir.join(LOG_VKEY), LogKey::parse, dir)?, tenures })
    }
}

impl Trust {
    /// Reads a folder made by [`PublicKeys::export`](crate::PublicKeys::export). For one node with
    /// no past keys, `receipt.pem` and `log.vkey` are enough.
    pub fn load(dir: &Path) -> Result<Self, Error> {
        let log_key = read(&dir.join(LOG_VKEY), LogKey::parse, dir)?;
        let receipt_key = read(&dir.join(RECEIPT_PEM), ReceiptKey::from_pem, dir)?;
        let node_dirs = files::list(&dir.join(NODES_DIR))?.into_iter().filter(|path| path.is_dir());
        let mut logs = node_dirs.map(|node_dir| TrustedLog::load(&node_dir, dir)).collect::<Result<Vec<_>, _>>()?;
        if logs.is_empty() {
            logs.push(TrustedLog { key: log_key, tenures: vec![Tenure::starting(receipt_key, 0)] });
        } else if !logs.iter().any(|log| log.key == log_key && log.tenure(receipt_key.id()).is_some()) {
            // Whoever replaced one of these files did not mean to go on trusting the old key.
            return Err(bad_trust(dir, format!("its {RECEIPT_PEM} and {LOG_VKEY} are not a pair in {NODES_DIR}/")));
        }
        Ok(Self { logs })
    }

    pub(crate) fn of<'a>(nodes: impl Iterator<Item = &'a Node>) -> Self {
        let log = |node: &Node| TrustedLog { key: node.log_key.clone(), tenures: node.tenures().cloned().collect() };
        Self { logs: nodes.map(log).collect() }
    }

    /// The names of the trusted logs.
    pub fn origins(&self) -> impl Iterator<Item = &str> {
        self.logs().map(|log| log.key.origin())
    }

    pub(crate) fn logs(&self) -> impl Iterator<Item = &TrustedLog> {
        self.logs.iter()
    }

    pub(crate) fn log_named(&self, origin: &str) -> Option<&TrustedLog> {
        self.logs.iter().find(|log| log.key.origin() == origin)
    }

    pub(crate) fn find(&self, log_id: &Hash, key_id: &str) -> Result<(&LogKey, &Tenure), String> {
        let log = self.logs.iter().find(|log| log.key.id() == *log_id).ok_or(
            "the log that holds this entry is not a trusted one; use the keys exported by the node that issued it",
        )?;
        let tenure = log.tenure(key_id).ok_or_else(|| {
            let origin = log.key.origin();
            format!("the key {key_id:?} is not trusted for the log {origin}; after a rotation, export the keys again")
        })?;
        Ok((&log.key, tenure))
    }
}

fn read<T>(path: &Path, parse: fn(&str) -> Result<T, String>, dir: &Path) -> Result<T, Error> {
    files::read_key(path, parse)?.ok_or_else(|| bad_trust(dir, format!("{} is missing", path.display())))
}

fn bad_trust(dir: &Path, detail: String) -> Error {
    Error::BadTrust { dir: dir.to_owned(), detail }
}
