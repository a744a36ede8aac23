//! From a checkpoint's integers to the rows and the norm constants of a plan.

use std::ops::Range;

use joulemux_kernels::decode::{GROUP_FRACTION_BITS, Norm, Scale, WeightFormat};
use joulemux_kernels::fixed::{hadamard, pack};

use crate::tensor::Groups;

/// Rotates a Q32 row and rounds it to int8. The scale includes `factor_q60`.
pub(super) fn row(weights: &mut [i64], factor_q60: i128, out: &mut [i8]) -> Scale {
    hadamard(weights);
    let largest = weights.iter().map(|weight| weight.unsigned_abs()).max().unwrap_or(0);
    let step = largest.div_ceil(127).max(1) as i64;
    let inverse = 0.5 / step as f64;
    for (out, &weight) in out.iter_mut().zip(&*weights) {
        // This is `floor(weight / step + 1/2)`. The float only guesses; integers make it exact.
        let dividend = 2 * weight + 257 * step;
        let guess = (dividend as f64 * inverse) as i64;
        let remainder = dividend - guess * 2 * step;
        *out = (guess - 128 + i64::from(remainder >= 2 * step) - i64::from(remainder < 0)) as i8;
    }
    // The scale is in Q(32 + 60), with 6 more bits because rotating twice multiplies by 64.
    let scale = i128::from(step) * factor_q60;
    let dropped = scale.ilog2() as i32 + 1 - 31;
    Scale { multiplier: (scale >> dropped) as i32, shift: 98 - dropped }
}

/// Packs one row of `groups` with its codes as they are. Its scales and offsets include `factor_q60`.
pub(super) fn grouped_row(
    format: WeightFormat,
    groups: &Groups,
    weights: Range<usize>,
    factor_q60: i128,
    out: &mut [u32],
) -> Scale {
    // Only a factor below 2 fits the scales. The rest of it goes into the row's power of two.
    let doublings = (factor_q60.ilog2() as i32 - 60).max(0);
    let factor_q60 = factor_q60 >> doublings;
    let fold = |values_q24: &[i64]| -> Vec<i64> {
        let of_row =
            values_q24.iter().skip(weights.start / format.group_len()).take(weights.len() / format.group_len());
        of_row.map(|&value| ((i128::from(value) * factor_q60) >> (24 + 60 - GROUP_FRACTION_BITS)) as i64).collect()
    };
    let scale =
        format.pack_row(&groups.codes[weights.clone()], &fold(&groups.scales_q24), &fold(&groups.offsets_q24), out);
    Scale { shift: scale.shift - doublings, ..scale }
}

/// An RMSNorm from its Q32 gain.
pub(super) fn norm(gain: &[i64], epsilon: u64) -> Norm {
    let root_width_q24 = ((gain.len() as u64) << 48).isqrt() as i64;
    let (gain, first_shift) = pack(gain, 30, 0);
    let (gain, second_shift) = pack(&gain.iter().map(|gain| gain * root_width_q24).collect::<Vec<_>>(), 23, 0);
    Norm {
        gain: gain.into_iter().map(|gain| gain as i32).collect(),
        exponent: first_shift + second_shift - 57,
        epsilon,
    }
}

#[cfg(test)]
mod tests {
    use joulemux_kernels::random::random64;
    use joulemux_kernels::tables::ONE;

    use super::*;

    #[test]
    fn rounding_equals_exact_division() {
        for bits in 1..=46 {
            let mut weights: Vec<i64> = (0..256).map(|i| random64(bits, i) as i64 >> (64 - bits)).collect();
            let mut rounded = [0; 256];
            row(&mut weights, ONE, &mut rounded);
            let step = ((weights.iter().map(|weight| weight.abs()).max().unwrap() + 126) / 127).max(1);
            let exact: Vec<i64> = weights.iter().map(|weight| (2 * weight + step).div_euclid(2 * step)).collect();
            assert_eq!(rounded.map(i64::from)[..], exact);
        }
    }
}
