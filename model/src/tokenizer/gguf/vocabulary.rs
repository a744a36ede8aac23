//! A GGUF file's tokens, and which of them are special or end an answer.

use std::collections::{BTreeMap, BTreeSet};

use tokenizers::AddedToken;
use tokenizers::models::bpe::Vocab;

use crate::Error;
use crate::gguf::Metadata;

/// The values of `tokenizer.ggml.token_type`. The others are ordinary text.
const UNKNOWN: usize = 2;
const CONTROL: usize = 3;
const USER_DEFINED: usize = 4;
const UNUSED: usize = 5;

/// The key `tokenizer.ggml.{role}_token_id` names the token that has a role.
const OTHER_ROLES: [&str; 3] = ["bos", "unknown", "padding"];
const ENDING_ROLES: [&str; 6] = ["eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"];
/// Many files name only one of their end tokens, so llama.cpp knows the others by sight.
const ENDING_NAMES: [&str; 25] = [
    "</s>",
    "<eos>",
    "<EOT>",
    "_<EOT>",
    "[EOS]",
    "[EOT]",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<|end|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|im_end|>",
    "<｜end▁of▁sentence｜>",
    "<PAD>",
    "[PAD]",
    "<fim-pad>",
    "<fim_pad>",
    "<|fim_pad|>",
    "<fim-repo>",
    "<|fim_repo|>",
    "<reponame>",
    "<|repo_name|>",
    "<|file_sep|>",
];

pub(super) struct GgufVocabulary<'a> {
    names: Vec<&'a str>,
    types: Vec<usize>,
    /// Without the ids that only pad the vocabulary.
    pub(super) ids: Vocab,
    roles: BTreeMap<&'static str, u32>,
    /// Phi-3's special tokens take the white space after them, which its files show only by the model's name.
    strips_after_special: bool,
}

impl<'a> GgufVocabulary<'a> {
    /// `usual_ids` have their roles unless the file says otherwise.
    pub(super) fn read(metadata: &'a Metadata, usual_ids: &[(&'static str, u32)]) -> Result<Self, Error> {
        let names = metadata.require("tokenizer.ggml.tokens", Metadata::texts)?;
        let types = metadata.counts("tokenizer.ggml.token_type")?.unwrap_or_else(|| vec![1; names.len()]);
        if types.len() != names.len() {
            return Err(metadata.malformed(format!("it has {} tokens, but {} token types", names.len(), types.len())));
        }
        let mut ids = Vocab::default();
        for (id, (&name, &token_type)) in (0..).zip(names.iter().zip(&types)) {
            if token_type == UNUSED || name.is_empty() {
                continue;
            }
            if let Some(other_id) = ids.insert(name.into(), id) {
                return Err(metadata.malformed(format!("its tokens {other_id} and {id} are both {name:?}")));
            }
        }
        let mut roles: BTreeMap<_, _> =
            usual_ids.iter().copied().filter(|&(_, id)| (id as usize) < names.len()).collect();
        for role in OTHER_ROLES.into_iter().chain(ENDING_ROLES) {
            // Older converters wrote "none" as an id beyond the vocabulary.
            if let Some(id) = metadata.count(&format!("tokenizer.ggml.{role}_token_id"))?.filter(|&id| id < names.len())
            {
                roles.insert(role, id as u32);
            }
        }
        let model_name = metadata.text("general.name")?.unwrap_or_default().to_lowercase();
        let strips_after_special = model_name.contains("phi-3") || model_name.contains("phi3");
        Ok(Self { names, types, ids, roles, strips_after_special })
    }

    pub(super) fn len(&self) -> usize {
        self.names.len()
    }

    pub(super) fn name(&self, id: u32) -> &'a str {
        self.names[id as usize]
    }

    pub(super) fn id_of_role(&self, role: &str) -> Option<u32> {
        self.roles.get(role).copied()
    }

    pub(super) fn end_tokens(&self) -> Vec<u32> {
        let by_role = ENDING_ROLES.into_iter().filter_map(|role| self.id_of_role(role));
        let by_name = ENDING_NAMES.into_iter().filter_map(|name| self.ids.get(name).copied());
        Vec::from_iter(by_role.chain(by_name).collect::<BTreeSet<_>>())
    }

    /// The tokens that are picked out of a text before the rest is cut up.
    pub(super) fn added_tokens(&self) -> impl Iterator<Item = AddedToken> {
        let listed =
            self.names.iter().zip(&self.types).filter(|&(name, &token_type)| token_type != UNUSED && !name.is_empty());
        listed.filter_map(|(&name, &token_type)| {
            let is_special = matches!(token_type, UNKNOWN | CONTROL) || ENDING_NAMES.contains(&name);
            let strips = self.strips_after_special && !["<unk>", "<s>", "<|endoftext|>"].contains(&name);
            let token = || AddedToken::from(name, is_special).normalized(false).rstrip(strips);
            (is_special || token_type == USER_DEFINED).then(token)
        })
    }
}
