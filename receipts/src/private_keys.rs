//! The `keys` folder of a data folder.
//!
//! A first start has three durable steps: stage the keys in `keys.new`, commit an empty log that
//! names them, and rename the folder to `keys`. A crash between any two can be resumed. And `keys`
//! never exists before its log does, so keys without a log always mean that the log was lost.

use std::fs;
use std::path::{Path, PathBuf};

use ed25519_dalek::pkcs8::KeypairBytes;
use p256::elliptic_curve::Generate;
use p256::pkcs8::{DecodePrivateKey, EncodePrivateKey, LineEnding};

use crate::checkpoint::LogSigner;
use crate::envelope::ReceiptSigner;
use crate::public_keys::Node;
use crate::{Error, files, json};

pub(crate) const KEYS_DIR: &str = "keys";
const STAGING_DIR: &str = "keys.new";
pub(crate) const PUBLIC_FILE: &str = "public.json";
pub(crate) const RECEIPT_KEY_FILE: &str = "receipt.key";
const LOG_KEY_FILE: &str = "log.key";

pub(crate) struct PrivateKeys {
    pub(crate) receipt: ReceiptSigner,
    pub(crate) log: LogSigner,
}

impl PrivateKeys {
    /// Makes and stages the keys for a log that does not exist yet.
    pub(crate) fn stage(data_dir: &Path) -> Result<Node, Error> {
        let keys_dir = data_dir.join(KEYS_DIR);
        if !files::list(&keys_dir)?.is_empty() {
            return Err(Error::MissingLog { keys_dir });
        }
        let dir = data_dir.join(STAGING_DIR);
        if dir.exists() {
            // No log was committed for these keys, so they have signed nothing.
            fs::remove_dir_all(&dir).map_err(Error::io("remove", &dir))?;
        }
        files::create_dir(&dir)?;

        const RANDOM: &str = "draw random keys for";
        let receipt = p256::ecdsa::SigningKey::try_generate().map_err(Error::io(RANDOM, &dir))?;
        // Without the optional public half, which not every tool can read.
        let mut log = KeypairBytes { secret_key: [0; 32], public_key: None };
        getrandom::fill(&mut log.secret_key).map_err(Error::io(RANDOM, &dir))?;
        let name = getrandom::u64().map_err(Error::io(RANDOM, &dir))?;

        write_private(&dir, RECEIPT_KEY_FILE, &receipt)?;
        write_private(&dir, LOG_KEY_FILE, &log)?;
        let node = Self::read(&dir, &format!("{name:016x}.joulemux.invalid"))?.node();
        files::write(&dir, PUBLIC_FILE, &json::pretty(&node), files::PUBLIC)?;
        Ok(node)
    }

    /// Loads the keys that a log names, and moves them into place if they are still staged.
    pub(crate) fn load(data_dir: &Path, expected: &Node) -> Result<Self, Error> {
        let (keys_dir, staging_dir) = (data_dir.join(KEYS_DIR), data_dir.join(STAGING_DIR));
        let staged = files::list(&keys_dir)?.is_empty() && staging_dir.exists();
        let dir = if staged { &staging_dir } else { &keys_dir };

        let origin = expected.log_key.origin();
        let keys = Self::read(dir, origin)?;
        let path = dir.join(PUBLIC_FILE);
        let published = Node::read(&path)?.ok_or(Error::MissingKey { path })?;
        if published != *expected || keys.log.public != expected.log_key || keys.receipt.public != expected.receipt_key
        {
            return Err(Error::WrongKeys { keys_dir: dir.clone(), origin: origin.to_owned() });
        }
        if staged {
            fs::rename(&staging_dir, &keys_dir).map_err(Error::io("create", &keys_dir))?;
            files::sync_dir(data_dir)?;
        }
        Ok(keys)
    }

    fn read(dir: &Path, origin: &str) -> Result<Self, Error> {
        Ok(Self {
            receipt: ReceiptSigner::new(read_private(dir.join(RECEIPT_KEY_FILE), "a P-256")?),
            log: LogSigner::new(origin, read_private(dir.join(LOG_KEY_FILE), "an Ed25519")?),
        })
    }

    fn node(&self) -> Node {
        Node {
            log_key: self.log.public.clone(),
            receipt_key: self.receipt.public.clone(),
            past_receipt_keys: Vec::new(),
        }
    }
}

fn write_private(dir: &Path, name: &str, key: &impl EncodePrivateKey) -> Result<(), Error> {
    let pem = key.to_pkcs8_pem(LineEnding::LF).expect("every private key has an encoding");
    files::write(dir, name, &pem, files::PRIVATE)
}

fn read_private<K: DecodePrivateKey>(path: PathBuf, algorithm: &str) -> Result<K, Error> {
    let parse = |pem: &str| {
        K::from_pkcs8_pem(pem.trim())
            .map_err(|error| format!("expected {algorithm} private key in PKCS#8 PEM ({error})"))
    };
    let Some(key) = files::read_key(&path, parse)? else {
        return Err(Error::MissingKey { path });
    };
    #[cfg(unix)]
    {
        use std::os::unix::fs::MetadataExt;
        let mode = fs::metadata(&path).map_err(Error::io("read", &path))?.mode() & 0o777;
        if mode & 0o077 != 0 {
            return Err(Error::ExposedKey { path, mode });
        }
    }
    Ok(key)
}
