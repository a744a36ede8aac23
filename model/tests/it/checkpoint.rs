//! Small seeded checkpoints, written as transformers would write them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use joulemux_kernels::decode::{Row, Slot};
use joulemux_kernels::{random, reference};
use joulemux_model::{Error, Folders, Model};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

pub(crate) const FAMILIES: [&str; 10] = [
    "llama3",
    "mistral",
    "qwen2",
    "qwen3",
    "qwen3_yarn",
    "smollm3",
    "phi4",
    "phi4_mini",
    "gemma3",
    "gemma3_multimodal",
];
pub(crate) const TOKENS: [u32; 12] = [3, 14, 15, 9, 26, 5, 35, 8, 9, 7, 9, 32];

pub(crate) struct Checkpoint {
    pub(crate) config: Value,
    pub(crate) tensors: BTreeMap<String, (Vec<usize>, Vec<f32>)>,
    pub(crate) dtype: Dtype,
    pub(crate) shards: usize,
    pub(crate) scratch: TempDir,
}

impl Checkpoint {
    /// A plain Llama.
    pub(crate) fn new() -> Self {
        Self::llama(128, 192)
    }

    /// The same with other widths. A head has 32 channels.
    pub(crate) fn llama(hidden: usize, intermediate: usize) -> Self {
        let config = json!({
            "model_type": "llama", "num_hidden_layers": 2, "hidden_size": hidden, "intermediate_size": intermediate,
            "num_attention_heads": hidden / 32, "num_key_value_heads": hidden / 64, "vocab_size": 40,
            "max_position_embeddings": 64, "rms_norm_eps": 1e-5, "rope_theta": 500.0, "tie_word_embeddings": false,
            "eos_token_id": 2,
        });
        let mut shapes =
            vec![("model.embed_tokens".to_owned(), vec![40, hidden]), ("lm_head".into(), vec![40, hidden])];
        shapes.push(("model.norm".into(), vec![hidden]));
        for layer in 0..2 {
            let parts: [(&str, &[usize]); 9] = [
                ("input_layernorm", &[hidden]),
                ("post_attention_layernorm", &[hidden]),
                ("self_attn.q_proj", &[hidden, hidden]),
                ("self_attn.k_proj", &[hidden / 2, hidden]),
                ("self_attn.v_proj", &[hidden / 2, hidden]),
                ("self_attn.o_proj", &[hidden, hidden]),
                ("mlp.gate_proj", &[intermediate, hidden]),
                ("mlp.up_proj", &[intermediate, hidden]),
                ("mlp.down_proj", &[hidden, intermediate]),
            ];
            shapes.extend(parts.map(|(name, shape)| (format!("model.layers.{layer}.{name}"), shape.into())));
        }
        let tensors = shapes.into_iter().zip(0..).map(|((name, shape), seed)| {
            let exponents = if shape.len() == 1 { [-1, 0] } else { [-6, -3] };
            (format!("{name}.weight"), TensorSpec { shape, seed, exponents, ..TensorSpec::default() })
        });
        Self::from_specs(config, tensors.collect())
    }

    fn from_specs(config: Value, specs: BTreeMap<String, TensorSpec>) -> Self {
        let tensors = specs.into_iter().map(|(name, spec)| (name, (spec.shape.clone(), spec.values())));
        Self { config, tensors: tensors.collect(), dtype: Dtype::BF16, shards: 1, scratch: TempDir::new().unwrap() }
    }

    pub(crate) fn write(&self) -> PathBuf {
        let folder = self.scratch.path().join("model");
        fs::create_dir_all(&folder).unwrap();
        self.write_weights(&folder);
        fs::write(folder.join("config.json"), self.config.to_string()).unwrap();
        let vocabulary: BTreeMap<String, u32> = (0..40).map(|id| (format!("w{id}"), id)).collect();
        let tokenizer = json!({
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "truncation": {"max_length": 2, "stride": 0, "strategy": "LongestFirst", "direction": "Right"},
            "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"},
        });
        fs::write(folder.join("tokenizer.json"), tokenizer.to_string()).unwrap();
        folder
    }

    /// The shards take turns, so that no layer lies in one file.
    fn write_weights(&self, folder: &Path) {
        let encode = |value: &f32| match (self.dtype, value.to_bits()) {
            (Dtype::BF16, bits) => ((bits >> 16) as u16).to_le_bytes().to_vec(),
            (Dtype::F16, bits) => {
                ((((bits >> 16) & 0x8000) | (((bits & 0x7FFF_FFFF) >> 13) - (112 << 10))) as u16).to_le_bytes().to_vec()
            }
            (_, bits) => bits.to_le_bytes().to_vec(),
        };
        let bytes: Vec<Vec<u8>> =
            self.tensors.values().map(|(_, values)| values.iter().flat_map(encode).collect()).collect();
        let mut weight_map = BTreeMap::new();
        for shard in 0..self.shards {
            let file = match self.shards {
                1 => "model.safetensors".into(),
                shards => format!("model-{:05}-of-{shards:05}.safetensors", shard + 1),
            };
            let views =
                self.tensors.iter().zip(&bytes).skip(shard).step_by(self.shards).map(|((name, (shape, _)), bytes)| {
                    weight_map.insert(name, file.clone());
                    (name, TensorView::new(self.dtype, shape.clone(), bytes).unwrap())
                });
            let serialized = safetensors::serialize(views, None).unwrap();
            fs::write(folder.join(file), serialized).unwrap();
        }
        if self.shards > 1 {
            let index = json!({"metadata": {}, "weight_map": weight_map});
            fs::write(folder.join("model.safetensors.index.json"), index.to_string()).unwrap();
        }
    }

    pub(crate) fn folders(&self) -> Folders {
        Folders {
            hub_cache: self.scratch.path().join("hub"),
            hub_url: None,
            hub_token: None,
            hub_timeout: Duration::from_secs(60),
            converted: self.scratch.path().join("converted"),
            catalog: self.scratch.path().join("catalog"),
        }
    }

    pub(crate) fn load_from(&self, folder: &Path) -> Result<Model, Error> {
        Model::load(folder.to_str().unwrap(), &self.folders(), &|_| ())
    }

    pub(crate) fn load(&self) -> Result<Model, Error> {
        self.load_from(&self.write())
    }
}

/// `Recipe` of `tools/numerics/families.py`.
#[derive(Default, Deserialize)]
struct TensorSpec {
    shape: Vec<usize>,
    seed: u64,
    exponents: [i32; 2],
    row_powers: BTreeMap<usize, i32>,
    positive_rows: Vec<usize>,
    repeats_first_half: bool,
}

impl TensorSpec {
    /// Every value is exact in bf16 and in f16.
    fn values(&self) -> Vec<f32> {
        let row_length: usize = self.shape[1..].iter().product();
        let values = random::floats(self.seed, self.shape[0] * row_length, self.exponents).into_iter().enumerate();
        let value = |(index, value): (usize, f32)| {
            let power = self.row_powers.get(&(index / row_length)).unwrap_or(&0);
            let value = if self.positive_rows.contains(&(index / row_length)) { value.abs() } else { value };
            f32::from_bits((value.to_bits() & 0xFFFF_0000).wrapping_add_signed(power << 23))
        };
        let values: Vec<f32> = values.map(value).collect();
        if self.repeats_first_half { values[..values.len() / 2].repeat(2) } else { values }
    }
}

/// One of [`FAMILIES`]: a model with outliers, and the logits that transformers gives for some tokens.
pub(crate) struct Family {
    pub(crate) checkpoint: Checkpoint,
    pub(crate) tokens: Vec<u32>,
    pub(crate) logits: Vec<Vec<f64>>,
    /// For `LONG_TOKENS` of the script.
    pub(crate) last_logits_of_long_text: Vec<Vec<f64>>,
}

impl Family {
    pub(crate) fn read(name: &str) -> Self {
        let files = [
            include_str!("../data/llama3.json"),
            include_str!("../data/mistral.json"),
            include_str!("../data/qwen2.json"),
            include_str!("../data/qwen3.json"),
            include_str!("../data/qwen3_yarn.json"),
            include_str!("../data/smollm3.json"),
            include_str!("../data/phi4.json"),
            include_str!("../data/phi4_mini.json"),
            include_str!("../data/gemma3.json"),
            include_str!("../data/gemma3_multimodal.json"),
        ];
        let file: Value =
            serde_json::from_str(files[FAMILIES.iter().position(|family| *family == name).unwrap()]).unwrap();
        Self {
            checkpoint: Checkpoint::from_specs(
                file["config"].clone(),
                Deserialize::deserialize(&file["tensors"]).unwrap(),
            ),
            tokens: Deserialize::deserialize(&file["tokens"]).unwrap(),
            logits: Deserialize::deserialize(&file["logits"]).unwrap(),
            last_logits_of_long_text: Deserialize::deserialize(&file["last_logits_of_long_text"]).unwrap(),
        }
    }
}

/// The reference's logits at each position.
pub(crate) fn logits(model: &Model, tokens: &[u32]) -> Vec<Vec<i32>> {
    let mut decoder = reference::Decoder::new(Arc::clone(model.plan())).unwrap();
    let step = |(position, &token)| {
        let mut logits = decoder.step(&[Row { slot: Slot(0), position, token, wants_logits: true, long_rope: false }]);
        assert_eq!(logits.pop(), Some(0), "nothing saturates");
        logits
    };
    (0..).zip(tokens).map(step).collect()
}
