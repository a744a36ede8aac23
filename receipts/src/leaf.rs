//! The log's leaf: a Rekor entry that records a payload's digest, its signature and the key.
//!
//! Verifiers rebuild a leaf and compare bytes, so its fields are declared in sorted order, and written without spaces.

use serde::{Deserialize, Serialize};

use crate::json::{self, Base64};
use crate::merkle::Hash;

pub(crate) const LEAF_KIND: &str = "hashedrekord";
pub(crate) const LEAF_VERSION: &str = "0.0.2";

/// All that differs between two leaves.
pub(crate) struct Leaf {
    /// Of the bytes that were signed.
    pub(crate) digest: Hash,
    pub(crate) signature_der: Vec<u8>,
    pub(crate) public_key_der: Vec<u8>,
}

impl Leaf {
    /// It does not check the constant fields, so compare bytes before trusting a leaf.
    pub(crate) fn parse(bytes: &[u8]) -> Option<Self> {
        let HashedRekord { data, signature } = serde_json::from_slice::<RekorEntry<'_>>(bytes).ok()?.spec.hashed_rekord;
        Some(Self {
            digest: data.digest.0,
            signature_der: signature.content.0,
            public_key_der: signature.verifier.public_key.raw_bytes.0,
        })
    }

    pub(crate) fn into_bytes(self) -> Vec<u8> {
        let public_key = RekorKey { raw_bytes: Base64(self.public_key_der) };
        let verifier = RekorVerifier { key_details: "PKIX_ECDSA_P256_SHA_256", public_key };
        let hashed_rekord = HashedRekord {
            data: RekorData { algorithm: "SHA2_256", digest: Base64(self.digest) },
            signature: RekorSignature { content: Base64(self.signature_der), verifier },
        };
        let entry = RekorEntry { api_version: LEAF_VERSION, kind: LEAF_KIND, spec: RekorSpec { hashed_rekord } };
        json::compact(&entry).into_bytes()
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct RekorEntry<'a> {
    api_version: &'a str,
    kind: &'a str,
    spec: RekorSpec<'a>,
}

#[derive(Serialize, Deserialize)]
struct RekorSpec<'a> {
    #[serde(borrow, rename = "hashedRekordV002")]
    hashed_rekord: HashedRekord<'a>,
}

#[derive(Serialize, Deserialize)]
struct HashedRekord<'a> {
    #[serde(borrow)]
    data: RekorData<'a>,
    signature: RekorSignature<'a>,
}

#[derive(Serialize, Deserialize)]
struct RekorData<'a> {
    algorithm: &'a str,
    digest: Base64<Hash>,
}

#[derive(Serialize, Deserialize)]
struct RekorSignature<'a> {
    content: Base64<Vec<u8>>,
    #[serde(borrow)]
    verifier: RekorVerifier<'a>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct RekorVerifier<'a> {
    key_details: &'a str,
    public_key: RekorKey,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct RekorKey {
    raw_bytes: Base64<Vec<u8>>,
}
