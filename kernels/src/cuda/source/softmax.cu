// Softmax as the IEEE operations of `reference::softmax`. Its sum is an integer, so any split is exact.
#include "common.cuh"

constexpr u32 PER_THREAD = 8;
constexpr u32 SEGMENT_THREADS = 256;
constexpr u32 SEGMENT = SEGMENT_THREADS * PER_THREAD;
constexpr float SUM_SCALE = 17592186044416.0f;  // 2^44

struct Softmax {
    const float* x;
    float* out;
    u64* sums;      // One for each segment of a long row.
    float* maxima;  // Likewise.
    u32 rows, cols;
    u32 team;  // The threads of one short row.
};

INLINE float masked() { return __uint_as_float(0xFF800000); }

INLINE float team_max(float value, u32 team) {
    return team_reduce(value, team, masked(), [](float a, float b) { return fmaxf(a, b); });
}

// In a fully masked row `d` is NaN, which fails the comparison too.
INLINE float exp_non_positive(float d) {
    constexpr float ROUNDER = 12582912.0f;
    constexpr u32 POLYNOMIAL[6] = {0x3C07D411, 0x3D2B9D36, 0x3E2AAD36, 0x3EFFFEE3, 0x3F7FFFFB, 0x3F800000};
    const float rounded = __fmaf_rn(d, __uint_as_float(0x3FB8AA3B), ROUNDER);
    const float remainder = __fmaf_rn(__fsub_rn(rounded, ROUNDER), __uint_as_float(0xBF317218), d);
    float mantissa = __uint_as_float(POLYNOMIAL[0]);
#pragma unroll
    for (u32 i = 1; i < 6; i++) mantissa = __fmaf_rn(mantissa, remainder, __uint_as_float(POLYNOMIAL[i]));
    return d >= -87.0f ? __uint_as_float(__float_as_uint(mantissa) + (__float_as_uint(rounded) << 23)) : 0.0f;
}

// The values of a row that one thread keeps in registers: `first`, and every `stride` after it.
struct Share {
    float values[PER_THREAD];
    u32 first, stride, end;

    INLINE Share(const float* x, u32 first, u32 stride, u32 end) : first(first), stride(stride), end(end) {
#pragma unroll
        for (u32 i = 0; i < PER_THREAD; i++) values[i] = first + i * stride < end ? x[first + i * stride] : masked();
    }

    INLINE float largest() const {
        float most = values[0];
#pragma unroll
        for (u32 i = 1; i < PER_THREAD; i++) most = fmaxf(most, values[i]);
        return most;
    }

    // Replaces each value by its exponential, and returns their sum in Q44.
    INLINE u64 exponentiate(float row_max) {
        u64 sum = 0;
#pragma unroll
        for (u32 i = 0; i < PER_THREAD; i++) {
            values[i] = exp_non_positive(__fsub_rn(values[i], row_max));
            sum += __float2ull_rn(__fmul_rn(values[i], SUM_SCALE));
        }
        return sum;
    }

    INLINE void store(float* out, u64 row_sum) const {
        const float scale = row_sum == 0 ? 0.0f : __fdiv_rn(SUM_SCALE, __ull2float_rn(row_sum));
#pragma unroll
        for (u32 i = 0; i < PER_THREAD; i++) {
            if (first + i * stride < end) out[first + i * stride] = __fmul_rn(values[i], scale);
        }
    }
};

// A row that fits one team's registers is read once and written once.
KERNEL(1024) softmax_short(const Softmax p) {
    const u32 row = blockIdx.x * (blockDim.x / p.team) + threadIdx.x / p.team;
    Share share(p.x, row * p.cols + threadIdx.x % p.team, p.team, min(row + 1, p.rows) * p.cols);
    const u64 sum = share.exponentiate(team_max(share.largest(), p.team));
    share.store(p.out, team_sum(sum, p.team));
}

// A long row takes three launches, with a block for each segment. No row has more segments than a
// block has threads.
struct Segment {
    u32 count, row;

    INLINE Segment(const Softmax& p) : count(div_ceil(p.cols, SEGMENT)), row(blockIdx.x / count) {}

    INLINE Share share(const Softmax& p) const {
        return {p.x, row * p.cols + blockIdx.x % count * SEGMENT + threadIdx.x, SEGMENT_THREADS, (row + 1) * p.cols};
    }

    INLINE float row_max(const Softmax& p) const {
        return team_max(threadIdx.x < count ? p.maxima[row * count + threadIdx.x] : masked(), SEGMENT_THREADS);
    }

    INLINE u64 row_sum(const Softmax& p) const {
        return team_sum(threadIdx.x < count ? p.sums[row * count + threadIdx.x] : 0, SEGMENT_THREADS);
    }
};

KERNEL(SEGMENT_THREADS) softmax_long_max(const Softmax p) {
    const float most = team_max(Segment(p).share(p).largest(), SEGMENT_THREADS);
    if (threadIdx.x == 0) p.maxima[blockIdx.x] = most;
}

KERNEL(SEGMENT_THREADS) softmax_long_sum(const Softmax p) {
    const Segment segment(p);
    const u64 sum = team_sum(segment.share(p).exponentiate(segment.row_max(p)), SEGMENT_THREADS);
    if (threadIdx.x == 0) p.sums[blockIdx.x] = sum;
}

KERNEL(SEGMENT_THREADS) softmax_long_scale(const Softmax p) {
    const Segment segment(p);
    Share share = segment.share(p);
    share.exponentiate(segment.row_max(p));
    share.store(p.out, segment.row_sum(p));
}
