// What every integer product shares. Both operands are rows along K, 16 values to a vector. A pair
// is two rows of `a`, and a quad is four rows of `b`. An int8 kernel's last part defines `store`,
// which takes the sums of one row and one quad, and `multiplier`, which a vector of a row stands times.

struct Args {
    items: vec2u,
    rows: u32,
    quads: u32,
    // In vectors, as are the next three.
    depth: u32,
    b_stride: u32,
    out_stride: u32,
    out_offset: u32,
    epilogue: u32,
    format: u32,
}

@group(0) @binding(1) var<storage> a: array<vec4u>;
@group(0) @binding(2) var<storage> b: array<vec4u>;
@group(0) @binding(3) var<storage, read_write> out: array<vec4u>;

alias Quad = array<vec4u, 4>;

fn dot16(x: vec4u, y: vec4u) -> i32 {
    return dot4I8Packed(x.x, y.x) + dot4I8Packed(x.y, y.y) + dot4I8Packed(x.z, y.z) + dot4I8Packed(x.w, y.w);
}

fn dot_quad(x: vec4u, quad: Quad) -> vec4i {
    return vec4i(dot16(x, quad[0]), dot16(x, quad[1]), dot16(x, quad[2]), dot16(x, quad[3]));
}

// A row past the last repeats it. Its sums are never stored.
fn load_row(row: u32, k: u32) -> vec4u {
    return a[min(row, args.rows - 1u) * args.depth + k];
}

fn load_quad(quad: u32, k: u32) -> Quad {
    let at = 4u * quad * args.depth + k;
    return Quad(b[at], b[at + args.depth], b[at + 2u * args.depth], b[at + 3u * args.depth]);
}
