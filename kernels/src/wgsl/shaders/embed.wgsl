// `Op::Embed`, for the tokens in one part of the matrix. An item is a channel and a row.

struct Args {
    items: vec2u,
    first_token: u32,
    token_count: u32,
}

@group(0) @binding(1) var<storage> tokens: array<u32>;
@group(0) @binding(2) var<storage> weights: array<u32>;
@group(0) @binding(3) var<storage> scales: array<vec2i>;
@group(0) @binding(4) var<storage, read_write> residual: array<I64>;

// The entry of the Walsh-Hadamard matrix in row i and column j.
fn hadamard_entry(i: u32, j: u32) -> i32 {
    return 1 - 2 * i32(countOneBits(i & j) & 1u);
}

fn run(item: vec2u, lane: u32) {
    let token = tokens[item.y] - args.first_token;
    if token >= args.token_count {
        return;
    }
    let channel = item.x & 63u;
    let start = (token * args.items.x + item.x - channel) >> 2u;
    let low = vec2i(hadamard_entry(channel, 1u), hadamard_entry(channel, 2u));
    let signs = pack4xI8(vec4i(1, low, low.x * low.y));
    var sum = 0;
    for (var word = 0u; word < 16u; word++) {
        sum += hadamard_entry(channel, 4u * word) * dot4I8Packed(weights[start + word], signs);
    }
    let scale = scales[token];
    residual[item.y * args.items.x + item.x] = limit64(round_shift(product(sum, scale.x), scale.y - 24), RESIDUAL_MAX);
}
