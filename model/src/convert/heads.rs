//! Converts what comes between the projection to heads and the scores: biases, head norms and constant factors.

use joulemux_kernels::decode::HeadStage;
use joulemux_kernels::fixed::{bit_length, round_shift};
use joulemux_kernels::tables::LOG2_E;

use super::layout::LayerTensor;
use super::quantize;
use super::source::Source;
use crate::Error;
use crate::config::{Heads, ModelConfig};

/// What each channel of a query absorbs, in Q60: the scores' divisor, `log2(e)` so that scores are in base 2, and in the
/// channels that turn, RoPE's amplitude for both the query and the key.
pub(super) fn query_factors(config: &ModelConfig, layer: usize) -> Vec<i128> {
    let divisor = config.score_divisor as u128;
    // From 256 on, it would overflow in Q120.
    let root_q60 = divisor.checked_mul(1 << 120).map_or_else(|| (divisor << 100).isqrt() << 10, u128::isqrt);
    let still_q60 = (((LOG2_E as u128) << 60) / root_q60) as i128;
    let rope = &config.layers[layer].rope;
    let turned_q60 = (still_q60 * ((rope.amplitude_q60 * rope.amplitude_q60) >> 60)) >> 60;
    let head_dim = config.shape.head_dim;
    let factor = |channel: usize| if channel % (head_dim / 2) < rope.steps.len() { turned_q60 } else { still_q60 };
    (0..head_dim).map(factor).collect()
}

pub(super) fn stage(source: &Source<'_>, layer: usize) -> Result<HeadStage, Error> {
    let config = source.config;
    let factors_q60 = query_factors(config, layer);
    let absorb = |values: Vec<i64>| -> Vec<i64> {
        let scale = |(value, factor_q60): (i64, &i128)| ((i128::from(value) * factor_q60) >> 60) as i64;
        values.into_iter().zip(factors_q60.iter().cycle()).map(scale).collect()
    };
    Ok(match config.family.heads {
        Heads::Plain => HeadStage::Plain,
        Heads::Biases => {
            let biases_q32 = [
                absorb(source.biases(layer, LayerTensor::Query)?),
                source.biases(layer, LayerTensor::Key)?,
                source.biases(layer, LayerTensor::Value)?,
            ];
            HeadStage::Biases(biases_q32.into_iter().flatten().map(|bias| round_shift(bias, 16) as i32).collect())
        }
        Heads::Norms => {
            let mut query = absorb(source.gain(layer, LayerTensor::QueryNorm)?);
            let mut key = source.gain(layer, LayerTensor::KeyNorm)?;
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
