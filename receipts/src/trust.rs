//! The keys that an auditor has chosen to believe.

use std::path::Path;

use crate::checkpoint::LogKey;
use crate::envelope::ReceiptKey;
use crate::merkle::Hash;
use crate::public_keys::{LOG_VKEY, NODES_DIR, RECEIPT_PEM};
use crate::{Error, files};

/// Trusted logs and receipt keys. A receipt key counts only in the log that it was exported with.
#[derive(Clone, Debug)]
pub struct Trust {
    pairs: Vec<(LogKey, ReceiptKey)>,
}

impl Trust {
    /// Reads a folder made by [`PublicKeys::export`](crate::PublicKeys::export). For one node with
    /// no past keys, `receipt.pem` and `log.vkey` are enough.
    pub fn load(dir: &Path) -> Result<Self, Error> {
        let current =
            (read(&dir.join(LOG_VKEY), LogKey::parse, dir)?, read(&dir.join(RECEIPT_PEM), ReceiptKey::from_pem, dir)?);
        let mut pairs = Vec::new();
        for node_dir in files::list(&dir.join(NODES_DIR))?.iter().filter(|path| path.is_dir()) {
            let log_key = read(&node_dir.join(LOG_VKEY), LogKey::parse, dir)?;
            for path in files::list(node_dir)? {
                if path.extension().is_some_and(|extension| extension == "pem") {
                    pairs.push((log_key.clone(), read(&path, ReceiptKey::from_pem, dir)?));
                }
            }
        }
        if pairs.is_empty() {
            pairs.push(current);
        } else if !pairs.contains(&current) {
            // Whoever replaced one of these files did not mean to go on trusting the old key.
            let detail = format!("its {RECEIPT_PEM} and {LOG_VKEY} are not a pair in {NODES_DIR}/");
            return Err(Error::BadTrust { dir: dir.to_owned(), detail });
        }
        Ok(Self { pairs })
    }

    pub(crate) fn find(&self, log_id: &Hash, key_id: &str) -> Result<&(LogKey, ReceiptKey), String> {
        const FIX: &str = "use the keys exported by the node that issued this receipt";
        let in_log = || self.pairs.iter().filter(|(log_key, _)| log_key.id() == *log_id);
        in_log().find(|(_, key)| key.id() == key_id).ok_or_else(|| match in_log().next() {
            Some((log_key, _)) => {
                format!("the key {key_id:?} is not trusted for the log {}; {FIX}", log_key.origin())
            }
            None => format!("the log that holds this entry is not a trusted one; {FIX}"),
        })
    }
}

fn read<T>(path: &Path, parse: fn(&str) -> Result<T, String>, dir: &Path) -> Result<T, Error> {
    files::read_key(path, parse)?
        .ok_or_else(|| Error::BadTrust { dir: dir.to_owned(), detail: format!("{} is missing", path.display()) })
}
