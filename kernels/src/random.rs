//! Random numbers with no state to carry, so that any part of a sequence can be made anywhere.

/// Output number `position` of SplitMix64.
#[inline]
pub fn random64(seed: u64, position: u64) -> u64 {
    let z = seed.wrapping_add(position.wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15));
    let z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    z ^ (z >> 31)
}

/// Values spread evenly over the whole range of `i8`.
pub fn int8s(seed: u64, count: usize) -> Vec<i8> {
    (0..count as u64).map(|i| random64(seed, i) as i8).collect()
}

/// Floats of random sign and mantissa with exponents in `min..=max`. -127 stands for subnormals.
pub fn floats(seed: u64, count: usize, [min, max]: [i32; 2]) -> Vec<f32> {
    assert!(-127 <= min && min <= max && max <= 127);
    let float = |bits: u64| {
        let exponent = (min + 127) as u32 + (bits >> 32) as u32 % (max - min + 1) as u32;
        f32::from_bits((bits as u32 & 0x807F_FFFF) | (exponent << 23))
    };
    (0..count as u64).map(|i| float(random64(seed, i))).collect()
}
