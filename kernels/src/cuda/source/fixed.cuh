// The fixed-point primitives of `fixed.rs` and the table lookups of `tables.rs`.
#pragma once
#include "common.cuh"

constexpr i64 RESIDUAL_MAX = (1ll << 47) - 1;
constexpr int ROTATED_BITS = 14;
constexpr int ROTATED_L1_BITS = 23;
constexpr int PLAIN_BITS = 20;
constexpr int FINE_BITS = 10;
constexpr int SCORE_FRACTION_BITS = 12;
constexpr int KEY_BITS = 12;
constexpr int VALUE_BITS = 11;
constexpr int WEIGHT_BITS = 28;

// The limits of `decode/saturation.rs`.
constexpr int RESIDUAL_LIMIT_BITS = 46;
constexpr int Q16_LIMIT_BITS = 30;
constexpr int SCORE_LIMIT_BITS = 17;
constexpr int WIDE_LIMIT_BITS = 61;
constexpr i64 OUT_OF_RANGE = 1ll << WIDE_LIMIT_BITS;

struct alignas(8) Scale {
    int multiplier, shift;
};

struct Tables {
    int exp2[1025], gate[1025], sine[1025];
};

INLINE int bit_length(u64 x) { return 64 - __clzll(x); }
INLINE u64 magnitude(i64 x) { return x < 0 ? -x : x; }
INLINE i64 clamp_magnitude(i64 x, i64 most) { return max(-most, min(x, most)); }
INLINE i64 clamp_residual(i64 x) { return clamp_magnitude(x, RESIDUAL_MAX); }
INLINE int saturate_i32(i64 x) { return int(clamp_magnitude(x, 0x7FFFFFFF)); }

INLINE i64 round_shift(i64 x, int shift) {
    shift = max(0, min(shift, 62));
    return (x + ((1ll << shift) >> 1)) >> shift;
}

INLINE i64 shift_either_way(i64 x, int shift) {
    const int left = min(-shift, 61);
    return shift >= 0 ? round_shift(x, shift) : clamp_magnitude(x, 1ll << (61 - left)) * (1ll << left);
}

INLINE i64 rescale(i64 sum, Scale scale, int exponent) {
    return shift_either_way(sum * scale.multiplier, scale.shift - exponent);
}

// 1 / z is about value / 2^shift.
struct Reciprocal {
    int value, shift;
};

INLINE Reciprocal reciprocal(u64 z) {
    const int bits = bit_length(z);
    const u64 top = bits < 30 ? z << (30 - bits) : z >> (bits - 30);
    return {int((1ull << 59) / top), bits + 29};
}

// For x < 2^63 the rounded root is within one of the answer, and integers settle it.
INLINE u64 integer_sqrt(u64 x) {
    u64 root = __double2ull_rz(__dsqrt_rn(__ull2double_rn(x)));
    root -= root * root > x;
    return root + ((root + 1) * (root + 1) <= x);
}

// From the sum of the squares of a Q24 vector that was packed by `shift`.
INLINE Reciprocal inverse_length(u64 squares, u64 epsilon, int shift) {
    return reciprocal(integer_sqrt(squares + (epsilon >> (2 * shift))));
}

INLINE i64 unit_times_gain(int packed, Reciprocal inverse, int gain) {
    return i64(int(round_shift(i64(packed) * inverse.value, inverse.shift - 24))) * gain;
}

INLINE int interpolate(const int* table, u32 x, u32 low_bits) {
    const int* entry = table + (x >> low_bits & 1023);
    const int low = __ldg(entry), high = __ldg(entry + 1), fraction = x & ((1 << low_bits) - 1);
    return low + ((high - low) * fraction >> low_bits);
}

INLINE int exp2_mantissa(const Tables* tables, int score) {
    return interpolate(tables->exp2, score, SCORE_FRACTION_BITS - 10);
}

INLINE int sine(const Tables* tables, u32 phase) { return interpolate(tables->sine, phase >> 6, 16); }

INLINE int gate_share(const int* table, int x) {
    const int of_magnitude = interpolate(table, min(abs(x), (1 << 21) - 1), 11);
    return x < 0 ? (1 << 22) - of_magnitude : of_magnitude;
}

// A query's channel of up to 15 bits is two signed bytes, low + 256 * high, so that int8 instructions can
// multiply it. The sum of each plane may wrap; joined, they are exact.
INLINE i8 low_plane(int x) { return i8(x); }
INLINE i8 high_plane(int x) { return i8((x + 128) >> 8); }
INLINE int join_planes(int low, int high) { return int(u32(low) + (u32(high) << 8)); }
