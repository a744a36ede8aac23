// `Op::Rope`, for rows of one slot that go to one segment. An item is a head of `qkv` and a row.

const KEY_BITS = 12;
const VALUE_BITS = 11;

struct Args {
    items: vec2u,
    heads: u32,
    kv_heads: u32,
    head_dim: u32,
    query_bits: i32,
    first_row: u32,
    first_position: u32,
    segment_start: u32,
    // `HeadStage::number`.
    stage: u32,
}

@group(0) @binding(1) var<storage> tables: array<i32>;
@group(0) @binding(2) var<storage, read_write> qkv: array<i32>;
// Words rather than vectors, because the key's team and the value's each store one exponent.
@group(0) @binding(3) var<storage, read_write> queries: array<u32>;
@group(0) @binding(4) var<storage, read_write> cache: array<u32>;
// `HeadStage::words`.
@group(0) @binding(5) var<storage> constants: array<i32>;

fn turn(x: vec2i, phase: u32) -> vec2i {
    let s = sine(phase);
    let c = sine(phase + (1u << 30u));
    return vec2i(
        saturate32(round_shift(add64(product(x.x, c), product(x.y, -s)), 22)),
        saturate32(round_shift(add64(product(x.y, c), product(x.x, s)), 22)),
    );
}

fn run(item: vec2u, lane: u32) {
    let row = args.first_row + item.y;
    let position = args.first_position + item.y;
    let is_query = item.x < args.heads;
    let is_value = item.x >= args.heads + args.kv_heads;
    let start = (row * args.items.x + item.x) * args.head_dim;
    let pairs = args.head_dim >> 1u;

    if args.stage == NORMS && !is_value {
        normalise_head(start, is_query, lane);
    }
    var bits = 0u;
    for (var i = lane; i < pairs; i += LANES) {
        var x = channel_pair(start, i);
        if args.stage == BIASES {
            x = with_biases(x, item.x, i, false);
        }
        if !is_value {
            x = turn(x, position * u32(tables[ROPE_STEPS + i]));
        }
        if args.stage == BIASES && !is_query && !is_value {
            x = with_biases(x, item.x, i, true);
        }
        store_pair(start, i, x);
        let m = magnitudes(x.xyxy);
        bits |= m.x | m.y;
    }
    let packed_bits = select(select(KEY_BITS, VALUE_BITS, is_value), args.query_bits, is_query);
    let shift = team_pack_shift(lane, I64(bits, 0u), packed_bits);
    team_sync();

    let query = 4u * query_start(row * args.heads + item.x);
    let kv_head = item.x - args.heads - select(0u, args.kv_heads, is_value);
    let entry = 4u * entry_start(position - args.segment_start, kv_head);
    for (var i = lane; i < pairs; i += LANES) {
        let x = vec4u(round_shift32(vec4i(qkv[start + 2u * i], qkv[start + 2u * i + 1u], 0, 0), vec4i(shift)));
        let word = (x.x & 0xffffu) | (x.y << 16u);
        if is_query {
            queries[query + i] = word;
        } else {
            cache[entry + select(0u, pairs, is_value) + i] = word;
        }
    }
    if lane == 0u && is_query {
        queries[query + pairs] = u32(shift);
    } else if lane == 0u {
        cache[entry + 2u * pairs + u32(is_value)] = u32(shift);
    }
}
