// An item is a position of the segment and a query. Its term is the score and the value's exponent.

@group(0) @binding(1) var<storage> queries: array<vec4u>;
@group(0) @binding(2) var<storage> cache: array<vec4u>;
@group(0) @binding(3) var<storage, read_write> terms: array<vec2i>;

fn run(item: vec2u, lane: u32) {
    let position = args.segment_start + item.x;
    if position >= visible(item.y) {
        return;
    }
    let query = query_start(args.first_query + item.y);
    let entry = entry_start(item.x, kv_head_of(item.y));
    var sums = vec4i();
    for (var i = 0u; i < head_vectors(); i++) {
        let q = queries[query + i];
        let k = cache[entry + i];
        sums += even_channels(q) * even_channels(k) + odd_channels(q) * odd_channels(k);
    }
    let exponents = vec4i(cache[entry + 2u * head_vectors()]);
    let shift = 40 - i32(queries[query + head_vectors()].x) - exponents.x;
    let score = round_shift(shift_left64(widen(sums.x + sums.y + sums.z + sums.w), 24u), shift);
    terms[item.y * args.seen + position] = vec2i(i32(limit64(score, I64(1u << 30u, 0u)).x), exponents.y);
}
