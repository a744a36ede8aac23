// Evaluates the expressions of `corpus/wgsl_semantics.json`, from which `evaluate` is written.
// An item is a row: the expression's number and three operands, which no compiler can foresee.

struct Args {
    items: vec2u,
}

@group(0) @binding(1) var<storage> rows: array<vec4u>;
@group(0) @binding(2) var<storage, read_write> results: array<u32>;

// The state gives the loop a result that no closed form can replace.
fn count_passes(passes: u32, seed: u32) -> u32 {
    var state = seed;
    var count = 0u;
    for (; count < passes; count++) {
        state = (state ^ (state >> 7u)) * 1664525u + 1013904223u;
    }
    return count + u32(state == seed);
}

fn run(item: vec2u, lane: u32) {
    let row = rows[item.x];
    results[item.x] = evaluate(row.x, row.y, row.z, row.w, i32(row.y), i32(row.z), i32(row.w));
}
