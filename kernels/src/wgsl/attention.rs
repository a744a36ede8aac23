//! The operations of a step that touch the caches. A launch binds one segment of one slot.

use std::ops::Range;

use super::job::split;
use super::product::VECTOR_BYTES;
use super::step::{Step, VALUE_WORK};
use super::{Buffer, Cache, CachePiece, Shader};
use crate::decode::{HeadStage, Shape, Slot};

const TERM_BYTES: usize = 8;
/// What one channel of one key or value costs, in int8 multiply-adds.
const CHANNEL_WORK: usize = 16;

/// The rows of one slot.
struct SlotRows {
    slot: Slot,
    first_row: usize,
    positions: Range<usize>,
    long_rope: bool,
}

impl Step<'_> {
    pub(super) fn rope(&mut self, layer: usize) {
        let shape = *self.plan.shape();
        let Shape { heads, kv_heads, head_dim, .. } = shape;
        let cache = Cache::new(self.target, self.plan);
        let query_bits = shape.query_bits() as usize;
        let stage = &self.plan.attentions()[layer].head_stage;
        // A plain layer reads no constants, but every binding needs a buffer.
        let constants = if *stage == HeadStage::Plain { Buffer::Tables } else { Buffer::HeadStage { layer } };
        self.need_register(Buffer::Queries, heads * (2 * shape.key_len() + VECTOR_BYTES));
        for run in self.runs() {
            for piece in cache.layer_pieces(run.slot, layer, run.positions.clone()) {
                self.job.resident.push(cache.room_for(&piece));
                let first = piece.positions.start;
                let rows = piece.positions.len();
                let first_row = run.first_row + first - run.positions.start;
                self.launch(
                    Shader::Rope,
                    [heads + 2 * kv_heads, rows],
                    &[
                        heads,
                        kv_heads,
                        head_dim,
                        shape.key_len(),
                        query_bits,
                        first_row,
                        first,
                        piece.segment_start,
                        stage.number(),
                        usize::from(run.long_rope) * shape.layers + layer,
                    ],
                    &[Buffer::Tables, Buffer::Qkv, Buffer::Queries, piece.buffer, constants, Buffer::Flags],
                    rows * shape.qkv_width() * VALUE_WORK,
                );
            }
        }
    }

    /// Takes as many queries at once as have room for their terms.
    pub(super) fn attend(&mut self, layer: usize) {
        let shape = *self.plan.shape();
        self.need_register(Buffer::Wide, 8 * shape.query_width());
        for run in self.runs() {
            let queries = run.first_row * shape.heads..(run.first_row + run.positions.len()) * shape.heads;
            for batch in split(queries, self.target.slab_bytes / (TERM_BYTES * run.positions.end)) {
                self.attend_batch(layer, &run, batch);
            }
        }
    }

    fn attend_batch(&mut self, layer: usize, run: &SlotRows, queries: Range<usize>) {
        let shape = *self.plan.shape();
        let Shape { heads, kv_heads, head_dim, .. } = shape;
        let attention = &self.plan.attentions()[layer];
        let cache = Cache::new(self.target, self.plan);
        let position_of = |query: usize| run.positions.start + query / heads - run.first_row;
        let first_visible = attention.visible(position_of(queries.start) as u32).start;
        // The shaders count positions from the first segment that a query sees.
        let origin = first_visible - first_visible % cache.segment_positions(layer);
        let row_to_position = run.positions.start.wrapping_sub(run.first_row + origin);
        let seen = position_of(queries.end - 1) + 1 - origin;
        let count = queries.len();
        self.job.need_scratch(Buffer::Terms, count * seen * TERM_BYTES);
        self.job.need_scratch(Buffer::Divisors, count * VECTOR_BYTES);

        let window = attention.window as usize;
        let args = |segment: &Range<usize>| {
            [
                heads,
                kv_heads,
                head_dim,
                shape.key_len(),
                window,
                queries.start,
                row_to_position,
                seen,
                segment.start,
                segment.end,
            ]
        };
        let work = |segment: &Range<usize>| count * segment.len() * head_dim * CHANNEL_WORK;
        let pieces: Vec<_> = cache.layer_pieces(run.slot, layer, origin..origin + seen).collect();
        let segment_of = |piece: &CachePiece| piece.positions.start - origin..piece.positions.end - origin;
        for piece in &pieces {
            let segment = &segment_of(piece);
            let buffers = [Buffer::Queries, piece.buffer, Buffer::Terms];
            self.launch(Shader::AttendScore, [segment.len(), count], &args(segment), &buffers, work(segment));
        }
        let buffers = [Buffer::Tables, Buffer::Terms, Buffer::Divisors];
        self.launch(Shader::AttendWeigh, [count, 1], &args(&(0..seen)), &buffers, count * seen * VALUE_WORK);
        for piece in &pieces {
            let segment = &segment_of(piece);
            let buffers = [piece.buffer, Buffer::Terms, Buffer::Divisors, Buffer::Wide];
            self.launch(Shader::AttendMix, [head_dim / 4, count], &args(segment), &buffers, work(segment));
        }
    }

    fn runs(&self) -> Vec<SlotRows> {
        let mut next_row = 0;
        let runs = self.rows.chunk_by(|a, b| a.slot == b.slot).map(|rows| {
            let first_row = next_row;
            let first = rows[0].position as usize;
            next_row += rows.len();
            SlotRows {
                slot: rows[0].slot,
                first_row,
                positions: first..first + rows.len(),
                long_rope: rows[0].long_rope,
            }
        });
        runs.collect()
    }
}
