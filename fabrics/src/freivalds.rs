//! Freivalds' check of an int8 product: `C = A·B` is accepted if `C·r = A·(B·r)` modulo 2^64, for a secret random `r`.
//!
//! A wrong row of `C` passes with a probability of at most 2^-31, whichever of its bits are wrong. Say that its column
//! `j` is off by `e`, where `0 < |e| < 2^32`. The 2^31 values that `r[j]` may take differ by less than 2^31, so their
//! products with `e` differ by less than 2^63, and at most one of them can cancel the rest of the row modulo 2^64.
//! Sums modulo 2^32 would miss a wrong top bit every second time.

use joulemux_kernels::Matrix;

/// Each of eight `i32` lanes then sums 256 products of an `i8` and an `i16`, which cannot overflow it.
const BLOCK_LEN: usize = 2048;

/// What checks any number of products with one right operand.
pub(crate) struct ProductCheck {
    r: Vec<i32>,
    b_times_r: Limbs<4>,
}

impl ProductCheck {
    /// `secret` has a uniformly random value for each column of `b`.
    pub(crate) fn new(b: Matrix<'_, i8>, secret: &[i32]) -> Self {
        assert_eq!(secret.len(), b.cols());
        // With 31 bits, a value is the sum of two signed limbs.
        let r: Vec<i32> = secret.iter().map(|value| value >> 1).collect();
        let r_limbs = Limbs::<2>::of(r.iter().map(|&value| value.into()));
        let b_rows = b.values().chunks_exact(b.cols());
        let b_times_r = Limbs::of(b_rows.map(|row| dot_i8(row, &r_limbs)));
        Self { r, b_times_r }
    }

    /// Whether each row of `product` passes for that row of `a` times the right operand.
    pub(crate) fn passes(&self, a: &[i8], product: &[i32]) -> bool {
        let mut rows = a.chunks_exact(self.b_times_r.len()).zip(product.chunks_exact(self.r.len()));
        rows.all(|(a_row, product_row)| dot_i8(a_row, &self.b_times_r) == dot_i32(product_row, &self.r))
    }
}

/// A vector in signed 16-bit digits, the least significant first, since processors multiply those fastest.
struct Limbs<const N: usize>([Vec<i16>; N]);

impl<const N: usize> Limbs<N> {
    fn of(values: impl Iterator<Item = i64>) -> Self {
        let mut limbs = [const { Vec::new() }; N];
        for mut rest in values {
            for limb in &mut limbs {
                let digit = rest as i16;
                limb.push(digit);
                rest = rest.wrapping_sub(digit.into()) >> 16;
            }
        }
        Self(limbs)
    }

    fn len(&self) -> usize {
        self.0[0].len()
    }
}

/// Modulo 2^64.
fn dot_i8<const N: usize>(row: &[i8], vector: &Limbs<N>) -> i64 {
    let mut total = 0i64;
    for (start, block) in (0..).step_by(BLOCK_LEN).zip(row.chunks(BLOCK_LEN)) {
        let limbs = vector.0.each_ref().map(|limb| &limb[start..][..block.len()]);
        for (place, sum) in limb_sums(block, limbs).into_iter().enumerate() {
            total = total.wrapping_add(sum << (16 * place));
        }
    }
    total
}

/// The dot product of a block with each limb.
fn limb_sums<const N: usize>(block: &[i8], limbs: [&[i16]; N]) -> [i64; N] {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has AVX2.
        return unsafe { avx2::limb_sums(block, limbs) };
    }
    limbs.map(|limb| limb_sum(block, limb))
}

fn limb_sum(block: &[i8], limb: &[i16]) -> i64 {
    block.iter().zip(limb).map(|(&x, &y)| i64::from(i32::from(x) * i32::from(y))).sum()
}

/// Modulo 2^64.
fn dot_i32(row: &[i32], vector: &[i32]) -> i64 {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has AVX2.
        return unsafe { avx2::dot_i32(row, vector) };
    }
    portable_dot_i32(row, vector)
}

fn portable_dot_i32(row: &[i32], vector: &[i32]) -> i64 {
    row.iter().zip(vector).map(|(&x, &y)| i64::from(x) * i64::from(y)).fold(0, i64::wrapping_add)
}

/// The compiler's own vectors for these loops are several times slower.
#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    use bytemuck::cast;

    #[target_feature(enable = "avx2")]
    pub(super) fn limb_sums<const N: usize>(block: &[i8], limbs: [&[i16]; N]) -> [i64; N] {
        let (vectors, rest) = block.as_chunks::<16>();
        let limb_vectors = limbs.map(|limb| &limb.as_chunks::<16>().0[..vectors.len()]);
        let mut sums = [_mm256_setzero_si256(); N];
        for (index, &values) in vectors.iter().enumerate() {
            let values = _mm256_cvtepi8_epi16(cast(values));
            for place in 0..N {
                let pairs = _mm256_madd_epi16(values, cast(limb_vectors[place][index]));
                sums[place] = _mm256_add_epi32(sums[place], pairs);
            }
        }
        std::array::from_fn(|place| {
            let lanes: [i32; 8] = cast(sums[place]);
            let tail = super::limb_sum(rest, &limbs[place][16 * vectors.len()..]);
            lanes.into_iter().map(i64::from).sum::<i64>() + tail
        })
    }

    #[target_feature(enable = "avx2")]
    pub(super) fn dot_i32(row: &[i32], vector: &[i32]) -> i64 {
        let (xs, x_rest) = row.as_chunks::<8>();
        let (ys, y_rest) = vector.as_chunks::<8>();
        let mut sums = _mm256_setzero_si256();
        for (&x, &y) in xs.iter().zip(ys) {
            let x = cast(x);
            let y = cast(y);
            let even = _mm256_mul_epi32(x, y);
            let odd = _mm256_mul_epi32(_mm256_srli_epi64::<32>(x), _mm256_srli_epi64::<32>(y));
            sums = _mm256_add_epi64(sums, _mm256_add_epi64(even, odd));
        }
        let lanes: [i64; 4] = cast(sums);
        lanes.into_iter().fold(super::portable_dot_i32(x_rest, y_rest), i64::wrapping_add)
    }
}

#[cfg(test)]
mod tests {
    use joulemux_kernels::random::{int8s, random64};
    use joulemux_kernels::{MAX_GEMM_I8_DEPTH, reference};

    use super::*;

    fn secret(seed: u64, len: usize) -> Vec<i32> {
        (0..len as u64).map(|index| random64(seed, index) as i32).collect()
    }

    fn multiply(a: &[i8], b: Matrix<'_, i8>) -> Vec<i32> {
        let mut product = vec![0; a.len() / b.rows() * b.cols()];
        reference::gemm_i8(a, b, &mut product);
        product
    }

    #[test]
    fn a_right_product_passes_at_every_extreme() {
        for (k, n) in [(1, 1), (255, 257), (2049, 256), (MAX_GEMM_I8_DEPTH, 2), (2, 140_000)] {
            let operands = |len| [int8s(1, len), vec![-128; len], vec![127; len]];
            for b in operands(k * n) {
                let a = operands(k).concat();
                let b = Matrix::new(&b, n);
                let product = multiply(&a, b);
                for secret in [secret(2, n), vec![i32::MIN; n], vec![i32::MAX; n], vec![1 << 16; n]] {
                    assert!(ProductCheck::new(b, &secret).passes(&a, &product), "{k} × {n}");
                }
            }
        }
    }

    #[test]
    fn any_wrong_bit_is_found_and_two_do_not_cancel() {
        let m = 3;
        let k = 300;
        let n = 19;
        let a = int8s(3, m * k);
        let b = int8s(4, k * n);
        let b = Matrix::new(&b, n);
        let product = multiply(&a, b);
        for seed in 0..20 {
            let check = ProductCheck::new(b, &secret(seed, n));
            for (offset, bit) in (0..m * n).flat_map(|offset| (0..32).map(move |bit| (offset, bit))) {
                let row = offset / n;
                let mut wrong = product.clone();
                wrong[offset] ^= 1 << bit;
                assert!(!check.passes(&a, &wrong), "bit {bit} at {offset}");
                wrong[row * n + (offset + 1) % n] ^= 1 << bit;
                assert!(!check.passes(&a, &wrong), "bit {bit} at {offset}");
            }
        }
    }
}
