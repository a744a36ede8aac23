//! SentencePiece's BPE, which always joins the two neighbours that make the token with the highest score.

use std::cmp::Reverse;

use tokenizers::decoders::byte_fallback::ByteFallback;
use tokenizers::decoders::fuse::Fuse;
use tokenizers::decoders::strip::Strip;
use tokenizers::decoders::{self, DecoderWrapper};
use tokenizers::models::bpe::{BPE, Merges};
use tokenizers::normalizers::{self, NormalizerWrapper, Prepend, Replace};

use super::TextTokenizer;
use super::vocabulary::GgufVocabulary;
use crate::Error;
use crate::gguf::Metadata;

pub(super) const USUAL_IDS: [(&str, u32); 3] = [("unknown", 0), ("bos", 1), ("eos", 2)];
const SPACE: &str = "▁";
/// Finding a token's merges takes the square of its length.
const MAX_TOKEN_BYTES: usize = 256;

pub(super) fn build(metadata: &Metadata, vocabulary: &GgufVocabulary<'_>) -> Result<TextTokenizer, Error> {
    let scores = metadata.require("tokenizer.ggml.scores", Metadata::numbers)?;
    if scores.len() != vocabulary.len() {
        return Err(metadata.malformed(format!("it has {} tokens, but {} scores", vocabulary.len(), scores.len())));
    }
    if vocabulary.ids.keys().any(|name| name.len() > MAX_TOKEN_BYTES) {
        return Err(Error::Unsupported(format!("the model has a token of more than {MAX_TOKEN_BYTES} bytes")));
    }
    let adds_space = metadata.flag("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
    let tokenizer = assemble(vocabulary, merges(vocabulary, &scores), adds_space);
    Ok(TextTokenizer { tokenizer: tokenizer.map_err(|error| metadata.malformed(error))?, adds_start: true })
}

/// Every way to make a token of two others, best first.
fn merges(vocabulary: &GgufVocabulary<'_>, scores: &[f64]) -> Merges {
    let mut cuts = Vec::new();
    for (name, &id) in &vocabulary.ids {
        let is_token = |half: &str| vocabulary.ids.contains_key(half);
        let places = name.char_indices().skip(1).map(|(at, _)| at);
        cuts.extend(places.filter(|&at| is_token(&name[..at]) && is_token(&name[at..])).map(|at| (id, at)));
    }
    // Among equal scores llama.cpp takes the leftmost pair. In a run of spaces, that has the longest left half.
    cuts.sort_unstable_by(|&(id, at), &(other_id, other_at)| {
        let by_score = scores[other_id as usize].total_cmp(&scores[id as usize]);
        by_score.then((Reverse(at), id).cmp(&(Reverse(other_at), other_id)))
    });
    let halves = cuts.into_iter().map(|(id, at)| vocabulary.name(id).split_at(at));
    halves.map(|(left, right)| (left.into(), right.into())).collect()
}

/// With `adds_space`, each run of text gets a space before it, also after a special token.
fn assemble(
    vocabulary: &GgufVocabulary<'_>,
    merges: Merges,
    adds_space: bool,
) -> tokenizers::Result<tokenizers::Tokenizer> {
    let mut model = BPE::builder().vocab_and_merges(vocabulary.ids.clone(), merges).byte_fallback(true);
    if let Some(id) = vocabulary.id_of_role("unknown") {
        model = model.unk_token(vocabulary.name(id).into());
    }
    let mut normalizers: Vec<NormalizerWrapper> = vec![Replace::new(" ", SPACE)?.into()];
    let mut decoders: Vec<DecoderWrapper> =
        vec![Replace::new(SPACE, " ")?.into(), ByteFallback::new().into(), Fuse::new().into()];
    if adds_space {
        normalizers.push(Prepend::new(SPACE.into()).into());
        decoders.push(Strip::new(' ', 1, 0).into());
    }
    let mut tokenizer = tokenizers::Tokenizer::new(model.build()?);
    tokenizer.with_normalizer(Some(normalizers::Sequence::new(normalizers)))?;
    tokenizer.with_decoder(Some(decoders::sequence::Sequence::new(decoders)));
    Ok(tokenizer)
}
