//! Where a model's constants and registers lie in its one allocation.
//!
//! Registers are sized for the largest step, so their addresses never change under a captured graph.

use std::io;

use super::launch::offset;
use super::step::{MAX_SPLIT_BLOCKS, ROW_WORDS};
use super::{Address, KvLayout};
use crate::decode::{HeadStage, MAX_STEP_ROWS, Plan, Shape};
use crate::fixed::BLOCK;
use crate::tables::{Table, tables};

/// Weights pass through host memory in pieces of at most this size.
const UPLOAD_PIECE_BYTES: usize = 1 << 20;
const ALIGNMENT_BYTES: usize = 256;

pub(super) struct LinearAddresses {
    pub(super) values: Address,
    pub(super) scales: Address,
}

pub(super) struct NormAddresses {
    pub(super) gain: Address,
    pub(super) epsilon: Address,
}

pub(super) struct AttentionAddresses {
    pub(super) head_stage: Address,
    pub(super) rope_steps: Address,
}

/// The registers of [`crate::decode::Op`], and the kernels' own scratch memory.
pub(super) struct Registers {
    pub(super) rows: Address,
    pub(super) residual: Address,
    /// `residual` after [`crate::decode::Op::Select`].
    pub(super) selected: Address,
    pub(super) packed: Address,
    pub(super) activation: Address,
    pub(super) activation_exponents: Address,
    pub(super) activation_multipliers: Address,
    pub(super) qkv: Address,
    pub(super) query: Address,
    pub(super) query_exponents: Address,
    pub(super) split_tops: Address,
    pub(super) split_sums: Address,
    pub(super) wide: Address,
    /// Each row's flags follow the step's last logit.
    pub(super) logits: Address,
}

/// The addresses of everything that a decode step uses, except the KV cache.
pub struct ModelLayout {
    pub(super) linears: Vec<LinearAddresses>,
    pub(super) norms: Vec<NormAddresses>,
    pub(super) attentions: Vec<AttentionAddresses>,
    pub(super) tables: Address,
    pub(super) registers: Registers,
    size_bytes: usize,
}

impl ModelLayout {
    /// The size of the allocation that the plan needs.
    pub fn size_bytes(plan: &Plan) -> usize {
        Self::new(plan, 0).size_bytes
    }

    /// Lays the plan out in an allocation that starts at `base`.
    pub fn new(plan: &Plan, base: Address) -> Self {
        let mut size_bytes = 0;
        let mut take = |bytes: usize| {
            let address = offset(base, size_bytes);
            size_bytes += bytes.next_multiple_of(ALIGNMENT_BYTES);
            address
        };
        let linears = plan.linears().iter().map(|linear| LinearAddresses {
            values: take(linear.size_bytes() as usize),
            scales: take(size_of_val(&linear.scales[..])),
        });
        let linears = linears.collect();
        let norms = plan.norms().iter().map(|norm| NormAddresses {
            gain: take(size_of_val(&norm.gain[..])),
            epsilon: take(size_of_val(&norm.epsilon)),
        });
        let norms = norms.collect();
        let attentions = plan.attentions().iter().map(|attention| AttentionAddresses {
            head_stage: take(size_of_val(&attention.head_stage.words()[..])),
            rope_steps: take(2 * size_of_val(&attention.rope_steps[..])),
        });
        let attentions = attentions.collect();
        let tables = take(3 * size_of::<Table>());
        let registers = Registers::new(plan.shape(), take);
        Self { linears, norms, attentions, tables, registers, size_bytes }
    }

    /// Where a step's [`super::row_table`]s go: one for each [`KvLayout`], with no gap.
    pub fn rows(&self) -> Address {
        self.registers.rows
    }

    /// Where a step leaves the logits of the rows that want them, and then each row's flags.
    pub fn results(&self) -> Address {
        self.registers.logits
    }

    pub(super) fn gate_table(&self) -> Address {
        offset(self.tables, size_of::<Table>())
    }

    /// Calls `write` with each piece of the plan's constants, and the address where it belongs.
    pub fn write_constants<E: From<io::Error>>(
        &self,
        plan: &Plan,
        mut write: impl FnMut(Address, &[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let tables = tables();
        write(self.tables, bytemuck::cast_slice(&[tables.exp2, *plan.gate().table(), tables.sine]))?;
        for (norm, at) in plan.norms().iter().zip(&self.norms) {
            write(at.gain, bytemuck::cast_slice(&norm.gain))?;
            write(at.epsilon, &norm.epsilon.to_le_bytes())?;
        }
        for (attention, at) in plan.attentions().iter().zip(&self.attentions) {
            write(at.rope_steps, bytemuck::cast_slice(&[attention.steps(false), attention.steps(true)].concat()))?;
            if attention.head_stage != HeadStage::Plain {
                write(at.head_stage, bytemuck::cast_slice(&attention.head_stage.words()))?;
            }
        }
        for (linear, at) in plan.linears().iter().zip(&self.linears) {
            write(at.scales, bytemuck::cast_slice(&linear.scales))?;
            let row_bytes = linear.row_words() * size_of::<u32>();
            let piece_rows = UPLOAD_PIECE_BYTES / row_bytes;
            for first in (0..linear.outputs()).step_by(piece_rows) {
                let piece = linear.read_rows(first..linear.outputs().min(first + piece_rows))?;
                write(offset(at.values, first * row_bytes), bytemuck::cast_slice(&piece))?;
            }
        }
        Ok(())
    }
}

impl Registers {
    fn new(shape: &Shape, mut take: impl FnMut(usize) -> Address) -> Self {
        let widest = shape.hidden.max(shape.intermediate).max(shape.query_width());
        let split_tops = take(MAX_SPLIT_BLOCKS * size_of::<[i32; 2]>());
        let split_sums = take(MAX_SPLIT_BLOCKS * (shape.head_dim + 2) * size_of::<i64>());
        let mut per_row = |bytes: usize| take(MAX_STEP_ROWS * bytes);
        Self {
            split_tops,
            split_sums,
            rows: per_row(KvLayout::MAX_KINDS * ROW_WORDS * size_of::<u64>()),
            residual: per_row(shape.hidden * size_of::<i64>()),
            selected: per_row(shape.hidden * size_of::<i64>()),
            packed: per_row(widest * size_of::<i32>()),
            activation: per_row(widest),
            activation_multipliers: per_row(widest / BLOCK * size_of::<i32>()),
            activation_exponents: per_row(size_of::<i32>()),
            qkv: per_row(shape.qkv_width() * size_of::<i32>()),
            query: per_row(shape.heads * shape.key_len() * size_of::<i16>()),
            query_exponents: per_row(shape.heads * size_of::<i32>()),
            wide: per_row(widest * size_of::<i64>()),
            logits: per_row((shape.vocabulary + 1) * size_of::<i32>()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::decode::{SeededHeads, SeededLayers, WeightFormat, seeded_plan_with};

    #[test]
    fn constants_go_in_small_pieces_that_do_not_overlap() {
        let shape = Shape {
            layers: 2,
            hidden: 576,
            intermediate: 1536,
            heads: 9,
            kv_heads: 3,
            head_dim: 64,
            vocabulary: 4000,
            context: 8,
            wide_keys: false,
        };
        let layers =
            SeededLayers { heads: SeededHeads::Biases, formats: WeightFormat::ALL.into(), ..SeededLayers::default() };
        let plan = seeded_plan_with(&layers, shape, 1, 0, true).unwrap();
        let layout = ModelLayout::new(&plan, 4096);
        let mut pieces = Vec::new();
        let record = |address, bytes: &[u8]| {
            assert!(bytes.len() <= UPLOAD_PIECE_BYTES);
            pieces.push(address..offset(address, bytes.len()));
            io::Result::Ok(())
        };
        layout.write_constants(&plan, record).unwrap();

        pieces.sort_by_key(|piece| piece.start);
        assert!(pieces.windows(2).all(|pair| pair[0].end <= pair[1].start));
        assert!(pieces[0].start == 4096 && pieces[pieces.len() - 1].end <= layout.registers.split_tops);
        assert!(pieces.iter().map(|piece| piece.end - piece.start).sum::<u64>() > plan.weight_bytes());
    }
}
