// How heads are stored. A vector holds eight 16-bit channels. A query or a key is its channels, and
// then its fine plane if it has one. A vector that starts with its exponent follows a query. A cache
// entry is a key, a value, and a vector that starts with their two exponents. A segment of the cache
// is indexed [position][kv head].

fn head_vectors() -> u32 {
    return args.head_dim >> 3u;
}

fn key_vectors() -> u32 {
    return args.key_len >> 3u;
}

fn query_start(query: u32) -> u32 {
    return query * (key_vectors() + 1u);
}

fn entry_start(position: u32, kv_head: u32) -> u32 {
    return (position * args.kv_heads + kv_head) * (key_vectors() + head_vectors() + 1u);
}

fn even_channels(words: vec4u) -> vec4i {
    return vec4i(words << vec4u(16u)) >> vec4u(16u);
}

fn odd_channels(words: vec4u) -> vec4i {
    return vec4i(words) >> vec4u(16u);
}
