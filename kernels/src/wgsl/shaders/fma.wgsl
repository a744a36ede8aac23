// IEEE 754 binary32 fused multiply-add on bit patterns, using 32-bit integers only.
// It rounds to nearest even, keeps subnormals and signed zeros, and returns one canonical NaN.
// x + y is f32_fma(x, F32_ONE, y), and x * y is f32_fma(x, y, F32_SIGN).

const F32_SIGN = 0x80000000u;
const F32_ONE = 0x3f800000u;
const F32_INF = 0x7f800000u;
const F32_NAN = 0x7fc00000u;

// The value is sig * 2^(exp - 150), with bit 23 of sig set unless the value is zero.
struct F32Parts {
    sig: u32,
    exp: i32,
}

fn f32_unpack(magnitude: u32) -> F32Parts {
    let exp = max(magnitude >> 23u, 1u);
    let sig = magnitude - ((exp - 1u) << 23u);
    let shift = (countLeadingZeros(sig) - 8u) & 31u;
    return F32Parts(sig << shift, i32(exp) - i32(shift));
}

// Shifts right and sets bit 0 if any bit was lost, which is all that rounding needs to know.
fn sticky_shift32(v: u32, count: u32) -> u32 {
    let n = min(count, 31u);
    return (v >> n) | u32(((v >> n) << n) != v);
}

// The same for a 64-bit (low, high) pair. Shift counts wrap at 32, so 32 - n is taken in two steps.
fn sticky_shift64(v: vec2u, count: u32) -> vec2u {
    let far = count >= 32u;
    let w = select(v, vec2u(v.y | u32(v.x != 0u), 0u), far);
    let n = min(select(count, count - 32u, far), 31u);
    return vec2u(sticky_shift32(w.x, n) | ((w.y << 1u) << (~n & 31u)), w.y >> n);
}

// Rounds wide * 2^(exp - 188) to a magnitude, for 0 < wide < 2^63.
fn f32_round(wide: vec2u, exp: i32) -> u32 {
    // Move the leading one to bit 30 of one word: 24 bits to keep and 7 to round with.
    let small = wide.y == 0u;
    let w = select(wide, vec2u(wide.x << 31u, wide.x >> 1u), small);
    let n = (countLeadingZeros(w.y) - 1u) & 31u;
    let top = (w.y << n) | ((w.x >> 1u) >> (~n & 31u)) | u32((w.x << n) != 0u);
    let biased = exp + 1 - i32(n) - select(0, 31, small);

    // A subnormal loses its extra bits first, so that there is only one rounding.
    let sig = sticky_shift32(top, u32(max(1 - biased, 0)));
    let rounded = (sig + 0x3fu + ((sig >> 7u) & 1u)) >> 7u;
    // The leading one and any rounding carry add into the exponent field.
    return min((u32(max(biased - 1, 0)) << 23u) + rounded, F32_INF);
}

// a * b + c, rounded once.
fn f32_fma(a: u32, b: u32, c: u32) -> u32 {
    let mag = vec3u(a, b, c) & vec3u(~F32_SIGN);
    let product_sign = (a ^ b) & F32_SIGN;
    let opposite = product_sign != (c & F32_SIGN);
    let product_zero = min(mag.x, mag.y) == 0u;
    let x = f32_unpack(mag.x);
    let y = f32_unpack(mag.y);
    let z = f32_unpack(mag.z);

    // Both terms lead at bit 60 or 61 and end in at least 14 zeros, so an alignment that
    // loses bits is too long for the sum to cancel.
    let xs = vec2u(x.sig & 0xfffu, x.sig >> 12u);
    let ys = vec2u(y.sig & 0xfffu, y.sig >> 12u);
    let middle = xs.x * ys.y + xs.y * ys.x + ((xs.x * ys.x) >> 12u);
    let exact = vec2u((x.sig * y.sig) << 14u, ((xs.y * ys.y) << 6u) + (middle >> 6u));
    let addend = vec2u(0u, z.sig << 6u);
    let product_exp = x.exp + y.exp - 126;
    let addend_exp = select(z.exp, product_exp, mag.z == 0u);

    let swap = addend_exp > product_exp;
    let fixed = select(exact, addend, swap);
    let gap = u32(max(product_exp - addend_exp, addend_exp - product_exp));
    let aligned = sticky_shift64(select(addend, exact, swap), gap);
    let sum = add64(fixed, negate64_if(aligned, opposite));
    let sign_bit = (select(product_sign, c, swap) ^ sum.y) & F32_SIGN;
    var result = sign_bit | f32_round(magnitude64(sum), max(product_exp, addend_exp));

    // Special cases, each overriding those before it. Exact cancellation gives +0.
    let factor_max = max(mag.x, mag.y);
    let invalid = (factor_max == F32_INF) & (product_zero | (opposite & (mag.z == F32_INF)));
    result = select(result, 0u, (sum.x | sum.y) == 0u);
    result = select(result, select(c, c & product_sign, mag.z == 0u), product_zero);
    result = select(result, c, mag.z == F32_INF);
    result = select(result, product_sign | F32_INF, factor_max == F32_INF);
    return select(result, F32_NAN, invalid | (max(factor_max, mag.z) > F32_INF));
}
