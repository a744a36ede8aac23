// `Op::Rope`, for rows of one slot that go to one segment. An item is a head of `qkv` and a row.

const KEY_BITS = 12;
const VALUE_BITS = 11;

struct Args {
    items: vec2u,
    heads: u32,
    kv_heads: u32,
    head_dim: u32,
    key_len: u32,
    query_bits: i32,
    first_row: u32,
    first_position: u32,
    segment_start: u32,
    // `HeadStage::number`.
    stage: u32,
    // Which list of RoPE steps in `tables`.
    steps: u32,
}

@group(0) @binding(1) var<storage> tables: array<i32>;
@group(0) @binding(2) var<storage, read_write> qkv: array<i32>;
// Words rather than vectors, because the key's team and the value's each store one exponent.
@group(0) @binding(3) var<storage, read_write> queries: array<u32>;
@group(0) @binding(4) var<storage, read_write> cache: array<u32>;
// `HeadStage::words`.
@group(0) @binding(5) var<storage> constants: array<i32>;
@group(0) @binding(6) var<storage, read_write> flags: array<atomic<u32>>;

fn turn(x: vec2i, phase: u32) -> vec2i {
    let s = sine(phase);
    let c = sine(phase + (1u << 30u));
    return vec2i(
        saturate32(round_shift(add64(product(x.x, c), product(x.y, -s)), 22)),
        saturate32(round_shift(add64(product(x.y, c), product(x.x, s)), 22)),
    );
}

fn pair_bits(x: vec2i) -> u32 {
    let m = magnitudes(x.xyxy);
    return m.x | m.y;
}

fn store_word(is_query: bool, at: u32, x: vec4i) {
    let word = (u32(x.x) & 0xffffu) | (u32(x.y) << 16u);
    if is_query {
        queries[at] = word;
    } else {
        cache[at] = word;
    }
}

fn run(item: vec2u, lane: u32) {
    let row = args.first_row + item.y;
    let position = args.first_position + item.y;
    let is_query = item.x < args.heads;
    let is_value = item.x >= args.heads + args.kv_heads;
    let start = (row * args.items.x + item.x) * args.head_dim;
    let pairs = args.head_dim >> 1u;

    var before_turning = 0u;
    for (var i = lane; i < pairs; i += LANES) {
        before_turning |= pair_bits(channel_pair(start, i));
    }
    if args.stage == NORMS && !is_value {
        normalise_head(start, is_query, lane);
    }
    var bits = 0u;
    for (var i = lane; i < pairs; i += LANES) {
        var x = channel_pair(start, i);
        if args.stage == BIASES {
            x = with_biases(x, item.x, i);
        }
        before_turning |= pair_bits(x);
        if !is_value {
            x = turn(x, position * u32(tables[ROPE_STEPS + args.steps * pairs + i]));
        }
        store_pair(start, i, x);
        bits |= pair_bits(x);
    }
    if (before_turning >> Q16_LIMIT_BITS) != 0u {
        atomicOr(&flags[row], HEADS_FLAG);
    }
    let fine_bits = select(0, FINE_BITS, args.key_len > args.head_dim && !is_value);
    let packed_bits = select(select(KEY_BITS, VALUE_BITS, is_value), args.query_bits, is_query);
    let shift = team_pack_shift(lane, I64(bits, 0u), packed_bits + fine_bits);
    team_sync();

    let key_words = args.key_len >> 1u;
    let query = 4u * query_start(row * args.heads + item.x);
    let kv_head = item.x - args.heads - select(0u, args.kv_heads, is_value);
    let entry = 4u * entry_start(position - args.segment_start, kv_head);
    let first_word = select(entry + select(0u, key_words, is_value), query, is_query);
    for (var i = lane; i < pairs; i += LANES) {
        let whole = round_shift32(vec4i(qkv[start + 2u * i], qkv[start + 2u * i + 1u], 0, 0), vec4i(shift));
        let coarse = round_shift32(whole, vec4i(fine_bits));
        store_word(is_query, first_word + i, coarse);
        if fine_bits != 0 {
            store_word(is_query, first_word + pairs + i, whole - (coarse << vec4u(FINE_BITS)));
        }
    }
    if lane == 0u && is_query {
        queries[query + key_words] = u32(shift + fine_bits);
    } else if lane == 0u {
        cache[entry + key_words + pairs + u32(is_value)] = u32(shift + fine_bits);
    }
}
