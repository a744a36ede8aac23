//! Runs a decode plan on all rows of a step at once, so that they share each pass over the weights.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;

use super::attention::{MAX_QUERIES, Query, attend};
use super::gemm_i8::PackedLinears;
use super::kv_cache::HeadCache;
use super::simd::{Isa, with_simd};
use super::stages;
use crate::decode::{Epilogue, HeadStage, KvRows, Op, Plan, Row, Shape, Slot};
use crate::fixed::{KEY_BITS, VALUE_BITS};
use crate::tables::tables;

/// A row's own stages take microseconds, so a thread is given several rows.
const MIN_ROWS_PER_TASK: usize = 4;

/// A model's packed weights and the caches of its sequences.
pub struct Decoder {
    isa: Isa,
    plan: Arc<Plan>,
    weights: PackedLinears,
    /// Indexed `[layer * kv_heads + kv head]`.
    slots: HashMap<Slot, Vec<HeadCache>>,
    registers: Registers,
}

/// The registers of every row, row after row. They keep their memory between steps.
#[derive(Default)]
struct Registers {
    residual: Vec<i64>,
    activation: Vec<i16>,
    activation_exponents: Vec<i32>,
    qkv: Vec<i32>,
    /// Queries, keys and values, turned and packed.
    heads: Vec<i16>,
    head_exponents: Vec<i32>,
    wide: Vec<i64>,
    /// The sines and then the cosines of each row's position.
    angles: Vec<i32>,
}

/// The first `len` values of a register, which never shrinks.
fn sized<T: Clone + Default>(register: &mut Vec<T>, len: usize) -> &mut [T] {
    if register.len() < len {
        register.resize(len, T::default());
    }
    &mut register[..len]
}

impl Decoder {
    /// Reads and packs the plan's weights.
    pub fn new(isa: Isa, plan: Arc<Plan>) -> io::Result<Self> {
        let weights = PackedLinears::new(isa, plan.linears())?;
        Ok(Self { isa, plan, weights, slots: HashMap::new(), registers: Registers::default() })
    }

    /// Runs one step. `logits` has a row for each row that wants one.
    pub fn step(&mut self, rows: &[Row], logits: &mut [i32]) {
        let plan = Arc::clone(&self.plan);
        let isa = self.isa;
        let hidden = plan.shape().hidden;
        self.compute_angles(rows);
        let mut count = rows.len();
        for &op in plan.ops() {
            let r = &mut self.registers;
            match op {
                Op::Embed { linear } => {
                    for (row, residual) in rows.iter().zip(sized(&mut r.residual, count * hidden).chunks_mut(hidden)) {
                        let token = row.token as usize;
                        let weights = self.weights.get(linear).column(token);
                        let scale = plan.linears()[linear].scales[token];
                        with_simd!(isa, |simd| stages::embed(simd, weights, scale, residual));
                    }
                }
                Op::Norm { norm } => {
                    let input = &r.residual[..count * hidden];
                    activate(input, hidden, &mut r.activation, &mut r.activation_exponents, |row, scratch, out| {
                        with_simd!(isa, |simd| stages::rms_norm(simd, row, &plan.norms()[norm], scratch, out))
                    });
                }
                Op::Rotate { width, exponent } => {
                    let input = &r.wide[..count * width];
                    activate(input, width, &mut r.activation, &mut r.activation_exponents, |row, scratch, out| {
                        exponent + with_simd!(isa, |simd| stages::rotate(simd, row, scratch, out))
                    });
                }
                Op::Linear { linear, epilogue } => self.linear(linear, epilogue, count, logits),
                Op::Rope { layer } => {
                    self.turn_and_pack(layer, count);
                    self.append_to_caches(layer, rows);
                }
                Op::Attend { layer } => self.attend(layer, rows),
                Op::Select if logits.is_empty() => return,
                Op::Select => {
                    count = 0;
                    for (index, _) in rows.iter().enumerate().filter(|(_, row)| row.wants_logits) {
                        r.residual.copy_within(index * hidden..(index + 1) * hidden, count * hidden);
                        count += 1;
                    }
                }
            }
        }
    }

    fn compute_angles(&mut self, rows: &[Row]) {
        let head_dim = self.plan.shape().head_dim;
        for (row, angles) in
            rows.iter().zip(sized(&mut self.registers.angles, rows.len() * head_dim).chunks_mut(head_dim))
        {
            for (i, &step) in self.plan.rope_steps().iter().enumerate() {
                (angles[i], angles[i + head_dim / 2]) = tables().sin_cos(row.position.wrapping_mul(step));
            }
        }
    }

    fn linear(&mut self, index: usize, epilogue: Epilogue, count: usize, logits: &mut [i32]) {
        let isa = self.isa;
        let r = &mut self.registers;
        let tables = tables();
        let linear = &self.plan.linears()[index];
        let weights = self.weights.get(index);
        let input = r.activation[..count * linear.inputs].as_chunks().0;
        let exponents = &r.activation_exponents;
        let scales = &linear.scales;
        let len = count * linear.outputs();
        match epilogue {
            Epilogue::Qkv | Epilogue::Logits => {
                let out = if epilogue == Epilogue::Qkv { sized(&mut r.qkv, len) } else { logits };
                weights.product(input, out, 1, |row, col, sums, out| {
                    with_simd!(isa, |simd| stages::store_q16(simd, sums, &scales[col..], exponents[row], out));
                });
            }
            Epilogue::Residual => weights.product(input, &mut r.residual[..len], 1, |row, col, sums, out| {
                with_simd!(isa, |simd| stages::add_to_residual(simd, sums, &scales[col..], exponents[row], out));
            }),
            Epilogue::SwiGlu => weights.product(input, sized(&mut r.wide, len / 2), 2, |row, col, sums, out| {
                with_simd!(isa, |simd| stages::swiglu(simd, tables, sums, &scales[col..], exponents[row], out));
            }),
        }
    }

    fn turn_and_pack(&mut self, layer: usize, count: usize) {
        let isa = self.isa;
        let shape = self.plan.shape();
        let r = &mut self.registers;
        let width = shape.qkv_width();
        let head_dim = shape.head_dim;
        let stage = &self.plan.head_stages()[layer];
        let per_row = (
            r.qkv[..count * width].par_chunks_mut(width),
            r.angles.par_chunks(head_dim),
            sized(&mut r.heads, count * width).par_chunks_mut(width),
            sized(&mut r.head_exponents, count * width / head_dim).par_chunks_mut(width / head_dim),
        );
        per_row.into_par_iter().with_min_len(MIN_ROWS_PER_TASK).for_each(|(qkv, angles, packed, exponents)| {
            let heads = qkv.chunks_exact_mut(head_dim).zip(packed.chunks_exact_mut(head_dim)).zip(exponents);
            with_simd!(
                isa,
                for (index, ((head, packed), exponent)) in heads.enumerate() {
                    let bits = turn(head, index, shape, stage, angles);
                    *exponent = stages::pack_narrow(head, bits, 0, packed);
                }
            );
        });
    }

    fn append_to_caches(&mut self, layer: usize, rows: &[Row]) {
        let shape = self.plan.shape();
        let r = &self.registers;
        let head = |index: usize| (&r.heads[index * shape.head_dim..][..shape.head_dim], r.head_exponents[index] as u8);
        for (index, row) in rows.iter().enumerate() {
            let first_key = index * (shape.heads + 2 * shape.kv_heads) + shape.heads;
            let caches = &mut caches(&mut self.slots, &self.plan, row.slot)[layer * shape.kv_heads..][..shape.kv_heads];
            for (key, cache) in (first_key..).zip(caches) {
                cache.write(row.position as usize, head(key), head(key + shape.kv_heads));
            }
        }
    }

    fn attend(&mut self, layer: usize, rows: &[Row]) {
        let shape = self.plan.shape();
        let r = &mut self.registers;
        let head_dim = shape.head_dim;
        let group = shape.heads / shape.kv_heads;
        let mut by_kv_head: Vec<Vec<Query<'_>>> = (0..shape.kv_heads).map(|_| Vec::new()).collect();
        for (index, out) in sized(&mut r.wide, rows.len() * shape.query_width()).chunks_mut(head_dim).enumerate() {
            let row = index / shape.heads;
            let head = index % shape.heads;
            let packed = row * (shape.heads + 2 * shape.kv_heads) + head;
            let values = &r.heads[packed * head_dim..][..head_dim];
            let exponent = r.head_exponents[packed];
            by_kv_head[head / group].push(Query { values, exponent, visible: rows[row].position as usize + 1, out });
        }
        // Tiles that read the same cache run one after another, while it is hot.
        let mut tiles = Vec::new();
        for (kv_head, queries) in by_kv_head.iter_mut().enumerate() {
            let mut queries = queries.as_mut_slice();
            for rows in rows.chunk_by(|a, b| a.slot == b.slot) {
                let cache = &self.slots[&rows[0].slot][layer * shape.kv_heads + kv_head];
                let sharing = queries.split_off_mut(..rows.len() * group).expect("each row has its queries");
                tiles.extend(sharing.chunks_mut(MAX_QUERIES).map(|queries| (queries, cache)));
            }
        }
        let tiles = tiles.into_par_iter().with_max_len(16);
        tiles.for_each_init(Vec::new, |scratch, (queries, cache)| attend(self.isa, queries, cache, scratch));
    }

    /// Copies out positions that the slot holds.
    pub fn read_kv(&self, slot: Slot, positions: Range<u32>) -> KvRows {
        let shape = self.plan.shape();
        let mut rows = KvRows::zeroed(shape, positions.clone());
        for (index, cache) in self.slots[&slot].iter().enumerate() {
            for position in positions.clone() {
                let head = rows.head_index(shape, index / shape.kv_heads, position, index % shape.kv_heads);
                let channels = head * shape.head_dim..(head + 1) * shape.head_dim;
                (rows.key_exponents[head], rows.value_exponents[head]) =
                    cache.read(position as usize, &mut rows.keys[channels.clone()], &mut rows.values[channels]);
            }
        }
        rows
    }

    /// Makes `rows` the last positions of the slot.
    pub fn write_kv(&mut self, slot: Slot, rows: &KvRows) {
        let shape = self.plan.shape();
        for (index, cache) in caches(&mut self.slots, &self.plan, slot).iter_mut().enumerate() {
            for position in rows.positions.clone() {
                let head = rows.head_index(shape, index / shape.kv_heads, position, index % shape.kv_heads);
                let channels = head * shape.head_dim..(head + 1) * shape.head_dim;
                let key = (&rows.keys[channels.clone()], rows.key_exponents[head]);
                cache.write(position as usize, key, (&rows.values[channels], rows.value_exponents[head]));
            }
        }
    }

    /// Frees the slot's cache.
    pub fn release(&mut self, slot: Slot) {
        self.slots.remove(&slot);
    }
}

/// Brings head `index` of `qkv` to its final Q16 values, and returns the bits that it is packed to.
#[inline(always)]
fn turn(head: &mut [i32], index: usize, shape: &Shape, stage: &HeadStage, angles: &[i32]) -> i32 {
    let biases = stage.biases(shape, index).unwrap_or_default();
    stages::apply_biases(head, biases, i32::saturating_add);
    if index >= shape.heads + shape.kv_heads {
        return VALUE_BITS;
    }
    if let Some(norm) = stage.norm(shape, index) {
        stages::head_norm(head, norm);
    }
    stages::rope(head, angles);
    if index < shape.heads {
        return shape.query_bits();
    }
    stages::apply_biases(head, biases, i32::saturating_sub);
    KEY_BITS
}

fn caches<'a>(slots: &'a mut HashMap<Slot, Vec<HeadCache>>, plan: &Plan, slot: Slot) -> &'a mut [HeadCache] {
    let count = plan.shape().layers * plan.shape().kv_heads;
    slots.entry(slot).or_insert_with(|| (0..count).map(|_| HeadCache::default()).collect())
}

/// Fills the activation of each row of `input` with `stage(row, scratch, out)`, which returns its exponent.
fn activate(
    input: &[i64],
    width: usize,
    activation: &mut Vec<i16>,
    exponents: &mut Vec<i32>,
    stage: impl Fn(&[i64], &mut [i32], &mut [i16]) -> i32 + Sync,
) {
    let outputs = sized(activation, input.len()).par_chunks_mut(width).zip(sized(exponents, input.len() / width));
    input
        .par_chunks(width)
        .zip(outputs)
        .with_min_len(MIN_ROWS_PER_TASK)
        .for_each_init(|| vec![0; width], |scratch, (row, (out, exponent))| *exponent = stage(row, scratch, out));
}
