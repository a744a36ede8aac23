//! The decode step of Llama and its relatives, as data: a [`Plan`] of coarse operations over converted weights.

mod format;
mod head_stage;
mod kv;
mod plan;
mod seeded;
mod shape;
mod weights;

pub use crate::saturation::{
    OUT_OF_RANGE, Q16_LIMIT_BITS, RESIDUAL_LIMIT_BITS, SCORE_LIMIT_BITS, Saturation, WIDE_LIMIT_BITS,
};
pub(crate) use format::Planes;
pub use format::{GROUP_FRACTION_BITS, VALUE_TABLE, WeightFormat};
pub use head_stage::HeadStage;
pub use kv::KvRows;
pub use plan::{Epilogue, Op, Plan};
pub use seeded::{SeededHeads, SeededLayers, seeded_plan, seeded_plan_with};
pub use shape::Shape;
pub use weights::{Attention, Gate, Layer, Linear, LongRope, Norm, Scale, WeightSource, Weights};

/// The most rows in one step. A longer prompt takes several steps, which changes no bit.
pub const MAX_STEP_ROWS: usize = 128;

/// A layer that slides keeps this many positions besides its window. A whole step is written before any of its rows
/// attends, and a sequence can go back this far.
pub const SPARE_POSITIONS: u32 = 2 * MAX_STEP_ROWS as u32;

/// Names the KV cache of one sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Slot(pub u64);

/// One token of a step. Prefill is many rows of one slot; a batch is one row each of many slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Row {
    /// The sequence that the token belongs to.
    pub slot: Slot,
    /// The row attends to positions `0..=position` of its slot.
    pub position: u32,
    /// The token's id.
    pub token: u32,
    /// Whether the step's output holds this row's logits.
    pub wants_logits: bool,
    /// Whether it takes the steps of [`LongRope`]. All positions of a slot agree in this.
    pub long_rope: bool,
}
