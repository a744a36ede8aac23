//! The Sigstore bundle, version 0.3, narrowed to the one shape that we write.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;
use utoipa::openapi::schema::{Object, Type};

use crate::checkpoint::{Checkpoint, TreeHead};
use crate::envelope::{Envelope, PAYLOAD_TYPE};
use crate::json::{self, Base64, Decimal};
use crate::leaf::{LEAF_KIND, LEAF_VERSION};
use crate::merkle::Hash;
use crate::statement::ParsedStatement;

const MEDIA_TYPE: &str = "application/vnd.dev.sigstore.bundle.v0.3+json";

/// Where an entry is in the log, with the evidence.
pub(crate) struct Inclusion {
    pub(crate) index: u64,
    pub(crate) proof: Vec<Hash>,
    pub(crate) checkpoint: Checkpoint,
}

/// What a bundle says, with each repeated field given once.
pub(crate) struct LoggedEnvelope {
    pub(crate) log_id: Hash,
    pub(crate) envelope: Envelope,
    pub(crate) inclusion: Inclusion,
}

impl LoggedEnvelope {
    pub(crate) fn into_bundle(self) -> Bundle {
        let Envelope { payload, signature, key_id, leaf } = self.envelope;
        let Inclusion { index, proof, checkpoint } = self.inclusion;
        let entry = TlogEntry {
            log_index: Decimal(index),
            log_id: LogId { key_id: Base64(self.log_id) },
            kind_version: KindVersion { kind: LEAF_KIND.into(), version: LEAF_VERSION.into() },
            inclusion_proof: InclusionProof {
                log_index: Decimal(index),
                root_hash: Base64(checkpoint.head.root),
                tree_size: Decimal(checkpoint.head.size),
                hashes: proof.into_iter().map(Base64).collect(),
                checkpoint: Note { envelope: checkpoint.note },
            },
            canonicalized_body: Base64(leaf),
        };
        Bundle {
            media_type: MEDIA_TYPE.into(),
            verification_material: VerificationMaterial {
                public_key: PublicKey { hint: key_id.clone() },
                tlog_entries: [entry],
            },
            dsse_envelope: DsseEnvelope::new(payload, signature, key_id),
        }
    }

    /// Checks the constants, and that repeated fields agree. Checks no signature.
    pub(crate) fn from_bundle(bundle: Bundle) -> Result<Self, String> {
        let Bundle { media_type, verification_material, dsse_envelope } = bundle;
        let VerificationMaterial { public_key, tlog_entries: [entry] } = verification_material;
        let envelope = dsse_envelope.with_leaf(entry.canonicalized_body.0)?;
        let proof = entry.inclusion_proof;
        for (field, found, expected) in [
            ("mediaType", &media_type, MEDIA_TYPE),
            ("kindVersion.kind", &entry.kind_version.kind, LEAF_KIND),
            ("kindVersion.version", &entry.kind_version.version, LEAF_VERSION),
            ("publicKey.hint", &public_key.hint, &envelope.key_id),
        ] {
            if found != expected {
                return Err(format!("{field} is {found:?}, not {expected:?}"));
            }
        }
        let Decimal(index) = entry.log_index;
        let Decimal(proven_index) = proof.log_index;
        if index != proven_index {
            return Err(format!("logIndex is {index} in the entry and {proven_index} in its proof"));
        }
        let head = TreeHead { size: proof.tree_size.0, root: proof.root_hash.0 };
        Ok(Self {
            log_id: entry.log_id.key_id.0,
            envelope,
            inclusion: Inclusion {
                index,
                proof: proof.hashes.into_iter().map(|hash| hash.0).collect(),
                checkpoint: Checkpoint { head, note: proof.checkpoint.envelope },
            },
        })
    }
}

/// A signed statement with the proof that it is in the log. Check it with `joulemux verify` or cosign.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase", expecting = "a Sigstore bundle")]
pub struct Bundle {
    #[schema(schema_with = media_type_schema, required)]
    media_type: String,
    /// The key's id, the log entry and its inclusion proof
    #[schema(value_type = Object)]
    verification_material: VerificationMaterial,
    /// The statement and its signature
    #[schema(value_type = Object)]
    dsse_envelope: DsseEnvelope,
}

impl Bundle {
    /// The signed checkpoint that its proof leads to. Nothing about it has been checked.
    pub fn checkpoint(&self) -> &str {
        &self.verification_material.tlog_entries[0].inclusion_proof.checkpoint.envelope
    }

    /// Its predicate, for a bundle that comes from a trusted log. No signature is checked.
    pub fn unverified_predicate(&self) -> Option<Value> {
        Some(ParsedStatement::parse(&self.dsse_envelope.payload.0).ok()?.predicate)
    }
}

/// Its JSON, as it is served.
impl fmt::Display for Bundle {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&json::compact(self))
    }
}

fn media_type_schema() -> Object {
    Object::builder().schema_type(Type::String).enum_values(Some([MEDIA_TYPE])).build()
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct VerificationMaterial {
    public_key: PublicKey,
    tlog_entries: [TlogEntry; 1],
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct PublicKey {
    hint: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct TlogEntry {
    log_index: Decimal,
    log_id: LogId,
    kind_version: KindVersion,
    inclusion_proof: InclusionProof,
    canonicalized_body: Base64<Vec<u8>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct LogId {
    pub(crate) key_id: Base64<Hash>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct KindVersion {
    kind: String,
    version: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct InclusionProof {
    log_index: Decimal,
    root_hash: Base64<Hash>,
    tree_size: Decimal,
    hashes: Vec<Base64<Hash>>,
    checkpoint: Note,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Note {
    envelope: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct DsseEnvelope {
    payload: Base64<Vec<u8>>,
    payload_type: String,
    signatures: [DsseSignature; 1],
}

impl DsseEnvelope {
    pub(crate) fn new(payload: Vec<u8>, signature: Vec<u8>, keyid: String) -> Self {
        let signatures = [DsseSignature { sig: Base64(signature), keyid }];
        Self { payload: Base64(payload), payload_type: PAYLOAD_TYPE.into(), signatures }
    }

    /// Joins the envelope to the leaf that is said to record it. Checks no signature.
    pub(crate) fn with_leaf(self, leaf: Vec<u8>) -> Result<Envelope, String> {
        let Self { payload, payload_type, signatures: [DsseSignature { sig, keyid }] } = self;
        if payload_type != PAYLOAD_TYPE {
            return Err(format!("payloadType is {payload_type:?}, not {PAYLOAD_TYPE:?}"));
        }
        Ok(Envelope { payload: payload.0, signature: sig.0, key_id: keyid, leaf })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct DsseSignature {
    sig: Base64<Vec<u8>>,
    keyid: String,
}
