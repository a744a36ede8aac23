// The matrix-vector path. An item is a quad and a pair, and the team's lanes share K.

fn run(item: vec2u, lane: u32) {
    let row = 2u * item.y;
    var first = vec4i();
    var second = vec4i();
    for (var k = lane; k < args.depth; k += LANES) {
        let quad = load_quad(item.x, k);
        first += dot_quad(load_row(row, k), quad);
        if args.rows > 1u {
            second += dot_quad(load_row(row + 1u, k), quad);
        }
    }
    first = team_sum(lane, first);
    second = team_sum(lane, second);
    if lane == 0u {
        store(item.y, item.x, first, second);
    }
}
