// What the norm of a row and the norm of a head share.

fn square_root(x: I64) -> u32 {
    var root = 0u;
    for (var bit = 1u << 31u; bit != 0u; bit >>= 1u) {
        let trial = root | bit;
        root = select(trial, root, above64(unsigned_product(trial, trial), x));
    }
    return root;
}

// From the sum of the squares of a Q24 vector that was packed by `shift`.
fn inverse_length(squares: I64, epsilon: I64, shift: i32) -> Reciprocal {
    return reciprocal(I64(square_root(add64(squares, shift_right64(epsilon, u32(2 * shift)))), 0u));
}

fn unit_times_gain(value: i32, inverse: Reciprocal, gain: i32) -> I64 {
    let unit_q24 = i32(round_shift(product(value, inverse.value), inverse.shift - 24).x);
    return product(unit_q24, gain);
}
