//! Softmax as a fixed sequence of IEEE operations, with an integer sum whose order cannot matter.

/// A value this far below its row's maximum, or a masked one, counts as zero.
pub const CUTOFF: f32 = -87.0;
/// log2(e).
pub const LOG2_E: f32 = f32::from_bits(0x3FB8_AA3B);
/// -ln 2.
pub const MINUS_LN_2: f32 = f32::from_bits(0xBF31_7218);
/// 1.5 * 2^23: adding it rounds to a whole number, which lands in the low bits.
pub const ROUNDER: f32 = 12_582_912.0;
/// The bit patterns of a polynomial for `e^r`, highest degree first.
pub const EXP_POLYNOMIAL: [u32; 6] = [0x3C07_D411, 0x3D2B_9D36, 0x3E2A_AD36, 0x3EFF_FEE3, 0x3F7F_FFFB, 0x3F80_0000];
/// 2^44: the row's sum is kept in Q44.
pub const SUM_SCALE: f32 = (1u64 << 44) as f32;

/// Softmax of each row of `cols` values. A fully masked row gives zeros.
pub fn softmax(x: &[f32], cols: usize, out: &mut [f32]) {
    for (row, out) in x.chunks_exact(cols).zip(out.chunks_exact_mut(cols)) {
        let max = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        for (y, &x) in out.iter_mut().zip(row) {
            *y = exp(x - max);
        }
        let scale = row_scale(out.iter().map(|&e| (e * SUM_SCALE).round_ties_even() as u64).sum());
        for y in out {
            *y *= scale;
        }
    }
}

/// What a row's exponentials are multiplied by, given their sum in Q44.
pub fn row_scale(sum_q44: u64) -> f32 {
    if sum_q44 == 0 { 0.0 } else { SUM_SCALE / sum_q44 as f32 }
}

/// `e^d` for `d <= 0`. In a fully masked row `d` is NaN, which fails the comparison too.
fn exp(d: f32) -> f32 {
    if d >= CUTOFF {
        let rounded = d.mul_add(LOG2_E, ROUNDER);
        let remainder = (rounded - ROUNDER).mul_add(MINUS_LN_2, d);
        let [first, rest @ ..] = EXP_POLYNOMIAL.map(f32::from_bits);
        let mantissa = rest.into_iter().fold(first, |p, coefficient| p.mul_add(remainder, coefficient));
        f32::from_bits(mantissa.to_bits().wrapping_add(rounded.to_bits() << 23))
    } else {
        0.0
    }
}
