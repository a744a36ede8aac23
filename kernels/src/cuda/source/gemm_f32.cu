// f32 products in the order of `reference::gemm_f32`. Every operation names its rounding, so the
// compiler can neither fuse nor reorder any. Padding K with zeros changes no bit.
#include "common.cuh"

constexpr u32 F32_CHUNK = 256;
constexpr u32 TILE = 128;
constexpr u32 TILE_DEPTH = 16;

// `a` is m × k and `b` is k × n, with each row padded with zeros to whole quads.
struct FloatProduct {
    const float4* a;
    const float4* b;
    float* out;
    u32 m, k, n;

    INLINE float4 a_quad(u32 row, u32 quad) const {
        const u32 quads = div_ceil(k, 4);
        return quad < quads ? a[min(row, m - 1) * quads + quad] : float4{};
    }

    INLINE float4 b_quad(u32 depth, u32 quad) const {
        const u32 quads = div_ceil(n, 4);
        return depth < k ? b[depth * quads + min(quad, quads - 1)] : float4{};
    }

    INLINE void store(float* matrix, u32 row, u32 col, float4 quad) const {
        if (row >= m || col >= n) return;
        float* to = matrix + u64(row) * n + col;
        if (n % 4 == 0) {
            *reinterpret_cast<float4*>(to) = quad;
            return;
        }
        to[0] = quad.x;
        if (col + 1 < n) to[1] = quad.y;
        if (col + 2 < n) to[2] = quad.z;
        if (col + 3 < n) to[3] = quad.w;
    }
};

INLINE float element(float4 quad, u32 i) { return i == 0 ? quad.x : i == 1 ? quad.y : i == 2 ? quad.z : quad.w; }

INLINE float4 multiply_add(float a, float4 b, float4 c) {
    return {__fmaf_rn(a, b.x, c.x), __fmaf_rn(a, b.y, c.y), __fmaf_rn(a, b.z, c.z), __fmaf_rn(a, b.w, c.w)};
}

INLINE float4 add(float4 a, float4 b) {
    return {__fadd_rn(a.x, b.x), __fadd_rn(a.y, b.y), __fadd_rn(a.z, b.z), __fadd_rn(a.w, b.w)};
}

// One step along K. `a` is transposed, so that both operands are read as quads.
struct alignas(16) Stage {
    float a[TILE_DEPTH][TILE + 4];
    float4 b[TILE_DEPTH][TILE / 4];
};

// One thread's share of a stage, held in registers while the previous stage is multiplied.
struct Fetch {
    float4 a[2], b[2];

    INLINE Fetch(const FloatProduct& p, uint2 tile, u32 step) {
#pragma unroll
        for (u32 i = 0; i < 2; i++) {
            a[i] = p.a_quad(tile.x + threadIdx.x / 2, step * (TILE_DEPTH / 4) + 2 * i + threadIdx.x % 2);
            b[i] = p.b_quad(step * TILE_DEPTH + 8 * i + threadIdx.x / 32, tile.y / 4 + threadIdx.x % 32);
        }
    }

    INLINE void store(Stage& stage) const {
#pragma unroll
        for (u32 i = 0; i < 2; i++) {
#pragma unroll
            for (u32 j = 0; j < 4; j++) stage.a[8 * i + threadIdx.x % 2 * 4 + j][threadIdx.x / 2] = element(a[i], j);
            stage.b[8 * i + threadIdx.x / 32][threadIdx.x % 32] = b[i];
        }
    }
};

// A thread has 8 × 8 outputs: the same 4 × 4 place in each quarter of a 128 × 128 tile.
KERNEL(256) gemm_f32_tile(const FloatProduct p) {
    __shared__ Stage stages[2];
    const uint2 tile = tile_corner(p.m, p.n, TILE);
    // A warp covers 4 × 8 places, so that each of its reads of shared memory is one transaction.
    const u32 warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const u32 row = (warp / 2 * 4 + lane / 8) * 4, quad = warp % 2 * 8 + lane % 8;
    const u32 steps = div_ceil(p.k, TILE_DEPTH);

    float4 totals[8][2] = {};
    Fetch next(p, tile, 0);
#pragma unroll 1
    for (u32 step = 0; step < steps;) {
        float4 sums[8][2] = {};
#pragma unroll 1
        for (const u32 chunk_end = min(steps, step + F32_CHUNK / TILE_DEPTH); step < chunk_end; step++) {
            // Every thread has passed the last step's barrier, so none still reads this stage.
            Stage& stage = stages[step % 2];
            next.store(stage);
            // The barrier pins these loads ahead of the arithmetic that hides them. The compiler
            // would move them down to their use if they came after it, or if they used `__ldg`.
            next = Fetch(p, tile, step + 1);
            __syncthreads();
#pragma unroll
            for (u32 k = 0; k < TILE_DEPTH; k++) {
                const float4* a_column = reinterpret_cast<const float4*>(&stage.a[k][row]);
                const float4 a[2] = {a_column[0], a_column[TILE / 8]};
                const float4 b[2] = {stage.b[k][quad], stage.b[k][quad + TILE / 8]};
#pragma unroll
                for (u32 i = 0; i < 16; i++) {
                    sums[i / 2][i % 2] = multiply_add(element(a[i / 8], i / 2 % 4), b[i % 2], sums[i / 2][i % 2]);
                }
            }
        }
#pragma unroll
        for (u32 i = 0; i < 16; i++) totals[i / 2][i % 2] = add(totals[i / 2][i % 2], sums[i / 2][i % 2]);
    }
#pragma unroll
    for (u32 i = 0; i < 16; i++) {
        const u32 out_row = tile.x + row + i / 8 * (TILE / 2) + i / 2 % 4;
        p.store(p.out, out_row, tile.y + 4 * quad + i % 2 * (TILE / 2), totals[i / 2][i % 2]);
    }
}

// For thin products. A thread sums one chunk of K for 4 × 4 outputs, and `out` is an m × n matrix
// for each chunk. There are few threads, so each gets the registers to keep many loads in flight.
KERNEL(128, 2) gemm_f32_chunks(const FloatProduct p) {
    const u32 quads = div_ceil(p.n, 4), bands = div_ceil(p.m, 4), index = grid_thread();
    const u32 quad = index % quads, row = index / quads % bands * 4, chunk = index / quads / bands;
    if (chunk >= div_ceil(p.k, F32_CHUNK)) return;

    float4 sums[4] = {};
#pragma unroll 1
    for (u32 first = chunk * F32_CHUNK; first < min(p.k, (chunk + 1) * F32_CHUNK); first += 8) {
        float4 a[4][2], b[8];
#pragma unroll
        for (u32 i = 0; i < 8; i++) {
            a[i / 2][i % 2] = p.a_quad(row + i / 2, first / 4 + i % 2);
            b[i] = p.b_quad(first + i, quad);
        }
#pragma unroll
        for (u32 k = 0; k < 8; k++) {
#pragma unroll
            for (u32 r = 0; r < 4; r++) sums[r] = multiply_add(element(a[r][k / 4], k % 4), b[k], sums[r]);
        }
    }
    // Adding to +0 makes a lone chunk the finished total, and changes no sum of several.
#pragma unroll
    for (u32 r = 0; r < 4; r++) p.store(p.out + u64(chunk) * p.m * p.n, row + r, 4 * quad, add(float4{}, sums[r]));
}

struct ChunkSums {
    const float* sums;
    float* out;
    u32 outputs, chunks;
};

KERNEL(128) gemm_f32_add_chunks(const ChunkSums p) {
    const u32 index = grid_thread();
    if (index >= p.outputs) return;
    float total = 0.0f;
#pragma unroll 8
    for (u32 chunk = 0; chunk < p.chunks; chunk++) {
        total = __fadd_rn(total, __ldg(p.sums + u64(chunk) * p.outputs + index));
    }
    p.out[index] = total;
}
