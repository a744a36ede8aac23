//! C2SP `cosignature/v1`: a witness's dated line under a checkpoint that it has seen to extend the last.
//!
//! A node cosigns with its log key. The signed text begins with a line that no origin can be, so a
//! cosignature never passes for a checkpoint.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ed25519_dalek::{Signature, Signer};

use crate::checkpoint::{LogKey, LogSigner, SHORT_ID_BYTES, SIGNATURE_PREFIX};
use crate::merkle::sha256;

/// The algorithm byte of a timestamped Ed25519 cosignature.
const COSIGNATURE_V1: u8 = 4;

/// A note's text with its last newline, and its signature lines.
pub(crate) fn split(note: &str) -> (&str, &str) {
    note.find("\n\n").map_or((note, ""), |blank| (&note[..=blank], &note[blank + 2..]))
}

fn message(note: &str, at_s: u64) -> String {
    format!("cosignature/v1\ntime {at_s}\n{}", split(note).0)
}

impl LogSigner {
    /// The line to put under `note`.
    pub(crate) fn cosign(&self, note: &str, at_s: u64) -> String {
        let signature = self.secret.sign(message(note, at_s).as_bytes()).to_bytes();
        let bytes = [&self.public.witness_id()[..], &at_s.to_be_bytes(), &signature].concat();
        format!("{SIGNATURE_PREFIX}{} {}\n", self.public.origin(), BASE64_STANDARD.encode(bytes))
    }
}

impl LogKey {
    fn witness_id(&self) -> [u8; SHORT_ID_BYTES] {
        let id = sha256(&[self.origin().as_bytes(), &[b'\n', COSIGNATURE_V1], self.key.as_bytes()]);
        *id.first_chunk().expect("a hash is longer than an id")
    }

    /// This key's line under `note`, if there is one that holds.
    pub(crate) fn cosignature<'a>(&self, note: &'a str) -> Option<&'a str> {
        split(note).1.split_inclusive('\n').find_map(|line| {
            let encoded = line.strip_prefix(SIGNATURE_PREFIX)?.strip_prefix(self.origin())?.strip_prefix(' ')?;
            let bytes = BASE64_STANDARD.decode(encoded.strip_suffix('\n')?).ok()?;
            let (time, signature) = bytes.strip_prefix(&self.witness_id())?.split_first_chunk()?;
            let (at_s, signature) = (u64::from_be_bytes(*time), Signature::from_slice(signature).ok()?);
            self.key.verify_strict(message(note, at_s).as_bytes(), &signature).ok().map(|()| line)
        })
    }
}
