//! The KV cache on the device, laid out as `heads.wgsl` says.
//!
//! Each layer of a slot has its own buffers, one for each segment of positions. The last one doubles
//! as it fills, so memory follows the tokens held and most contexts need one launch for each pass.
//! In a layer that slides, later segments take the buffers of earlier ones in turn.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::product::VECTOR_BYTES;
use super::{Buffer, Read, ShaderJob, Target, Write};
use crate::decode::{Attention, KvRows, Plan, Shape, Slot};

const MIN_POSITIONS: usize = 16;

/// The layout of one model's caches.
#[derive(Clone, Debug)]
pub struct Cache {
    shape: Shape,
    entry_bytes: usize,
    max_segment_positions: usize,
    /// For each layer.
    kept_positions: Vec<usize>,
}

/// Consecutive positions in one buffer of a cache.
#[derive(Clone, Debug)]
pub struct CachePiece {
    pub(super) buffer: Buffer,
    pub(super) positions: Range<usize>,
    pub(super) segment_start: usize,
    layer: usize,
}

impl Cache {
    /// For this model.
    pub fn new(target: Target, plan: &Plan) -> Self {
        let shape = *plan.shape();
        let entry_bytes = 2 * (shape.key_len() + shape.head_dim) + VECTOR_BYTES;
        Self {
            shape,
            entry_bytes,
            max_segment_positions: (target.part_bytes / (shape.kv_heads * entry_bytes)).max(1),
            kept_positions: plan.attentions().iter().map(Attention::kept_positions).collect(),
        }
    }

    /// The pieces that hold these positions of every layer.
    pub fn pieces(&self, slot: Slot, positions: Range<u32>) -> impl Iterator<Item = CachePiece> {
        let positions = positions.start as usize..positions.end as usize;
        (0..self.shape.layers).flat_map(move |layer| self.layer_pieces(slot, layer, positions.clone()))
    }

    /// Stores the piece's share of `rows`.
    pub fn write_job(&self, piece: &CachePiece, rows: &KvRows) -> ShaderJob<'static> {
        let mut bytes = Vec::with_capacity(self.size_bytes(piece));
        for head in self.heads(piece, rows) {
            let (key, value) = rows.head(&self.shape, head);
            bytes.extend_from_slice(cast_slice(key));
            bytes.extend_from_slice(cast_slice(value));
            let exponents = [rows.key_exponents[head], rows.value_exponents[head], 0, 0].map(u32::from);
            bytes.extend_from_slice(cast_slice(&exponents));
        }
        let write = Write { buffer: piece.buffer, offset: self.offset(piece), bytes: bytes.into() };
        ShaderJob { resident: vec![self.room_for(piece)], writes: vec![write], ..ShaderJob::default() }
    }

    /// Reads [`Self::size_bytes`] for [`Self::unpack`].
    pub fn read_job(&self, piece: &CachePiece) -> ShaderJob<'static> {
        let read = Read { offset: self.offset(piece), ..Read::whole(piece.buffer, self.size_bytes(piece)) };
        ShaderJob { reads: vec![read], ..ShaderJob::default() }
    }

    /// The size of the piece on the device.
    pub fn size_bytes(&self, piece: &CachePiece) -> usize {
        piece.positions.len() * self.position_bytes()
    }

    /// Fills the piece's share of `rows` from what was read.
    pub fn unpack(&self, piece: &CachePiece, bytes: &[u8], rows: &mut KvRows) {
        for (head, entry) in self.heads(piece, rows).zip(bytes.chunks_exact(self.entry_bytes)) {
            let (key, value) = rows.head_mut(&self.shape, head);
            let (key_bytes, rest) = entry.split_at(size_of_val(key));
            let (value_bytes, exponents) = rest.split_at(size_of_val(value));
            cast_slice_mut(key).copy_from_slice(key_bytes);
            cast_slice_mut(value).copy_from_slice(value_bytes);
            rows.key_exponents[head] = exponents[0];
            rows.value_exponents[head] = exponents[4];
        }
    }

    pub(super) fn layer_pieces(
        &self,
        slot: Slot,
        layer: usize,
        positions: Range<usize>,
    ) -> impl Iterator<Item = CachePiece> {
        let length = self.segment_positions(layer);
        let buffers = self.kept_positions[layer].div_ceil(length);
        (positions.start / length..positions.end.div_ceil(length)).map(move |segment| CachePiece {
            buffer: Buffer::Cache { slot: slot.0, layer, segment: segment % buffers },
            positions: positions.start.max(segment * length)..positions.end.min((segment + 1) * length),
            segment_start: segment * length,
            layer,
        })
    }

    pub(super) fn segment_positions(&self, layer: usize) -> usize {
        self.max_segment_positions.min(self.kept_positions[layer])
    }

    /// The entry of [`ShaderJob::resident`] that lets the piece be written.
    pub(super) fn room_for(&self, piece: &CachePiece) -> (Buffer, usize) {
        let doubled = (piece.positions.end - piece.segment_start).next_power_of_two().max(MIN_POSITIONS);
        let max_len = self.segment_positions(piece.layer).min(self.shape.context - piece.segment_start);
        (piece.buffer, doubled.min(max_len) * self.position_bytes())
    }

    /// Where the piece's entries lie among the heads of `rows`.
    fn heads(&self, piece: &CachePiece, rows: &KvRows) -> Range<usize> {
        let first = rows.head_index(&self.shape, piece.layer, piece.positions.start as u32, 0);
        first..first + piece.positions.len() * self.shape.kv_heads
    }

    fn offset(&self, piece: &CachePiece) -> usize {
        (piece.positions.start - piece.segment_start) * self.position_bytes()
    }

    fn position_bytes(&self) -> usize {
        self.shape.kv_heads * self.entry_bytes
    }
}
