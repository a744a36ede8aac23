// An item is four channels and a query, and the team's lanes share the segment's positions. The
// numerators wait in `wide` until the last segment divides them.

// This many products of half a weight and a value fit 32 bits.
const BLOCK = 64u;
const HALF = vec4u(14u);
const HALF_MASK = 0x3fff;

@group(0) @binding(1) var<storage> cache: array<vec2u>;
@group(0) @binding(2) var<storage> terms: array<vec2i>;
@group(0) @binding(3) var<storage> divisors: array<vec4i>;
@group(0) @binding(4) var<storage, read_write> wide: array<I64>;

// The rounded numerator can reach 2^31, so it stays in 64 bits.
fn divide(numerator: I64, divisor: vec4i) -> I64 {
    let x = round_shift(numerator, divisor.x);
    let mean = round_shift(unsigned_product(x.x, u32(divisor.y)) + I64(0u, x.y * u32(divisor.y)), divisor.z);
    return select(mean, OUT_OF_RANGE, divisor.w != 0);
}

fn run(item: vec2u, lane: u32) {
    let start = max(visible_start(item.y), args.segment_start);
    let end = min(visible_end(item.y), args.segment_end);
    let kv_head = kv_head_of(item.y);
    // Digits in base 2^14, with room for the carries of 2^19 positions.
    var digits = array<vec4i, 3>();
    for (var first = start + lane; first < end; first += BLOCK * LANES) {
        var low = vec4i();
        var high = vec4i();
        for (var position = first; position < min(first + BLOCK * LANES, end); position += LANES) {
            let weight = terms[item.y * args.seen + position].x;
            let words = cache[2u * (entry_start(position - args.segment_start, kv_head) + key_vectors()) + item.x];
            let value = vec4i(words.xxyy << vec4u(16u, 0u, 16u, 0u)) >> vec4u(16u);
            low += (weight & HALF_MASK) * value;
            high += (weight >> HALF.x) * value;
        }
        digits[0] += low & vec4i(HALF_MASK);
        digits[1] += (low >> HALF) + (high & vec4i(HALF_MASK));
        digits[2] += high >> HALF;
    }
    digits = array(team_sum(lane, digits[0]), team_sum(lane, digits[1]), team_sum(lane, digits[2]));

    for (var channel = lane; channel < 4u; channel += LANES) {
        let at = (args.first_query + item.y) * args.head_dim + 4u * item.x + channel;
        var sum = add64(widen(digits[0][channel]), shift_left64(widen(digits[1][channel]), 14u));
        sum = add64(sum, shift_left64(widen(digits[2][channel]), 28u));
        sum = add64(sum, select(I64(), wide[at], args.segment_start != 0u));
        wide[at] = select(sum, divide(sum, divisors[item.y]), args.segment_end == args.seen);
    }
}
