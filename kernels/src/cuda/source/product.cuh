// What the int8 kernels share: a GEMM and a decode step's linear map are the same product.
#pragma once
#include "fixed.cuh"

// For all but SUMS, rows 2r and 2r + 1 of `a` are the two planes of one token's activation.
enum Epilogue : u32 { SUMS, SATURATED, RESIDUAL, SWIGLU };

// `a` is m rows and `b` is n rows, each of `chunks` times 16 values.
struct Product {
    const int4* a;
    const int4* b;
    void* out;
    const Scale* scales;
    const int* exponents;
    const Tables* tables;
    u32 m, n, chunks;
    Epilogue epilogue;
    u32 team;  // How many threads split K between them, in the matrix-vector kernels.
};

INLINE int dot16(int4 a, int4 b, int sum) {
    return __dp4a(a.w, b.w, __dp4a(a.z, b.z, __dp4a(a.y, b.y, __dp4a(a.x, b.x, sum))));
}

INLINE void store_pair(const Product& p, u32 row, u32 col, int2 pair) {
    int* out = static_cast<int*>(p.out) + u64(row) * p.n + col;
    if (p.n % 2 == 0) {
        *reinterpret_cast<int2*>(out) = pair;
    } else {
        out[0] = pair.x;
        if (col + 1 < p.n) out[1] = pair.y;
    }
}

// Takes the four sums at an even row and column to the output.
INLINE void finish_cell(const Product& p, u32 row, u32 col, int2 upper, int2 lower) {
    if (row >= p.m || col >= p.n) return;
    if (p.epilogue == SUMS) {
        store_pair(p, row, col, upper);
        if (row + 1 < p.m) store_pair(p, row + 1, col, lower);
        return;
    }

    const u32 token = row / 2;
    const int exponent = p.exponents[token] + (p.epilogue == RESIDUAL ? 24 : 16);
    const auto scaled = [&](int sum, Scale scale) {
        return round_shift(i64(sum) * scale.multiplier, scale.shift - exponent);
    };
    const i64 left = scaled(join_planes(upper.x, lower.x), p.scales[col]);
    const i64 right = scaled(join_planes(upper.y, lower.y), p.scales[min(col + 1, p.n - 1)]);
    const u64 pair = (u64(token) * p.n + col) / 2;
    if (p.epilogue == SATURATED) {
        store_pair(p, token, col, {saturate_i32(left), saturate_i32(right)});
    } else if (p.epilogue == RESIDUAL) {
        longlong2& residual = static_cast<longlong2*>(p.out)[pair];
        residual = {clamp_residual(residual.x + left), clamp_residual(residual.y + right)};
    } else {
        const int gate = saturate_i32(left), up = saturate_i32(right);
        static_cast<i64*>(p.out)[pair] = round_shift(i64(gate) * sigmoid(p.tables, gate), 22) * up;
    }
}
