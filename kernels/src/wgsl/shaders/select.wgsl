// `Op::Select`. An item is two channels of a row that is kept. It checks their range, because the
// last norm cannot know which of the step's rows it has.

struct Args {
    items: vec2u,
}

@group(0) @binding(1) var<storage> kept_rows: array<u32>;
@group(0) @binding(2) var<storage> residual: array<vec4u>;
@group(0) @binding(3) var<storage, read_write> selected: array<vec4u>;
@group(0) @binding(4) var<storage, read_write> flags: array<atomic<u32>>;

fn run(item: vec2u, lane: u32) {
    let row = kept_rows[item.y];
    let two = residual[row * args.items.x + item.x];
    selected[item.y * args.items.x + item.x] = two;
    if bit_length64(magnitude64(two.xy) | magnitude64(two.zw)) > RESIDUAL_LIMIT_BITS {
        atomicOr(&flags[row], RESIDUAL_FLAG);
    }
}
