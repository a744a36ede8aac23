// An item is a row, whose scale is 2^44 over the sum of its exponentials in Q44.

fn significand(bits: u32) -> u32 {
    return (bits & 0x7fffffu) | 0x800000u;
}

// e * 2^44, rounded to nearest even. Zero and subnormals lose every bit, the false leading one too.
fn to_q44(e: u32) -> I64 {
    let sig = significand(e);
    let exp = i32(e >> 23u) - 106;
    let n = min(u32(-exp), 31u);
    let rounded = (sig + ((1u << n) >> 1u) - 1u + ((sig >> n) & 1u)) >> n;
    return select(I64(rounded, 0u), shift_left64(I64(sig, 0u), u32(exp)), exp >= 0);
}

// The sum is from 2^44 to 2^63, so halving it fits `f32_round` and loses nothing that rounding needs.
fn row_scale(sum: I64) -> u32 {
    let divisor = f32_round(sticky_shift64(sum, 1u), 189);
    let quotient = long_divide(1u << 23u, significand(divisor));
    return f32_round(I64(quotient.x | u32(quotient.y != 0u), 0u), 329 - i32(divisor >> 23u));
}

fn run(item: vec2u, lane: u32) {
    var sum = I64();
    for (var col = lane; col < args.cols; col += LANES) {
        sum = add64(sum, to_q44(values[item.x * args.cols + col]));
    }
    sum = team_sum64(lane, sum);
    if lane == 0u {
        per_row[item.x] = select(row_scale(sum), 0u, (sum.x | sum.y) == 0u);
    }
}
