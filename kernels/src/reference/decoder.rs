//! An interpreter of decode plans: the definition of each [`Op`].

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::attention::{PackedHead, attend};
use super::cache::{HeadCache, SlotCache};
use super::stages::{self, Activation};
use super::v1;
use crate::Arithmetic;
use crate::decode::{
    Epilogue, KvRows, Op, Plan, Q16_LIMIT_BITS, RESIDUAL_LIMIT_BITS, Row, Saturation, Slot, WIDE_LIMIT_BITS,
};
use crate::fixed::{KEY_BITS, RESIDUAL_MAX, VALUE_BITS, saturate};

/// Runs a plan one row at a time, which shows that no row depends on its batch.
pub struct Decoder {
    plan: Arc<Plan>,
    weights: Vec<Vec<u32>>,
    slots: HashMap<Slot, SlotCache>,
}

#[derive(Default)]
struct Registers {
    residual: Vec<i64>,
    activation: Activation,
    qkv: Vec<i32>,
    query: Vec<PackedHead>,
    wide: Vec<i64>,
    logits: Vec<i32>,
    flags: i32,
}

impl Decoder {
    /// Reads the plan's weights into memory.
    pub fn new(plan: Arc<Plan>) -> io::Result<Self> {
        let weights = plan.linears().iter().map(|linear| linear.read_rows(0..linear.outputs()));
        Ok(Self { weights: weights.collect::<io::Result<_>>()?, plan, slots: HashMap::new() })
    }

    /// Runs one step. Returns the Q16 logits of the rows that want them, and then each row's [`Saturation`] flags.
    pub fn step(&mut self, rows: &[Row]) -> Vec<i32> {
        let (logits, flags): (Vec<_>, Vec<_>) = rows.iter().map(|&row| self.run(row)).unzip();
        [logits.concat(), flags].concat()
    }

    fn run(&mut self, row: Row) -> (Vec<i32>, i32) {
        let cache = self.slots.entry(row.slot).or_insert_with(|| SlotCache::new(self.plan.shape()));
        match self.plan.arithmetic() {
            Arithmetic::V1 => (v1::run(&self.plan, &self.weights, cache, row), 0),
            Arithmetic::V2 => run(&self.plan, &self.weights, cache, row),
        }
    }

    /// Copies out positions that the slot holds.
    pub fn read_kv(&self, slot: Slot, positions: Range<u32>) -> KvRows {
        self.slots[&slot].read(self.plan.shape(), positions)
    }

    /// Makes `rows` the last positions of the slot.
    pub fn write_kv(&mut self, slot: Slot, rows: &KvRows) {
        let shape = self.plan.shape();
        self.slots.entry(slot).or_insert_with(|| SlotCache::new(shape)).write(shape, rows);
    }

    /// Frees the slot's cache.
    pub fn release(&mut self, slot: Slot) {
        self.slots.remove(&slot);
    }
}

fn run(plan: &Plan, weights: &[Vec<u32>], cache: &mut SlotCache, row: Row) -> (Vec<i32>, i32) {
    let shape = plan.shape();
    let mut r = Registers::default();
    for &op in plan.ops() {
        match op {
            Op::Embed { linear } => r.residual = stages::embed(&plan.linears()[linear], &weights[linear], row.token),
            Op::Norm { norm, rotates } => {
                check(&r.residual, RESIDUAL_LIMIT_BITS, Saturation::Residual, &mut r.flags);
                let norm = &plan.norms()[norm];
                r.activation = stages::quantize(&stages::rms_norm(&r.residual, norm), norm.exponent, rotates);
            }
            Op::Quantize { width, exponent, rotates, check: cause } => {
                check(&r.wide[..width], WIDE_LIMIT_BITS, cause, &mut r.flags);
                r.activation = stages::quantize(&r.wide[..width], exponent, rotates);
            }
            Op::Linear { linear, epilogue } => run_linear(plan, linear, &weights[linear], epilogue, &mut r),
            Op::AddNorm { norm } => {
                check(&r.wide, RESIDUAL_LIMIT_BITS, Saturation::Residual, &mut r.flags);
                stages::add_to_residual(&mut r.residual, &stages::output_norm(&r.wide, &plan.norms()[norm]));
            }
            Op::Rope { layer } => turn_and_cache(plan, layer, row, &mut cache.0[layer], &mut r),
            Op::Attend { layer } => {
                let visible = plan.attentions()[layer].visible(row.position);
                let group = shape.heads / shape.kv_heads;
                let of_head = |(head, query): (usize, _)| attend(query, &cache.0[layer][head / group][visible.clone()]);
                r.wide = r.query.iter().enumerate().flat_map(of_head).collect();
            }
            Op::Select if row.wants_logits => {}
            Op::Select => break,
        }
    }
    (r.logits, r.flags)
}

fn check<T: Copy + Into<i64>>(values: &[T], limit_bits: i32, cause: Saturation, flags: &mut i32) {
    if values.iter().any(|&value| value.into().abs() >= 1 << limit_bits) {
        *flags |= cause.flag();
    }
}

fn run_linear(plan: &Plan, linear: usize, weights: &[u32], epilogue: Epilogue, r: &mut Registers) {
    let outputs = |fraction_bits| stages::linear(&plan.linears()[linear], weights, &r.activation, fraction_bits);
    let saturated_q16 = || outputs(16).into_iter().map(saturate).collect::<Vec<_>>();
    match epilogue {
        Epilogue::Qkv { first } => r.qkv = [&r.qkv[..first], &saturated_q16()].concat(),
        Epilogue::Logits => r.logits = saturated_q16(),
        Epilogue::Glu => {
            let gate = plan.gate().table();
            r.wide = saturated_q16().chunks_exact(2).map(|pair| stages::glu(gate, pair[0], pair[1])).collect();
        }
        Epilogue::Wide => r.wide = outputs(24).into_iter().map(|x| x.clamp(-RESIDUAL_MAX, RESIDUAL_MAX)).collect(),
        Epilogue::Residual => {
            let outputs = outputs(24);
            stages::add_to_residual(&mut r.residual, &outputs);
        }
    }
}

fn turn_and_cache(plan: &Plan, layer: usize, row: Row, caches: &mut [HeadCache], r: &mut Registers) {
    let shape = plan.shape();
    let attention = &plan.attentions()[layer];
    let heads = stages::staged_heads(shape, &attention.head_stage, &r.qkv);
    for values in heads.iter().chain([&r.qkv]) {
        check(values, Q16_LIMIT_BITS, Saturation::Heads, &mut r.flags);
    }
    let pack = if shape.wide_keys { PackedHead::wide } else { PackedHead::new };
    let turned =
        |index: usize, bits| pack(&stages::rope(&heads[index], row.position, attention.steps(row.long_rope)), bits);
    r.query = (0..shape.heads).map(|index| turned(index, shape.query_bits())).collect();
    for (index, cache) in (shape.heads..).zip(caches) {
        cache.truncate(row.position as usize);
        cache.push((turned(index, KEY_BITS), PackedHead::new(&heads[index + shape.kv_heads], VALUE_BITS)));
    }
}
