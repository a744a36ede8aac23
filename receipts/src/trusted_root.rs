//! Sigstore's trusted root, from which cosign takes the log keys.

use serde::Serialize;

use crate::bundle::LogId;
use crate::checkpoint::LogKey;
use crate::json::Base64;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct TrustedRoot {
    media_type: &'static str,
    tlogs: Vec<TransparencyLog>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct TransparencyLog {
    base_url: String,
    hash_algorithm: &'static str,
    log_id: LogId,
    public_key: LogPublicKey,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct LogPublicKey {
    key_details: &'static str,
    raw_bytes: Base64<Vec<u8>>,
    valid_for: TimeRange,
}

#[derive(Serialize)]
struct TimeRange {
    start: &'static str,
}

impl TrustedRoot {
    pub(crate) fn new<'a>(log_keys: impl Iterator<Item = &'a LogKey>) -> Self {
        Self {
            media_type: "application/vnd.dev.sigstore.trustedroot+json;version=0.1",
            tlogs: log_keys.map(TransparencyLog::new).collect(),
        }
    }
}

impl TransparencyLog {
    fn new(key: &LogKey) -> Self {
        Self {
            base_url: format!("https://{}", key.origin()),
            hash_algorithm: "SHA2_256",
            log_id: LogId { key_id: Base64(key.id()) },
            public_key: LogPublicKey {
                key_details: "PKIX_ED25519",
                raw_bytes: Base64(key.der()),
                // The format requires a start, but entries carry no log time to compare it with.
                valid_for: TimeRange { start: "1970-01-01T00:00:00Z" },
            },
        }
    }
}
