//! Writes a model's Q16 logits for every position of some token sequences, for `tools/numerics`.
//!
//! `logits MODEL` reads a JSON list of lists of token ids, and writes little-endian i32 values.

use std::error::Error;
use std::io::{self, Write};
use std::sync::Arc;

use joulemux_kernels::cpu::{Decoder, Isa};
use joulemux_kernels::decode::{MAX_STEP_ROWS, Row, Saturation, Slot};
use joulemux_model::{Folders, Model};

fn main() -> Result<(), Box<dyn Error>> {
    let name = std::env::args().nth(1).ok_or("usage: logits MODEL < tokens.json > logits.bin")?;
    let model = Model::load(&name, &Folders::from_env(), &|_| ())?;
    let sequences: Vec<Vec<u32>> = serde_json::from_reader(io::stdin().lock())?;
    let mut decoder = Decoder::new(Isa::available()[0], Arc::clone(model.plan()))?;
    for tokens in sequences {
        let long_rope = model.plan().takes_long_rope(tokens.len());
        let row = |(position, token)| Row { slot: Slot(0), position, token, wants_logits: true, long_rope };
        for rows in (0..).zip(tokens).map(row).collect::<Vec<_>>().chunks(MAX_STEP_ROWS) {
            let logits_len = rows.len() * model.plan().shape().vocabulary;
            let mut out = vec![0; logits_len + rows.len()];
            decoder.step(rows, &mut out);
            let (logits, flags) = out.split_at(logits_len);
            if let Some(cause) = flags.iter().find_map(|&flags| Saturation::first(flags)) {
                return Err(cause.into());
            }
            io::stdout().write_all(bytemuck::cast_slice(logits))?;
        }
    }
    Ok(())
}
