// What `Op::Norm` and `Op::Rotate` share. An item is a row. Each brings it to 32 bits in `staged`,
// and `rotate_staged` makes the activation of that.

const ACTIVATION_BITS = 14;

struct Args {
    items: vec2u,
    // The row's width over four.
    quads: u32,
    exponent: i32,
    // Only for a norm.
    epsilon: vec2u,
}

// Two 64-bit values to a vector.
@group(0) @binding(1) var<storage> input: array<vec4u>;
@group(0) @binding(2) var<storage, read_write> staged: array<vec4i>;
// A row of high bytes, then a row of signed low bytes, so that packed dot products can read it.
@group(0) @binding(3) var<storage, read_write> activation: array<vec4u>;
@group(0) @binding(4) var<storage, read_write> exponents: array<i32>;

// The shift that packs a row of the input to 24 bits.
fn input_shift(row: u32, lane: u32) -> i32 {
    var bits = I64();
    for (var i = lane; i < 2u * args.quads; i += LANES) {
        let two = input[2u * row * args.quads + i];
        bits |= magnitude64(two.xy) | magnitude64(two.zw);
    }
    return team_pack_shift(lane, bits, 24);
}

fn packed_input(quad: u32, shift: i32) -> vec4i {
    let a = input[2u * quad];
    let b = input[2u * quad + 1u];
    let low = vec2u(round_shift(a.xy, shift).x, round_shift(a.zw, shift).x);
    return vec4i(vec4u(low, round_shift(b.xy, shift).x, round_shift(b.zw, shift).x));
}

fn magnitude_bits(x: vec4i) -> u32 {
    let m = magnitudes(x);
    return m.x | m.y | m.z | m.w;
}

// Two stages of the transform inside a vector.
fn butterflies_within(v: vec4i) -> vec4i {
    let w = v.xxzz + v.yyww * vec4i(1, -1, 1, -1);
    return w.xyxy + w.zwzw * vec4i(1, 1, -1, -1);
}

// Two stages across four vectors.
fn butterflies_across(a: vec4i, b: vec4i, c: vec4i, d: vec4i) -> array<vec4i, 4> {
    return array((a + b) + (c + d), (a - b) + (c - d), (a + b) - (c + d), (a - b) - (c - d));
}

fn first_stages(at: u32, shift: i32) -> vec4i {
    return butterflies_within(round_shift32(staged[at], vec4i(shift)));
}

// Four outputs of one run sum to at most twice its L2 norm, which is at most 2^30.
fn l1_norm(x: vec4i) -> I64 {
    let m = magnitudes(x);
    return I64(m.x + m.y + m.z + m.w, 0u);
}

// The high bytes and the low bytes of four values.
fn planes(at: u32, shift: i32) -> vec2u {
    let x = round_shift32(staged[at], vec4i(shift));
    return vec2u(pack4xI8((x + 128) >> vec4u(8u)), pack4xI8(x));
}

// The staged row is first shifted right by `shift`, and then stands for its values times 2^exponent.
fn rotate_staged(row: u32, lane: u32, shift: i32, exponent: i32) {
    let start = row * args.quads;
    let sixteens = args.quads >> 2u;
    team_sync();
    for (var i = lane; i < sixteens; i += LANES) {
        let at = start + 4u * i;
        let y = butterflies_across(
            first_stages(at, shift),
            first_stages(at + 1u, shift),
            first_stages(at + 2u, shift),
            first_stages(at + 3u, shift),
        );
        staged[at] = y[0];
        staged[at + 1u] = y[1];
        staged[at + 2u] = y[2];
        staged[at + 3u] = y[3];
    }

    team_sync();
    var bits = 0u;
    var l1 = I64();
    for (var i = lane; i < sixteens; i += LANES) {
        let at = start + 16u * (i >> 2u) + (i & 3u);
        let y = butterflies_across(staged[at], staged[at + 4u], staged[at + 8u], staged[at + 12u]);
        staged[at] = y[0];
        staged[at + 4u] = y[1];
        staged[at + 8u] = y[2];
        staged[at + 12u] = y[3];
        bits |= magnitude_bits(y[0]) | magnitude_bits(y[1]) | magnitude_bits(y[2]) | magnitude_bits(y[3]);
        l1 = add64(l1, add64(add64(l1_norm(y[0]), l1_norm(y[1])), add64(l1_norm(y[2]), l1_norm(y[3]))));
    }
    let least_shift = bit_length64(team_sum64(lane, l1)) - 24;
    let last_shift = max(team_pack_shift(lane, I64(bits, 0u), ACTIVATION_BITS), least_shift);

    team_sync();
    for (var i = lane; i < sixteens; i += LANES) {
        let at = start + 4u * i;
        let a = planes(at, last_shift);
        let b = planes(at + 1u, last_shift);
        let c = planes(at + 2u, last_shift);
        let d = planes(at + 3u, last_shift);
        activation[2u * row * sixteens + i] = vec4u(a.x, b.x, c.x, d.x);
        activation[(2u * row + 1u) * sixteens + i] = vec4u(a.y, b.y, c.y, d.y);
    }
    if lane == 0u {
        exponents[row] = exponent + last_shift;
    }
}
