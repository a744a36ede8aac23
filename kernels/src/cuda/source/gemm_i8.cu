// Tiled int8 products. Built twice: with tensor cores for sm_80, and with dp4a for sm_61.
//
// Four warps take a quarter of the tile each, as blocks of 16 × 8 sums in the layout of `mma`: with
// g = lane / 4 and t = lane % 4, a lane holds columns 2t and 2t + 1 of rows g and g + 8.
#include "product.cuh"

constexpr u32 THREADS = 128;
constexpr u32 STAGES = 3;

// A warp's quarter of a tile.
template <u32 SIZE>
using Sums = int[SIZE / 32][SIZE / 16][4];

// SIZE rows of one operand, CHUNKS times 16 values deep.
template <u32 SIZE, u32 CHUNKS>
struct Panel {
    int4 chunks[SIZE * CHUNKS];

    // Swizzled, so that the same chunk of eight adjacent rows lies in eight different banks.
    INLINE int4* at(u32 row, u32 chunk) {
        return &chunks[row * CHUNKS + (chunk ^ (CHUNKS == 4 ? row / 2 % 4 : row % 8))];
    }
};

#if __CUDA_ARCH__ >= 800

INLINE u32 shared_address(const int4* at) { return u32(__cvta_generic_to_shared(at)); }

INLINE void start_copy(int4* to, const int4* from, bool zeros) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(__cvta_generic_to_global(from)), "r"(zeros ? 0 : 16)
                 : "memory");
}
INLINE void end_stage() { asm volatile("cp.async.commit_group;" ::: "memory"); }
INLINE void await_oldest_stage() { asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory"); }

INLINE int4 load_matrices(const int4* row) {
    int4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(shared_address(row))
                 : "memory");
    return m;
}

INLINE void mma(int (&sums)[4], int4 a, int b0, int b1) {
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
                 "{%0, %1, %2, %3};"
                 : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

template <u32 COUNT, u32 SIZE, u32 CHUNKS>
INLINE void multiply(Panel<SIZE, CHUNKS> (&panels)[2], uint2 corner, u32 first_chunk, Sums<SIZE>& sums) {
    const u32 lane = threadIdx.x % WARP;
#pragma unroll
    for (u32 done = 0; done < COUNT; done += 2) {
        const u32 chunk = first_chunk + done;
        int4 a[SIZE / 32];
#pragma unroll
        for (u32 i = 0; i < SIZE / 32; i++) {
            a[i] = load_matrices(panels[0].at(corner.x + 16 * i + lane % 16, chunk + lane / 16));
        }
#pragma unroll
        for (u32 j = 0; j < SIZE / 16; j += 2) {
            const int4 b = load_matrices(panels[1].at(corner.y + 8 * (j + lane / 16) + lane % 8, chunk + lane / 8 % 2));
#pragma unroll
            for (u32 i = 0; i < SIZE / 32; i++) {
                mma(sums[i][j], a[i], b.x, b.y);
                mma(sums[i][j + 1], a[i], b.z, b.w);
            }
        }
    }
}

#else

INLINE void start_copy(int4* to, const int4* from, bool zeros) { *to = zeros ? int4{} : __ldg(from); }
INLINE void end_stage() {}
INLINE void await_oldest_stage() {}

template <u32 COUNT, u32 SIZE, u32 CHUNKS>
INLINE void multiply(Panel<SIZE, CHUNKS> (&panels)[2], uint2 corner, u32 first_chunk, Sums<SIZE>& sums) {
    const u32 lane = threadIdx.x % WARP;
#pragma unroll 1
    for (u32 chunk = first_chunk; chunk < first_chunk + COUNT; chunk++) {
        int4 a[SIZE / 16];
#pragma unroll
        for (u32 i = 0; i < SIZE / 16; i++) a[i] = *panels[0].at(corner.x + 8 * i + lane / 4, chunk);
#pragma unroll
        for (u32 j = 0; j < SIZE / 8; j++) {
            const int4 b = *panels[1].at(corner.y + j / 2 * 8 + lane % 4 * 2 + j % 2, chunk);
#pragma unroll
            for (u32 i = 0; i < SIZE / 16; i++) {
                int& sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
                sum = dot16(a[i], b, sum);
            }
        }
    }
}

#endif

// Starts to copy one step along K. Rows past the end repeat the last one; depth past the end is zero.
template <u32 SIZE, u32 CHUNKS>
INLINE void load_panel(Panel<SIZE, CHUNKS>& panel, const int4* operand, u32 first_row, u32 rows, u32 chunks, u32 step) {
    const u32 chunk = threadIdx.x % CHUNKS, depth = step * CHUNKS + chunk;
#pragma unroll
    for (u32 i = 0; i < SIZE; i += THREADS / CHUNKS) {
        const u32 row = i + threadIdx.x / CHUNKS;
        // No operand has 2^32 chunks.
        const u32 offset = min(first_row + row, rows - 1) * chunks + min(depth, chunks - 1);
        start_copy(panel.at(row, chunk), operand + offset, depth >= chunks);
    }
}

// Sixteen rows of one warp's sums. The padding avoids bank conflicts.
template <u32 SIZE>
using Slab = int2[16][SIZE / 4 + 4];

// Passes the sums through shared memory, so that a warp writes whole lines.
template <u32 SIZE>
INLINE void finish_warp(const Product& p, uint2 corner, Sums<SIZE>& sums, Slab<SIZE>& slab) {
    const u32 lane = threadIdx.x % WARP;
#pragma unroll
    for (u32 i = 0; i < SIZE / 32; i++) {
#pragma unroll
        for (u32 j = 0; j < SIZE / 16; j++) {
            slab[lane / 4][4 * j + lane % 4] = {sums[i][j][0], sums[i][j][1]};
            slab[lane / 4 + 8][4 * j + lane % 4] = {sums[i][j][2], sums[i][j][3]};
        }
        __syncwarp();
#pragma unroll 1
        for (u32 cell = lane; cell < 16 * (SIZE / 4); cell += WARP) {
            const u32 row = cell / (SIZE / 4), pair = cell % (SIZE / 4);
            finish_pair(p, corner.x + 16 * i + row, corner.y + 2 * pair, slab[row][pair].x, slab[row][pair].y);
        }
        __syncwarp();
    }
}

// Adds one step of an activation, a block at a time. The step starts at `first_chunk` of the tile's `first_row`.
template <u32 SIZE, u32 CHUNKS>
INLINE void multiply_blocks(const Product& p, Panel<SIZE, CHUNKS> (&panels)[2], uint2 corner, u32 first_row,
                            u32 first_chunk, Sums<SIZE>& sums) {
    const u32 row = first_row + corner.x + threadIdx.x % WARP / 4;
#pragma unroll
    for (u32 chunk = 0; chunk < CHUNKS; chunk += BLOCK_CHUNKS) {
        Sums<SIZE> of_block = {};
        multiply<BLOCK_CHUNKS>(panels, corner, chunk, of_block);
#pragma unroll
        for (u32 i = 0; i < SIZE / 16; i++) {
            const int multiplier = p.multiplier(row + 8 * i, first_chunk + chunk);
#pragma unroll
            for (u32 j = 0; j < SIZE / 8; j++) {
                sums[i / 2][j / 2][i % 2 * 2 + j % 2] += of_block[i / 2][j / 2][i % 2 * 2 + j % 2] * multiplier;
            }
        }
    }
}

template <u32 SIZE, u32 CHUNKS, bool HAS_MULTIPLIERS>
INLINE void gemm(const Product& p) {
    __shared__ union alignas(128) {
        Panel<SIZE, CHUNKS> stages[STAGES][2];
        Slab<SIZE> slabs[THREADS / WARP];
    } shared;
    const u32 warp = threadIdx.x / WARP, steps = div_ceil(p.chunks, CHUNKS);
    const uint2 tile = tile_corner(p.m, p.n, SIZE), quarter = {warp / 2 * (SIZE / 2), warp % 2 * (SIZE / 2)};
    const auto load_stage = [&](u32 stage, u32 step) {
        if (step < steps) {
            load_panel(shared.stages[stage][0], p.a, tile.x, p.m, p.chunks, step);
            load_panel(shared.stages[stage][1], p.b, tile.y, p.n, p.chunks, step);
        }
        end_stage();
    };

    Sums<SIZE> sums = {};
#pragma unroll 1
    for (u32 step = 0; step < STAGES - 1; step++) load_stage(step, step);
#pragma unroll 1
    for (u32 step = 0, stage = 0, spare = STAGES - 1; step < steps; step++) {
        await_oldest_stage();
        __syncthreads();  // This step's stage is whole, and no warp still reads the spare one.
        load_stage(spare, step + STAGES - 1);
        if constexpr (HAS_MULTIPLIERS) {
            multiply_blocks(p, shared.stages[stage], quarter, tile.x, step * CHUNKS, sums);
        } else {
            multiply<CHUNKS>(shared.stages[stage], quarter, 0, sums);
        }
        spare = stage;
        stage = stage == STAGES - 1 ? 0 : stage + 1;  // Much cheaper than a remainder.
    }
    __syncthreads();  // The slabs take the stages' place.
    finish_warp<SIZE>(p, {tile.x + quarter.x, tile.y + quarter.y}, sums, shared.slabs[warp]);
}

// A small tile makes many blocks of a thin product, and its deep stages keep the memory busy.
KERNEL(THREADS) gemm_i8_small_tile(const Product p) { gemm<32, 16, false>(p); }
KERNEL(THREADS) gemm_i8_large_tile(const Product p) { gemm<128, 4, false>(p); }
// A step has at most 128 rows, which larger tiles would leave to too few blocks.
KERNEL(THREADS) linear_i8_small_tile(const Product p) { gemm<32, 16, true>(p); }
KERNEL(THREADS) linear_i8_large_tile(const Product p) { gemm<64, 8, true>(p); }
