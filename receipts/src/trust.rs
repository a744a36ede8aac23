//! The keys that an auditor has chosen to believe.

use std::path::Path;

use crate::checkpoint::LogKey;
use crate::envelope::ReceiptKey;
use crate::identity::{KeyRange, LogIdentity};
use crate::merkle::Hash;
use crate::{Error, files, json};

pub(crate) const RECEIPT_PEM: &str = "receipt.pem";
pub(crate) const LOG_VKEY: &str = "log.vkey";
pub(crate) const NODES_DIR: &str = "keys";
pub(crate) const RANGES: &str = "ranges.json";

/// Trusted logs and receipt keys. A receipt key counts only in the log that it was exported with,
/// and only for its range of entries.
#[derive(Clone, Debug)]
pub struct Trust {
    logs: Vec<TrustedLog>,
}

#[derive(Clone, Debug)]
pub(crate) struct TrustedLog {
    pub(crate) key: LogKey,
    pub(crate) key_ranges: Vec<KeyRange>,
}

impl TrustedLog {
    fn new(identity: &LogIdentity) -> Self {
        Self { key: identity.log_key.clone(), key_ranges: identity.key_ranges().cloned().collect() }
    }

    pub(crate) fn key_range(&self, key_id: &str) -> Option<&KeyRange> {
        self.key_ranges.iter().find(|key_range| key_range.key.id() == key_id)
    }

    /// A key is trusted only while its PEM file is there, so deleting that file withdraws trust.
    fn load(node_dir: &Path, dir: &Path) -> Result<Self, Error> {
        let ranges: Vec<KeyRange> = read(&node_dir.join(RANGES), json::parse_key_file, dir)?;
        let mut key_ranges = Vec::new();
        for path in files::list(node_dir)?.iter().filter(|path| path.extension().is_some_and(|end| end == "pem")) {
            let key = read(path, ReceiptKey::from_pem, dir)?;
            let Some(key_range) = ranges.iter().find(|key_range| key_range.key == key) else {
                return Err(bad_trust(dir, format!("{} has no range in {RANGES}", path.display())));
            };
            key_ranges.push(key_range.clone());
        }
        Ok(Self { key: read(&node_dir.join(LOG_VKEY), LogKey::parse, dir)?, key_ranges })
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
            logs.push(TrustedLog { key: log_key, key_ranges: vec![KeyRange::starting(receipt_key, 0)] });
        } else if !logs.iter().any(|log| log.key == log_key && log.key_range(receipt_key.id()).is_some()) {
            // Whoever replaced one of these files did not mean to go on trusting the old key.
            return Err(bad_trust(dir, format!("its {RECEIPT_PEM} and {LOG_VKEY} are not a pair in {NODES_DIR}/")));
        }
        Ok(Self { logs })
    }

    pub(crate) fn of<'a>(identities: impl Iterator<Item = &'a LogIdentity>) -> Self {
        Self { logs: identities.map(TrustedLog::new).collect() }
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

    pub(crate) fn find(&self, log_id: &Hash, key_id: &str) -> Result<(&LogKey, &KeyRange), String> {
        let log = self.logs.iter().find(|log| log.key.id() == *log_id).ok_or(
            "the log that holds this entry is not a trusted one; use the keys exported by the node that issued it",
        )?;
        let key_range = log.key_range(key_id).ok_or_else(|| {
            let origin = log.key.origin();
            format!("the key {key_id:?} is not trusted for the log {origin}; after a rotation, export the keys again")
        })?;
        Ok((&log.key, key_range))
    }
}

fn read<T>(path: &Path, parse: fn(&str) -> Result<T, String>, dir: &Path) -> Result<T, Error> {
    files::read_key(path, parse)?.ok_or_else(|| bad_trust(dir, format!("{} is missing", path.display())))
}

fn bad_trust(dir: &Path, detail: String) -> Error {
    Error::BadTrust { dir: dir.to_owned(), detail }
}
