//! Plain arrays, for any processor.

use std::array::from_fn;

use super::{Int8Pairs, Int16Pairs, LANES, Simd};

#[derive(Clone, Copy, Debug)]
pub(in crate::cpu) struct Portable;

impl Simd for Portable {
    type Ints = [i32; LANES];
    type Floats = [f32; LANES];
    const ACCUMULATORS: usize = 4;

    #[inline(never)]
    fn enable<T>(self, body: impl FnOnce() -> T) -> T {
        body()
    }

    #[inline(always)]
    fn prefetch(self, _: *const u8) {}

    #[inline(always)]
    fn splat_pair(self, pair: [i16; 2]) -> Self::Ints {
        [bytemuck::cast(pair); LANES]
    }

    #[inline(always)]
    fn load_int8_pairs(self, pairs: &Int8Pairs) -> Self::Ints {
        let values = pairs.0.as_flattened();
        bytemuck::cast::<[i16; 2 * LANES], _>(from_fn(|i| values[i].into()))
    }

    #[inline(always)]
    fn load_int16_pairs(self, pairs: &Int16Pairs) -> Self::Ints {
        bytemuck::cast(pairs.0)
    }

    #[inline(always)]
    fn dot_pairs(self, a: Self::Ints, b: Self::Ints, sums: Self::Ints) -> Self::Ints {
        let a: [i16; 2 * LANES] = bytemuck::cast(a);
        let b: [i16; 2 * LANES] = bytemuck::cast(b);
        let product = |i: usize| i32::from(a[i]).wrapping_mul(b[i].into());
        from_fn(|lane| sums[lane].wrapping_add(product(2 * lane).wrapping_add(product(2 * lane + 1))))
    }

    #[inline(always)]
    fn ints(self, vector: Self::Ints) -> [i32; LANES] {
        vector
    }

    #[inline(always)]
    fn splat_float(self, value: f32) -> Self::Floats {
        [value; LANES]
    }

    #[inline(always)]
    fn load_floats(self, values: &[f32; LANES]) -> Self::Floats {
        *values
    }

    #[inline(always)]
    fn fma(self, a: Self::Floats, b: Self::Floats, sums: Self::Floats) -> Self::Floats {
        from_fn(|lane| a[lane].mul_add(b[lane], sums[lane]))
    }

    #[inline(always)]
    fn floats(self, vector: Self::Floats) -> [f32; LANES] {
        vector
    }
}
