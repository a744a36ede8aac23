//! GPT-2's kind of BPE. A GGUF file does not hold the patterns that cut a text into words, but only llama.cpp's name
//! for them.

use std::collections::HashSet;

use tokenizers::SplitDelimiterBehavior::{self, Isolated, Removed};
use tokenizers::models::bpe::{BPE, Merges};
use tokenizers::pre_tokenizers::PreTokenizerWrapper;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};

use super::TextTokenizer;
use super::vocabulary::GgufVocabulary;
use crate::Error;
use crate::gguf::Metadata;
use crate::tokenizer::class::QWEN2_PATTERN;

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3: &str = concat!(
    r"'(?i:s|t|re|ve|m|ll|d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// llama.cpp tells upper case from lower in ASCII alone.
const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}&&[^a-z]]*[\p{L}\p{M}&&[^A-Z]]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}&&[^a-z]]+[\p{L}\p{M}&&[^A-Z]]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// Tekken's, with contractions and runs of three digits.
const GPT_4O: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{L}&&[^a-z]]*[\p{L}&&[^A-Z]]+(?:'[sStTmMdD]|'[rRvV][eE]|'[lL][lL])?",
    r"|[^\r\n\p{L}\p{N}]?[\p{L}&&[^a-z]]+[\p{L}&&[^A-Z]]*(?:'[sStTmMdD]|'[rRvV][eE]|'[lL][lL])?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

struct PreTokenizer {
    names: &'static [&'static str],
    /// Each cuts up the pieces that the one before has left.
    patterns: &'static [&'static str],
    /// As in Llama 3, a word that is a token is taken whole, and a prompt gets a start token by default.
    is_tiktoken: bool,
}

const PRE_TOKENIZERS: [PreTokenizer; 9] = [
    PreTokenizer { names: &["llama-bpe", "llama3", "llama-v3", "falcon3"], patterns: &[LLAMA3], is_tiktoken: true },
    PreTokenizer { names: &["tekken"], patterns: &[TEKKEN], is_tiktoken: true },
    PreTokenizer { names: &["gpt-4o"], patterns: &[GPT_4O], is_tiktoken: false },
    PreTokenizer { names: &["smaug-bpe", "dbrx"], patterns: &[LLAMA3], is_tiktoken: false },
    PreTokenizer { names: &["qwen2", "deepseek-r1-qwen", "megrez"], patterns: &[QWEN2_PATTERN], is_tiktoken: false },
    PreTokenizer { names: &["smollm", "starcoder", "refact"], patterns: &[r"\p{N}", GPT2], is_tiktoken: false },
    PreTokenizer { names: &["gpt-2", "olmo", "mpt"], patterns: &[GPT2], is_tiktoken: false },
    PreTokenizer {
        names: &["deepseek-coder"],
        patterns: &[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}&&\S]+", r"\p{N}"],
        is_tiktoken: false,
    },
    PreTokenizer {
        names: &["default"],
        patterns: &[r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9]{3}"],
        is_tiktoken: false,
    },
];

pub(super) fn build(metadata: &Metadata, vocabulary: &GgufVocabulary<'_>) -> Result<TextTokenizer, Error> {
    let name = metadata.text("tokenizer.ggml.pre")?.filter(|name| !name.is_empty()).unwrap_or("default");
    let Some(pre_tokenizer) = PRE_TOKENIZERS.iter().find(|known| known.names.contains(&name)) else {
        let known = PRE_TOKENIZERS.map(|known| known.names).concat().join(", ");
        return Err(Error::Unsupported(format!(
            "the model's pre-tokenizer (tokenizer.ggml.pre) is {name:?}, and only these are supported: {known}"
        )));
    };
    let malformed = |error| metadata.malformed(error);
    let model = BPE::builder()
        .vocab_and_merges(vocabulary.ids.clone(), read_merges(metadata, vocabulary)?)
        .ignore_merges(pre_tokenizer.is_tiktoken);
    let mut tokenizer = tokenizers::Tokenizer::new(model.build().map_err(malformed)?);
    tokenizer.with_pre_tokenizer(Some(steps(pre_tokenizer, vocabulary).map_err(malformed)?));
    tokenizer.with_decoder(Some(ByteLevel::default()));
    Ok(TextTokenizer { tokenizer, adds_start: pre_tokenizer.is_tiktoken })
}

/// A merge that is listed twice has its first rank.
fn read_merges(metadata: &Metadata, vocabulary: &GgufVocabulary<'_>) -> Result<Merges, Error> {
    let mut seen = HashSet::new();
    let listed = metadata.require("tokenizer.ggml.merges", Metadata::texts)?;
    let parse = |merge: &str| {
        // The builder checks the two halves itself, but may panic at a result that is no token.
        let halves =
            merge.split_once(' ').filter(|&(left, right)| vocabulary.ids.contains_key(&[left, right].concat()));
        let (left, right) = halves.ok_or_else(|| metadata.malformed(format!("its merge {merge:?} makes no token")))?;
        Ok((left.into(), right.into()))
    };
    listed.into_iter().filter(|&merge| seen.insert(merge)).map(parse).collect()
}

fn steps(pre_tokenizer: &PreTokenizer, vocabulary: &GgufVocabulary<'_>) -> tokenizers::Result<Sequence> {
    let split = |pattern: &str, behavior: SplitDelimiterBehavior| {
        Split::new(SplitPattern::Regex(pattern.into()), behavior, false).map(PreTokenizerWrapper::from)
    };
    let mut steps: Vec<_> =
        pre_tokenizer.patterns.iter().map(|pattern| split(pattern, Isolated)).collect::<Result<_, _>>()?;
    steps.push(ByteLevel::new(false, false, false).into());
    // A byte that is no token is dropped, but must still keep its neighbours from merging.
    let missing = ByteLevel::alphabet().into_iter().filter(|letter| !vocabulary.ids.contains_key(&letter.to_string()));
    let missing: String = missing.map(|letter| format!(r"\x{{{:X}}}", u32::from(letter))).collect();
    if !missing.is_empty() {
        steps.push(split(&format!("[{missing}]"), Removed)?);
    }
    Ok(Sequence::new(steps))
}
