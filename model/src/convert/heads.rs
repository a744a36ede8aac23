//! Converts the biases of Qwen2, the head norms of Qwen3 and the RoPE factors of Llama 3.

use joulemux_kernels::decode::HeadStage;
use joulemux_kernels::fixed::{bit_length, round_shift};
use joulemux_kernels::tables::{LOG2_E, ONE};

use super::checkpoint::ModelCheckpoint;
use super::layout::{LayerTensor, Layout};
use super::quantize;
use crate::Error;
use crate::config::{Family, ModelConfig};

/// What each pair of channels is slowed by, in a GGUF file.
const ROPE_FACTORS: &str = "rope_freqs.weight";

/// `log2(e) / sqrt(head_dim)` in Q60. The queries absorb it, so that scores are in base 2.
pub(super) fn score_factor(head_dim: usize) -> i128 {
    // The largest head size, 256, would overflow in Q120.
    let root_q60 = (head_dim as u128).checked_mul(1 << 120).map_or(16 << 60, u128::isqrt);
    (((LOG2_E as u128) << 60) / root_q60) as i128
}

pub(super) fn stage(checkpoint: &ModelCheckpoint, config: &ModelConfig, layer: usize) -> Result<HeadStage, Error> {
    let shape = &config.shape;
    let layout = checkpoint.layout;
    let score_factor = score_factor(config.shape.head_dim);
    let read = |name: String, width: usize, factor_q60: i128| {
        let values = checkpoint.read_vector(&name, width)?;
        Ok::<Vec<i64>, Error>(values.into_iter().map(|value| ((i128::from(value) * factor_q60) >> 60) as i64).collect())
    };
    Ok(match config.family {
        Family::Llama | Family::Mistral => HeadStage::Plain,
        Family::Qwen2 => {
            let biases_q32 = [
                read(layout.bias(layer, LayerTensor::Query), shape.query_width(), score_factor)?,
                read(layout.bias(layer, LayerTensor::Key), shape.kv_width(), ONE)?,
                read(layout.bias(layer, LayerTensor::Value), shape.kv_width(), ONE)?,
            ];
            HeadStage::Biases(biases_q32.into_iter().flatten().map(|bias| round_shift(bias, 16) as i32).collect())
        }
        Family::Qwen3 => {
            let mut query = read(layout.weight(layer, LayerTensor::QueryNorm), shape.head_dim, score_factor)?;
            let mut key = read(layout.weight(layer, LayerTensor::KeyNorm), shape.head_dim, ONE)?;
            balance(&mut query, &mut key);
            let norm = |gain| quantize::norm(gain, config.head_norm_epsilon);
            HeadStage::Norms { query: norm(&query), key: norm(&key) }
        }
    })
}

/// The config's steps, over the checkpoint's own factors if it has them.
pub(super) fn rope_steps(checkpoint: &ModelCheckpoint, config: &ModelConfig) -> Result<Vec<u32>, Error> {
    if !(checkpoint.layout == Layout::Gguf && config.family == Family::Llama && checkpoint.has(ROPE_FACTORS)) {
        return Ok(config.rope_steps.clone());
    }
    let factors_q32 = checkpoint.read_vector(ROPE_FACTORS, config.rope_steps.len())?;
    // A step is at most a sixth of a turn, so twice that still fits.
    if factors_q32.iter().any(|&factor_q32| factor_q32 < 1 << 31) {
        return Err(Error::Unsupported(format!("the tensor {ROPE_FACTORS} holds a factor below 0.5")));
    }
    let slow = |(&step, factor_q32): (&u32, i64)| (((i64::from(step) << 32) + factor_q32 / 2) / factor_q32) as u32;
    Ok(config.rope_steps.iter().zip(factors_q32).map(slow).collect())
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
