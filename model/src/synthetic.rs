//! Seeded weights in the shapes of real models, with a byte tokenizer and no download.

use std::sync::Arc;

use joulemux_kernels::decode::{Shape, seeded_plan};

use crate::model::sha256_hex;
use crate::tokenizer::{ControlTokens, Tokenizer};
use crate::{Digests, Error, Model, SamplingDefaults};

const SEED: u64 = 1;

pub(crate) fn model(size: &str) -> Result<Model, Error> {
    // The last three have the shapes of SmolLM2-135M, Llama 3.2 1B and Llama 3 8B.
    let ([layers, hidden, intermediate, heads, kv_heads, head_dim, vocabulary, context], tied_head) = match size {
        "tiny" => ([2, 128, 256, 4, 2, 32, 256, 2048], true),
        "135m" => ([30, 576, 1536, 9, 3, 64, 49_152, 8192], true),
        "1b" => ([16, 2048, 8192, 32, 8, 64, 128_256, 8192], true),
        "8b" => ([32, 4096, 14_336, 32, 8, 128, 128_256, 8192], false),
        _ => {
            return Err(Error::NotFound(format!(
                "there is no model synthetic:{size}; use synthetic:tiny, synthetic:135m, synthetic:1b or synthetic:8b"
            )));
        }
    };
    let shape = Shape { layers, hidden, intermediate, heads, kv_heads, head_dim, vocabulary, context };
    let digests = Digests {
        weights: sha256_hex(format!("synthetic:{size} seed {SEED}").as_bytes()),
        config: sha256_hex(&serde_json::to_vec(&shape).expect("a shape is plain integers")),
        ..Digests::default()
    };
    let plan = Arc::new(seeded_plan(shape, SEED, 0, tied_head)?);
    Ok(Model {
        plan,
        tokenizer: Tokenizer::Bytes,
        chat_template: None,
        control_tokens: ControlTokens::default(),
        end_tokens: Vec::new(),
        sampling_defaults: SamplingDefaults::default(),
        digests,
    })
}
