//! What identifies a model in a receipt.

use std::collections::BTreeMap;

use serde::Serialize;
use sha2::{Digest, Sha256};

/// [`Digests`] as a receipt holds them. Which parts are named depends on the release that signed it.
pub type SignedDigests = BTreeMap<String, Option<String>>;

/// The SHA-256, in hex, of everything that decides a model's answers. A file that is absent has none.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Digests {
    /// Of `model.safetensors` or the GGUF file, or of what `sha256sum` prints for the shards or parts in the order of
    /// their names. For a synthetic model, of its seed.
    pub weights: String,
    /// Of `config.json`, or of a GGUF file's header; for a synthetic model, of its shape.
    pub config: String,
    /// Of `generation_config.json`.
    pub generation_config: Option<String>,
    /// Of `tokenizer.json`.
    pub tokenizer: Option<String>,
    /// Of the chat template's text.
    pub chat_template: Option<String>,
    /// Of `tokenizer_config.json`.
    pub tokenizer_config: Option<String>,
    /// Of `special_tokens_map.json`.
    pub special_tokens_map: Option<String>,
    /// Of `added_tokens.json`.
    pub added_tokens: Option<String>,
    /// The id of the hub's commit that the files came from. It says where to find them, and decides nothing.
    pub commit: Option<String>,
}

/// How a model's files are understood.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LoaderVersion {
    /// As transformers 5 does.
    Current,
    /// As the first release did, which only the replay of its responses needs.
    FirstRelease,
}

const FIRST_RELEASE_PARTS: [&str; 5] = ["weights", "config", "generation_config", "tokenizer", "chat_template"];
const LATER_PARTS: [&str; 3] = ["tokenizer_config", "special_tokens_map", "added_tokens"];

impl Digests {
    /// Every part by its name.
    pub fn to_signed(&self) -> SignedDigests {
        let parts = [
            ("weights", Some(self.weights.clone())),
            ("config", Some(self.config.clone())),
            ("generation_config", self.generation_config.clone()),
            ("tokenizer", self.tokenizer.clone()),
            ("chat_template", self.chat_template.clone()),
            ("tokenizer_config", self.tokenizer_config.clone()),
            ("special_tokens_map", self.special_tokens_map.clone()),
            ("added_tokens", self.added_tokens.clone()),
            ("commit", self.commit.clone()),
        ];
        parts.into_iter().map(|(part, digest)| (part.into(), digest)).collect()
    }

    /// Whether a receipt's digests are those of the first release, which read fewer files.
    pub fn is_first_release(signed: &SignedDigests) -> bool {
        LATER_PARTS.iter().all(|&part| !signed.contains_key(part))
    }

    /// The first part in which this model is not the one that a receipt signed.
    pub fn difference(&self, signed: &SignedDigests) -> Option<&'static str> {
        let own = self.to_signed();
        let later_parts: &[&str] = if Self::is_first_release(signed) { &[] } else { &LATER_PARTS };
        let mut parts = FIRST_RELEASE_PARTS.iter().chain(later_parts).copied();
        parts.find(|&part| own[part].as_ref() != signed.get(part).and_then(Option::as_ref))
    }
}

pub(crate) fn sha256_hex(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}
