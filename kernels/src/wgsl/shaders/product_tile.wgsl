// What the tiles of an int8 product share.

// The sums of four rows and one quad, which stay in registers.
alias Tile = array<vec4i, 4>;

fn accumulate(sums: Tile, rows: Quad, quad: Quad) -> Tile {
    return Tile(
        sums[0] + dot_quad(rows[0], quad),
        sums[1] + dot_quad(rows[1], quad),
        sums[2] + dot_quad(rows[2], quad),
        sums[3] + dot_quad(rows[3], quad),
    );
}

// Adds the sums of some vectors at `k` that share their multipliers.
fn add_multiplied(sums: Tile, part: Tile, row: u32, k: u32) -> Tile {
    return Tile(
        sums[0] + part[0] * multiplier(row, k),
        sums[1] + part[1] * multiplier(row + 1u, k),
        sums[2] + part[2] * multiplier(row + 2u, k),
        sums[3] + part[3] * multiplier(row + 3u, k),
    );
}

fn store_tile(first_row: u32, quad: u32, sums: Tile) {
    for (var i = 0u; i < 4u && first_row + i < args.rows; i++) {
        let is_odd = (i & 1u) != 0u;
        store(first_row + i, quad, select(select(sums[0], sums[1], is_odd), select(sums[2], sums[3], is_odd), i > 1u));
    }
}
