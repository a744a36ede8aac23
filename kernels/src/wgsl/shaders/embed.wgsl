// `Op::Embed`, for the tokens in one part of the matrix. An item is a channel and a row.

struct Args {
    items: vec2u,
    first_token: u32,
    token_count: u32,
    // In vectors.
    b_stride: u32,
    rotates: u32,
    format: u32,
}

@group(0) @binding(1) var<storage> tokens: array<u32>;
@group(0) @binding(2) var<storage> b: array<vec4u>;
@group(0) @binding(3) var<storage> scales: array<vec2i>;
@group(0) @binding(4) var<storage, read_write> residual: array<I64>;

// The entry of the Walsh-Hadamard matrix in row i and column j.
fn hadamard_entry(i: u32, j: u32) -> i32 {
    return 1 - 2 * i32(countOneBits(i & j) & 1u);
}

fn rotated_back(start: u32, channel: u32) -> i32 {
    let within = channel & 63u;
    let low = vec2i(hadamard_entry(within, 1u), hadamard_entry(within, 2u));
    let signs = pack4xI8(vec4i(1, low, low.x * low.y));
    var sum = 0;
    for (var word = 0u; word < 16u; word++) {
        sum += hadamard_entry(within, 4u * word) * dot4I8Packed(row_word(start, ((channel - within) >> 2u) + word), signs);
    }
    return sum;
}

fn grouped_weight(start: u32, channel: u32) -> i32 {
    let unit = load_unit(start, args.items.x >> 5u, channel >> 5u);
    let is_back = (channel & 16u) != 0u;
    let word = select(unit.front, unit.back, is_back)[(channel >> 2u) & 3u];
    let value = i32(word << (~(channel << 3u) & 24u)) >> 24u;
    return value * select(unit.scales.x, unit.scales.y, is_back) + unit.offset;
}

fn run(item: vec2u, lane: u32) {
    let token = tokens[item.y] - args.first_token;
    if token >= args.token_count {
        return;
    }
    var weight = 0;
    if args.rotates != 0u {
        weight = rotated_back(token * args.b_stride, item.x);
    } else {
        weight = grouped_weight(token * args.b_stride, item.x);
    }
    let scale = scales[token];
    let scaled = shift_either_way(product(weight, scale.x), scale.y - 24);
    residual[item.y * args.items.x + item.x] = limit64(scaled, RESIDUAL_MAX);
}
