//! Runs a decode plan on all rows of a step at once, so that they share each pass over the weights.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;

use super::attention::{MAX_QUERIES, Query, attend};
use super::kv_cache::HeadCache;
use super::linear::{Activations, PackedLinears};
use super::simd::{Isa, with_simd};
use super::stages::{self, ActivationRow};
use crate::decode::{
    Attention, Epilogue, HeadStage, KvRows, Op, Plan, Q16_LIMIT_BITS, RESIDUAL_LIMIT_BITS, Row, Saturation, Shape,
    Slot, WIDE_LIMIT_BITS,
};
use crate::fixed::{BLOCK, KEY_BITS, VALUE_BITS};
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
    activations: Activations,
    qkv: Vec<i32>,
    /// Queries, keys and values, turned and packed. Each takes as much room as a key.
    heads: Vec<i16>,
    head_exponents: Vec<i32>,
    wide: Vec<i64>,
    /// The sines and then the cosines of each row's position.
    angles: Vec<i32>,
    /// The bit length of the values that the last stage measured.
    measured_bits: Vec<i32>,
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

    /// Runs one step. `out` gets the logits of the rows that want them, and then each row's [`Saturation`] flags.
    pub fn step(&mut self, rows: &[Row], out: &mut [i32]) {
        let plan = Arc::clone(&self.plan);
        let isa = self.isa;
        let hidden = plan.shape().hidden;
        let (logits, flags) = out.split_at_mut(out.len() - rows.len());
        flags.fill(0);
        // Which of the step's rows the registers hold.
        let mut held: Vec<usize> = (0..rows.len()).collect();
        for &op in plan.ops() {
            let count = held.len();
            let r = &mut self.registers;
            let mut limit = None;
            match op {
                Op::Embed { linear } => self.embed(linear, rows),
                Op::Norm { norm, rotates } => {
                    let norm = &plan.norms()[norm];
                    let input = &r.residual[..count * hidden];
                    activate(input, hidden, rotates, &mut r.activations, &mut r.measured_bits, |row, scratch, out| {
                        with_simd!(isa, |simd| stages::rms_norm(simd, row, norm, scratch, out))
                    });
                    limit = Some((RESIDUAL_LIMIT_BITS, Saturation::Residual));
                }
                Op::Quantize { width, exponent, rotates, check } => {
                    let input = &r.wide[..count * width];
                    activate(input, width, rotates, &mut r.activations, &mut r.measured_bits, |row, scratch, out| {
                        with_simd!(isa, |simd| stages::quantize(simd, row, exponent, scratch, out))
                    });
                    limit = Some((WIDE_LIMIT_BITS, check));
                }
                Op::Linear { linear, epilogue } => self.linear(linear, epilogue, count, logits),
                Op::AddNorm { norm } => {
                    self.add_norm(norm, count);
                    limit = Some((RESIDUAL_LIMIT_BITS, Saturation::Residual));
                }
                Op::Rope { layer } => {
                    self.compute_angles(layer, rows);
                    self.turn_and_pack(layer, count);
                    self.append_to_caches(layer, rows);
                    limit = Some((Q16_LIMIT_BITS, Saturation::Heads));
                }
                Op::Attend { layer } => self.attend(layer, rows),
                Op::Select if logits.is_empty() => break,
                Op::Select => {
                    held.retain(|&index| rows[index].wants_logits);
                    for (place, &index) in held.iter().enumerate() {
                        r.residual.copy_within(index * hidden..(index + 1) * hidden, place * hidden);
                    }
                }
            }
            let Some((limit_bits, check)) = limit else { continue };
            for (&index, _) in held.iter().zip(&self.registers.measured_bits).filter(|&(_, &bits)| bits > limit_bits) {
                flags[index] |= check.flag();
            }
        }
    }

    fn embed(&mut self, index: usize, rows: &[Row]) {
        let linear = &self.plan.linears()[index];
        let residuals = sized(&mut self.registers.residual, rows.len() * linear.inputs).chunks_mut(linear.inputs);
        for (row, residual) in rows.iter().zip(residuals) {
            let mut weights = self.weights.get(index).column(row.token as usize);
            let scale = linear.scales[row.token as usize];
            with_simd!(self.isa, |simd| stages::embed(simd, &mut weights, linear.format.is_rotated(), scale, residual));
        }
    }

    /// Those of the layer before serve again if it has the same steps.
    fn compute_angles(&mut self, layer: usize, rows: &[Row]) {
        let attentions = self.plan.attentions();
        let attention = &attentions[layer];
        if layer > 0 && [false, true].iter().all(|&long| attentions[layer - 1].steps(long) == attention.steps(long)) {
            return;
        }
        let head_dim = self.plan.shape().head_dim;
        let all_angles = sized(&mut self.registers.angles, rows.len() * head_dim);
        for (row, angles) in rows.iter().zip(all_angles.chunks_mut(head_dim)) {
            for (i, &step) in attention.steps(row.long_rope).iter().enumerate() {
                (angles[i], angles[i + head_dim / 2]) = tables().sin_cos(row.position.wrapping_mul(step));
            }
        }
    }

    fn linear(&mut self, index: usize, epilogue: Epilogue, count: usize, logits: &mut [i32]) {
        let isa = self.isa;
        let r = &mut self.registers;
        let linear = &self.plan.linears()[index];
        let weights = self.weights.get(index);
        let input = &r.activations;
        let width = linear.outputs();
        match epilogue {
            Epilogue::Qkv { .. } | Epilogue::Logits => {
                let out = if let Epilogue::Qkv { first } = epilogue {
                    let stride = self.plan.shape().qkv_width();
                    sized(&mut r.qkv, count * stride).chunks_mut(stride).map(|row| &mut row[first..][..width]).collect()
                } else {
                    logits.chunks_mut(width).collect()
                };
                weights.product(input, &linear.scales, out, 1, |outputs, out| {
                    with_simd!(isa, |simd| outputs.store_q16(simd, out));
                });
            }
            Epilogue::Residual | Epilogue::Wide => {
                let out = sized(if epilogue == Epilogue::Wide { &mut r.wide } else { &mut r.residual }, count * width);
                if epilogue == Epilogue::Wide {
                    out.fill(0);
                }
                weights.product(input, &linear.scales, out.chunks_mut(width).collect(), 1, |outputs, out| {
                    with_simd!(isa, |simd| outputs.add_to_residual(simd, out));
                });
            }
            Epilogue::Glu => {
                let table = self.plan.gate().table();
                let out = sized(&mut r.wide, count * width / 2).chunks_mut(width / 2).collect();
                weights.product(input, &linear.scales, out, 2, |outputs, out| {
                    with_simd!(isa, |simd| outputs.glu(simd, table, out));
                });
            }
        }
    }

    fn add_norm(&mut self, norm: usize, count: usize) {
        let isa = self.isa;
        let r = &mut self.registers;
        let norm = &self.plan.norms()[norm];
        let hidden = self.plan.shape().hidden;
        let per_row =
            (r.wide.par_chunks(hidden), r.residual.par_chunks_mut(hidden), sized(&mut r.measured_bits, count));
        per_row.into_par_iter().with_min_len(MIN_ROWS_PER_TASK).for_each_init(
            || vec![0; hidden],
            |scratch, (output, residual, bits)| {
                *bits = with_simd!(isa, stages::add_norm(output, norm, scratch, residual))
            },
        );
    }

    fn turn_and_pack(&mut self, layer: usize, count: usize) {
        let isa = self.isa;
        let shape = self.plan.shape();
        let r = &mut self.registers;
        let head_dim = shape.head_dim;
        let heads = shape.qkv_width() / head_dim;
        let stage = &self.plan.attentions()[layer].head_stage;
        let per_row = (
            r.qkv.par_chunks_mut(shape.qkv_width()),
            r.angles.par_chunks(head_dim),
            sized(&mut r.heads, count * heads * shape.key_len()).par_chunks_mut(heads * shape.key_len()),
            sized(&mut r.head_exponents, count * heads).par_chunks_mut(heads),
            sized(&mut r.measured_bits, count),
        );
        per_row.into_par_iter().with_min_len(MIN_ROWS_PER_TASK).for_each(|(qkv, angles, packed, exponents, bits)| {
            with_simd!(isa, {
                *bits = apply_head_stage(qkv, shape, stage);
                let heads = qkv.chunks_exact_mut(head_dim).zip(packed.chunks_exact_mut(shape.key_len())).zip(exponents);
                for (index, ((head, packed), exponent)) in heads.enumerate() {
                    let (bits, packed) = if index < shape.heads + shape.kv_heads {
                        stages::rope(head, angles);
                        (if index < shape.heads { shape.query_bits() } else { KEY_BITS }, packed)
                    } else {
                        (VALUE_BITS, &mut packed[..head_dim])
                    };
                    *exponent = stages::pack_head(head, bits, packed);
                }
            });
        });
    }

    fn append_to_caches(&mut self, layer: usize, rows: &[Row]) {
        let shape = self.plan.shape();
        let r = &self.registers;
        let head =
            |index: usize, len: usize| (&r.heads[index * shape.key_len()..][..len], r.head_exponents[index] as u8);
        for (index, row) in rows.iter().enumerate() {
            let first_key = index * (shape.heads + 2 * shape.kv_heads) + shape.heads;
            let caches = &mut caches(&mut self.slots, &self.plan, row.slot)[layer * shape.kv_heads..][..shape.kv_heads];
            for (key, cache) in (first_key..).zip(caches) {
                cache.write(
                    row.position as usize,
                    head(key, shape.key_len()),
                    head(key + shape.kv_heads, shape.head_dim),
                );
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
            let values = &r.heads[packed * shape.key_len()..][..shape.key_len()];
            let exponent = r.head_exponents[packed];
            let visible = self.plan.attentions()[layer].visible(rows[row].position);
            by_kv_head[head / group].push(Query { values, exponent, visible, out });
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

    /// Copies out positions that the slot holds. Those that a layer has forgotten are zeros.
    pub fn read_kv(&self, slot: Slot, positions: Range<u32>) -> KvRows {
        let shape = self.plan.shape();
        let mut rows = KvRows::zeroed(shape, positions.clone());
        for (index, cache) in self.slots[&slot].iter().enumerate() {
            for position in positions.clone() {
                let head = rows.head_index(shape, index / shape.kv_heads, position, index % shape.kv_heads);
                let (key, value) = rows.head_mut(shape, head);
                (rows.key_exponents[head], rows.value_exponents[head]) = cache.read(position as usize, key, value);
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
                let (key, value) = rows.head(shape, head);
                cache.write(position as usize, (key, rows.key_exponents[head]), (value, rows.value_exponents[head]));
            }
        }
    }

    /// Frees the slot's cache.
    pub fn release(&mut self, slot: Slot) {
        self.slots.remove(&slot);
    }
}

/// Returns the bit length of a row's heads, before or after the stage, whichever is more.
#[inline(always)]
fn apply_head_stage(qkv: &mut [i32], shape: &Shape, stage: &HeadStage) -> i32 {
    let bits_before = stages::magnitude_bits(qkv);
    if matches!(stage, HeadStage::Plain) {
        return bits_before;
    }
    for (index, head) in qkv.chunks_exact_mut(shape.head_dim).enumerate() {
        stages::add_biases(head, stage.biases(shape, index).unwrap_or_default());
        if let Some(norm) = stage.norm(shape, index) {
            stages::head_norm(head, norm);
        }
    }
    bits_before.max(stages::magnitude_bits(qkv))
}

fn caches<'a>(slots: &'a mut HashMap<Slot, Vec<HeadCache>>, plan: &Plan, slot: Slot) -> &'a mut [HeadCache] {
    let of_layer = |attention: &Attention| {
        let kept_positions = attention.kept_positions();
        (0..plan.shape().kv_heads).map(move |_| HeadCache::new(kept_positions))
    };
    slots.entry(slot).or_insert_with(|| plan.attentions().iter().flat_map(of_layer).collect())
}

/// Fills the activation of each row of `input` with `stage(row, scratch, out)`, which returns the row's bit length.
fn activate(
    input: &[i64],
    width: usize,
    rotates: bool,
    activations: &mut Activations,
    measured_bits: &mut Vec<i32>,
    stage: impl Fn(&[i64], &mut [i32], ActivationRow<'_>) -> i32 + Sync,
) {
    let count = input.len() / width;
    let per_row = (
        input.par_chunks(width),
        sized(&mut activations.bytes, input.len()).par_chunks_mut(width),
        sized(&mut activations.widened, input.len()).par_chunks_mut(width),
        sized(&mut activations.multipliers, input.len() / BLOCK).par_chunks_mut(width / BLOCK),
        sized(&mut activations.exponents, count),
        sized(measured_bits, count),
    );
    per_row.into_par_iter().with_min_len(MIN_ROWS_PER_TASK).for_each_init(
        || vec![0; width],
        |scratch, (row, bytes, widened, multipliers, exponent, bits)| {
            *bits = stage(row, scratch, ActivationRow { rotates, bytes, widened, multipliers, exponent });
        },
    );
}
