//! The integer product that both a GEMM and a linear layer are.

use super::{Buffer, KernelSet, Launch, Shader, Target};
use crate::decode::WeightFormat;

/// Every load and store is a vector of this size.
pub(super) const VECTOR_BYTES: usize = 16;

/// The `Args` of `product.wgsl`.
pub(super) struct Product {
    pub(super) rows: usize,
    pub(super) quads: usize,
    pub(super) depth_bytes: usize,
    pub(super) out_stride_bytes: usize,
    pub(super) out_offset_bytes: usize,
    pub(super) epilogue: usize,
    pub(super) format: WeightFormat,
}

impl Product {
    /// For int8 weights, chooses between the matrix-vector shader and the tiled one.
    pub(super) fn launch(&self, target: &Target, [vector, tiled]: [Shader; 2], buffers: &[Buffer]) -> Launch {
        let Self { rows, quads, depth_bytes, out_stride_bytes, out_offset_bytes, epilogue, format } = *self;
        // The rows and quads of one item. A tile that is mostly padding loses to reading `b` again.
        let (shader, item_rows, item_quads) = match target.set {
            _ if format != WeightFormat::Int8 => (Shader::LinearGrouped, 4, 1),
            KernelSet::Invocation if rows > 2 => (tiled, 4, 1),
            KernelSet::Workgroup if rows > 8 => (tiled, 64, 16),
            _ => (vector, 2, 1),
        };
        let [depth, stride, offset] = [depth_bytes, out_stride_bytes, out_offset_bytes].map(|size| size / VECTOR_BYTES);
        let b_stride = if format == WeightFormat::Int8 { depth } else { format.row_words(depth_bytes) / 4 };
        target.launch(
            shader,
            [quads.div_ceil(item_quads), rows.div_ceil(item_rows)],
            &[rows, quads, depth, b_stride, stride, offset, epilogue, format.descriptor()],
            buffers,
            rows as u64 * row_work(quads, depth_bytes),
        )
    }
}

/// The work of one row. A narrow product still occupies whole workgroups.
pub(super) fn row_work(quads: usize, depth: usize) -> u64 {
    4 * quads.next_multiple_of(16) as u64 * depth as u64
}
