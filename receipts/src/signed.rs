//! What one node tells another about its log, under that log's signature.

use ed25519_dalek::{Signature, Signer};
use serde::{Deserialize, Serialize};

use crate::checkpoint::{LogKey, LogSigner};
use crate::json::{self, Base64};

#[derive(Serialize, Deserialize)]
pub(crate) struct SignedMessage<T> {
    contents: T,
    signature: Base64<Vec<u8>>,
}

/// No origin has a space, so this never passes for a checkpoint.
fn message(contents: &impl Serialize) -> Vec<u8> {
    format!("joulemux witness v1\n{}", json::compact(contents)).into()
}

impl<T: Serialize> SignedMessage<T> {
    pub(crate) fn new(contents: T, signer: &LogSigner) -> Self {
        Self { signature: Base64(signer.secret.sign(&message(&contents)).to_vec()), contents }
    }

    /// The contents, if this log signed them.
    pub(crate) fn verify(&self, log: &LogKey) -> Option<&T> {
        let signature = Signature::from_slice(&self.signature.0).ok()?;
        log.key.verify_strict(&message(&self.contents), &signature).ok()?;
        Some(&self.contents)
    }

    pub(crate) fn unverified(&self) -> &T {
        &self.contents
    }
}
