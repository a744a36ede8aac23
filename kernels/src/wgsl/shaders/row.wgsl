// What the stages share that take a whole row of 64-bit values. An item is a row.

struct Args {
    items: vec2u,
    // The row's width over four.
    quads: u32,
    exponent: i32,
    // Only for a norm.
    epsilon: vec2u,
    rotates: u32,
    // What a row that is out of range gets.
    flag: u32,
}

// Two 64-bit values to a vector.
@group(0) @binding(1) var<storage> input: array<vec4u>;
@group(0) @binding(2) var<storage, read_write> flags: array<u32>;

// The shift that packs a row of the input to 24 bits. A row of more than `limit_bits` bits is flagged.
fn input_shift(row: u32, lane: u32, limit_bits: i32) -> i32 {
    var bits = I64();
    for (var i = lane; i < 2u * args.quads; i += LANES) {
        let two = input[2u * row * args.quads + i];
        bits |= magnitude64(two.xy) | magnitude64(two.zw);
    }
    let shift = team_pack_shift(lane, bits, 24);
    if lane == 0u && shift + 24 > limit_bits {
        flags[row] |= args.flag;
    }
    return shift;
}

fn packed_input(quad: u32, shift: i32) -> vec4i {
    let a = input[2u * quad];
    let b = input[2u * quad + 1u];
    let low = vec2u(round_shift(a.xy, shift).x, round_shift(a.zw, shift).x);
    return vec4i(vec4u(low, round_shift(b.xy, shift).x, round_shift(b.zw, shift).x));
}

fn sum_of_squares(m: vec4i) -> I64 {
    return add64(add64(product(m.x, m.x), product(m.y, m.y)), add64(product(m.z, m.z), product(m.w, m.w)));
}
