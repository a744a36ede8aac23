// Ends a product as `Op::Linear`.

const RESIDUAL = 1u;
const WIDE = 2u;
const GLU = 3u;

// A multiplier and a shift for each row of `b`.
@group(0) @binding(4) var<storage> scales: array<vec2i>;
// For each row of `a`, its exponent and then the multiplier of each block.
@group(0) @binding(5) var<storage> factors: array<i32>;
@group(0) @binding(6) var<storage> tables: array<i32>;

fn factors_start(row: u32) -> u32 {
    return min(row, args.rows - 1u) * ((args.depth >> 2u) + 1u);
}

fn multiplier(row: u32, k: u32) -> i32 {
    return factors[factors_start(row) + 1u + (k >> 2u)];
}

fn add_to_residual(at: u32, first: I64, second: I64) {
    let old = select(vec4u(), out[at], args.epilogue == RESIDUAL);
    out[at] = vec4u(limit64(add64(old.xy, first), RESIDUAL_MAX), limit64(add64(old.zw, second), RESIDUAL_MAX));
}

fn glu(pair: vec2i) -> I64 {
    let m = magnitudes(pair.xyxy);
    let result = product(i32(round_shift(product(pair.x, gate_share(pair.x)), 22).x), pair.y);
    return select(result, OUT_OF_RANGE, ((m.x | m.y) >> Q16_LIMIT_BITS) != 0u);
}

// Takes a quad's sums, each times its scale's multiplier.
fn finish(row: u32, quad: u32, products: array<I64, 4>) {
    let is_q24 = args.epilogue == RESIDUAL || args.epilogue == WIDE;
    let exponent = factors[factors_start(row)] + select(16, 24, is_q24);
    let y0 = shift_either_way(products[0], scales[4u * quad].y - exponent);
    let y1 = shift_either_way(products[1], scales[4u * quad + 1u].y - exponent);
    let y2 = shift_either_way(products[2], scales[4u * quad + 2u].y - exponent);
    let y3 = shift_either_way(products[3], scales[4u * quad + 3u].y - exponent);
    let start = row * args.out_stride + args.out_offset;
    if is_q24 {
        add_to_residual(start + 2u * quad, y0, y1);
        add_to_residual(start + 2u * quad + 1u, y2, y3);
        return;
    }
    let q16 = vec4i(saturate32(y0), saturate32(y1), saturate32(y2), saturate32(y3));
    if args.epilogue == GLU {
        out[start + quad] = vec4u(glu(q16.xy), glu(q16.zw));
    } else {
        out[start + quad] = vec4u(q16);
    }
}
