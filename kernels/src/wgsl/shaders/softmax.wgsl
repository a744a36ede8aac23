// What the four passes of a softmax share. They work in place. The costly ones take a value as their
// item, so that even a single row fills the device.

struct Args {
    items: vec2u,
    cols: u32,
}

@group(0) @binding(1) var<storage, read_write> values: array<u32>;
// Each row's maximum, and later its scale.
@group(0) @binding(2) var<storage, read_write> per_row: array<u32>;
