//! Attention over 32,768 keys, on the inputs that round its weights worst.

use joulemux_kernels::fixed::{KEY_BITS, VALUE_BITS};
use joulemux_kernels::reference::{PackedHead, attend};

const KEYS: usize = 32_768;

/// One key scores `gap` (in base 2) above all the others. Every input is packed without loss, so
/// what differs from float64 is the error of attention alone.
fn relative_error(gap: f64, first_value: i32, other_value: i32) -> f64 {
    let head = |first: i32, bits| PackedHead::new(&[&[first][..], &[0; 15]].concat(), bits);
    let entry = |score: f64, value| (head((score * 65_536.0) as i32, KEY_BITS), head(value, VALUE_BITS));
    let mut cache = vec![entry(-gap, other_value); KEYS];
    cache[0] = entry(0.0, first_value);
    let actual = attend(&head(1 << 16, 14), &cache)[0] as f64 / 256.0;
    let others = (KEYS - 1) as f64 * (-gap).exp2();
    let expected = (f64::from(first_value) + others * f64::from(other_value)) / (1.0 + others);
    ((actual - expected) / expected).abs()
}

#[test]
fn the_worst_error_at_32k_keys_is_under_a_tenth_of_a_percent() {
    let mut worst = 0.0f64;
    for (first_value, other_value) in
        [(1 << 20, 2047 << 10), (1 << 20, -1 << 2), (1 << 8, 2047 << 19), (1 << 30, 1 << 10)]
    {
        for quarters in (0..8).chain(48..52).chain(96..124).chain(184..212) {
            worst = worst.max(relative_error(f64::from(quarters) / 4.0, first_value, other_value));
        }
    }
    println!("worst relative error: {worst:.6}");
    assert!(worst < 0.001, "{worst}");
}
