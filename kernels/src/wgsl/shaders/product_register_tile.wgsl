// An item is a quad and four rows, for one invocation.

fn run(item: vec2u, lane: u32) {
    let row = 4u * item.y;
    var sums = Tile();
    for (var first = 0u; first < args.depth; first += 4u) {
        var part = Tile();
        for (var k = first; k < min(first + 4u, args.depth); k++) {
            let rows = Quad(load_row(row, k), load_row(row + 1u, k), load_row(row + 2u, k), load_row(row + 3u, k));
            part = accumulate(part, rows, load_quad(item.x, k));
        }
        sums = add_multiplied(sums, part, row, first);
    }
    store_tile(row, item.x, sums);
}
