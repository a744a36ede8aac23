//! C2SP `cosignature/v1`: a witness's dated line under a checkpoint that it has seen to extend the last.
//!
//! A node cosigns with its log key. The signed text begins with a line that no origin can be, so a
//! cosignature never passes for a checkpoint.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ed25519_dalek::{Signature, Signer};

use crate::checkpoint::{LogKey, LogSigner, SHORT_ID_BYTES, SIGNATURE_PREFIX, note_body, note_signatures};
use crate::merkle::sha256;

/// The algorithm byte of a timestamped Ed25519 cosignature.
const COSIGNATURE_V1: u8 = 4;

/// The line to put under `note`.
pub(crate) fn sign(signer: &LogSigner, note: &str, at_s: u64) -> String {
    let signature = signer.secret.sign(message(note, at_s).as_bytes()).to_bytes();
    let bytes = [&witness_id(&signer.public)[..], &at_s.to_be_bytes(), &signature].concat();
    format!("{SIGNATURE_PREFIX}{} {}\n", signer.public.origin(), BASE64_STANDARD.encode(bytes))
}

/// The witness's line under `note`, if there is a valid one.
pub(crate) fn find<'a>(witness: &LogKey, note: &'a str) -> Option<&'a str> {
    note_signatures(note).split_inclusive('\n').find(|line| {
        parse(witness, line).is_some_and(|(at_s, signature)| {
            witness.key.verify_strict(message(note, at_s).as_bytes(), &signature).is_ok()
        })
    })
}

/// The time and the signature in a line that names this witness.
fn parse(witness: &LogKey, line: &str) -> Option<(u64, Signature)> {
    let encoded = line.strip_prefix(SIGNATURE_PREFIX)?.strip_prefix(witness.origin())?.strip_prefix(' ')?;
    let bytes = BASE64_STANDARD.decode(encoded.strip_suffix('\n')?).ok()?;
    let (time, signature) = bytes.strip_prefix(&witness_id(witness))?.split_first_chunk()?;
    Some((u64::from_be_bytes(*time), Signature::from_slice(signature).ok()?))
}

fn message(note: &str, at_s: u64) -> String {
    format!("cosignature/v1\ntime {at_s}\n{}", note_body(note))
}

fn witness_id(witness: &LogKey) -> [u8; SHORT_ID_BYTES] {
    let id = sha256(&[witness.origin().as_bytes(), &[b'\n', COSIGNATURE_V1], witness.key.as_bytes()]);
    *id.first_chunk().expect("a hash is longer than an id")
}
