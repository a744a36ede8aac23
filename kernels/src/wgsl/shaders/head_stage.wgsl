// `HeadStage`, on the head of `qkv` at `start`. A lane takes the same channels as when it turns them.

const BIASES = 1u;
const NORMS = 2u;
// A norm's exponent and epsilon come before its gain.
const NORM_HEADER = 3u;

fn channel_pair(start: u32, i: u32) -> vec2i {
    return vec2i(qkv[start + i], qkv[start + (args.head_dim >> 1u) + i]);
}

fn store_pair(start: u32, i: u32, x: vec2i) {
    qkv[start + i] = x.x;
    qkv[start + (args.head_dim >> 1u) + i] = x.y;
}

fn constant_pair(start: u32, i: u32) -> vec2i {
    return vec2i(constants[start + i], constants[start + (args.head_dim >> 1u) + i]);
}

// Adds the biases of pair i of a head.
fn with_biases(x: vec2i, head: u32, i: u32) -> vec2i {
    let biases = constant_pair(head * args.head_dim, i);
    return vec2i(saturate32(add64(widen(x.x), widen(biases.x))), saturate32(add64(widen(x.y), widen(biases.y))));
}

fn packed_q24(q16: i32, shift: i32) -> i32 {
    return i32(round_shift(shift_left64(widen(q16), 8u), shift).x);
}

fn normalise_head(start: u32, is_query: bool, lane: u32) {
    let pairs = args.head_dim >> 1u;
    let norm = select(NORM_HEADER + args.head_dim, 0u, is_query);
    var bits = 0u;
    for (var i = lane; i < pairs; i += LANES) {
        let m = magnitudes(channel_pair(start, i).xyxy);
        bits |= m.x | m.y;
    }
    let shift = team_pack_shift(lane, shift_left64(I64(bits, 0u), 8u), 24);

    var squares = I64();
    for (var i = lane; i < pairs; i += LANES) {
        let x = channel_pair(start, i);
        let m = vec2i(packed_q24(x.x, shift), packed_q24(x.y, shift));
        store_pair(start, i, m);
        squares = add64(squares, add64(product(m.x, m.x), product(m.y, m.y)));
    }
    let epsilon = I64(u32(constants[norm + 1u]), u32(constants[norm + 2u]));
    let inverse = inverse_length(team_sum64(lane, squares), epsilon, shift);

    let to_q16 = 7 - constants[norm];
    for (var i = lane; i < pairs; i += LANES) {
        let m = channel_pair(start, i);
        let gain = constant_pair(norm + NORM_HEADER, i);
        let first = saturate32(round_shift(unit_times_gain(m.x, inverse, gain.x), to_q16));
        store_pair(start, i, vec2i(first, saturate32(round_shift(unit_times_gain(m.y, inverse, gain.y), to_q16))));
    }
}
