// The f32 GEMM over a range of K. An item is four columns and a row. One emulated multiply-add costs
// about a hundred instructions, so staging the operands in workgroup memory would save nothing.

const CHUNK = 256u;

struct Args {
    items: vec2u,
    depth: u32,
    // A multiple of CHUNK.
    first: u32,
    end: u32,
    // Whether `out` holds the total of earlier chunks.
    resumes: u32,
}

@group(0) @binding(1) var<storage> a: array<u32>;
@group(0) @binding(2) var<storage> b: array<vec4u>;
@group(0) @binding(3) var<storage, read_write> out: array<vec4u>;

fn fma4(x: u32, y: vec4u, z: vec4u) -> vec4u {
    return vec4u(f32_fma(x, y.x, z.x), f32_fma(x, y.y, z.y), f32_fma(x, y.z, z.z), f32_fma(x, y.w, z.w));
}

fn run(item: vec2u, lane: u32) {
    let at = item.y * args.items.x + item.x;
    var total = select(vec4u(), out[at], args.resumes != 0u);
    for (var first = args.first; first < args.end; first += CHUNK) {
        var sum = vec4u();
        for (var k = first; k < min(first + CHUNK, args.end); k++) {
            sum = fma4(a[item.y * args.depth + k], b[k * args.items.x + item.x], sum);
        }
        total = fma4(F32_ONE, sum, total);
    }
    out[at] = total;
}
