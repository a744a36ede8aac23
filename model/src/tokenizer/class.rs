//! The tokenizer classes of transformers 5. Most keep only the vocabulary and the merges of
//! `tokenizer.json`, and bring their own normaliser, pre-tokenizer and decoder.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokenizers::processors::template::TemplateProcessing;

use super::{NamedTokens, TokenizerFiles};
use crate::Error;
use crate::config::{ModelConfig, TokenizerChoice};

pub(super) const QWEN2_PATTERN: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TokenizerClass {
    /// `tokenizer.json` as it is.
    Plain,
    Llama,
    CodeLlama,
    Qwen2,
    Gpt2,
    GptNeoX,
    Gemma,
}

/// Without the `Fast` that a name may end in.
const CLASSES: [(&str, TokenizerClass); 9] = [
    ("TokenizersBackend", TokenizerClass::Plain),
    ("PreTrainedTokenizer", TokenizerClass::Plain),
    ("BloomTokenizer", TokenizerClass::Plain),
    ("LlamaTokenizer", TokenizerClass::Llama),
    ("CodeLlamaTokenizer", TokenizerClass::CodeLlama),
    ("Qwen2Tokenizer", TokenizerClass::Qwen2),
    ("GPT2Tokenizer", TokenizerClass::Gpt2),
    ("GPTNeoXTokenizer", TokenizerClass::GptNeoX),
    ("GemmaTokenizer", TokenizerClass::Gemma),
];

/// What a class takes from `tokenizer.json`.
#[derive(Deserialize)]
struct KeptFields<'a> {
    #[serde(borrow)]
    model: KeptModel<'a>,
    post_processor: Option<&'a RawValue>,
}

#[derive(Deserialize, Serialize)]
struct KeptModel<'a> {
    #[serde(borrow)]
    vocab: &'a RawValue,
    merges: Option<&'a RawValue>,
}

/// Some fields of a JSON object, with others laid beside them.
#[derive(Serialize)]
struct MergedObject<T> {
    #[serde(flatten)]
    kept: T,
    #[serde(flatten)]
    others: Value,
}

#[derive(Serialize)]
struct RebuiltTokenizer<'a> {
    model: MergedObject<KeptModel<'a>>,
    post_processor: Option<&'a RawValue>,
}

impl TokenizerClass {
    pub(super) fn of(files: &TokenizerFiles, config: &ModelConfig) -> Result<Self, Error> {
        let declared = files.settings["tokenizer_class"].as_str().or(config.tokenizer_class.as_deref());
        // Transformers corrects the classes that models often get wrong, unless they bring code of their own.
        let auto_map = &files.settings["auto_map"];
        let corrects = !auto_map.is_array() && auto_map["AutoTokenizer"].is_null();
        let class = Self::named(match config.family.tokenizer {
            TokenizerChoice::Corrected(name) if corrects => name,
            TokenizerChoice::Corrected(otherwise) | TokenizerChoice::Declared { otherwise } => {
                declared.unwrap_or(otherwise)
            }
        })?;
        let is_misnamed = class == Self::Llama && corrects && files.tokenizer.text()?.contains("\"ByteLevel\"");
        Ok(if is_misnamed { Self::Plain } else { class })
    }

    fn named(name: &str) -> Result<Self, Error> {
        let known = CLASSES.into_iter().find(|(known, _)| *known == name.trim_end_matches("Fast"));
        known.map(|(_, class)| class).ok_or_else(|| {
            Error::Unsupported(format!(
                "the model's tokenizer_class is {name:?}, and only these are supported: {}; \
                 set it to TokenizersBackend to use tokenizer.json as it is",
                CLASSES.map(|(name, _)| name).join(", ")
            ))
        })
    }

    /// The named tokens that the class has unless the model's files say otherwise.
    pub(super) fn default_tokens(self) -> Vec<(&'static str, &'static str)> {
        let llama = [("unk_token", "<unk>"), ("bos_token", "<s>"), ("eos_token", "</s>")];
        let infilling = [
            ("prefix_token", "▁<PRE>"),
            ("middle_token", "▁<MID>"),
            ("suffix_token", "▁<SUF>"),
            ("eot_token", "▁<EOT>"),
            ("fill_token", "<FILL_ME>"),
        ];
        let end_of_text = |third| ["unk_token", "eos_token", third].map(|name| (name, "<|endoftext|>"));
        match self {
            Self::Plain => Vec::new(),
            Self::Llama => llama.into(),
            Self::CodeLlama => llama.into_iter().chain(infilling).collect(),
            Self::Qwen2 => end_of_text("pad_token").into(),
            Self::Gpt2 => end_of_text("bos_token").into(),
            Self::GptNeoX => end_of_text("bos_token").into_iter().chain([("pad_token", "<|padding|>")]).collect(),
            Self::Gemma => vec![
                ("unk_token", "<unk>"),
                ("bos_token", "<bos>"),
                ("eos_token", "<eos>"),
                ("pad_token", "<pad>"),
                ("mask_token", "<mask>"),
            ],
        }
    }

    /// The class's own `tokenizer.json`, without added tokens, or `None` if the model's is to be used.
    pub(super) fn rebuild(self, files: &TokenizerFiles, named_tokens: &NamedTokens) -> Result<Option<String>, Error> {
        let adds_space = files.settings["add_prefix_space"].as_bool();
        let gpt2 = ByteLevel { pattern: None, adds_space: adds_space.unwrap_or(false), normalizer: None };
        let (model, steps) = match self {
            Self::Plain => return Ok(None),
            Self::Llama => {
                let scheme = if files.settings["legacy"] == true { "always" } else { "first" };
                let strips_space = adds_space.unwrap_or(true);
                let prepend_scheme = if strips_space { scheme } else { "never" };
                SentencePiece { prepend_scheme, strips_space, unknown_token: None }.into_json()
            }
            Self::CodeLlama => {
                let prepend_scheme = if adds_space.unwrap_or(true) { "first" } else { "never" };
                let unknown_token = named_tokens.get("unk_token");
                SentencePiece { prepend_scheme, strips_space: true, unknown_token }.into_json()
            }
            Self::Qwen2 => ByteLevel { pattern: Some(QWEN2_PATTERN), normalizer: Some("NFC"), ..gpt2 }.into_json(),
            Self::Gpt2 => gpt2.into_json(),
            Self::GptNeoX => ByteLevel { normalizer: Some("NFC"), ..gpt2 }.into_json(),
            Self::Gemma => {
                let unknown_token = named_tokens.get("unk_token");
                let (model, mut steps) =
                    SentencePiece { prepend_scheme: "never", strips_space: false, unknown_token }.into_json();
                // Spaces are replaced before the added tokens are looked for, which may hold the replacement.
                steps["normalizer"] = json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"});
                steps["pre_tokenizer"] = Value::Null;
                (model, steps)
            }
        };
        let KeptFields { model: kept, post_processor } = files.tokenizer.json()?;
        // Without merges, transformers would cut every text into letters, which no model was trained on.
        if kept.merges.is_none() {
            return Ok(None);
        }
        let rebuilt = MergedObject {
            kept: RebuiltTokenizer { model: MergedObject { kept, others: model }, post_processor },
            others: steps,
        };
        serde_json::to_string(&rebuilt).map(Some).map_err(|error| files.tokenizer.malformed(error))
    }

    /// Two classes decide for themselves whether a text gets a start token.
    pub(super) fn set_post_processor(
        self,
        tokenizer: &mut tokenizers::Tokenizer,
        named_tokens: &NamedTokens,
    ) -> tokenizers::Result<()> {
        let start = match self {
            Self::CodeLlama => named_tokens.get("bos_token").and_then(|name| tokenizer.token_to_id(name)),
            Self::GptNeoX => None,
            _ => return Ok(()),
        };
        let adding = |id| -> tokenizers::Result<_> {
            Ok(TemplateProcessing::builder().try_single("start $A")?.special_tokens(vec![("start", id)]).build()?)
        };
        tokenizer.with_post_processor(start.map(adding).transpose()?);
        Ok(())
    }
}

struct SentencePiece<'a> {
    prepend_scheme: &'static str,
    strips_space: bool,
    unknown_token: Option<&'a String>,
}

impl SentencePiece<'_> {
    /// The settings of the BPE model, and the steps around it.
    fn into_json(self) -> (Value, Value) {
        let Self { prepend_scheme, strips_space, unknown_token } = self;
        let mut decoders = vec![
            json!({"type": "Replace", "pattern": {"String": "▁"}, "content": " "}),
            json!({"type": "ByteFallback"}),
            json!({"type": "Fuse"}),
        ];
        if strips_space {
            decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
        }
        let steps = json!({
            "pre_tokenizer": {
                "type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend_scheme, "split": false,
            },
            "decoder": {"type": "Sequence", "decoders": decoders},
        });
        (json!({"type": "BPE", "fuse_unk": true, "byte_fallback": true, "unk_token": unknown_token}), steps)
    }
}

struct ByteLevel {
    /// Without one, words are split by GPT-2's.
    pattern: Option<&'static str>,
    adds_space: bool,
    normalizer: Option<&'static str>,
}

impl ByteLevel {
    /// The settings of the BPE model, and the steps around it.
    fn into_json(self) -> (Value, Value) {
        let Self { pattern, adds_space, normalizer } = self;
        let bytes = json!({
            "type": "ByteLevel", "add_prefix_space": adds_space, "trim_offsets": true, "use_regex": pattern.is_none(),
        });
        let mut pre_tokenizers = Vec::new();
        if let Some(pattern) = pattern {
            let split =
                json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
            pre_tokenizers.push(split);
        }
        pre_tokenizers.push(bytes.clone());
        let steps = json!({
            "normalizer": normalizer.map(|name| json!({"type": name})),
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": pre_tokenizers},
            "decoder": bytes,
        });
        (json!({"type": "BPE"}), steps)
    }
}
