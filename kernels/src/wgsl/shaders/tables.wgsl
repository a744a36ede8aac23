// The lookups of `tables.rs`. The kernel binds `tables`: three tables, then the RoPE steps.

const EXP2_TABLE = 0u;
const SIGMOID_TABLE = 1025u;
const SINE_TABLE = 2050u;
const ROPE_STEPS = 3075u;

fn interpolate(table: u32, x: u32, low_bits: u32) -> i32 {
    let n = low_bits & 31u;
    let at = table + ((x >> n) & 1023u);
    let fraction = i32(x & ((1u << n) - 1u));
    return tables[at] + (((tables[at + 1u] - tables[at]) * fraction) >> n);
}

// The Q22 mantissa of 2^x, for a Q16 x. The exponent is x >> 16.
fn exp2_mantissa(x: i32) -> i32 {
    return interpolate(EXP2_TABLE, u32(x) & 0xffffu, 6u);
}

fn sigmoid(x: i32) -> i32 {
    let of_magnitude = interpolate(SIGMOID_TABLE, min(magnitudes(vec4i(x)).x, (1u << 21u) - 1u), 11u);
    return select(of_magnitude, (1 << 22u) - of_magnitude, x < 0);
}

fn sine(phase: u32) -> i32 {
    return interpolate(SINE_TABLE, phase >> 6u, 16u);
}
