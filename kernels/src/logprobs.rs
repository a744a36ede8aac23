//! Log-probabilities with integers only, so that they are the same on every machine.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

use crate::fixed::round_shift;
use crate::tables::{LN_2, LOG2_E, tables};

/// How likely the model found a token, before any sampling setting. Natural logarithms, times 2^16.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
pub struct Logprob {
    /// The log-probability of the token that was generated.
    pub logprob_q16: i64,
    /// The likeliest token ids, each with its log-probability, the likeliest first. Ties go to the lowest id.
    pub top: Vec<(u32, i64)>,
}

impl Logprob {
    /// From the Q16 logits that precede `token`, with the `top_count` likeliest tokens.
    pub fn new(logits: &[i32], token: u32, top_count: usize) -> Self {
        let log_total = log_sum_exp_q16(logits);
        let of = |id: u32| i64::from(logits[id as usize]) - log_total;
        Self { logprob_q16: of(token), top: likeliest(logits, top_count).into_iter().map(|id| (id, of(id))).collect() }
    }
}

fn log_sum_exp_q16(logits: &[i32]) -> i64 {
    let tables = tables();
    let best = i64::from(logits.iter().copied().max().expect("a vocabulary is not empty"));
    let weight_q40 = |&logit: &i32| {
        let exponent = round_shift((best - i64::from(logit)) * (LOG2_E >> 30) as i64, 30).min(41 << 16);
        let (mantissa, whole) = tables.exp2_parts(-exponent as i32);
        (mantissa as u64) << 18 >> -whole
    };
    let log2_q32 = log2_q32(logits.iter().map(weight_q40).sum()) - (40 << 32);
    best + ((i128::from(log2_q32) * LN_2 + (1 << 75)) >> 76) as i64
}

/// Each squaring of the mantissa gives one more bit.
fn log2_q32(x: u64) -> i64 {
    let mut log = i64::from(x.ilog2());
    let mut mantissa_q63 = u128::from(x << x.leading_zeros());
    for _ in 0..32 {
        mantissa_q63 = (mantissa_q63 * mantissa_q63) >> 63;
        let bit = mantissa_q63 >> 64;
        log = 2 * log + bit as i64;
        mantissa_q63 >>= bit;
    }
    log
}

fn likeliest(logits: &[i32], count: usize) -> Vec<u32> {
    let mut top: Vec<(Reverse<i32>, u32)> = Vec::new();
    for entry in logits.iter().map(|&logit| Reverse(logit)).zip(0..) {
        if top.len() < count || top.last().is_some_and(|last| entry < *last) {
            top.insert(top.partition_point(|kept| *kept < entry), entry);
            top.truncate(count);
        }
    }
    top.into_iter().map(|(_, id)| id).collect()
}
