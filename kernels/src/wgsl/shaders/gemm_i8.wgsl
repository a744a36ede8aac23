// Ends a product as an int8 GEMM: the sums are the result.

fn store(pair: u32, quad: u32, first: vec4i, second: vec4i) {
    let at = 2u * pair * args.out_stride + quad;
    out[at] = vec4u(first);
    if 2u * pair + 1u < args.rows {
        out[at + args.out_stride] = vec4u(second);
    }
}
