// How heads are stored. A vector holds eight 16-bit channels. A query is its channels and then a
// vector that starts with its exponent. A cache entry is a key, a value, and a vector that starts
// with their two exponents. A segment of the cache is indexed [position][kv head].

fn head_vectors() -> u32 {
    return args.head_dim >> 3u;
}

fn query_start(query: u32) -> u32 {
    return query * (head_vectors() + 1u);
}

fn entry_start(position: u32, kv_head: u32) -> u32 {
    return (position * args.kv_heads + kv_head) * (2u * head_vectors() + 1u);
}

fn even_channels(words: vec4u) -> vec4i {
    return vec4i(words << vec4u(16u)) >> vec4u(16u);
}

fn odd_channels(words: vec4u) -> vec4i {
    return vec4i(words) >> vec4u(16u);
}
