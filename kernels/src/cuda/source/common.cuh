// Types and reductions that every kernel uses.
//
// Every grid and block has one dimension, and every kernel takes one struct: addresses first, then
// 32-bit words. `Launch::new` packs them in that order.
#pragma once

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

// Takes the most threads in a block and, optionally, the fewest blocks that a multiprocessor must hold.
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define INLINE __device__ __forceinline__

constexpr u32 WARP = 32;
constexpr u32 ALL_LANES = 0xFFFFFFFF;
constexpr int LOWEST_INT = -0x7FFFFFFF - 1;

INLINE u32 div_ceil(u32 x, u32 divisor) { return (x + divisor - 1) / divisor; }
INLINE u32 grid_thread() { return blockIdx.x * blockDim.x + threadIdx.x; }

// Combines the values of a team, and gives each member the result. A team is either a power of two
// of adjacent lanes, or the whole block. Every thread of the block must call this.
template <class T, class Combine>
INLINE T team_reduce(T value, u32 team, T identity, Combine combine) {
    for (u32 distance = min(team, WARP) / 2; distance > 0; distance /= 2) {
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    if (team <= WARP) return value;

    __shared__ T of_warp[WARP];
    const u32 lane = threadIdx.x % WARP;
    __syncthreads();  // The previous reduction may still be reading.
    if (lane == 0) of_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    value = lane < team / WARP ? of_warp[lane] : identity;
#pragma unroll
    for (u32 distance = WARP / 2; distance > 0; distance /= 2) {
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

// Integers only: a float sum would depend on the size of the team.
INLINE u64 team_sum(u64 value, u32 team) {
    return team_reduce(value, team, 0ull, [](u64 a, u64 b) { return a + b; });
}

INLINE int team_max(int value, u32 team) {
    return team_reduce(value, team, LOWEST_INT, [](int a, int b) { return max(a, b); });
}

// The first row and column of this block's tile. Blocks walk down bands of eight tiles, so that
// those which run together share their operands in the L2 cache.
INLINE uint2 tile_corner(u32 rows, u32 cols, u32 tile) {
    constexpr u32 BAND = 8;
    const u32 band_blocks = BAND * div_ceil(cols, tile);
    const u32 first = blockIdx.x / band_blocks * BAND, within = blockIdx.x % band_blocks;
    const u32 height = min(BAND, div_ceil(rows, tile) - first);
    return {(first + within % height) * tile, within / height * tile};
}
