//! The model, written once as a straight list of operations.

use super::{Attention, Gate, Linear, Norm, SPARE_POSITIONS, Saturation, Shape, WeightFormat, Weights};
use crate::{Arithmetic, Refusal};

/// One coarse operation, applied to every row of a step.
///
/// Each row has these registers: `residual` (i64 Q24), `activation` (bytes, with a multiplier for each block and one
/// exponent), `qkv` (i32 Q16), `query` (i16 with an exponent per head), `wide` (i64) and `logits` (i32 Q16).
/// [`crate::reference::Decoder`] defines every operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "`linear` and `norm` index the plan's lists of those")]
pub enum Op {
    /// The token's row of a matrix, rotated back if need be → `residual`.
    Embed { linear: usize },
    /// RMSNorm of `residual`, rotated if the next matrix is → `activation`.
    Norm { norm: usize, rotates: bool },
    /// The first `width` values of `wide`, which stand for `wide * 2^exponent`, likewise → `activation`.
    /// `check` is what it means if they are marked as out of range.
    Quantize { width: usize, exponent: i32, rotates: bool, check: Saturation },
    /// A matrix times `activation`.
    Linear { linear: usize, epilogue: Epilogue },
    /// RMSNorm of `wide`, added to `residual`.
    AddNorm { norm: usize },
    /// Applies the layer's [`super::HeadStage`] to `qkv`, then turns and packs it → `query`, and the layer's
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
    Qkv {
        /// Where in `qkv` the outputs start.
        first: usize,
    },
    /// Q24, added to `residual`.
    Residual,
    /// Q24, saturated as the residual is → `wide`.
    Wide,
    /// Each pair of saturated Q16 outputs is a gate and an up → `wide`, in Q32.
    Glu,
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
    attentions: Vec<Attention>,
    gate: Gate,
}

impl Plan {
    /// The step over these weights.
    pub fn new(shape: Shape, weights: Weights) -> Result<Self, Refusal> {
        shape.check()?;
        let Weights { embedding, layers, final_norm, head, gate } = weights;
        if layers.len() != shape.layers {
            return Err(Refusal::ShapeMismatch(format!("the layers do not match {shape:?}")));
        }
        let Shape { hidden, intermediate, vocabulary, .. } = shape;
        let mut plan = Self {
            arithmetic: Arithmetic::CURRENT,
            shape,
            ops: Vec::new(),
            linears: Vec::new(),
            norms: Vec::new(),
            attentions: Vec::new(),
            gate,
        };

        let embedding = plan.add_matrix(embedding, vocabulary, hidden)?;
        plan.ops.push(Op::Embed { linear: embedding });
        for (layer, block) in layers.into_iter().enumerate() {
            plan.project_to_heads(block.attention_norm, block.qkv)?;
            plan.attend(layer, block.attention)?;
            plan.quantize(shape.query_width(), -24, Saturation::Scores, &block.output);
            plan.project_to_residual(block.output, shape.query_width(), block.output_norm)?;

            plan.norm(block.feed_forward_norm, block.gate_up.format)?;
            plan.linear(block.gate_up, 2 * intermediate, hidden, Epilogue::Glu)?;
            plan.quantize(intermediate, -32, Saturation::FeedForward, &block.down);
            plan.project_to_residual(block.down, intermediate, block.down_norm)?;
        }
        plan.ops.push(Op::Select);
        let head = match head {
            Some(head) => plan.add_matrix(head, vocabulary, hidden)?,
            None => embedding,
        };
        plan.norm(final_norm, plan.linears[head].format)?;
        plan.ops.push(Op::Linear { linear: head, epilogue: Epilogue::Logits });
        Ok(plan)
    }

    /// The same plan in another version of the arithmetic, such as the one that a receipt names.
    pub fn with_arithmetic(self, arithmetic: Arithmetic) -> Result<Self, Refusal> {
        if arithmetic == Arithmetic::CURRENT {
            return Ok(Self { arithmetic, ..self });
        }
        let is_in_version_1 = self.linears.iter().all(|linear| linear.format == WeightFormat::Int8)
            && self.attentions.iter().all(|attention| attention.window as usize >= self.shape.context)
            && !self.ops.iter().any(|op| matches!(op, Op::AddNorm { .. }))
            && self.short_context().is_none()
            && self.gate == Gate::Silu;
        if !is_in_version_1 {
            return Err(Refusal::Invalid("arithmetic 1 defines no result for this model".into()));
        }
        Ok(Self { arithmetic, shape: Shape { wide_keys: false, ..self.shape }, ..self })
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
    pub fn attentions(&self) -> &[Attention] {
        &self.attentions
    }

    /// The longest sequence that does not take the steps of [`super::LongRope`], if the model has those.
    pub fn short_context(&self) -> Option<u32> {
        self.attentions.iter().find_map(|attention| Some(attention.long_rope.as_ref()?.short_context))
    }

    /// The [`super::Row::long_rope`] of the rows that give the logits after this many tokens.
    pub fn takes_long_rope(&self, tokens: usize) -> bool {
        self.short_context().is_some_and(|short_context| tokens > short_context as usize)
    }

    /// The first position but 0 from which a sequence of this length can go on. For an earlier one, a layer that slides
    /// may have forgotten rows.
    pub fn earliest_resume(&self, positions: u32) -> u32 {
        let forgets = self.attentions.iter().any(|attention| attention.kept_positions() < positions as usize);
        if forgets { positions - SPARE_POSITIONS } else { 0 }
    }

    /// The size of the KV rows that a fabric keeps of a sequence of this length.
    pub fn kv_bytes(&self, positions: u64) -> u64 {
        let kept = self.attentions.iter().map(|attention| positions.min(attention.kept_positions() as u64));
        kept.sum::<u64>() * (self.shape.kv_bytes_per_position() / self.shape.layers as u64)
    }

    /// The function of every layer's gate.
    pub fn gate(&self) -> Gate {
        self.gate
    }

    /// The size of all matrices.
    pub fn weight_bytes(&self) -> u64 {
        self.linears.iter().map(Linear::size_bytes).sum()
    }

    fn project_to_heads(&mut self, norm: Norm, parts: Vec<Linear>) -> Result<(), Refusal> {
        let Shape { hidden, head_dim, .. } = self.shape;
        let outputs: usize = parts.iter().map(Linear::outputs).sum();
        let is_whole_heads = |part: &Linear| part.outputs() > 0 && part.outputs().is_multiple_of(head_dim);
        if outputs != self.shape.qkv_width() || !parts.iter().all(is_whole_heads) {
            let detail = format!("the projection to heads has {outputs} rows, not {}", self.shape.qkv_width());
            return Err(Refusal::ShapeMismatch(detail));
        }
        let norm = self.add_norm(norm)?;
        let mut first = 0;
        let mut is_rotated = None;
        for part in parts {
            let rotates = part.format.is_rotated();
            if is_rotated.replace(rotates) != Some(rotates) {
                self.ops.push(Op::Norm { norm, rotates });
            }
            let outputs = part.outputs();
            self.linear(part, outputs, hidden, Epilogue::Qkv { first })?;
            first += outputs;
        }
        Ok(())
    }

    fn project_to_residual(&mut self, matrix: Linear, inputs: usize, norm: Option<Norm>) -> Result<(), Refusal> {
        let Some(norm) = norm else { return self.linear(matrix, self.shape.hidden, inputs, Epilogue::Residual) };
        if norm.exponent > Norm::MAX_OUTPUT_EXPONENT {
            return Err(Refusal::Invalid(format!("norm {} has a gain out of range", self.norms.len())));
        }
        self.linear(matrix, self.shape.hidden, inputs, Epilogue::Wide)?;
        let norm = self.add_norm(norm)?;
        self.ops.push(Op::AddNorm { norm });
        Ok(())
    }

    fn quantize(&mut self, width: usize, exponent: i32, check: Saturation, next: &Linear) {
        self.ops.push(Op::Quantize { width, exponent, rotates: next.format.is_rotated(), check });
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
        let multipliers = if matrix.format == WeightFormat::Int8 { 0..=i32::MAX } else { 1..=1 };
        if matrix
            .scales
            .iter()
            .any(|scale| !multipliers.contains(&scale.multiplier) || scale.shift.unsigned_abs() > 256)
        {
            return Err(Refusal::Invalid(format!("matrix {index} has a row scale out of range")));
        }
        self.linears.push(matrix);
        Ok(index)
    }

    fn attend(&mut self, layer: usize, attention: Attention) -> Result<(), Refusal> {
        if !attention.head_stage.fits(&self.shape) {
            return Err(Refusal::Invalid(format!("the biases or head norms of layer {layer} are out of range")));
        }
        let has_all_pairs = [false, true].iter().all(|&long| attention.steps(long).len() == self.shape.head_dim / 2);
        let own_short_context = attention.long_rope.as_ref().map(|long| long.short_context);
        let differs = own_short_context.zip(self.short_context()).is_some_and(|(own, earlier)| own != earlier);
        if !has_all_pairs || differs || attention.window == 0 {
            return Err(Refusal::Invalid(format!(
                "the RoPE steps or the window of layer {layer} do not fit the model"
            )));
        }
        self.attentions.push(attention);
        self.ops.extend([Op::Rope { layer }, Op::Attend { layer }]);
        Ok(())
    }

    fn norm(&mut self, norm: Norm, next: WeightFormat) -> Result<(), Refusal> {
        let norm = self.add_norm(norm)?;
        self.ops.push(Op::Norm { norm, rotates: next.is_rotated() });
        Ok(())
    }

    fn add_norm(&mut self, norm: Norm) -> Result<usize, Refusal> {
        let index = self.norms.len();
        if !norm.fits(self.shape.hidden) {
            return Err(Refusal::Invalid(format!("norm {index} has a gain or an epsilon out of range")));
        }
        self.norms.push(norm);
        Ok(index)
    }
}
