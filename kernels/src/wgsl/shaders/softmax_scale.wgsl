// Multiplies each exponential by its row's scale.

fn run(item: vec2u, lane: u32) {
    values[item.x] = f32_fma(values[item.x], per_row[item.x / max(args.cols, 1u)], F32_SIGN);
}
