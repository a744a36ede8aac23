//! Matrix products. `a` is whole rows of K values, and `out` has a row of N for each.

use crate::Matrix;

/// An f32 sum runs along K in chunks of this length. Another length would give other bits.
pub const F32_CHUNK: usize = 256;

/// The exact sum.
pub fn gemm_i8(a: &[i8], b: Matrix<'_, i8>, out: &mut [i32]) {
    for (a_row, out_row) in a.chunks_exact(b.rows()).zip(out.chunks_exact_mut(b.cols())) {
        out_row.fill(0);
        for (&a, b_row) in a_row.iter().zip(b.values().chunks_exact(b.cols())) {
            for (sum, &b) in out_row.iter_mut().zip(b_row) {
                *sum += i32::from(a) * i32::from(b);
            }
        }
    }
}

/// Fused multiply-adds in the order of K within each chunk, then the chunks' sums in order.
///
/// Every sum starts at +0. The total is therefore never -0, and padding K with zeros changes nothing.
pub fn gemm_f32(a: &[f32], b: Matrix<'_, f32>, out: &mut [f32]) {
    let depth = b.rows();
    let cols = b.cols();
    for (a_row, out_row) in a.chunks_exact(depth).zip(out.chunks_exact_mut(cols)) {
        for (col, total) in out_row.iter_mut().enumerate() {
            *total = 0.0;
            for first in (0..depth).step_by(F32_CHUNK) {
                let chunk = first..depth.min(first + F32_CHUNK);
                *total += chunk.fold(0.0, |sum, k| a_row[k].mul_add(b.values()[k * cols + col], sum));
            }
        }
    }
}
