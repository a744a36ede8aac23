//! The `keys` folder of a data folder.
//!
//! A first start has three durable steps: stage the keys in `keys.new`, commit an empty log that
//! names them, and rename the folder to `keys`. A crash between any two can be resumed. And `keys`
//! never exists before its log does, so keys without a log always mean that the log was lost.
//!
//! A rotation has three too: stage the key as `receipt.key.new`, commit the entries that announce
//! it, and rename it over the old key. Callers hold the log's write lock for each step.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ed25519_dalek::pkcs8::KeypairBytes;
use joulemux_util::fs::FileMode;
use p256::elliptic_curve::Generate;
use p256::pkcs8::{DecodePrivateKey, EncodePrivateKey, LineEnding};

use crate::checkpoint::LogSigner;
use crate::envelope::ReceiptSigner;
use crate::identity::{KeyRange, LogIdentity};
use crate::{Error, files, json};

pub(crate) const KEYS_DIR: &str = "keys";
const STAGING_DIR: &str = "keys.new";
pub(crate) const PUBLIC_FILE: &str = "public.json";
const RECEIPT_KEY_FILE: &str = "receipt.key";
pub(crate) const NEXT_KEY_FILE: &str = "receipt.key.new";
const LOG_KEY_FILE: &str = "log.key";
const RANDOM: &str = "draw random keys for";

pub(crate) struct PrivateKeys {
    pub(crate) receipt: Arc<ReceiptSigner>,
    pub(crate) log: LogSigner,
}

impl PrivateKeys {
    /// Makes and stages the keys for a log that does not exist yet.
    pub(crate) fn stage(data_dir: &Path) -> Result<(LogIdentity, Self), Error> {
        let keys_dir = data_dir.join(KEYS_DIR);
        if !files::list(&keys_dir)?.is_empty() {
            return Err(Error::MissingLog { keys_dir });
        }
        let dir = data_dir.join(STAGING_DIR);
        if dir.exists() {
            // No log was committed for these keys, so they have signed nothing.
            fs::remove_dir_all(&dir).map_err(Error::io("remove", &dir))?;
        }
        files::create_private_dir(&dir)?;

        // Without the optional public half, which not every tool can read.
        let mut log = KeypairBytes { secret_key: [0; 32], public_key: None };
        getrandom::fill(&mut log.secret_key).map_err(Error::io(RANDOM, &dir))?;
        let name = getrandom::u64().map_err(Error::io(RANDOM, &dir))?;

        make_receipt_key(&dir, RECEIPT_KEY_FILE)?;
        write_private(&dir, LOG_KEY_FILE, &log)?;
        let keys = Self::read(&dir, &format!("{name:016x}.joulemux.invalid"))?;
        let identity = keys.first_identity();
        files::write(&dir.join(PUBLIC_FILE), json::pretty(&identity), FileMode::Public)?;
        Ok((identity, keys))
    }

    /// Makes and stages a receipt key to succeed the current one.
    pub(crate) fn stage_next(data_dir: &Path) -> Result<ReceiptSigner, Error> {
        make_receipt_key(&data_dir.join(KEYS_DIR), NEXT_KEY_FILE)
    }

    /// Loads the keys that a log names, and moves them into place if they are still staged.
    pub(crate) fn load(data_dir: &Path, expected: &LogIdentity) -> Result<Self, Error> {
        let keys_dir = data_dir.join(KEYS_DIR);
        let staging_dir = data_dir.join(STAGING_DIR);
        let is_staged = files::list(&keys_dir)?.is_empty() && staging_dir.exists();
        let dir = if is_staged { &staging_dir } else { &keys_dir };

        finish_rotation(dir, expected)?;
        let origin = expected.log_key.origin();
        let keys = Self::read(dir, origin)?;
        let path = dir.join(PUBLIC_FILE);
        let published = LogIdentity::read(&path)?.ok_or(Error::MissingKey { path })?;
        if published != *expected
            || keys.log.public != expected.log_key
            || keys.receipt.public != expected.receipt_key.key
        {
            return Err(Error::WrongKeys { keys_dir: dir.clone(), origin: origin.to_owned() });
        }
        if is_staged {
            fs::rename(&staging_dir, &keys_dir).map_err(Error::io("create", &keys_dir))?;
            files::sync_dir(data_dir)?;
        }
        Ok(keys)
    }

    fn read(dir: &Path, origin: &str) -> Result<Self, Error> {
        Ok(Self {
            receipt: Arc::new(read_receipt_key(dir.join(RECEIPT_KEY_FILE))?),
            log: LogSigner::new(origin, read_private(dir.join(LOG_KEY_FILE), "an Ed25519")?),
        })
    }

    fn first_identity(&self) -> LogIdentity {
        LogIdentity {
            log_key: self.log.public.clone(),
            receipt_key: KeyRange::starting(self.receipt.public.clone(), 0),
            past_receipt_keys: Vec::new(),
        }
    }
}

/// An export is made to be handed out, so it must not lie beside private keys.
pub(crate) fn refuse_export_to(dir: &Path) -> Result<(), Error> {
    if dir.join(KEYS_DIR).join(RECEIPT_KEY_FILE).exists() || dir.join(RECEIPT_KEY_FILE).exists() {
        return Err(Error::ExportOverKeys { dir: dir.to_owned() });
    }
    Ok(())
}

/// Puts a staged key in place if the log names it, and discards it if not.
fn finish_rotation(dir: &Path, logged: &LogIdentity) -> Result<(), Error> {
    let staged = dir.join(NEXT_KEY_FILE);
    if !staged.exists() {
        return Ok(());
    }
    if read_receipt_key(staged.clone())?.public == logged.receipt_key.key {
        files::write(&dir.join(PUBLIC_FILE), json::pretty(logged), FileMode::Public)?;
        fs::rename(&staged, dir.join(RECEIPT_KEY_FILE)).map_err(Error::io("rename", &staged))?;
    } else if read_receipt_key(dir.join(RECEIPT_KEY_FILE))?.public == logged.receipt_key.key {
        // Not beside another log's database, where the staged key may be the only good one.
        fs::remove_file(&staged).map_err(Error::io("remove", &staged))?;
    }
    files::sync_dir(dir)
}

fn make_receipt_key(dir: &Path, name: &str) -> Result<ReceiptSigner, Error> {
    let key = p256::ecdsa::SigningKey::try_generate().map_err(Error::io(RANDOM, dir))?;
    write_private(dir, name, &key)?;
    Ok(ReceiptSigner::new(&key))
}

fn read_receipt_key(path: PathBuf) -> Result<ReceiptSigner, Error> {
    read_private(path, "a P-256").map(|key| ReceiptSigner::new(&key))
}

fn write_private(dir: &Path, name: &str, key: &impl EncodePrivateKey) -> Result<(), Error> {
    let pem = key.to_pkcs8_pem(LineEnding::LF).expect("every private key has an encoding");
    files::write(&dir.join(name), pem.as_bytes(), FileMode::Private)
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
