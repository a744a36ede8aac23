//! The log key and the C2SP signed note in which it vouches for a tree:
//!
//! ```text
//! <origin>
//! <tree size>
//! <base64 root hash>
//!
//! — <origin> <base64 of the key id's first 4 bytes and an Ed25519 signature>
//! ```
//!
//! The signature covers the first three lines with their newlines.

use std::fmt;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ed25519_dalek::pkcs8::EncodePublicKey;
use ed25519_dalek::{Signature, Signer, SigningKey, VerifyingKey};
use serde::{Deserialize, Serialize};

use crate::json::parse_decimal;
use crate::merkle::{Hash, sha256};

/// The algorithm byte of Ed25519 in a signed note.
const ED25519: u8 = 1;
pub(crate) const SHORT_ID_BYTES: usize = 4;
pub(crate) const SIGNATURE_PREFIX: &str = "\u{2014} ";

/// A tree's size and root.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TreeHead {
    pub(crate) size: u64,
    pub(crate) root: Hash,
}

/// A tree head and the signed note that states it.
#[derive(Clone)]
pub(crate) struct Checkpoint {
    pub(crate) head: TreeHead,
    pub(crate) note: String,
}

/// A note's text with its last newline, and its signature lines.
fn split_note(note: &str) -> Option<(&str, &str)> {
    let blank_line = note.find("\n\n")?;
    Some((&note[..=blank_line], &note[blank_line + 2..]))
}

/// What a note's signatures cover.
pub(crate) fn note_body(note: &str) -> &str {
    split_note(note).map_or(note, |(body, _)| body)
}

pub(crate) fn note_signatures(note: &str) -> &str {
    split_note(note).map_or("", |(_, signatures)| signatures)
}

/// The private half of a [`LogKey`].
#[derive(Clone)]
pub(crate) struct LogSigner {
    pub(crate) secret: SigningKey,
    pub(crate) public: LogKey,
}

impl LogSigner {
    pub(crate) fn new(origin: &str, secret: SigningKey) -> Self {
        Self { public: LogKey::new(origin, secret.verifying_key()), secret }
    }

    pub(crate) fn sign(&self, head: TreeHead) -> Checkpoint {
        let LogKey { origin, id, .. } = &self.public;
        let body = format!("{origin}\n{}\n{}\n", head.size, BASE64_STANDARD.encode(head.root));
        let signature = self.secret.sign(body.as_bytes()).to_bytes();
        let signature = BASE64_STANDARD.encode([&id[..SHORT_ID_BYTES], &signature].concat());
        Checkpoint { head, note: format!("{body}\n{SIGNATURE_PREFIX}{origin} {signature}\n") }
    }
}

/// A log's name and its public Ed25519 key. As text, it is a signed note's verifier key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub(crate) struct LogKey {
    origin: String,
    pub(crate) key: VerifyingKey,
    id: Hash,
}

impl LogKey {
    fn new(origin: &str, key: VerifyingKey) -> Self {
        let id = sha256(&[origin.as_bytes(), &[b'\n', ED25519], key.as_bytes()]);
        Self { origin: origin.to_owned(), key, id }
    }

    pub(crate) fn parse(vkey: &str) -> Result<Self, String> {
        const SHAPE: &str = "expected an Ed25519 note key, <origin>+<id>+<base64>";
        let vkey = vkey.trim();
        let (origin, rest) = vkey.split_once('+').ok_or(SHAPE)?;
        let (_, encoded) = rest.split_once('+').ok_or(SHAPE)?;
        let bytes = BASE64_STANDARD.decode(encoded).map_err(|_| SHAPE)?;
        let point = bytes.strip_prefix(&[ED25519]).ok_or(SHAPE)?;
        let key = VerifyingKey::try_from(point).map_err(|_| SHAPE)?;
        if key.is_weak() {
            return Err("the log key has small order, so anyone could sign with it".into());
        }
        // cosign needs a bare host name. It also names a folder in an export.
        let is_label = |label: &str| !label.is_empty() && label.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
        if !origin.split('.').all(is_label) {
            return Err(format!("the origin {origin:?} is not a bare host name"));
        }
        let parsed = Self::new(origin, key);
        if parsed.to_string() != vkey {
            return Err("the note key's id does not match its origin and key".into());
        }
        Ok(parsed)
    }

    pub(crate) fn origin(&self) -> &str {
        &self.origin
    }

    pub(crate) fn id(&self) -> Hash {
        self.id
    }

    pub(crate) fn der(&self) -> Vec<u8> {
        self.key.to_public_key_der().expect("every Ed25519 key has an encoding").into_vec()
    }

    /// The tree head in a note that this key signed.
    pub(crate) fn open(&self, note: &str) -> Result<TreeHead, String> {
        let (body, signatures) = split_note(note).ok_or("it has no blank line before its signatures")?;
        let signature = self.find_signature(signatures)?;
        if self.key.verify_strict(body.as_bytes(), &signature).is_err() {
            return Err(format!("its signature by {} does not match its text", self.origin));
        }
        let [origin, size, root] = body.split_terminator('\n').collect::<Vec<_>>()[..] else {
            return Err("it does not have the three lines origin, size and root".into());
        };
        if origin != self.origin {
            return Err(format!("it is for the log {origin:?}, not {}", self.origin));
        }
        let root = BASE64_STANDARD.decode(root).ok().and_then(|root| root.try_into().ok());
        Ok(TreeHead {
            size: parse_decimal(size).ok_or("its size is not a plain decimal number")?,
            root: root.ok_or("its root is not a hash in base64")?,
        })
    }

    /// Well-formed lines from other keys are passed over, since witnesses may add their own.
    fn find_signature(&self, lines: &str) -> Result<Signature, String> {
        const MALFORMED: &str = "one of its signature lines is malformed";
        let mut own = Vec::new();
        for line in lines.strip_suffix('\n').ok_or(MALFORMED)?.split('\n') {
            let fields = line.strip_prefix(SIGNATURE_PREFIX).and_then(|rest| rest.split_once(' '));
            let (name, encoded) = fields.ok_or(MALFORMED)?;
            let bytes = BASE64_STANDARD.decode(encoded).map_err(|_| MALFORMED)?;
            let is_forbidden = |c: char| c == '+' || c.is_whitespace() || c.is_control();
            if name.is_empty() || name.contains(is_forbidden) || bytes.len() <= SHORT_ID_BYTES {
                return Err(MALFORMED.into());
            }
            let (short_id, signature) = bytes.split_at(SHORT_ID_BYTES);
            if name == self.origin && self.id.starts_with(short_id) {
                own.push(Signature::from_slice(signature).map_err(|_| MALFORMED)?);
            }
        }
        match own[..] {
            [signature] => Ok(signature),
            _ => Err(format!("it has {} signatures by {}, not one", own.len(), self.origin)),
        }
    }
}

impl fmt::Display for LogKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let short_id = hex::encode(&self.id[..SHORT_ID_BYTES]);
        let key = BASE64_STANDARD.encode([&[ED25519][..], self.key.as_bytes()].concat());
        write!(formatter, "{}+{short_id}+{key}", self.origin)
    }
}

impl From<LogKey> for String {
    fn from(key: LogKey) -> Self {
        key.to_string()
    }
}

impl TryFrom<String> for LogKey {
    type Error = String;

    fn try_from(vkey: String) -> Result<Self, String> {
        Self::parse(&vkey)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_key_of_gos_checksum_database_parses() {
        let vkey = "sum.golang.org+033de0ae+Ac4zctda0e5eza+HJyk9SxEdh+s3Ux18htTTAD8OuAn8";
        assert_eq!(LogKey::parse(vkey).unwrap().origin(), "sum.golang.org");
        assert!(LogKey::parse(&vkey.replace("033d", "033e")).unwrap_err().contains("id"));
    }

    #[test]
    fn a_weak_key_is_refused() {
        let mut identity = [0; 32];
        identity[0] = 1;
        let weak = LogKey::new("log.invalid", VerifyingKey::from_bytes(&identity).unwrap());
        assert!(LogKey::parse(&weak.to_string()).unwrap_err().contains("small order"));
    }

    #[test]
    fn an_origin_cannot_be_a_path() {
        for origin in ["", "..", "../up", "/root", "log.invalid/path", "two words"] {
            let key = LogSigner::new(origin, SigningKey::from_bytes(&[1; 32])).public;
            assert!(LogKey::parse(&key.to_string()).unwrap_err().contains("host name"), "{origin}");
        }
    }
}
