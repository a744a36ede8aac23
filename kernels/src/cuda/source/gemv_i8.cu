// int8 products of a few rows, whose cost is reading the weights once.
#include "product.cuh"

constexpr u32 THREADS = 128;
constexpr u32 COLS = 4;
constexpr u32 SMALLEST_TEAM = 4;

// A team of threads splits K for four columns. Rows and columns past the end repeat the last one.
template <u32 ROWS>
INLINE void gemv(const Product& p) {
    const u32 team_shift = __ffs(p.team) - 1, teams = THREADS >> team_shift;
    const u32 block_col = blockIdx.x * teams * COLS, first_col = block_col + (threadIdx.x >> team_shift) * COLS;
    const int4* b_rows[COLS];
#pragma unroll
    for (u32 c = 0; c < COLS; c++) b_rows[c] = p.b + u64(min(first_col + c, p.n - 1)) * p.chunks;

    int sums[ROWS][COLS] = {};
#pragma unroll 2
    for (u32 chunk = threadIdx.x & (p.team - 1); chunk < p.chunks; chunk += p.team) {
        int4 b[COLS];
#pragma unroll
        for (u32 c = 0; c < COLS; c++) b[c] = __ldcs(b_rows[c] + chunk);  // Streamed, to keep `a` cached.
#pragma unroll
        for (u32 r = 0; r < ROWS; r++) {
            const int4 a = __ldg(p.a + (min(r, p.m - 1) * p.chunks + chunk));
            const int multiplier = p.epilogue == SUMS ? 1 : p.multiplier(r, chunk);
#pragma unroll
            for (u32 c = 0; c < COLS; c++) sums[r][c] += dot16(a, b[c], 0) * multiplier;
        }
    }

    // A part is the lanes of a team that are in one warp.
    const u32 part_shift = min(team_shift, 5u), part_lanes = 1 << part_shift, team_parts = p.team >> part_shift;
#pragma unroll 1
    for (u32 distance = part_lanes / 2; distance > 0; distance /= 2) {
#pragma unroll
        for (u32 i = 0; i < ROWS * COLS; i++) {
            sums[i / COLS][i % COLS] += __shfl_xor_sync(ALL_LANES, sums[i / COLS][i % COLS], distance);
        }
    }
    __shared__ int2 parts[THREADS / SMALLEST_TEAM][ROWS][COLS / 2];
    if ((threadIdx.x & (part_lanes - 1)) == 0) {
#pragma unroll
        for (u32 r = 0; r < ROWS; r++) {
            parts[threadIdx.x >> part_shift][r][0] = {sums[r][0], sums[r][1]};
            parts[threadIdx.x >> part_shift][r][1] = {sums[r][2], sums[r][3]};
        }
    }
    __syncthreads();

#pragma unroll 1
    for (u32 cell = threadIdx.x; cell < 2 * teams * ROWS; cell += THREADS) {
        const u32 pair = cell % (2 * teams), row = cell / (2 * teams);
        int2 sum = {};
#pragma unroll 1
        for (u32 i = 0; i < team_parts; i++) {
            const int2 part = parts[pair / 2 * team_parts + i][row][pair % 2];
            sum.x += part.x, sum.y += part.y;
        }
        finish_pair(p, row, block_col + 2 * pair, sum.x, sum.y);
    }
}

KERNEL(THREADS, 6) gemv_i8_2_rows(const Product p) { gemv<2>(p); }
KERNEL(THREADS) gemv_i8_8_rows(const Product p) { gemv<8>(p); }
