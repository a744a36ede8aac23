// `Op::Select`. An item is two channels of a row that is kept.

struct Args {
    items: vec2u,
}

@group(0) @binding(1) var<storage> kept_rows: array<u32>;
@group(0) @binding(2) var<storage> residual: array<vec4u>;
@group(0) @binding(3) var<storage, read_write> selected: array<vec4u>;

fn run(item: vec2u, lane: u32) {
    selected[item.y * args.items.x + item.x] = residual[kept_rows[item.y] * args.items.x + item.x];
}
