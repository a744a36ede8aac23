//! Seeded weights in the shapes of real models, with no download.

use joulemux_kernels::decode::{Plan, Shape, seeded_plan};

use crate::digests::sha256_hex;
use crate::{Digests, Error};

const SEED: u64 = 1;

pub(crate) fn plan(size: &str) -> Result<(Plan, Digests), Error> {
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
    let shape =
        Shape { layers, hidden, intermediate, heads, kv_heads, head_dim, vocabulary, context, wide_keys: false };
    let digests = Digests {
        weights: sha256_hex(format!("synthetic:{size} seed {SEED}").as_bytes()),
        config: sha256_hex(&serde_json::to_vec(&shape).expect("a shape is plain integers")),
        ..Digests::default()
    };
    Ok((seeded_plan(shape, SEED, 0, tied_head)?, digests))
}
