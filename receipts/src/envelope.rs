//! The receipt key, the DSSE signature that it makes, and the log leaf that records both.

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};
use p256::ecdsa::signature::hazmat::{PrehashSigner, PrehashVerifier};
use p256::ecdsa::{Signature, SigningKey, VerifyingKey};
use p256::pkcs8::{DecodePublicKey, EncodePublicKey, LineEnding};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::merkle::Hash;

pub(crate) const PAYLOAD_TYPE: &str = "application/vnd.in-toto+json";
pub(crate) const LEAF_KIND: &str = "hashedrekord";
pub(crate) const LEAF_VERSION: &str = "0.0.2";

/// The SHA-256 of DSSE's pre-authentication encoding, which is what a signature covers.
pub(crate) fn signed_digest(payload: &[u8]) -> Hash {
    let header = format!("DSSEv1 {} {PAYLOAD_TYPE} {} ", PAYLOAD_TYPE.len(), payload.len());
    Sha256::new().chain_update(header).chain_update(payload).finalize().into()
}

/// A signed payload and its log leaf.
pub(crate) struct Envelope {
    pub(crate) payload: Vec<u8>,
    pub(crate) signature: Vec<u8>,
    pub(crate) key_id: String,
    pub(crate) leaf: Vec<u8>,
}

/// The private half of a [`ReceiptKey`].
pub(crate) struct ReceiptSigner {
    secret: SigningKey,
    pub(crate) public: ReceiptKey,
}

impl ReceiptSigner {
    pub(crate) fn new(secret: SigningKey) -> Self {
        Self { public: ReceiptKey::new(*secret.verifying_key()), secret }
    }

    pub(crate) fn sign(&self, payload: Vec<u8>) -> Envelope {
        let digest = signed_digest(&payload);
        let signature: Signature = self.secret.sign_prehash(&digest).expect("P-256 can sign any SHA-256 digest");
        let signature = signature.to_der().as_bytes().to_vec();
        let leaf = self.public.leaf(&digest, &signature);
        Envelope { payload, signature, key_id: self.public.id.clone(), leaf }
    }
}

/// A public ECDSA P-256 key that checks envelopes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "ReceiptKeyJson", try_from = "ReceiptKeyJson")]
pub(crate) struct ReceiptKey {
    key: VerifyingKey,
    fingerprint: Hash,
    id: String,
}

impl ReceiptKey {
    fn new(key: VerifyingKey) -> Self {
        // cosign insists that a key's id is its OpenSSH fingerprint: the hash of these three
        // fields, each after its length.
        let point = key.to_sec1_point(false);
        let mut hasher = Sha256::new();
        for field in [b"ecdsa-sha2-nistp256".as_slice(), b"nistp256", point.as_bytes()] {
            hasher.update((field.len() as u32).to_be_bytes());
            hasher.update(field);
        }
        let fingerprint = hasher.finalize().into();
        let id = format!("SHA256:{}", BASE64_STANDARD_NO_PAD.encode(fingerprint));
        Self { key, fingerprint, id }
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

    pub(crate) fn has_signed(&self, digest: &Hash, signature_der: &[u8]) -> bool {
        Signature::from_der(signature_der).is_ok_and(|signature| self.key.verify_prehash(digest, &signature).is_ok())
    }

    /// The Rekor entry for a signature. Verifiers rebuild it and compare bytes, so its keys are
    /// sorted and it has no spaces.
    pub(crate) fn leaf(&self, digest: &Hash, signature_der: &[u8]) -> Vec<u8> {
        let key = self.key.to_public_key_der().expect("every P-256 key has an encoding");
        format!(
            concat!(
                r#"{{"apiVersion":"{version}","kind":"{kind}","spec":{{"hashedRekordV002":{{"#,
                r#""data":{{"algorithm":"SHA2_256","digest":"{digest}"}},"#,
                r#""signature":{{"content":"{signature}","verifier":{{"#,
                r#""keyDetails":"PKIX_ECDSA_P256_SHA_256","publicKey":{{"rawBytes":"{key}"}}"#,
                "}}}}}}}}}}",
            ),
            version = LEAF_VERSION,
            kind = LEAF_KIND,
            digest = BASE64_STANDARD.encode(digest),
            signature = BASE64_STANDARD.encode(signature_der),
            key = BASE64_STANDARD.encode(key.as_bytes()),
        )
        .into_bytes()
    }
}

#[derive(Serialize, Deserialize)]
struct ReceiptKeyJson {
    id: String,
    pem: String,
}

impl From<ReceiptKey> for ReceiptKeyJson {
    fn from(key: ReceiptKey) -> Self {
        Self { pem: key.pem(), id: key.id }
    }
}

impl TryFrom<ReceiptKeyJson> for ReceiptKey {
    type Error = String;

    fn try_from(json: ReceiptKeyJson) -> Result<Self, String> {
        let key = Self::from_pem(&json.pem)?;
        if key.id != json.id {
            return Err(format!("the key with id {} is labelled {:?}", key.id, json.id));
        }
        Ok(key)
    }
}
