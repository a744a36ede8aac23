//! Byte-for-byte comparison. There is no tolerance anywhere.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// Longer outputs are committed as a digest, to keep the corpus small.
const MAX_INLINE_BYTES: usize = 4096;

/// The bytes that a case must give.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Expected {
    /// The bytes themselves.
    Base64(String),
    /// Their SHA-256, in hex.
    Sha256(String),
}

impl Expected {
    /// What to commit for this output.
    pub fn of(output: &[u8]) -> Self {
        if output.len() <= MAX_INLINE_BYTES {
            Self::Base64(BASE64_STANDARD.encode(output))
        } else {
            Self::Sha256(hex::encode(Sha256::digest(output)))
        }
    }

    /// Describes how `output` differs, if it does.
    pub fn difference(&self, output: &[u8]) -> Option<String> {
        match self {
            Self::Base64(text) => {
                first_difference(&BASE64_STANDARD.decode(text).expect("committed base64 decodes"), output)
            }
            Self::Sha256(expected) => {
                let actual = hex::encode(Sha256::digest(output));
                if actual == *expected {
                    return None;
                }
                Some(format!("the output's SHA-256 is {actual}, expected {expected}"))
            }
        }
    }
}

/// Describes the first 32-bit word in which two outputs differ. Empty outputs never agree, because
/// a fabric that computed nothing has shown nothing.
pub fn first_difference(expected: &[u8], actual: &[u8]) -> Option<String> {
    if expected.is_empty() || expected.len() != actual.len() {
        return Some(format!("the output has {} bytes, expected {} and at least one", actual.len(), expected.len()));
    }
    let (index, (expected, actual)) =
        expected.chunks(4).zip(actual.chunks(4)).enumerate().find(|(_, (e, a))| e != a)?;
    let word = |bytes: &[u8]| bytes.iter().rfold(0u32, |word, &byte| (word << 8) | u32::from(byte));
    Some(format!("word {index} is {:#010x}, expected {:#010x}", word(actual), word(expected)))
}
