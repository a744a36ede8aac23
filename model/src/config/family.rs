//! The families of models. Each is described by how it differs from Llama.

use joulemux_kernels::decode::Gate;

/// An architecture that the decode step can run.
pub(crate) struct Family {
    pub(crate) model_type: &'static str,
    /// The `model_type` of a checkpoint that also sees images, and has this model in its `text_config`.
    pub(super) multimodal_type: Option<&'static str>,
    /// `general.architecture` in a GGUF file.
    pub(super) gguf_architecture: &'static str,
    /// What transformers assumes of the settings that `config.json` leaves out.
    pub(super) defaults: &'static str,
    pub(crate) heads: Heads,
    pub(crate) gate: Gate,
    pub(super) windows: Windows,
    pub(super) rope: RopeUse,
    /// Queries, keys and values are one tensor, and so are gate and up.
    pub(crate) fuses_projections: bool,
    /// Each block has a norm after it too.
    pub(crate) has_output_norms: bool,
    /// Safetensors hold each norm's gain less 1.
    pub(crate) offsets_gains: bool,
    /// The embedding is multiplied by the root of the hidden size.
    pub(crate) scales_embedding: bool,
    /// Scores are divided by the root of `query_pre_attn_scalar`, and not of the head size.
    pub(super) has_query_scalar: bool,
    /// In a GGUF file, RoPE turns neighbouring channels together, and not those that are half a head apart.
    pub(crate) gguf_pairs_neighbours: bool,
    pub(crate) tokenizer: TokenizerChoice,
}

/// What happens to the heads before RoPE.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Heads {
    Plain,
    /// On queries, keys and values.
    Biases,
    /// On each query and key head.
    Norms,
}

/// Which layers see only `sliding_window` positions.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Windows {
    /// The family has no rule for a window, so one that is set becomes the context. Within it, all rules agree.
    Undefined,
    EveryLayer,
    /// With `use_sliding_window`, those of `layer_types`, or else those from `max_window_layers` on.
    LaterLayers,
    /// Those of `layer_types`, or else with `use_sliding_window` those without RoPE.
    LayersWithoutRope,
    /// Those of `layer_types`, or else all but the last of every `sliding_window_pattern`.
    Pattern,
}

/// Where RoPE applies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum RopeUse {
    Everywhere,
    /// Not in the layers that `no_rope_layers` marks with 0.
    SomeLayers,
    /// To the first `partial_rotary_factor` of each head. The only scaling is LongRoPE.
    PartOfHead,
    /// Everywhere, but sliding layers have parameters of their own.
    ByLayerType,
}

/// Which tokenizer class transformers takes.
#[derive(Clone, Copy)]
pub(crate) enum TokenizerChoice {
    /// The one that the model names, or else this.
    Declared { otherwise: &'static str },
    /// This one, because the family's models often name a wrong one.
    Corrected(&'static str),
}

const LLAMA: Family = Family {
    model_type: "llama",
    multimodal_type: None,
    gguf_architecture: "llama",
    defaults: "{}",
    heads: Heads::Plain,
    gate: Gate::Silu,
    windows: Windows::Undefined,
    rope: RopeUse::Everywhere,
    fuses_projections: false,
    has_output_norms: false,
    offsets_gains: false,
    scales_embedding: false,
    has_query_scalar: false,
    gguf_pairs_neighbours: true,
    tokenizer: TokenizerChoice::Declared { otherwise: "TokenizersBackend" },
};

/// Its GGUF files are Llama's.
const MISTRAL: Family = Family {
    model_type: "mistral",
    defaults: r#"{"sliding_window": 4096}"#,
    windows: Windows::EveryLayer,
    tokenizer: TokenizerChoice::Corrected("TokenizersBackend"),
    ..LLAMA
};

/// Also Qwen2.5.
const QWEN2: Family = Family {
    model_type: "qwen2",
    gguf_architecture: "qwen2",
    defaults: r#"{"sliding_window": 4096, "max_window_layers": 28}"#,
    heads: Heads::Biases,
    windows: Windows::LaterLayers,
    gguf_pairs_neighbours: false,
    tokenizer: TokenizerChoice::Corrected("Qwen2Tokenizer"),
    ..LLAMA
};

const QWEN3: Family = Family {
    model_type: "qwen3",
    gguf_architecture: "qwen3",
    defaults: r#"{"head_dim": 128, "sliding_window": 4096, "max_window_layers": 28}"#,
    heads: Heads::Norms,
    tokenizer: TokenizerChoice::Declared { otherwise: "Qwen2Tokenizer" },
    ..QWEN2
};

const SMOLLM3: Family = Family {
    model_type: "smollm3",
    gguf_architecture: "smollm3",
    defaults: r#"{
        "num_hidden_layers": 36, "hidden_size": 2048, "intermediate_size": 11008, "num_attention_heads": 16,
        "num_key_value_heads": 4, "vocab_size": 128256, "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
        "tie_word_embeddings": true, "rope_theta": 2e6, "no_rope_layer_interval": 4
    }"#,
    windows: Windows::LayersWithoutRope,
    rope: RopeUse::SomeLayers,
    ..LLAMA
};

/// Also Phi-4 and Phi-4-mini.
const PHI3: Family = Family {
    model_type: "phi3",
    gguf_architecture: "phi3",
    defaults: r#"{
        "num_hidden_layers": 32, "hidden_size": 3072, "intermediate_size": 8192, "num_attention_heads": 32,
        "vocab_size": 32064, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5
    }"#,
    windows: Windows::EveryLayer,
    rope: RopeUse::PartOfHead,
    fuses_projections: true,
    gguf_pairs_neighbours: false,
    tokenizer: TokenizerChoice::Corrected("TokenizersBackend"),
    ..LLAMA
};

const GEMMA3: Family = Family {
    model_type: "gemma3_text",
    multimodal_type: Some("gemma3"),
    gguf_architecture: "gemma3",
    defaults: r#"{
        "num_hidden_layers": 26, "hidden_size": 2304, "intermediate_size": 9216, "num_attention_heads": 8,
        "num_key_value_heads": 4, "head_dim": 256, "vocab_size": 262208, "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-6, "tie_word_embeddings": true, "query_pre_attn_scalar": 256, "rope_theta": 1e6,
        "rope_local_base_freq": 1e4, "sliding_window": 4096, "sliding_window_pattern": 6
    }"#,
    heads: Heads::Norms,
    gate: Gate::Gelu,
    windows: Windows::Pattern,
    rope: RopeUse::ByLayerType,
    fuses_projections: false,
    has_output_norms: true,
    offsets_gains: true,
    scales_embedding: true,
    has_query_scalar: true,
    gguf_pairs_neighbours: false,
    tokenizer: TokenizerChoice::Declared { otherwise: "GemmaTokenizer" },
};

/// Of those with the same GGUF architecture, the first describes its files.
pub(super) static FAMILIES: [Family; 7] = [LLAMA, MISTRAL, QWEN2, QWEN3, SMOLLM3, PHI3, GEMMA3];
