//! Transcendental functions from Q60 integer series, so that no maths library shapes a result.

use std::sync::LazyLock;

/// 1 in Q60.
pub const ONE: i128 = 1 << 60;
/// ln 2 in Q60.
pub const LN_2: i128 = ln_small(2 * ONE);
/// log2(e) in Q60.
pub const LOG2_E: i128 = ONE * ONE / LN_2;
pub(crate) const PI: i128 = 0x3243_F6A8_885A_308D;

/// 1,024 intervals of Q22 values, interpolated linearly.
pub type Table = [i32; 1025];

/// The tables of the decode step.
pub struct Tables {
    /// Entry i is `2^(i / 1024)`.
    pub exp2: Table,
    /// Entry i is `1 / (1 + 2^(-i / 32))`.
    pub sigmoid: Table,
    /// Takes the sigmoid's place in GELU's approximation by tanh, with the same argument in base 2.
    pub gelu: Table,
    /// Entry i is `sin(2 pi i / 1024)`.
    pub sine: Table,
}

/// The tables, computed on first use.
pub fn tables() -> &'static Tables {
    fn table(f: impl Fn(i128) -> i128) -> Table {
        std::array::from_fn(|i| ((f(i as i128) + (1 << 37)) >> 38) as i32)
    }
    static TABLES: LazyLock<Tables> = LazyLock::new(|| Tables {
        exp2: table(|i| exp2(i << 50)),
        sigmoid: table(|i| ONE * ONE / (ONE + exp2(-i << 55))),
        gelu: table(gelu),
        sine: table(sine),
    });
    &TABLES
}

impl Tables {
    /// `2^x` for a Q16 `x`, as a Q22 mantissa in `[1, 2)` and a whole exponent.
    #[inline(always)]
    pub fn exp2_parts(&self, x: i32) -> (i32, i32) {
        (interpolate(&self.exp2, x as u32 & 0xFFFF, 6), x >> 16)
    }

    /// The sine and cosine in Q22 of an angle in which a full turn is 2^32.
    #[inline(always)]
    pub fn sin_cos(&self, phase: u32) -> (i32, i32) {
        let sine = |phase: u32| interpolate(&self.sine, phase >> 6, 16);
        (sine(phase), sine(phase.wrapping_add(1 << 30)))
    }
}

/// The share in Q22 that a gate lets through, for a Q16 `x` and the table `sigmoid` or `gelu`.
#[inline(always)]
pub fn gate_share(table: &Table, x: i32) -> i32 {
    let of_magnitude = interpolate(table, x.unsigned_abs().min((1 << 21) - 1), 11);
    if x < 0 { (1 << 22) - of_magnitude } else { of_magnitude }
}

/// `x` holds a 10-bit index above `low_bits` bits of fraction.
#[inline(always)]
fn interpolate(table: &Table, x: u32, low_bits: u32) -> i32 {
    let index = (x >> low_bits) as usize & 1023;
    let fraction = (x & ((1 << low_bits) - 1)) as i32;
    table[index] + (((table[index + 1] - table[index]) * fraction) >> low_bits)
}

/// The logarithm in base 2 of a positive Q60 number, in Q60.
pub fn log2(x_q60: i128) -> i128 {
    let whole = i128::from(x_q60.ilog2()) - 60;
    let mantissa = if whole >= 0 { x_q60 >> whole } else { x_q60 << -whole };
    whole * ONE + ((ln_small(mantissa) * LOG2_E) >> 60)
}

/// ln x for `1 <= x <= 2`, from the series of atanh.
const fn ln_small(x: i128) -> i128 {
    let z = (x - ONE) * ONE / (x + ONE);
    let mut total = 0;
    let mut power = z;
    let mut k = 1;
    while k < 41 {
        total += power / k;
        power = (power * ((z * z) >> 60)) >> 60;
        k += 2;
    }
    2 * total
}

/// The terms `x^k / k!` for `0 <= x <= 2`.
fn series(x: i128) -> [i128; 28] {
    let mut terms = [ONE; 28];
    for k in 1..terms.len() {
        terms[k] = ((terms[k - 1] * x) >> 60) / k as i128;
    }
    terms
}

pub(crate) fn exp2(x: i128) -> i128 {
    let mantissa: i128 = series(((x & (ONE - 1)) * LN_2) >> 60).iter().sum();
    let whole = x >> 60;
    if whole >= 0 { mantissa << whole } else { mantissa >> -whole }
}

/// `1 / (1 + e^-z)` with `z = sqrt(8 / pi) (x + 0.044715 x^3)`, at `x = i ln 2 / 32`.
fn gelu(i: i128) -> i128 {
    let root_q40 = ((8 * ONE * ONE / PI) << 20).isqrt();
    let x_q40 = (i * LN_2) >> 25;
    let cubic_q40 = (1 << 40) + ((x_q40 * x_q40) >> 40) * 44_715 / 1_000_000;
    let z_base_2 = (i * root_q40 * cubic_q40) >> 25;
    ONE * ONE / (ONE + exp2(-z_base_2.min(60 * ONE)))
}

/// `sin(2 pi i / 1024)`.
fn sine(i: i128) -> i128 {
    let terms = series(PI * (i % 512).min(512 - i % 512) / 512);
    let every_fourth = |first: usize| terms[first..].iter().step_by(4).sum::<i128>();
    (every_fourth(1) - every_fourth(3)) * if i & 512 == 0 { 1 } else { -1 }
}
