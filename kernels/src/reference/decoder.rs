//! An interpreter of decode plans: the definition of each [`Op`].

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::attention::{PackedHead, attend};
use super::stages::{Activation, add_biases, embed, head_norm, linear, rms_norm, rope, rotate, swiglu};
use crate::Arithmetic;
use crate::decode::{Epilogue, KvRows, Op, Plan, Row, Slot};
use crate::fixed::{KEY_BITS, RESIDUAL_MAX, VALUE_BITS, saturate};

/// The key and value at each position, for one head of one layer.
type HeadCache = Vec<(PackedHead, PackedHead)>;

/// Runs a plan one row at a time, which shows that no row depends on its batch.
pub struct Decoder {
    plan: Arc<Plan>,
    weights: Vec<Vec<i8>>,
    /// Indexed `[layer][kv head]`.
    slots: HashMap<Slot, Vec<Vec<HeadCache>>>,
}

#[derive(Default)]
struct Registers {
    residual: Vec<i64>,
    activation: Activation,
    qkv: Vec<i32>,
    query: Vec<PackedHead>,
    wide: Vec<i64>,
    logits: Vec<i32>,
}

impl Decoder {
    /// Reads the plan's weights into memory.
    pub fn new(plan: Arc<Plan>) -> io::Result<Self> {
        // The only version that is defined.
        let Arithmetic::V1 = plan.arithmetic();
        let weights = plan.linears().iter().map(|linear| linear.read_rows(0..linear.outputs()));
        Ok(Self { weights: weights.collect::<io::Result<_>>()?, plan, slots: HashMap::new() })
    }

    /// Runs one token. Returns its logits in Q16, or nothing if it wants none.
    pub fn run(&mut self, row: Row) -> Vec<i32> {
        let plan = Arc::clone(&self.plan);
        let shape = plan.shape();
        let mut r = Registers::default();
        for &op in plan.ops() {
            match op {
                Op::Embed { linear } => {
                    let token = row.token as usize;
                    let weights = &self.weights[linear][token * shape.hidden..][..shape.hidden];
                    r.residual = embed(weights, plan.linears()[linear].scales[token]);
                }
                Op::Norm { norm } => r.activation = rms_norm(&r.residual, &plan.norms()[norm]),
                Op::Rotate { width, exponent } => r.activation = rotate(&r.wide[..width], exponent),
                Op::Linear { linear, epilogue } => self.linear(linear, epilogue, &mut r),
                Op::Rope { layer } => r.query = self.rope(layer, row, &r.qkv),
                Op::Attend { layer } => {
                    let caches = &self.slot(row.slot)[layer];
                    let group = shape.heads / shape.kv_heads;
                    let heads = r.query.iter().enumerate();
                    r.wide = heads.flat_map(|(head, query)| attend(query, &caches[head / group])).collect();
                }
                Op::Select if row.wants_logits => {}
                Op::Select => break,
            }
        }
        r.logits
    }

    /// Caches the row's keys and values, and returns its queries.
    fn rope(&mut self, layer: usize, row: Row, qkv: &[i32]) -> Vec<PackedHead> {
        let plan = Arc::clone(&self.plan);
        let shape = plan.shape();
        let stage = &plan.head_stages()[layer];
        let head = |index: usize| {
            let head = &qkv[index * shape.head_dim..][..shape.head_dim];
            let head = stage.biases(shape, index).map_or(head.to_vec(), |biases| add_biases(head, biases, 1));
            stage.norm(shape, index).map(|norm| head_norm(&head, norm)).unwrap_or(head)
        };
        let turned = |index| rope(&head(index), row.position, plan.rope_steps());
        for (index, cache) in (shape.heads..).zip(&mut self.slot(row.slot)[layer]) {
            let key = turned(index);
            let key = stage.biases(shape, index).map(|biases| add_biases(&key, biases, -1)).unwrap_or(key);
            cache.truncate(row.position as usize);
            cache.push((PackedHead::new(&key, KEY_BITS), PackedHead::new(&head(index + shape.kv_heads), VALUE_BITS)));
        }
        (0..shape.heads).map(|index| PackedHead::new(&turned(index), shape.query_bits())).collect()
    }

    fn linear(&self, index: usize, epilogue: Epilogue, r: &mut Registers) {
        let scales = &self.plan.linears()[index].scales;
        let outputs = |fraction_bits| linear(&self.weights[index], scales, &r.activation, fraction_bits);
        let saturated_q16 = || outputs(16).into_iter().map(saturate).collect::<Vec<_>>();
        match epilogue {
            Epilogue::Qkv => r.qkv = saturated_q16(),
            Epilogue::Logits => r.logits = saturated_q16(),
            Epilogue::SwiGlu => r.wide = saturated_q16().chunks_exact(2).map(|pair| swiglu(pair[0], pair[1])).collect(),
            Epilogue::Residual => {
                for (residual, output) in r.residual.iter_mut().zip(outputs(24)) {
                    *residual = (*residual + output).clamp(-RESIDUAL_MAX, RESIDUAL_MAX);
                }
            }
        }
    }

    /// Copies out positions that the slot holds.
    pub fn read_kv(&self, slot: Slot, positions: Range<u32>) -> KvRows {
        let mut rows = KvRows::zeroed(self.plan.shape(), positions.start..positions.start);
        for layer in &self.slots[&slot] {
            for position in positions.clone() {
                for (key, value) in layer.iter().map(|head| &head[position as usize]) {
                    rows.keys.extend(&key.values);
                    rows.values.extend(&value.values);
                    rows.key_exponents.push(key.exponent as u8);
                    rows.value_exponents.push(value.exponent as u8);
                }
            }
        }
        KvRows { positions, ..rows }
    }

    /// Makes `rows` the last positions of the slot.
    pub fn write_kv(&mut self, slot: Slot, rows: &KvRows) {
        let shape = *self.plan.shape();
        let head = |values: &[i16], exponents: &[u8], index: usize| PackedHead {
            values: values[index * shape.head_dim..][..shape.head_dim].to_vec(),
            exponent: exponents[index].into(),
        };
        for (layer, caches) in self.slot(slot).iter_mut().enumerate() {
            for (kv_head, cache) in caches.iter_mut().enumerate() {
                cache.truncate(rows.positions.start as usize);
                cache.extend(rows.positions.clone().map(|position| {
                    let index = rows.head_index(&shape, layer, position, kv_head);
                    (head(&rows.keys, &rows.key_exponents, index), head(&rows.values, &rows.value_exponents, index))
                }));
            }
        }
    }

    /// Frees the slot's cache.
    pub fn release(&mut self, slot: Slot) {
        self.slots.remove(&slot);
    }

    fn slot(&mut self, slot: Slot) -> &mut Vec<Vec<HeadCache>> {
        let shape = self.plan.shape();
        self.slots.entry(slot).or_insert_with(|| vec![vec![Vec::new(); shape.kv_heads]; shape.layers])
    }
}
