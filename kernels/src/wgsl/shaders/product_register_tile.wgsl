// An item is a quad and four rows, for one invocation.

fn run(item: vec2u, lane: u32) {
    let row = 4u * item.y;
    var sums = Tile();
    for (var k = 0u; k < args.depth; k++) {
        let rows = Quad(load_row(row, k), load_row(row + 1u, k), load_row(row + 2u, k), load_row(row + 3u, k));
        sums = accumulate(sums, rows, load_quad(item.x, k));
    }
    store_tile(2u * item.y, item.x, sums);
}
