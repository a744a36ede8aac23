// What the integer products share: an int8 GEMM is a linear map of the decode step without its scales.
#pragma once
#include "fixed.cuh"
#include "weights.cuh"

enum Epilogue : u32 { SUMS, SATURATED, RESIDUAL, WIDE, GLU };

// This many chunks of a row of `a` share a multiplier.
constexpr u32 BLOCK_CHUNKS = 4;

// `a` is m rows and `b` is n rows, each of `chunks` times 16 values.
struct Product {
    const int4* a;
    const int4* b;
    void* out;
    // These four are null for SUMS.
    const Scale* scales;
    const int* exponents;
    const int* multipliers;
    const int* gate_table;
    u32 m, n, chunks;
    Epilogue epilogue;
    u32 team;        // How many threads split K between them, in the int8 matrix-vector kernels.
    u32 out_stride;  // In outputs.
    u32 b_stride;    // In 16 bytes.
    Format format;

    // Rows and chunks past the end repeat the last one.
    INLINE int multiplier(u32 row, u32 chunk) const {
        return __ldg(multipliers + (min(row, m - 1) * chunks + min(chunk, chunks - 1)) / BLOCK_CHUNKS);
    }
};

INLINE int dot16(int4 a, int4 b, int sum) {
    return __dp4a(a.w, b.w, __dp4a(a.z, b.z, __dp4a(a.y, b.y, __dp4a(a.x, b.x, sum))));
}

INLINE void store_pair(const Product& p, u32 row, u32 col, int2 pair) {
    int* out = static_cast<int*>(p.out) + u64(row) * p.out_stride + col;
    if (p.out_stride % 2 == 0) {
        *reinterpret_cast<int2*>(out) = pair;
    } else {
        out[0] = pair.x;
        if (col + 1 < p.n) out[1] = pair.y;
    }
}

// Takes the sums at an even column and at the next to the output.
INLINE void finish_pair(const Product& p, u32 row, u32 col, i64 left_sum, i64 right_sum) {
    if (row >= p.m || col >= p.n) return;
    if (p.epilogue == SUMS) return store_pair(p, row, col, {int(left_sum), int(right_sum)});

    const int exponent = p.exponents[row] + (p.epilogue == RESIDUAL || p.epilogue == WIDE ? 24 : 16);
    const i64 left = rescale(left_sum, p.scales[col], exponent);
    const i64 right = rescale(right_sum, p.scales[min(col + 1, p.n - 1)], exponent);
    const u64 pair = (u64(row) * p.out_stride + col) / 2;
    if (p.epilogue == SATURATED) {
        store_pair(p, row, col, {saturate_i32(left), saturate_i32(right)});
    } else if (p.epilogue == GLU) {
        const int gate = saturate_i32(left), up = saturate_i32(right);
        const i64 product = round_shift(i64(gate) * gate_share(p.gate_table, gate), 22) * up;
        static_cast<i64*>(p.out)[pair] = (abs(gate) | abs(up)) >> Q16_LIMIT_BITS ? OUT_OF_RANGE : product;
    } else {
        longlong2& out = static_cast<longlong2*>(p.out)[pair];
        const longlong2 old = p.epilogue == RESIDUAL ? out : longlong2{};
        out = {clamp_residual(old.x + left), clamp_residual(old.y + right)};
    }
}
