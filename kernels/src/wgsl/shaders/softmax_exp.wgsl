// Replaces x by e^(x - maximum). The constants are those of `reference/softmax.rs`.

const CUTOFF_MAGNITUDE = 0x42ae0000u;
const LOG2_E = 0x3fb8aa3bu;
const MINUS_LN_2 = 0xbf317218u;
const ROUNDER = 0x4b400000u;

fn run(item: vec2u, lane: u32) {
    let d = f32_fma(per_row[item.x / max(args.cols, 1u)] ^ F32_SIGN, F32_ONE, values[item.x]);
    let rounded = f32_fma(d, LOG2_E, ROUNDER);
    let r = f32_fma(f32_fma(rounded, F32_ONE, ROUNDER | F32_SIGN), MINUS_LN_2, d);
    var p = f32_fma(0x3c07d411u, r, 0x3d2b9d36u);
    p = f32_fma(p, r, 0x3e2aad36u);
    p = f32_fma(p, r, 0x3efffee3u);
    p = f32_fma(p, r, 0x3f7ffffbu);
    p = f32_fma(p, r, F32_ONE);
    // d is never above zero, and the NaN of a fully masked row has a larger magnitude than any number.
    values[item.x] = select(0u, p + (rounded << 23u), (d & ~F32_SIGN) <= CUTOFF_MAGNITUDE);
}
