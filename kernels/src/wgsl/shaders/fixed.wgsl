// 64-bit integers, and the primitives of `fixed.rs`.

// The low word, then the high word, in two's complement.
alias I64 = vec2u;

const RESIDUAL_MAX = I64(0xffffffffu, 0x7fffu);
const FINE_BITS = 10;
const SCORE_FRACTION_BITS = 12u;

// The limits and the flags of `decode/saturation.rs`.
const RESIDUAL_LIMIT_BITS = 46;
const Q16_LIMIT_BITS = 30u;
const SCORE_LIMIT_BITS = 17u;
const WIDE_LIMIT_BITS = 61;
const OUT_OF_RANGE = I64(0u, 1u << 29u);
const HEADS_FLAG = 1u;
const RESIDUAL_FLAG = 8u;

fn widen(x: i32) -> I64 {
    return I64(u32(x), u32(x >> 31u));
}

fn add64(a: I64, b: I64) -> I64 {
    let low = a.x + b.x;
    return I64(low, a.y + b.y + u32(low < a.x));
}

fn negate64_if(x: I64, negate: bool) -> I64 {
    return select(x, I64(0u - x.x, ~x.y + u32(x.x == 0u)), negate);
}

fn magnitude64(x: I64) -> I64 {
    return negate64_if(x, i32(x.y) < 0);
}

fn magnitudes(x: vec4i) -> vec4u {
    return select(vec4u(x), vec4u() - vec4u(x), x < vec4i());
}

// Compares as unsigned.
fn above64(a: I64, b: I64) -> bool {
    return select(a.y > b.y, a.x > b.x, a.y == b.y);
}

fn unsigned_product(a: u32, b: u32) -> I64 {
    let x = vec2u(a & 0xffffu, a >> 16u);
    let y = vec2u(b & 0xffffu, b >> 16u);
    let first = x.y * y.x + ((x.x * y.x) >> 16u);
    let second = x.x * y.y + (first & 0xffffu);
    return I64(a * b, x.y * y.y + (first >> 16u) + (second >> 16u));
}

fn product(a: i32, b: i32) -> I64 {
    let sign_terms = u32((a >> 31u) & b) + u32((b >> 31u) & a);
    return unsigned_product(u32(a), u32(b)) - I64(0u, sign_terms);
}

// For n < 64. The bits that change words move in two steps, because a shift by 32 is one by 0.
fn shift_left64(x: I64, n: u32) -> I64 {
    let w = select(x, I64(0u, x.x), n >= 32u);
    return I64(w.x << (n & 31u), (w.y << (n & 31u)) | ((w.x >> 1u) >> (~n & 31u)));
}

// For n < 64. Copies the sign.
fn shift_right64(x: I64, n: u32) -> I64 {
    let w = select(x, widen(i32(x.y)), n >= 32u);
    return I64((w.x >> (n & 31u)) | ((w.y << 1u) << (~n & 31u)), u32(i32(w.y) >> (n & 31u)));
}

fn bit_length(x: u32) -> i32 {
    return 32 - i32(countLeadingZeros(x));
}

fn bit_length64(x: I64) -> i32 {
    return select(bit_length(x.x), 32 + bit_length(x.y), x.y != 0u);
}

// x / 2^shift with ties toward +infinity.
fn round_shift(x: I64, shift: i32) -> I64 {
    let n = u32(clamp(shift, 0, 62));
    return shift_right64(add64(x, shift_right64(shift_left64(I64(1u, 0u), n), 1u)), n);
}

// The same in 32 bits. It adds the last bit shifted out, which cannot overflow as adding a half can.
fn round_shift32(x: vec4i, shift: vec4i) -> vec4i {
    let n = min(vec4u(shift), vec4u(31u));
    return (x >> n) + vec4i(((vec4u(x) << vec4u(1u)) >> n) & vec4u(1u));
}

// Clamps to -limit..=limit.
fn limit64(x: I64, limit: I64) -> I64 {
    return select(x, negate64_if(limit, i32(x.y) < 0), above64(magnitude64(x), limit));
}

fn shift_either_way(x: I64, shift: i32) -> I64 {
    let left = u32(clamp(-shift, 0, 61));
    let to_the_left = shift_left64(limit64(x, shift_left64(I64(1u, 0u), 61u - left)), left);
    return select(to_the_left, round_shift(x, shift), shift >= 0);
}

fn saturate32(x: I64) -> i32 {
    return i32(limit64(x, I64(0x7fffffffu, 0u)).x);
}

// The quotient of dividend * 2^30 / divisor, and twice the remainder, for dividend <= divisor < 2^31.
fn long_divide(dividend: u32, divisor: u32) -> vec2u {
    var quotient = 0u;
    var rest = dividend;
    for (var bit = 0u; bit < 31u; bit++) {
        let fits = rest >= divisor;
        quotient = 2u * quotient + u32(fits);
        rest = 2u * select(rest, rest - divisor, fits);
    }
    return vec2u(quotient, rest);
}

// 1 / z is about value / 2^shift.
struct Reciprocal {
    value: i32,
    shift: i32,
}

fn reciprocal(z: I64) -> Reciprocal {
    let bits = bit_length64(z);
    let top = shift_right64(shift_left64(z, u32(max(30 - bits, 0))), u32(max(bits - 30, 0))).x;
    return Reciprocal(i32(long_divide(1u << 29u, top).x), bits + 29);
}

// The low word is summed in halves, which keeps its carries.
fn team_sum64(lane: u32, x: I64) -> I64 {
    let sums = vec4u(team_sum(lane, vec4i(vec4u(x.x & 0xffffu, x.x >> 16u, x.y, 0u))));
    return add64(I64(sums.x, sums.z), I64(sums.y << 16u, sums.y >> 16u));
}

// The least shift that packs the team's values to `bits` bits, given each lane's magnitudes ORed.
fn team_pack_shift(lane: u32, magnitude_bits: I64, bits: i32) -> i32 {
    return max(team_max(lane, vec4i(bit_length64(magnitude_bits))).x - bits, 0);
}
