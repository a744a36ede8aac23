// `Op::AddNorm`.

@group(0) @binding(3) var<storage, read_write> residual: array<I64>;
@group(0) @binding(4) var<storage> gains: array<i32>;

fn run(item: vec2u, lane: u32) {
    let start = item.x * args.quads;
    let shift = input_shift(item.x, lane, RESIDUAL_LIMIT_BITS);
    var squares = I64();
    for (var i = lane; i < args.quads; i += LANES) {
        squares = add64(squares, sum_of_squares(packed_input(start + i, shift)));
    }
    let inverse = inverse_length(team_sum64(lane, squares), args.epsilon, shift);
    for (var channel = lane; channel < 4u * args.quads; channel += LANES) {
        let packed = packed_input(start + (channel >> 2u), shift)[channel & 3u];
        let addend = round_shift(unit_times_gain(packed, inverse, gains[channel]), 23 - 24 - args.exponent);
        residual[4u * start + channel] = limit64(add64(residual[4u * start + channel], addend), RESIDUAL_MAX);
    }
}
