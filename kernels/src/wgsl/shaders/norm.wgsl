// `Op::Norm`.

@group(0) @binding(6) var<storage> gains: array<vec4i>;

fn gained(value: i32, inverse: Reciprocal, gain: i32) -> i32 {
    return i32(round_shift(unit_times_gain(value, inverse, gain), 23).x);
}

fn run(item: vec2u, lane: u32) {
    let row = item.x;
    let start = row * args.quads;
    let shift = input_shift(row, lane, RESIDUAL_LIMIT_BITS);
    var squares = I64();
    for (var i = lane; i < args.quads; i += LANES) {
        let m = packed_input(start + i, shift);
        staged[start + i] = m;
        squares = add64(squares, sum_of_squares(m));
    }
    let inverse = inverse_length(team_sum64(lane, squares), args.epsilon, shift);

    var bits = 0u;
    for (var i = lane; i < args.quads; i += LANES) {
        let m = staged[start + i];
        let gain = gains[i];
        let y = vec4i(
            gained(m.x, inverse, gain.x),
            gained(m.y, inverse, gain.y),
            gained(m.z, inverse, gain.z),
            gained(m.w, inverse, gain.w),
        );
        staged[start + i] = y;
        bits |= magnitude_bits(y);
    }
    let second_shift = team_pack_shift(lane, I64(bits, 0u), 24);
    quantize_staged(row, lane, second_shift, args.exponent + second_shift);
}
