//! The receipt key, and the DSSE signature that it makes.
//!
//! `p256` reads and writes the keys. `aws-lc-rs` signs and verifies, because it is several times quicker.

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_ASN1, ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair, UnparsedPublicKey};
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use p256::ecdsa::{SigningKey, VerifyingKey};
use p256::pkcs8::{DecodePublicKey, EncodePublicKey, LineEnding};

use crate::leaf::Leaf;
use crate::merkle::{Hash, sha256};

pub(crate) const PAYLOAD_TYPE: &str = "application/vnd.in-toto+json";

/// DSSE's pre-authentication encoding, which is what a signature covers.
pub(crate) fn pae(payload: &[u8]) -> Vec<u8> {
    let header = format!("DSSEv1 {} {PAYLOAD_TYPE} {} ", PAYLOAD_TYPE.len(), payload.len());
    [header.as_bytes(), payload].concat()
}

/// A signed payload and its log leaf.
pub(crate) struct Envelope {
    pub(crate) payload: Vec<u8>,
    pub(crate) signature: Vec<u8>,
    pub(crate) key_id: String,
    pub(crate) leaf: Vec<u8>,
}

impl Envelope {
    /// Whether the leaf records this payload and this signature.
    pub(crate) fn matches_leaf(&self) -> bool {
        let digest = sha256(&[&pae(&self.payload)]);
        Leaf::parse(&self.leaf).is_some_and(|leaf| leaf.digest == digest && leaf.signature_der == self.signature)
    }
}

/// The private half of a [`ReceiptKey`].
pub(crate) struct ReceiptSigner {
    secret: EcdsaKeyPair,
    pub(crate) public: ReceiptKey,
}

impl ReceiptSigner {
    pub(crate) fn new(key: &SigningKey) -> Self {
        let public = ReceiptKey::new(*key.verifying_key());
        let algorithm = &ECDSA_P256_SHA256_ASN1_SIGNING;
        let secret = EcdsaKeyPair::from_private_key_and_public_key(algorithm, &key.to_bytes(), &public.point);
        Self { secret: secret.expect("both halves are of one key"), public }
    }

    pub(crate) fn sign(&self, payload: Vec<u8>) -> Envelope {
        let pae = pae(&payload);
        let signature = self.secret.sign(&SystemRandom::new(), &pae).expect("the system has random numbers");
        let signature = signature.as_ref().to_vec();
        let leaf = self.public.leaf(&sha256(&[&pae]), &signature);
        Envelope { payload, signature, key_id: self.public.id.clone(), leaf }
    }
}

/// A public ECDSA P-256 key that checks envelopes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ReceiptKey {
    key: VerifyingKey,
    point: Vec<u8>,
    fingerprint: Hash,
    id: String,
    der: Vec<u8>,
}

impl ReceiptKey {
    fn new(key: VerifyingKey) -> Self {
        let point = key.to_sec1_point(false).as_bytes().to_vec();
        let fingerprint = openssh_fingerprint(&point);
        let id = format!("SHA256:{}", BASE64_STANDARD_NO_PAD.encode(fingerprint));
        let der = key.to_public_key_der().expect("every P-256 key has an encoding").into_vec();
        Self { key, point, fingerprint, id, der }
    }

    pub(crate) fn from_pem(pem: &str) -> Result<Self, String> {
        let key = VerifyingKey::from_public_key_pem(pem.trim());
        key.map(Self::new).map_err(|error| format!("expected a P-256 public key in PEM ({error})"))
    }

    pub(crate) fn pem(&self) -> String {
        self.key.to_public_key_pem(LineEnding::LF).expect("every P-256 key has an encoding")
    }

    pub(crate) fn id(&self) -> &str {
        &self.id
    }

    /// The id is base64, which may hold a slash, so file names use hex.
    pub(crate) fn file_name(&self) -> String {
        format!("{}.pem", hex::encode(self.fingerprint))
    }

    pub(crate) fn has_signed(&self, pae: &[u8], signature_der: &[u8]) -> bool {
        UnparsedPublicKey::new(&ECDSA_P256_SHA256_ASN1, &self.point).verify(pae, signature_der).is_ok()
    }

    /// The log's leaf for a signature by this key.
    pub(crate) fn leaf(&self, digest: &Hash, signature_der: &[u8]) -> Vec<u8> {
        Leaf { digest: *digest, signature_der: signature_der.into(), public_key_der: self.der.clone() }.into_bytes()
    }

    /// Whether `leaf` records a signature by this key.
    pub(crate) fn is_named_in(&self, leaf: &[u8]) -> bool {
        Leaf::parse(leaf).is_some_and(|leaf| leaf.public_key_der == self.der)
    }
}

/// cosign insists that a key's id is this: the hash of three fields, each after its length.
fn openssh_fingerprint(point: &[u8]) -> Hash {
    let mut encoded = Vec::new();
    for field in [b"ecdsa-sha2-nistp256".as_slice(), b"nistp256", point] {
        encoded.extend((field.len() as u32).to_be_bytes());
        encoded.extend(field);
    }
    sha256(&[&encoded])
}

#[cfg(test)]
mod tests {
    /// `.cargo/config.toml` turns it off.
    #[test]
    fn the_first_signature_does_not_wait_for_jitter_entropy() {
        assert!(aws_lc_rs::try_fips_cpu_jitter_entropy().is_err());
    }
}
