// What `Op::Norm` and `Op::Quantize` share. Each brings a row to 32 bits in `staged`, and
// `quantize_staged` makes the activation of that.

const ROTATED_BITS = 14;
const ROTATED_L1_BITS = 23;
const PLAIN_BITS = 20;

@group(0) @binding(3) var<storage, read_write> staged: array<vec4i>;
@group(0) @binding(4) var<storage, read_write> activation: array<vec4u>;
// For each row, its exponent and then the multiplier of each block.
@group(0) @binding(5) var<storage, read_write> factors: array<i32>;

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

// Rotates a staged row, after shifting it right. Returns the shift that packs the result.
fn rotate_staged(start: u32, lane: u32, shift: i32) -> i32 {
    let sixteens = args.quads >> 2u;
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
    let least_shift = bit_length64(team_sum64(lane, l1)) - ROTATED_L1_BITS;
    return max(team_pack_shift(lane, I64(bits, 0u), ROTATED_BITS), least_shift);
}

// As `rotate_staged`, without the rotation.
fn shift_staged(start: u32, lane: u32, shift: i32) -> i32 {
    var bits = 0u;
    for (var at = start + lane; at < start + args.quads; at += LANES) {
        let x = round_shift32(staged[at], vec4i(shift));
        staged[at] = x;
        bits |= magnitude_bits(x);
    }
    return team_pack_shift(lane, I64(bits, 0u), PLAIN_BITS);
}

fn bytes(at: u32, shift: i32, reciprocal_q24: i32) -> u32 {
    return pack4xI8((round_shift32(staged[at], vec4i(shift)) * reciprocal_q24 + (1 << 23u)) >> vec4u(24u));
}

// The staged row is first shifted right by `shift`, and then stands for its values times 2^exponent.
fn quantize_staged(row: u32, lane: u32, shift: i32, exponent: i32) {
    let start = row * args.quads;
    let blocks = args.quads >> 4u;
    team_sync();
    var last_shift = 0;
    if args.rotates != 0u {
        last_shift = rotate_staged(start, lane, shift);
    } else {
        last_shift = shift_staged(start, lane, shift);
    }

    team_sync();
    for (var block = lane; block < blocks; block += LANES) {
        let first = start + 16u * block;
        var largest = vec4u();
        for (var at = first; at < first + 16u; at++) {
            largest = max(largest, magnitudes(round_shift32(staged[at], vec4i(last_shift))));
        }
        let multiplier = max((max(max(largest.x, largest.y), max(largest.z, largest.w)) + 126u) / 127u, 1u);
        let inverse = i32((1u << 24u) / multiplier);
        for (var at = first; at < first + 16u; at += 4u) {
            let front = vec2u(bytes(at, last_shift, inverse), bytes(at + 1u, last_shift, inverse));
            activation[at >> 2u] = vec4u(front, bytes(at + 2u, last_shift, inverse), bytes(at + 3u, last_shift, inverse));
        }
        factors[row * (blocks + 1u) + 1u + block] = i32(multiplier);
    }
    if lane == 0u {
        factors[row * (blocks + 1u)] = exponent + last_shift;
    }
}
