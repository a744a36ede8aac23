// The entry point of a kernel that gives each item to one invocation: a team of one lane.

const LANES = 1u;

@group(0) @binding(0) var<uniform> args: Args;

fn team_sum(lane: u32, value: vec4i) -> vec4i {
    return value;
}

fn team_max(lane: u32, value: vec4i) -> vec4i {
    return value;
}

fn team_sync() {}

// A workgroup shares `item.y`, so that a driver can load what depends on it alone once for all.
@compute @workgroup_size(SPAN)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) index: u32,
) {
    let group = id.y * grid.x + id.x;
    let across = max((args.items.x + SPAN - 1u) / SPAN, 1u);
    let item = vec2u((group % across) * SPAN + index, group / across);
    if item.x < args.items.x && item.y < args.items.y {
        run(item, 0u);
    }
}
