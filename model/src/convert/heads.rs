//! Converts the biases of Qwen2 and the head norms of Qwen3.

use joulemux_kernels::decode::HeadStage;
use joulemux_kernels::fixed::{bit_length, round_shift};
use joulemux_kernels::tables::{LOG2_E, ONE};

use super::checkpoint::ModelCheckpoint;
use super::quantize;
use crate::Error;
use crate::config::{Family, ModelConfig};

/// `log2(e) / sqrt(head_dim)` in Q60. The queries absorb it, so that scores are in base 2.
pub(super) fn score_factor(head_dim: usize) -> i128 {
    // The largest head size, 256, would overflow in Q120.
    let root_q60 = (head_dim as u128).checked_mul(1 << 120).map_or(16 << 60, u128::isqrt);
    (((LOG2_E as u128) << 60) / root_q60) as i128
}

pub(super) fn stage(checkpoint: &ModelCheckpoint, config: &ModelConfig, layer: usize) -> Result<HeadStage, Error> {
    let shape = &config.shape;
    let score_factor = score_factor(config.shape.head_dim);
    let read = |name: &str, width: usize, factor_q60: i128| {
        let values = checkpoint.read(&format!("model.layers.{layer}.self_attn.{name}"), &[width], 0..width)?;
        Ok::<Vec<i64>, Error>(values.into_iter().map(|value| ((i128::from(value) * factor_q60) >> 60) as i64).collect())
    };
    Ok(match config.family {
        Family::Llama | Family::Mistral => HeadStage::Plain,
        Family::Qwen2 => {
            let biases_q32 = [
                read("q_proj.bias", shape.query_width(), score_factor)?,
                read("k_proj.bias", shape.kv_width(), ONE)?,
                read("v_proj.bias", shape.kv_width(), ONE)?,
            ];
            HeadStage::Biases(biases_q32.into_iter().flatten().map(|bias| round_shift(bias, 16) as i32).collect())
        }
        Family::Qwen3 => {
            let mut query = read("q_norm.weight", shape.head_dim, score_factor)?;
            let mut key = read("k_norm.weight", shape.head_dim, ONE)?;
            balance(&mut query, &mut key);
            let norm = |gain| quantize::norm(gain, config.head_norm_epsilon);
            HeadStage::Norms { query: norm(&query), key: norm(&key) }
        }
    })
}

/// Moves powers of two between the gains of queries and keys until they are alike, which changes no
/// score. A head has one exponent, so a single large gain would otherwise take the other channels' bits.
fn balance(query: &mut [i64], key: &mut [i64]) {
    let half = query.len() / 2;
    // RoPE mixes the channels of a pair, so they move together.
    for pair in (0..half).map(|channel| [channel, channel + half]) {
        let bits = |gain: &[i64]| bit_length(gain[pair[0]].unsigned_abs() | gain[pair[1]].unsigned_abs());
        let excess = (bits(key) - bits(query)) / 2;
        let (larger, smaller) = if excess > 0 { (&mut *key, &mut *query) } else { (&mut *query, &mut *key) };
        for channel in pair {
            larger[channel] = round_shift(larger[channel], excess.abs());
            smaller[channel] <<= excess.abs();
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn balancing_evens_out_each_pair_and_keeps_its_products() {
        let mut query = [1, 256, -2, 64].map(|gain| gain << 20);
        let mut key = [512, 1, 8, -4].map(|gain| gain << 20);
        super::balance(&mut query, &mut key);
        assert_eq!(query, [16, 32, -32, 8].map(|gain| gain << 20));
        assert_eq!(key, [64, 16, 1, -64].map(|gain| gain << 19));
    }
}
