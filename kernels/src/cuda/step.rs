//! The launches of a decode step.

use super::launch::{offset, word};
use super::product::{Finish, Product};
use super::{Address, Function, KvLayout, Launch, ModelLayout, PAGE_POSITIONS};
use crate::decode::{Epilogue, Op, Plan, Row, Saturation, Shape, Slot};

/// The size of `Row` of `step.cuh`.
pub(super) const ROW_WORDS: usize = 3;
/// Attention is split over the context until it has about this many blocks, which fill a large device.
pub(super) const MAX_SPLIT_BLOCKS: usize = 1024;
const MAX_SPLITS: usize = 32;
/// Up to this many pages, one launch for attention costs less than the three of a split.
const MAX_UNSPLIT_PAGES: usize = 2;
const ATTENTION_THREADS: usize = 256;

/// What the kernels read to learn a step's rows. `page_table` gives the address of a slot's list of pages.
pub fn row_table(rows: &[Row], page_table: impl Fn(Slot) -> Address) -> Vec<u64> {
    let mut selected = (0..).zip(rows).filter(|(_, row)| row.wants_logits).map(|(index, _)| index);
    let entry = |row: &Row| -> [u64; ROW_WORDS] {
        let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        [page_table(row.slot), pair(row.token, row.position), pair(selected.next().unwrap_or(0), row.long_rope.into())]
    };
    rows.iter().flat_map(entry).collect()
}

/// All that the launches of a step depend on. Steps of equal shape can replay one captured graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StepShape {
    rows: usize,
    logit_rows: usize,
    attention_splits: usize,
}

impl StepShape {
    /// The shape of a step of one or more rows.
    pub fn of(model: &Shape, rows: &[Row]) -> Self {
        let pages = rows.iter().map(|row| row.position / PAGE_POSITIONS + 1).max().expect("a step has a row") as usize;
        let room = (MAX_SPLIT_BLOCKS / (rows.len() * model.heads)).clamp(1, MAX_SPLITS);
        Self {
            rows: rows.len(),
            logit_rows: rows.iter().filter(|row| row.wants_logits).count(),
            // A power of two, so that a growing context needs few graphs.
            attention_splits: if pages <= MAX_UNSPLIT_PAGES { 1 } else { pages.next_power_of_two().min(room) },
        }
    }

    /// What to launch, in order.
    pub fn launches(self, plan: &Plan, layout: &ModelLayout) -> Vec<Launch> {
        let registers = &layout.registers;
        let hidden = plan.shape().hidden;
        let flags = offset(registers.logits, self.logit_rows * plan.shape().vocabulary * size_of::<i32>());
        let mut step = Step {
            plan,
            layout,
            kv: KvLayout::of(plan),
            rows: self.rows,
            residual: registers.residual,
            flags,
            launches: Vec::new(),
        };
        for &op in plan.ops() {
            match op {
                Op::Embed { linear } => step.embed(linear),
                Op::Norm { norm, rotates } => {
                    step.norm(Function::RMS_NORM, norm, [step.residual, registers.activation], rotates)
                }
                Op::Quantize { width, exponent, rotates, check } => {
                    let addresses = step.stage_addresses([registers.wide, registers.activation], [0; 2]);
                    step.per_row(
                        Function::QUANTIZE,
                        width,
                        &addresses,
                        &[exponent, rotates.into(), check.flag()].map(i32::cast_unsigned),
                    );
                }
                Op::AddNorm { norm } => step.norm(Function::ADD_NORM, norm, [registers.wide, step.residual], false),
                Op::Linear { linear, epilogue } => step.linear(linear, epilogue),
                Op::Rope { layer } => step.rope(layer),
                Op::Attend { layer } => step.attend(layer, self.attention_splits),
                Op::Select if self.logit_rows == 0 => break,
                Op::Select if self.logit_rows == self.rows => {}
                Op::Select => {
                    step.rows = self.logit_rows;
                    step.per_row(
                        Function::SELECT_ROWS,
                        hidden,
                        &[registers.rows, step.residual, registers.selected, flags],
                        &[],
                    );
                    step.residual = registers.selected;
                }
            }
        }
        step.launches
    }
}

struct Step<'a> {
    plan: &'a Plan,
    layout: &'a ModelLayout,
    kv: Vec<KvLayout>,
    rows: usize,
    residual: Address,
    flags: Address,
    launches: Vec<Launch>,
}

impl Step<'_> {
    /// A kernel of `stages.cu`: a block for each row, with a thread for every eight values.
    fn per_row(&mut self, function: Function, width: usize, addresses: &[Address], more_words: &[u32]) {
        let threads = (width / 8).next_multiple_of(32).min(1024);
        self.launches.push(Launch::new(
            function,
            self.rows,
            threads,
            addresses,
            &[&[word(width)], more_words].concat(),
        ));
    }

    fn embed(&mut self, index: usize) {
        let r = &self.layout.registers;
        let at = &self.layout.linears[index];
        let linear = &self.plan.linears()[index];
        let function = if linear.format.is_rotated() { Function::EMBED } else { Function::EMBED_GROUPED };
        let words = [linear.row_words() / 4, linear.format.descriptor()].map(word);
        self.per_row(function, linear.inputs, &[r.rows, at.values, at.scales, self.residual, self.flags], &words);
    }

    /// Those of `Stage` in `stages.cu`.
    fn stage_addresses(&self, [input, out]: [Address; 2], [gain, epsilon]: [Address; 2]) -> [Address; 8] {
        let r = &self.layout.registers;
        [input, r.packed, out, r.activation_exponents, r.activation_multipliers, self.flags, gain, epsilon]
    }

    fn norm(&mut self, function: Function, index: usize, input_and_out: [Address; 2], rotates: bool) {
        let at = &self.layout.norms[index];
        let addresses = self.stage_addresses(input_and_out, [at.gain, at.epsilon]);
        // Selecting rows has checked them already.
        let flag = if self.residual == self.layout.registers.selected { 0 } else { Saturation::Residual.flag() };
        let words = [self.plan.norms()[index].exponent, rotates.into(), flag].map(i32::cast_unsigned);
        self.per_row(function, self.plan.shape().hidden, &addresses, &words);
    }

    fn linear(&mut self, index: usize, epilogue: Epilogue) {
        let r = &self.layout.registers;
        let at = &self.layout.linears[index];
        let linear = &self.plan.linears()[index];
        let n = linear.outputs();
        let (finish, out, out_stride) = match epilogue {
            Epilogue::Qkv { first } => {
                (Finish::Saturated, offset(r.qkv, first * size_of::<i32>()), self.plan.shape().qkv_width())
            }
            Epilogue::Residual => (Finish::Residual, self.residual, n),
            Epilogue::Wide => (Finish::Wide, r.wide, n),
            Epilogue::Glu => (Finish::Glu, r.wide, n),
            Epilogue::Logits => (Finish::Saturated, r.logits, n),
        };
        let product = Product {
            m: self.rows,
            k: linear.inputs,
            n,
            out_stride,
            format: linear.format,
            finish,
            a: r.activation,
            b: at.values,
            out,
            scales: at.scales,
            exponents: r.activation_exponents,
            multipliers: r.activation_multipliers,
            gate_table: self.layout.gate_table(),
        };
        self.launches.push(product.launch());
    }

    fn rope(&mut self, layer: usize) {
        let r = &self.layout.registers;
        let shape = self.plan.shape();
        let at = &self.layout.attentions[layer];
        let stage = word(self.plan.attentions()[layer].head_stage.number());
        let (rows, cache) = self.cache(layer);
        let addresses =
            [rows, r.qkv, at.head_stage, at.rope_steps, self.layout.tables, r.query, r.query_exponents, self.flags];
        let words = [&cache[..], &[word(self.rows), shape.query_bits().cast_unsigned(), stage]].concat();
        let warps = self.rows * (shape.heads + 2 * shape.kv_heads);
        self.launches.push(Launch::new(Function::ROPE, warps.div_ceil(4), 4 * 32, &addresses, &words));
    }

    fn attend(&mut self, layer: usize, splits: usize) {
        let r = &self.layout.registers;
        let heads = self.rows * self.plan.shape().heads;
        let (rows, cache) = self.cache(layer);
        let addresses = [rows, r.query, r.query_exponents, self.layout.tables, r.split_tops, r.split_sums, r.wide];
        let words = [&cache[..], &[self.plan.attentions()[layer].window, word(splits)]].concat();
        let launch = |function, blocks| Launch::new(function, blocks, ATTENTION_THREADS, &addresses, &words);
        if splits == 1 {
            self.launches.push(launch(Function::ATTEND, heads));
        } else {
            self.launches.push(launch(Function::ATTEND_SPLIT_TOPS, heads * splits));
            self.launches.push(launch(Function::ATTEND_SPLIT_SUMS, heads * splits));
            self.launches.push(launch(Function::ATTEND_SPLIT_MEAN, heads));
        }
    }

    /// The table of rows that leads to a layer's pages, and `Cache` of `attention.cu`.
    fn cache(&self, layer: usize) -> (Address, [u32; 6]) {
        let shape = self.plan.shape();
        let find = |(kind, kv): (usize, &KvLayout)| Some((kind, kv.position_bytes(), kv.layer_offset(layer)?));
        let (kind, position_bytes, layer_offset) =
            self.kv.iter().enumerate().find_map(find).expect("each layer has pages");
        let rows = offset(self.layout.registers.rows, kind * self.rows * ROW_WORDS * size_of::<u64>());
        (rows, [shape.heads, shape.kv_heads, shape.head_dim, shape.key_len(), position_bytes, layer_offset].map(word))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::decode::{MAX_STEP_ROWS, seeded_plan};

    const LARGEST: Shape = Shape {
        layers: 1,
        hidden: 1 << 14,
        intermediate: 1 << 16,
        heads: 256,
        kv_heads: 256,
        head_dim: 256,
        vocabulary: 1 << 19,
        context: 1 << 19,
        wide_keys: false,
    };

    fn row(slot: usize, position: u32, wants_logits: bool) -> Row {
        Row { slot: Slot(slot as u64), position, token: 7, wants_logits, long_rope: slot == 2 }
    }

    #[test]
    fn a_whole_generation_needs_five_graphs() {
        let model = Shape { heads: 32, kv_heads: 8, ..LARGEST };
        let mut shapes: Vec<_> =
            (0..1 << 19).map(|position| StepShape::of(&model, &[row(0, position, true)])).collect();
        shapes.dedup();
        assert_eq!(shapes.iter().map(|shape| shape.attention_splits).collect::<Vec<_>>(), [1, 4, 8, 16, 32]);
    }

    #[test]
    fn the_largest_model_fits_the_grid_and_the_split_registers() {
        let plan = seeded_plan(LARGEST, 1, 0, true).unwrap();
        let layout = ModelLayout::new(&plan, 0);
        for count in 1..=MAX_STEP_ROWS {
            let rows: Vec<_> = (0..count).map(|slot| row(slot, (1 << 19) - 1, slot % 2 == 0)).collect();
            for launch in StepShape::of(&LARGEST, &rows).launches(&plan, &layout) {
                assert!(launch.threads <= 1024 && launch.threads % 32 == 0, "{launch:?}");
                assert!(launch.function != Function::ATTEND_SPLIT_SUMS || launch.blocks as usize <= MAX_SPLIT_BLOCKS);
            }
        }
    }

    #[test]
    fn the_row_table_lists_the_rows_that_want_logits_first() {
        let table = row_table(&[row(1, 4, false), row(1, 5, true), row(2, 0, true)], |slot| 1000 * slot.0);
        assert_eq!(table, [1000, 4 << 32 | 7, 1, 1000, 5 << 32 | 7, 2, 2000, 7, 1 << 32]);
    }
}
