// Ends a product as `Op::Linear`. A pair is the high and the low bytes of one row's activation.

const RESIDUAL = 1u;
const SWIGLU = 2u;

// A multiplier and a shift for each row of `b`.
@group(0) @binding(4) var<storage> scales: array<vec2i>;
@group(0) @binding(5) var<storage> exponents: array<i32>;
@group(0) @binding(6) var<storage> tables: array<i32>;

fn scaled(sum: i32, output: u32, exponent: i32) -> I64 {
    let scale = scales[output];
    return round_shift(product(sum, scale.x), scale.y - exponent);
}

fn add_to_residual(at: u32, first: I64, second: I64) {
    let old = out[at];
    out[at] = vec4u(limit64(add64(old.xy, first), RESIDUAL_MAX), limit64(add64(old.zw, second), RESIDUAL_MAX));
}

fn swiglu(gate: i32, up: i32) -> I64 {
    return product(i32(round_shift(product(gate, sigmoid(gate)), 22).x), up);
}

fn store(row: u32, quad: u32, high: vec4i, low: vec4i) {
    // The parts may wrap; the whole sum fits.
    let sums = 256 * high + low;
    let exponent = exponents[row] + select(16, 24, args.epilogue == RESIDUAL);
    let y0 = scaled(sums.x, 4u * quad, exponent);
    let y1 = scaled(sums.y, 4u * quad + 1u, exponent);
    let y2 = scaled(sums.z, 4u * quad + 2u, exponent);
    let y3 = scaled(sums.w, 4u * quad + 3u, exponent);
    let start = row * args.out_stride + args.out_offset;
    if args.epilogue == RESIDUAL {
        add_to_residual(start + 2u * quad, y0, y1);
        add_to_residual(start + 2u * quad + 1u, y2, y3);
        return;
    }
    let q16 = vec4i(saturate32(y0), saturate32(y1), saturate32(y2), saturate32(y3));
    if args.epilogue == SWIGLU {
        out[start + quad] = vec4u(swiglu(q16.x, q16.y), swiglu(q16.z, q16.w));
    } else {
        out[start + quad] = vec4u(q16);
    }
}
