//! Picks the next token with integers only, so that a seed gives the same text everywhere.

use std::cmp::Reverse;

use crate::Refusal;
use crate::fixed::round_shift;
use crate::random::random64;
use crate::tables::{LOG2_E, tables};

const ONE_Q16: u32 = 1 << 16;

/// Sampling settings in the exact form that decides the tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sampler {
    /// 0 is greedy. Otherwise from 1/256 to 256.
    pub temperature_q16: u32,
    /// Keeps this many of the likeliest tokens. 0 keeps all.
    pub top_k: u32,
    /// Then keeps the likeliest tokens that make up this share of what is left.
    pub top_p_q16: u32,
    /// With the token's position, this decides the draw.
    pub seed: u64,
}

impl Sampler {
    /// Rounds the settings to Q16, once.
    pub fn new(temperature: f64, top_k: u32, top_p: f64, seed: u64) -> Result<Self, Refusal> {
        if temperature != 0.0 && !(1.0 / 256.0..=256.0).contains(&temperature) {
            return Err(Refusal::Invalid(format!("temperature is {temperature}; use 0 for greedy, or 0.004 to 256")));
        }
        if !(top_p > 0.0 && top_p <= 1.0) {
            return Err(Refusal::Invalid(format!("top_p is {top_p}; use a value above 0 and at most 1")));
        }
        let q16 = |value: f64| (value * f64::from(ONE_Q16) + 0.5) as u32;
        Ok(Self { temperature_q16: q16(temperature), top_k, top_p_q16: q16(top_p).max(1), seed })
    }

    /// The token for `position` in the sequence, given the Q16 logits that precede it.
    pub fn sample(&self, logits: &[i32], position: u32) -> u32 {
        let best = logits.iter().copied().max().expect("a vocabulary is not empty");
        if self.temperature_q16 == 0 {
            return logits.iter().position(|&logit| logit == best).expect("the maximum is among them") as u32;
        }
        let kept = self.kept(logits, best);
        let total: u64 = kept.iter().map(|&(_, weight)| u64::from(weight)).sum();
        let target = ((u128::from(random64(self.seed, position.into())) * u128::from(total)) >> 64) as u64;
        let mut running = 0;
        for (id, weight) in kept {
            running += u64::from(weight);
            if running > target {
                return id;
            }
        }
        unreachable!("the target is below the total")
    }

    /// The ids that can be drawn, ascending, with their Q29 weights.
    fn kept(&self, logits: &[i32], best: i32) -> Vec<(u32, u32)> {
        let tables = tables();
        let inverse_temperature = (LOG2_E >> 22) as i64 / i64::from(self.temperature_q16);
        let weight = |logit: i32| {
            let gap = (i64::from(best) - i64::from(logit)).min(i32::MAX.into());
            let (mantissa, whole) = tables.exp2_parts(-round_shift(gap * inverse_temperature, 22).min(31 << 16) as i32);
            (mantissa as u32) << 7 >> -whole
        };
        let mut kept: Vec<(u32, u32)> =
            (0..).zip(logits).map(|(id, &logit)| (id, weight(logit))).filter(|&(_, weight)| weight > 0).collect();

        let rank = |&(id, _): &(u32, u32)| (Reverse(logits[id as usize]), id);
        if (1..kept.len()).contains(&(self.top_k as usize)) {
            kept.select_nth_unstable_by_key(self.top_k as usize, rank);
            kept.truncate(self.top_k as usize);
        }
        if self.top_p_q16 < ONE_Q16 {
            kept.sort_unstable_by_key(rank);
            let total: u64 = kept.iter().map(|&(_, weight)| u64::from(weight)).sum();
            let needed = (u128::from(total) * u128::from(self.top_p_q16)).div_ceil(ONE_Q16.into()) as u64;
            let mut before = 0;
            kept.retain(|&(_, weight)| {
                before += u64::from(weight);
                before - u64::from(weight) < needed
            });
        }
        kept.sort_unstable();
        kept
    }
}
