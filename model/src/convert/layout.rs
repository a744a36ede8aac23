//! What each kind of file calls a model's tensors.

/// The file format of a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Layout {
    Safetensors,
    Gguf,
}

/// A tensor that each layer has.
#[derive(Clone, Copy)]
pub(super) enum LayerTensor {
    AttentionNorm,
    Query,
    Key,
    Value,
    QueryNorm,
    KeyNorm,
    Output,
    FeedForwardNorm,
    Gate,
    Up,
    Down,
}

impl Layout {
    pub(super) fn embedding(self) -> &'static str {
        self.pick("model.embed_tokens.weight", "token_embd.weight")
    }

    pub(super) fn final_norm(self) -> &'static str {
        self.pick("model.norm.weight", "output_norm.weight")
    }

    pub(super) fn head(self) -> &'static str {
        self.pick("lm_head.weight", "output.weight")
    }

    pub(super) fn weight(self, layer: usize, tensor: LayerTensor) -> String {
        self.stem(layer, tensor) + ".weight"
    }

    pub(super) fn bias(self, layer: usize, tensor: LayerTensor) -> String {
        self.stem(layer, tensor) + ".bias"
    }

    /// What errors call the place where the model's shape is written.
    pub(super) fn settings(self) -> &'static str {
        self.pick("config.json", "GGUF metadata")
    }

    fn stem(self, layer: usize, tensor: LayerTensor) -> String {
        let name = match tensor {
            LayerTensor::AttentionNorm => self.pick("input_layernorm", "attn_norm"),
            LayerTensor::Query => self.pick("self_attn.q_proj", "attn_q"),
            LayerTensor::Key => self.pick("self_attn.k_proj", "attn_k"),
            LayerTensor::Value => self.pick("self_attn.v_proj", "attn_v"),
            LayerTensor::QueryNorm => self.pick("self_attn.q_norm", "attn_q_norm"),
            LayerTensor::KeyNorm => self.pick("self_attn.k_norm", "attn_k_norm"),
            LayerTensor::Output => self.pick("self_attn.o_proj", "attn_output"),
            LayerTensor::FeedForwardNorm => self.pick("post_attention_layernorm", "ffn_norm"),
            LayerTensor::Gate => self.pick("mlp.gate_proj", "ffn_gate"),
            LayerTensor::Up => self.pick("mlp.up_proj", "ffn_up"),
            LayerTensor::Down => self.pick("mlp.down_proj", "ffn_down"),
        };
        format!("{}.{layer}.{name}", self.pick("model.layers", "blk"))
    }

    fn pick(self, in_safetensors: &'static str, in_gguf: &'static str) -> &'static str {
        if self == Self::Gguf { in_gguf } else { in_safetensors }
    }
}
