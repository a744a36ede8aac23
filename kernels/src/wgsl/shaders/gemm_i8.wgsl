// Ends a product as an int8 GEMM: the sums are the result.

fn multiplier(row: u32, k: u32) -> i32 {
    return 1;
}

fn store(row: u32, quad: u32, sums: vec4i) {
    out[row * args.out_stride + quad] = vec4u(sums);
}
