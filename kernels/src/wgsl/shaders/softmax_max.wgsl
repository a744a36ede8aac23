// An item is a row.

// Turns a float's bits into an integer of the same order, and back.
fn ordered(bits: i32) -> i32 {
    return bits ^ ((bits >> 31u) & 0x7fffffff);
}

fn run(item: vec2u, lane: u32) {
    let start = item.x * args.cols;
    var largest = ordered(i32(values[start]));
    for (var col = lane; col < args.cols; col += LANES) {
        largest = max(largest, ordered(i32(values[start + col])));
    }
    largest = team_max(lane, vec4i(largest)).x;
    if lane == 0u {
        per_row[item.x] = u32(ordered(largest));
    }
}
