//! The inputs of a conformance case, as short recipes.

use serde::Deserialize;

use crate::decode::{Plan, Row, SeededLayers, Shape, Slot, seeded_plan_with};
use crate::random::{self, random64};
use crate::{Dtype, Refusal, Tensor, Values};

/// One case of the corpus.
#[derive(Clone, Debug, Deserialize)]
pub struct Case {
    /// Unique in the corpus.
    pub name: String,
    /// What to run.
    #[serde(flatten)]
    pub input: Input,
    /// The [`Refusal::code`] that the case must give in place of an output.
    pub refusal: Option<String>,
}

/// What a case runs.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Input {
    /// The product of two tensors.
    Gemm(TensorRecipe, TensorRecipe),
    /// The softmax of one.
    Softmax(TensorRecipe),
    /// Steps of a seeded model.
    Decode(DecodeCase),
}

/// Describes a tensor.
#[derive(Clone, Debug, Deserialize)]
pub struct TensorRecipe {
    dtype: Dtype,
    shape: Vec<usize>,
    #[serde(flatten)]
    fill: Fill,
    /// Values that then replace those at the given offsets.
    #[serde(default)]
    set: Vec<(usize, Number)>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Fill {
    /// Exactly these values, whatever the shape says.
    Data(Vec<Number>),
    /// These values, repeated.
    Tile(Vec<Number>),
    /// A seed for [`random::int8s`].
    Int8s(u64),
    /// A seed and exponents for [`random::floats`].
    Floats(u64, [i32; 2]),
}

/// JSON has no NaN or infinity, so those are text.
#[derive(Clone, Debug, Deserialize)]
#[serde(untagged)]
enum Number {
    Finite(f64),
    Named(String),
}

impl Number {
    fn value(&self) -> f32 {
        match self {
            Self::Finite(value) => *value as f32,
            Self::Named(name) => name.parse().expect("the corpus names only NaN and infinities"),
        }
    }
}

impl TensorRecipe {
    /// Makes the tensor.
    pub fn build(&self) -> Result<Tensor, Refusal> {
        let count = self.shape.iter().product();
        let mut values: Vec<f32> = match &self.fill {
            Fill::Data(numbers) => numbers.iter().map(Number::value).collect(),
            Fill::Tile(numbers) => numbers.iter().map(Number::value).cycle().take(count).collect(),
            Fill::Int8s(seed) => random::int8s(*seed, count).into_iter().map(f32::from).collect(),
            Fill::Floats(seed, exponents) => random::floats(*seed, count, *exponents),
        };
        for (offset, number) in &self.set {
            values[*offset] = number.value();
        }
        let values = match self.dtype {
            Dtype::Int8 => Values::Int8(values.into_iter().map(|value| value as i8).collect()),
            Dtype::Int32 => Values::Int32(values.into_iter().map(|value| value as i32).collect()),
            Dtype::Float32 => Values::Float32(values),
        };
        Tensor::new(self.shape.clone(), values)
    }
}

/// Steps of a seeded model. The output is every step's logits and flags, and every copied cache, in order.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DecodeCase {
    /// The model's dimensions.
    pub shape: Shape,
    /// Seeds the weights and the tokens.
    pub seed: u64,
    /// See [`crate::decode::seeded_plan`].
    pub spread_bits: u32,
    /// Whether the head is the embedding.
    pub tied_head: bool,
    /// What its layers have.
    #[serde(default)]
    pub layers: SeededLayers,
    /// What happens, in order.
    pub steps: Vec<DecodeStep>,
}

/// One action of a [`DecodeCase`].
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DecodeStep {
    /// One step. Each entry is a slot, a first position, a number of rows, and how many of the
    /// last of those want logits.
    Run(Vec<(u64, u32, u32, u32)>),
    /// Reads a range of positions from the first slot and writes it to the second.
    Copy(u64, u64, [u32; 2]),
}

impl DecodeCase {
    /// The model.
    pub fn plan(&self) -> Result<Plan, Refusal> {
        seeded_plan_with(&self.layers, self.shape, self.seed, self.spread_bits, self.tied_head)
    }

    /// The rows of a [`DecodeStep::Run`]. If the model has LongRoPE, the odd slots take it.
    pub fn rows(&self, runs: &[(u64, u32, u32, u32)]) -> Vec<Row> {
        let rows = |&(slot, first, count, with_logits): &(u64, u32, u32, u32)| {
            (first..first + count).map(move |position| Row {
                slot: Slot(slot),
                position,
                token: (random64(self.seed ^ slot, position.into()) % self.shape.vocabulary as u64) as u32,
                wants_logits: position + with_logits >= first + count,
                long_rope: self.layers.short_context.is_some() && slot % 2 == 1,
            })
        };
        runs.iter().flat_map(rows).collect()
    }
}
