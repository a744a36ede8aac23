//! A dishonest operator, who has the log key and so can publish any list of entries.
//!
//! It writes tiles and checkpoints from their specifications, sharing no code with the crate.

use std::fs;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ed25519_dalek::pkcs8::DecodePrivateKey;
use ed25519_dalek::{Signer, SigningKey};
use joulemux_receipts::ExportFolder;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::edits::{ENTRY, decode};
use crate::{TestLog, naive_root};

/// An envelope and its leaf.
#[derive(Clone)]
pub(crate) struct RawEntry {
    pub(crate) envelope: Value,
    pub(crate) leaf: Vec<u8>,
}

impl RawEntry {
    pub(crate) fn find(node: &TestLog, id: &str) -> Self {
        let bundle = json!(node.log.bundle(id).unwrap().unwrap());
        Self {
            envelope: bundle["dsseEnvelope"].clone(),
            leaf: decode(&bundle.pointer(ENTRY).unwrap()["canonicalizedBody"]),
        }
    }

    /// Changes the signature in both places.
    pub(crate) fn with_signature(mut self, der: &[u8]) -> Self {
        let old = self.envelope["signatures"][0]["sig"].take();
        let new = BASE64_STANDARD.encode(der);
        self.leaf = String::from_utf8(self.leaf).unwrap().replace(old.as_str().unwrap(), &new).into_bytes();
        self.envelope["signatures"][0]["sig"] = new.into();
        self
    }
}

/// Publishes fewer than 256 entries under `node`'s log key.
pub(crate) fn publish(node: &TestLog, entries: &[RawEntry]) -> ExportFolder {
    let dir = node.path("forged");
    let size = entries.len();
    let write = |path: String, bytes: Vec<u8>| {
        fs::create_dir_all(dir.join(&path).parent().unwrap()).unwrap();
        fs::write(dir.join(path), bytes).unwrap();
    };
    let leaves: Vec<_> = entries.iter().map(|entry| entry.leaf.clone()).collect();
    let framed = |leaf: &Vec<u8>| [&(leaf.len() as u16).to_be_bytes(), &leaf[..]].concat();
    write(format!("tile/0/000.p/{size}"), leaves.chunks(1).flat_map(naive_root).collect());
    write(format!("tile/entries/000.p/{size}"), leaves.iter().flat_map(framed).collect());
    write(
        format!("envelopes/000.p/{size}"),
        entries.iter().flat_map(|entry| format!("{}\n", entry.envelope).into_bytes()).collect(),
    );

    let key = SigningKey::from_pkcs8_pem(&fs::read_to_string(node.path("data/keys/log.key")).unwrap()).unwrap();
    let origin = node.log.public_keys().origin();
    let id = Sha256::digest([origin.as_bytes(), b"\n\x01", key.verifying_key().as_bytes()].concat());
    let body = format!("{origin}\n{size}\n{}\n", BASE64_STANDARD.encode(naive_root(&leaves)));
    let signature = BASE64_STANDARD.encode([&id[..4], &key.sign(body.as_bytes()).to_bytes()].concat());
    write("checkpoint".into(), format!("{body}\n\u{2014} {origin} {signature}\n").into_bytes());
    ExportFolder(dir)
}
