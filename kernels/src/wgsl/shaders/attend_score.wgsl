// An item is a position of the segment and a query. Its term is the score and the value's exponent.

@group(0) @binding(1) var<storage> queries: array<vec4u>;
@group(0) @binding(2) var<storage> cache: array<vec4u>;
@group(0) @binding(3) var<storage, read_write> terms: array<vec2i>;

// One plane of a query times one plane of a key.
fn dot_planes(query: u32, key: u32) -> i32 {
    var sums = vec4i();
    for (var i = 0u; i < head_vectors(); i++) {
        let q = queries[query + i];
        let k = cache[key + i];
        sums += even_channels(q) * even_channels(k) + odd_channels(q) * odd_channels(k);
    }
    return sums.x + sums.y + sums.z + sums.w;
}

fn run(item: vec2u, lane: u32) {
    let position = args.segment_start + item.x;
    if position < visible_start(item.y) || position >= visible_end(item.y) {
        return;
    }
    let query = query_start(args.first_query + item.y);
    let entry = entry_start(item.x, kv_head_of(item.y));
    var whole = dot_planes(query, entry);
    if args.key_len > args.head_dim {
        let fine = dot_planes(query, entry + head_vectors()) + dot_planes(query + head_vectors(), entry);
        whole = clamp(whole + round_shift32(vec4i(fine), vec4i(FINE_BITS)).x, -(1 << 30u), 1 << 30u);
    }
    let exponents = vec4i(cache[entry + key_vectors() + head_vectors()]);
    let shift = 24 + 32 - i32(SCORE_FRACTION_BITS) - i32(queries[query + key_vectors()].x) - exponents.x;
    let score = round_shift(shift_left64(widen(whole), 24u), shift);
    terms[item.y * args.seen + position] = vec2i(i32(limit64(score, I64(1u << 30u, 0u)).x), exponents.y);
}
