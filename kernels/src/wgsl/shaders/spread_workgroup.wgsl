// The entry point of a kernel that gives each item to one workgroup: a team of SIDE * SIDE lanes.
// Every lane must reach each `team_` call.

const LANES = SIDE * SIDE;

@group(0) @binding(0) var<uniform> args: Args;

var<workgroup> lane_values: array<vec4i, LANES>;
var<workgroup> column_values: array<vec4i, SIDE>;

// Two barriers are enough for calls in a row, because each array is idle while the other is written.
fn team_reduce(lane: u32, value: vec4i, maximum: bool) -> vec4i {
    lane_values[lane] = value;
    workgroupBarrier();
    if lane < SIDE {
        var column = value;
        for (var i = 1u; i < SIDE; i++) {
            let other = lane_values[i * SIDE + lane];
            column = select(column + other, max(column, other), maximum);
        }
        column_values[lane] = column;
    }
    workgroupBarrier();
    var total = column_values[0];
    for (var i = 1u; i < SIDE; i++) {
        total = select(total + column_values[i], max(total, column_values[i]), maximum);
    }
    return total;
}

// Wraps, so the order of the terms cannot matter.
fn team_sum(lane: u32, value: vec4i) -> vec4i {
    return team_reduce(lane, value, false);
}

fn team_max(lane: u32, value: vec4i) -> vec4i {
    return team_reduce(lane, value, true);
}

// Lets each lane read what the others have stored.
fn team_sync() {
    storageBarrier();
}

@compute @workgroup_size(LANES)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) lane: u32,
) {
    let group = id.y * grid.x + id.x;
    let across = max(args.items.x, 1u);
    let item = vec2u(group % across, group / across);
    if item.y < args.items.y {
        run(item, lane);
    }
}
