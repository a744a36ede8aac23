// What the three passes of `Op::Attend` share. They take a batch of one slot's queries, numbered
// row * heads + head. A term is what one query keeps for one position.

struct Args {
    items: vec2u,
    heads: u32,
    kv_heads: u32,
    head_dim: u32,
    key_len: u32,
    window: u32,
    first_query: u32,
    // A row's position less its index, wrapping.
    row_to_position: u32,
    // The positions that the batch's last query sees, and the stride of the terms.
    seen: u32,
    segment_start: u32,
    segment_end: u32,
}

// The end of the positions that query number `index` of the batch sees.
fn visible_end(index: u32) -> u32 {
    return (args.first_query + index) / max(args.heads, 1u) + args.row_to_position + 1u;
}

fn visible_start(index: u32) -> u32 {
    let end = visible_end(index);
    return end - min(end, args.window);
}

fn kv_head_of(index: u32) -> u32 {
    let heads = max(args.heads, 1u);
    return ((args.first_query + index) % heads) * args.kv_heads / heads;
}
