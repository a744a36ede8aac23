// An item is a query. Each of its scores becomes the weight of that position's value.

const WEIGHT_BITS = 28u;

@group(0) @binding(1) var<storage> tables: array<i32>;
@group(0) @binding(2) var<storage, read_write> terms: array<vec2i>;
// For each query: the bits to drop from a numerator, a multiplier, the shift after that, and
// whether its largest score is out of range.
@group(0) @binding(3) var<storage, read_write> divisors: array<vec4i>;

// The whole exponents of a term in the denominator and in the numerator.
fn term_exponents(term: vec2i) -> vec2i {
    return vec2i(term.x >> SCORE_FRACTION_BITS) + vec2i(0, term.y);
}

fn run(item: vec2u, lane: u32) {
    let start = item.x * args.seen + visible_start(item.x);
    let end = item.x * args.seen + visible_end(item.x);
    var tops = term_exponents(terms[start]);
    for (var at = start + lane; at < end; at += LANES) {
        tops = max(tops, term_exponents(terms[at]));
    }
    tops = team_max(lane, tops.xyxy).xy;
    team_sync();

    var denominator = I64();
    var weight_sum = I64();
    for (var at = start + lane; at < end; at += LANES) {
        let term = terms[at];
        let gaps = tops - term_exponents(term);
        let weights = round_shift32(vec4i(exp2_mantissa(term.x) << (WEIGHT_BITS - 23u)), gaps.xyxy);
        denominator = add64(denominator, widen(weights.x));
        weight_sum = add64(weight_sum, widen(weights.y));
        terms[at].x = weights.y;
    }
    denominator = team_sum64(lane, denominator);
    let dropped = bit_length64(team_sum64(lane, weight_sum)) - 20;
    if lane == 0u {
        let inverse = reciprocal(denominator);
        let shift = inverse.shift - dropped - (tops.y - tops.x) - 8;
        divisors[item.x] = vec4i(dropped, inverse.value, shift, i32(magnitudes(tops.xyxy).x >> SCORE_LIMIT_BITS));
    }
}
