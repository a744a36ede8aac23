//! How fast RoPE turns each pair of channels, with the scalings that stretch a model's context.

use crate::tables::{ONE, PI, exp2, log2};

const ONE_Q32: i128 = 1 << 32;

/// What slows the pairs. Each factor is at least 1/2, so that a step stays below half a turn.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Scaling {
    /// One factor for each pair, in Q32: the same in linear scaling, and each its own in LongRoPE.
    Factors(Vec<u64>),
    /// Between the slow and the fast pairs, the blend follows the number of turns.
    Llama3(Blend),
    /// Between them, the blend follows the pair's index.
    Yarn {
        /// Its counts of turns are above 0.
        blend: Blend,
        /// Whether the blend starts and ends at whole pairs.
        truncates: bool,
    },
}

/// Slows the pairs that turn slowly, leaves the fast ones as they are, and blends those between.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Blend {
    /// What the slow pairs are slowed by, in Q32.
    pub factor_q32: u64,
    /// A pair is slow if it makes at most this many turns within `original_context`, in Q32.
    pub slow_turns_q32: u64,
    /// From this many turns on, a pair is fast. Above `slow_turns_q32`.
    pub fast_turns_q32: u64,
    /// The context that the model was first trained for. Above 0.
    pub original_context: u32,
}

/// How far each pair of `channels` turns per position, where a full turn is 2^32. `theta >= 1`.
pub fn steps(theta_q60: i128, channels: usize, scaling: Option<&Scaling>) -> Vec<u32> {
    let log2_theta = log2(theta_q60);
    let channels = channels as i128;
    let step = |pair: i128| {
        let radians = exp2(-(2 * pair * log2_theta / channels));
        let radians = match scaling {
            None => radians,
            Some(Scaling::Factors(factors_q32)) => slow(radians, factors_q32[pair as usize]),
            Some(Scaling::Llama3(blend)) => blend.by_turns(radians),
            Some(&Scaling::Yarn { blend, truncates }) => {
                let [first_q32, last_q32] = blend.pairs_q32(log2_theta, channels, truncates);
                let share_q32 = ((((pair << 32) - first_q32) << 32) / (last_q32 - first_q32)).clamp(0, ONE_Q32);
                radians + (((slow(radians, blend.factor_q32) - radians) * share_q32) >> 32)
            }
        };
        (((radians << 32) + PI) / (2 * PI)) as u32
    };
    (0..channels / 2).map(step).collect()
}

fn slow(radians_q60: i128, factor_q32: u64) -> i128 {
    (radians_q60 << 32) / i128::from(factor_q32)
}

impl Blend {
    fn by_turns(self, radians_q60: i128) -> i128 {
        let [least, most] = [self.slow_turns_q32, self.fast_turns_q32].map(i128::from);
        let turns_q32 = ((i128::from(self.original_context) * radians_q60) << 32) / (2 * PI);
        let slowed = slow(radians_q60, self.factor_q32);
        slowed + (radians_q60 - slowed) * (turns_q32.clamp(least, most) - least) / (most - least)
    }

    /// The indices at which YaRN's blend starts and ends. They differ.
    fn pairs_q32(self, log2_theta: i128, channels: i128, truncates: bool) -> [i128; 2] {
        let pair_with = |turns_q32: u64| {
            let log2_context = log2(i128::from(self.original_context) * ONE);
            let log2_slowness = log2_context - log2(i128::from(turns_q32) << 28) - log2(2 * PI);
            // With a theta of 1 no pair has that speed, and the clamp keeps what follows within 128 bits.
            (((channels * log2_slowness) << 32) / (2 * log2_theta).max(1)).clamp(-1 << 62, 1 << 62)
        };
        let mut first = pair_with(self.fast_turns_q32);
        let mut last = pair_with(self.slow_turns_q32);
        if truncates {
            first &= -ONE_Q32;
            last = (last + ONE_Q32 - 1) & -ONE_Q32;
        }
        let first = first.max(0);
        let last = last.min((channels - 1) << 32);
        [first, if last == first { last + ONE_Q32 / 1000 } else { last }]
    }
}
