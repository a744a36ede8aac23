// The matrix-vector path. An item is a quad and a pair, and the team's lanes share K.

fn run(item: vec2u, lane: u32) {
    let row = 2u * item.y;
    var first = vec4i();
    var second = vec4i();
    for (var k = lane; k < args.depth; k += LANES) {
        let quad = load_quad(item.x, k);
        first += dot_quad(load_row(row, k), quad) * multiplier(row, k);
        if args.rows > 1u {
            second += dot_quad(load_row(row + 1u, k), quad) * multiplier(row + 1u, k);
        }
    }
    first = team_sum(lane, first);
    second = team_sum(lane, second);
    for (var i = lane; i < 2u && row + i < args.rows; i += LANES) {
        store(row + i, item.x, select(first, second, i == 1u));
    }
}
