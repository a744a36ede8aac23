//! The model, written once as a straight list of operations.

use super::{HeadStage, Linear, Norm, Shape, Weights};
use crate::{Arithmetic, Refusal};

/// One coarse operation, applied to every row of a step.
///
/// Each row has these registers: `residual` (i64 Q24), `activation` (i16 with one exponent),
/// `qkv` (i32 Q16), `query` (i16 with an exponent per head), `wide` (i64) and `logits` (i32 Q16).
/// [`crate::reference::Decoder`] defines every operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "`linear` and `norm` index the plan's lists of those")]
pub enum Op {
    /// The token's row of a matrix, rotated back → `residual`.
    Embed { linear: usize },
    /// RMSNorm of `residual`, rotated → `activation`.
    Norm { norm: usize },
    /// The first `width` values of `wide`, which stand for `wide * 2^exponent`, rotated → `activation`.
    Rotate { width: usize, exponent: i32 },
    /// A matrix times `activation`.
    Linear { linear: usize, epilogue: Epilogue },
    /// Applies the layer's [`HeadStage`] to `qkv`, then turns and packs it → `query`, and the layer's
    /// cache at the row's position.
    Rope { layer: usize },
    /// `query` against the layer's cache → `wide`, in Q24.
    Attend { layer: usize },
    /// Drops the rows that want no logits. Only `residual` is kept.
    Select,
}

/// What becomes of the outputs of an [`Op::Linear`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Epilogue {
    /// Saturated Q16 → `qkv`.
    Qkv,
    /// Q24, added to `residual`.
    Residual,
    /// Each pair of saturated Q16 outputs is a gate and an up → `wide`, in Q32.
    SwiGlu,
    /// Saturated Q16 → `logits`.
    Logits,
}

/// A decode step whose dimensions and constants have been checked.
pub struct Plan {
    arithmetic: Arithmetic,
    shape: Shape,
    ops: Vec<Op>,
    linears: Vec<Linear>,
    norms: Vec<Norm>,
    head_stages: Vec<HeadStage>,
    rope_steps: Vec<u32>,
}

impl Plan {
    /// The step over these weights.
    pub fn new(shape: Shape, weights: Weights) -> Result<Self, Refusal> {
        shape.check()?;
        let Weights { embedding, layers, final_norm, head, rope_steps } = weights;
        if layers.len() != shape.layers || rope_steps.len() != shape.head_dim / 2 {
            return Err(Refusal::ShapeMismatch(format!("the layers or RoPE steps do not match {shape:?}")));
        }
        let Shape { hidden, intermediate, vocabulary, .. } = shape;
        let mut plan = Self {
            arithmetic: Arithmetic::CURRENT,
            shape,
            ops: Vec::new(),
            linears: Vec::new(),
            norms: Vec::new(),
            head_stages: Vec::new(),
            rope_steps,
        };

        let embedding = plan.add_matrix(embedding, vocabulary, hidden)?;
        plan.ops.push(Op::Embed { linear: embedding });
        for (layer, block) in layers.into_iter().enumerate() {
            plan.norm(block.attention_norm)?;
            plan.linear(block.qkv, shape.qkv_width(), hidden, Epilogue::Qkv)?;
            plan.rope(layer, block.head_stage)?;
            plan.ops.push(Op::Attend { layer });
            plan.ops.push(Op::Rotate { width: shape.query_width(), exponent: -24 });
            plan.linear(block.output, hidden, shape.query_width(), Epilogue::Residual)?;

            plan.norm(block.feed_forward_norm)?;
            plan.linear(block.gate_up, 2 * intermediate, hidden, Epilogue::SwiGlu)?;
            plan.ops.push(Op::Rotate { width: intermediate, exponent: -32 });
            plan.linear(block.down, hidden, intermediate, Epilogue::Residual)?;
        }
        plan.ops.push(Op::Select);
        plan.norm(final_norm)?;
        match head {
            Some(head) => plan.linear(head, vocabulary, hidden, Epilogue::Logits)?,
            None => plan.ops.push(Op::Linear { linear: embedding, epilogue: Epilogue::Logits }),
        }
        Ok(plan)
    }

    /// The same plan in another version of the arithmetic, such as the one that a receipt names.
    pub fn with_arithmetic(self, arithmetic: Arithmetic) -> Self {
        Self { arithmetic, ..self }
    }

    /// The arithmetic that defines the result. It is the current one unless another was asked for.
    pub fn arithmetic(&self) -> Arithmetic {
        self.arithmetic
    }

    /// The model's dimensions.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The operations, in order.
    pub fn ops(&self) -> &[Op] {
        &self.ops
    }

    /// Every matrix. A tied head is listed once.
    pub fn linears(&self) -> &[Linear] {
        &self.linears
    }

    /// Every norm.
    pub fn norms(&self) -> &[Norm] {
        &self.norms
    }

    /// One for each layer.
    pub fn head_stages(&self) -> &[HeadStage] {
        &self.head_stages
    }

    /// See [`crate::tables::rope_steps`].
    pub fn rope_steps(&self) -> &[u32] {
        &self.rope_steps
    }

    /// The size of all int8 weights.
    pub fn weight_bytes(&self) -> u64 {
        self.linears.iter().map(|linear| linear.outputs() as u64 * linear.inputs as u64).sum()
    }

    fn linear(&mut self, matrix: Linear, outputs: usize, inputs: usize, epilogue: Epilogue) -> Result<(), Refusal> {
        let linear = self.add_matrix(matrix, outputs, inputs)?;
        self.ops.push(Op::Linear { linear, epilogue });
        Ok(())
    }

    fn add_matrix(&mut self, matrix: Linear, outputs: usize, inputs: usize) -> Result<usize, Refusal> {
        let index = self.linears.len();
        if (matrix.outputs(), matrix.inputs) != (outputs, inputs) {
            return Err(Refusal::ShapeMismatch(format!(
                "matrix {index} is {} × {}, but the model needs {outputs} × {inputs}",
                matrix.outputs(),
                matrix.inputs
            )));
        }
        if matrix.scales.iter().any(|scale| scale.multiplier < 0 || scale.shift.unsigned_abs() > 256) {
            return Err(Refusal::Invalid(format!("matrix {index} has a row scale out of range")));
        }
        self.linears.push(matrix);
        Ok(index)
    }

    fn rope(&mut self, layer: usize, stage: HeadStage) -> Result<(), Refusal> {
        if !stage.fits(&self.shape) {
            return Err(Refusal::Invalid(format!("the biases or head norms of layer {layer} are out of range")));
        }
        self.head_stages.push(stage);
        self.ops.push(Op::Rope { layer });
        Ok(())
    }

    fn norm(&mut self, norm: Norm) -> Result<(), Refusal> {
        let index = self.norms.len();
        if !norm.fits(self.shape.hidden) {
            return Err(Refusal::Invalid(format!("norm {index} has a gain or an epsilon out of range")));
        }
        self.norms.push(norm);
        self.ops.push(Op::Norm { norm: index });
        Ok(())
    }
}
