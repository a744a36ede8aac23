//! The launches of a decode step.

use super::launch::word;
use super::product::{Finish, Product};
use super::{Address, Function, KvLayout, Launch, ModelLayout, PAGE_POSITIONS};
use crate::decode::{Epilogue, Op, Plan, Row, Shape, Slot};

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
        [page_table(row.slot), u64::from(row.token) | u64::from(row.position) << 32, selected.next().unwrap_or(0)]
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
        let (registers, hidden) = (&layout.registers, plan.shape().hidden);
        let mut step = Step { plan, layout, rows: self.rows, residual: registers.residual, launches: Vec::new() };
        for &op in plan.ops() {
            match op {
                Op::Embed { linear } => {
                    let at = &layout.linears[linear];
                    step.per_row(Function::EMBED, hidden, &[registers.rows, at.values, at.scales, step.residual], &[]);
                }
                Op::Norm { norm } => {
                    let (at, exponent) = (&layout.norms[norm], plan.norms()[norm].exponent);
                    step.activate(Function::RMS_NORM, step.residual, [at.gain, at.epsilon], hidden, exponent);
                }
                Op::Rotate { width, exponent } => {
                    step.activate(Function::ROTATE, registers.wide, [0; 2], width, exponent)
                }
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
                        &[registers.rows, step.residual, registers.selected],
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
    rows: usize,
    residual: Address,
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

    fn activate(
        &mut self,
        function: Function,
        input: Address,
        [gain, epsilon]: [Address; 2],
        width: usize,
        exponent: i32,
    ) {
        let r = &self.layout.registers;
        let addresses = [input, r.rotated, r.activation, r.activation_exponents, gain, epsilon];
        self.per_row(function, width, &addresses, &[exponent.cast_unsigned()]);
    }

    fn linear(&mut self, index: usize, epilogue: Epilogue) {
        let (r, at, linear) = (&self.layout.registers, &self.layout.linears[index], &self.plan.linears()[index]);
        let (finish, out) = match epilogue {
            Epilogue::Qkv => (Finish::Saturated, r.qkv),
            Epilogue::Residual => (Finish::Residual, self.residual),
            Epilogue::SwiGlu => (Finish::SwiGlu, r.wide),
            Epilogue::Logits => (Finish::Saturated, r.logits),
        };
        let product = Product {
            // An activation is two planes of bytes.
            m: 2 * self.rows,
            k: linear.inputs,
            n: linear.outputs(),
            finish,
            a: r.activation,
            b: at.values,
            out,
            scales: at.scales,
            exponents: r.activation_exponents,
            tables: self.layout.tables,
        };
        self.launches.push(product.launch());
    }

    fn rope(&mut self, layer: usize) {
        let (r, shape) = (&self.layout.registers, self.plan.shape());
        let (stage, constants) = (word(self.plan.head_stages()[layer].number()), self.layout.head_stages[layer]);
        let addresses =
            [r.rows, r.qkv, constants, self.layout.rope_steps, self.layout.tables, r.query, r.query_exponents];
        let words = [&self.cache(layer)[..], &[word(self.rows), shape.query_bits().cast_unsigned(), stage]].concat();
        let warps = self.rows * (shape.heads + 2 * shape.kv_heads);
        self.launches.push(Launch::new(Function::ROPE, warps.div_ceil(4), 4 * 32, &addresses, &words));
    }

    fn attend(&mut self, layer: usize, splits: usize) {
        let (r, heads) = (&self.layout.registers, self.rows * self.plan.shape().heads);
        let addresses = [r.rows, r.query, r.query_exponents, self.layout.tables, r.split_tops, r.split_sums, r.wide];
        let words = [&self.cache(layer)[..], &[word(splits)]].concat();
        let launch = |function, blocks| Launch::new(function, blocks, ATTENTION_THREADS, &addresses, &words);
        if splits == 1 {
            self.launches.push(launch(Function::ATTEND, heads));
        } else {
            self.launches.push(launch(Function::ATTEND_SPLIT_TOPS, heads * splits));
            self.launches.push(launch(Function::ATTEND_SPLIT_SUMS, heads * splits));
            self.launches.push(launch(Function::ATTEND_SPLIT_MEAN, heads));
        }
    }

    /// `Cache` of `attention.cu`.
    fn cache(&self, layer: usize) -> [u32; 5] {
        let (shape, kv) = (self.plan.shape(), KvLayout::new(self.plan.shape()));
        [shape.heads, shape.kv_heads, shape.head_dim, kv.position_bytes(), layer * kv.record_bytes()].map(word)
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
    };

    fn row(slot: usize, position: u32, wants_logits: bool) -> Row {
        Row { slot: Slot(slot as u64), position, token: 7, wants_logits }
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
        assert_eq!(table, [1000, 4 << 32 | 7, 1, 1000, 5 << 32 | 7, 2, 2000, 7, 0]);
    }
}
