//! What each kind of file calls a model's tensors.

use crate::config::Family;

/// The file format of a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Layout {
    Safetensors,
    Gguf,
}

impl Layout {
    /// What errors call the place where the model's shape is written.
    pub(super) fn settings(self) -> &'static str {
        self.pick("config.json", "GGUF metadata")
    }

    fn pick(self, in_safetensors: &'static str, in_gguf: &'static str) -> &'static str {
        if self == Self::Gguf { in_gguf } else { in_safetensors }
    }
}

/// A tensor that each layer may have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum LayerTensor {
    AttentionNorm,
    Query,
    Key,
    Value,
    QueryNorm,
    KeyNorm,
    Output,
    OutputNorm,
    FeedForwardNorm,
    Gate,
    Up,
    Down,
    DownNorm,
}

/// Where safetensors have the language model.
#[derive(Clone, Copy)]
pub(super) struct Prefixes {
    /// Before the embedding, the layers and the final norm.
    body: &'static str,
    head: &'static str,
}

impl Prefixes {
    pub(super) const TEXT: Self = Self { body: "model.", head: "" };
    /// As multimodal checkpoints are published, and as transformers holds them in memory.
    pub(super) const MULTIMODAL: [Self; 2] = [
        Self { body: "language_model.model.", head: "language_model." },
        Self { body: "model.language_model.", head: "" },
    ];
    /// What a multimodal checkpoint has for images, and text never reaches.
    pub(super) const OF_IMAGES: [&str; 4] =
        ["vision_tower.", "multi_modal_projector.", "model.vision_tower.", "model.multi_modal_projector."];
}

/// The names of one checkpoint's tensors.
#[derive(Clone, Copy)]
pub(super) struct TensorNames {
    pub(super) layout: Layout,
    pub(super) family: &'static Family,
    pub(super) prefixes: Prefixes,
}

impl TensorNames {
    pub(super) fn embedding(self) -> String {
        self.in_body(self.layout.pick("embed_tokens.weight", "token_embd.weight"))
    }

    pub(super) fn final_norm(self) -> String {
        self.in_body(self.layout.pick("norm.weight", "output_norm.weight"))
    }

    pub(super) fn head(self) -> String {
        [self.layout.pick(self.prefixes.head, ""), self.layout.pick("lm_head.weight", "output.weight")].concat()
    }

    pub(super) fn weight(self, layer: usize, tensor: LayerTensor) -> String {
        self.stem(layer, tensor) + ".weight"
    }

    pub(super) fn bias(self, layer: usize, tensor: LayerTensor) -> String {
        self.stem(layer, tensor) + ".bias"
    }

    fn stem(self, layer: usize, tensor: LayerTensor) -> String {
        let Family { fuses_projections, has_output_norms, .. } = *self.family;
        let (in_safetensors, in_gguf) = match tensor {
            LayerTensor::AttentionNorm => ("input_layernorm", "attn_norm"),
            LayerTensor::Query | LayerTensor::Key | LayerTensor::Value if fuses_projections => {
                ("self_attn.qkv_proj", "attn_qkv")
            }
            LayerTensor::Query => ("self_attn.q_proj", "attn_q"),
            LayerTensor::Key => ("self_attn.k_proj", "attn_k"),
            LayerTensor::Value => ("self_attn.v_proj", "attn_v"),
            LayerTensor::QueryNorm => ("self_attn.q_norm", "attn_q_norm"),
            LayerTensor::KeyNorm => ("self_attn.k_norm", "attn_k_norm"),
            LayerTensor::Output => ("self_attn.o_proj", "attn_output"),
            LayerTensor::OutputNorm => ("post_attention_layernorm", "post_attention_norm"),
            LayerTensor::FeedForwardNorm if has_output_norms => ("pre_feedforward_layernorm", "ffn_norm"),
            LayerTensor::FeedForwardNorm => ("post_attention_layernorm", "ffn_norm"),
            LayerTensor::Gate | LayerTensor::Up if fuses_projections => ("mlp.gate_up_proj", "ffn_up"),
            LayerTensor::Gate => ("mlp.gate_proj", "ffn_gate"),
            LayerTensor::Up => ("mlp.up_proj", "ffn_up"),
            LayerTensor::Down => ("mlp.down_proj", "ffn_down"),
            LayerTensor::DownNorm => ("post_feedforward_layernorm", "post_ffw_norm"),
        };
        let layers = self.layout.pick("layers", "blk");
        self.in_body(&format!("{layers}.{layer}.{}", self.layout.pick(in_safetensors, in_gguf)))
    }

    fn in_body(self, name: &str) -> String {
        [self.layout.pick(self.prefixes.body, ""), name].concat()
    }
}
