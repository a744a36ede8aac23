// The lookups of `tables.rs`. The kernel binds `tables`: three tables, then each layer's RoPE steps,
// and then each layer's long ones.

const EXP2_TABLE = 0u;
const GATE_TABLE = 1025u;
const SINE_TABLE = 2050u;
const ROPE_STEPS = 3075u;

fn interpolate(table: u32, x: u32, low_bits: u32) -> i32 {
    let n = low_bits & 31u;
    let at = table + ((x >> n) & 1023u);
    let fraction = i32(x & ((1u << n) - 1u));
    return tables[at] + (((tables[at + 1u] - tables[at]) * fraction) >> n);
}

// The Q22 mantissa of 2^score.
fn exp2_mantissa(score: i32) -> i32 {
    return interpolate(EXP2_TABLE, u32(score), SCORE_FRACTION_BITS - 10u);
}

fn gate_share(x: i32) -> i32 {
    let of_magnitude = interpolate(GATE_TABLE, min(magnitudes(vec4i(x)).x, (1u << 21u) - 1u), 11u);
    return select(of_magnitude, (1 << 22u) - of_magnitude, x < 0);
}

fn sine(phase: u32) -> i32 {
    return interpolate(SINE_TABLE, phase >> 6u, 16u);
}
