// An item is 64 x 64 sums, for 16 x 16 lanes with a register tile each. The operands pass through
// workgroup memory four vectors of K at a time, so each is loaded once for 16 lanes.

const_assert SIDE == 16u;

// Indexed [k][row of a quad][quad], so that neighbouring lanes read neighbouring vectors.
var<workgroup> a_tile: array<vec4u, 256>;
var<workgroup> b_tile: array<vec4u, 256>;

fn run(item: vec2u, lane: u32) {
    let loaded_row = lane >> 2u;
    let loaded_at = 64u * (lane & 3u) + 16u * (loaded_row & 3u) + (loaded_row >> 2u);
    let b_start = min(64u * item.x + loaded_row, 4u * args.quads - 1u) * args.depth;
    let own = vec2u(lane & 15u, lane >> 4u);
    let tile = 16u * item + own;

    var sums = Tile();
    for (var first = 0u; first < args.depth; first += 4u) {
        // Past the end of K, zeros in one operand are enough.
        let k = min(first + (lane & 3u), args.depth - 1u);
        a_tile[loaded_at] = select(vec4u(), load_row(64u * item.y + loaded_row, k), k == first + (lane & 3u));
        b_tile[loaded_at] = b[b_start + k];
        workgroupBarrier();
        var part = Tile();
        for (var at = own; at.x < 256u; at += vec2u(64u)) {
            let rows = Quad(a_tile[at.y], a_tile[at.y + 16u], a_tile[at.y + 32u], a_tile[at.y + 48u]);
            let quad = Quad(b_tile[at.x], b_tile[at.x + 16u], b_tile[at.x + 32u], b_tile[at.x + 48u]);
            part = accumulate(part, rows, quad);
        }
        sums = add_multiplied(sums, part, 4u * tile.y, first);
        workgroupBarrier();
    }
    if tile.x < args.quads {
        store_tile(4u * tile.y, tile.x, sums);
    }
}
