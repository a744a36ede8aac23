//! The bounds of the decode step's fixed-point values, and what is said when a row reaches one.
//!
//! Each value has a limit at half of what its integer holds. Whatever is clamped lies beyond that limit, so the stage
//! that next measures the value sees it, and the inner loops need no check.

/// The residual stream, in Q24, is in range below 2 to this power.
pub const RESIDUAL_LIMIT_BITS: i32 = 46;
/// A Q16 output is in range below 2 to this power.
pub const Q16_LIMIT_BITS: i32 = 30;
/// The whole part of a query's largest score is in range below 2 to this power.
pub const SCORE_LIMIT_BITS: i32 = 17;
/// Attention and the gate write 2 to this power into `wide` in place of a result that is out of range.
pub const WIDE_LIMIT_BITS: i32 = 61;
/// That mark.
pub const OUT_OF_RANGE: i64 = 1 << WIDE_LIMIT_BITS;

/// A value that left its range, so that the row's result is not the model's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages describe them")]
pub enum Saturation {
    #[error("a query, key or value reached 16,384")]
    Heads,
    #[error("an attention score reached 90,852 nats")]
    Scores,
    #[error("an activation of the feed-forward block reached 11,357")]
    FeedForward,
    #[error("the residual stream reached 4,194,304")]
    Residual,
    #[error("a logit reached 16,384")]
    Logits,
}

impl Saturation {
    const ALL: [Self; 5] = [Self::Heads, Self::Scores, Self::FeedForward, Self::Residual, Self::Logits];

    /// Its bit in a row's flags.
    pub fn flag(self) -> i32 {
        1 << self as i32
    }

    /// The first that a row's flags name. Those after it in a layer may only be its consequences.
    pub fn first(flags: i32) -> Option<Self> {
        Self::ALL.into_iter().find(|check| flags & check.flag() != 0)
    }
}
