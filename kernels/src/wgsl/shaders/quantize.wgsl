// `Op::Quantize`.

fn run(item: vec2u, lane: u32) {
    let row = item.x;
    let shift = input_shift(row, lane, WIDE_LIMIT_BITS);
    for (var at = row * args.quads + lane; at < (row + 1u) * args.quads; at += LANES) {
        staged[at] = packed_input(at, shift);
    }
    quantize_staged(row, lane, 0, args.exponent + shift);
}
