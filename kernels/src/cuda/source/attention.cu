// RoPE, the paged KV cache, and `reference::attend`.
#include "step.cuh"

constexpr u32 PAGE_POSITIONS = 64;
constexpr u32 KEY_LANES = 4;
constexpr u32 THREADS = PAGE_POSITIONS * KEY_LANES;
constexpr u32 MAX_HEAD_DIM = 256;

// Where one layer lies in a page; `kv.rs` has the layout.
struct Cache {
    u32 heads, kv_heads, head_dim, key_len, position_bytes, layer_offset;

    INLINE bool has_wide_keys() const { return key_len > head_dim; }
    INLINE u64 record(u32 position) const { return u64(position % PAGE_POSITIONS) * position_bytes + layer_offset; }
    // Within a record. Part 2h is the key of head h, and part 2h + 1 is its value.
    INLINE u32 channels(u32 part) const { return (part / 2 * (key_len + head_dim) + part % 2 * key_len) * sizeof(i16); }
    INLINE u32 exponent(u32 part) const { return channels(2 * kv_heads) + part; }
};

// `HeadStage::number`.
enum HeadStage : u32 { PLAIN, BIASES, NORMS };
// A norm's exponent and epsilon come before its gain.
constexpr u32 NORM_HEADER = 3;

struct Rope {
    const Row* rows;
    const int* qkv;
    const int* constants;  // `HeadStage::words`.
    const u32* steps;  // The usual ones, then the long ones.
    const Tables* tables;
    i8* query;  // Each eight channels are their low planes, then their high planes.
    int* query_exponents;
    u32* flags;
    Cache cache;
    u32 row_count;
    int query_bits;
    HeadStage stage;
};

// A lane's share of a head. RoPE pairs each channel of the first half with one of the second.
constexpr u32 PAIRS = MAX_HEAD_DIM / 2 / WARP;
using Pairs = int2[PAIRS];

template <class Visit>
INLINE void for_each_pair(Pairs& pairs, u32 half, Visit visit) {
#pragma unroll
    for (u32 i = 0; i < PAIRS; i++) {
        const u32 channel = i * WARP + threadIdx.x % WARP;
        if (channel < half) visit(channel, pairs[i]);
    }
}

INLINE int2 load_pair(const int* head, u32 channel, u32 half) { return {head[channel], head[half + channel]}; }

INLINE int2 add_biases(int2 x, int2 biases) {
    return {saturate_i32(i64(x.x) + biases.x), saturate_i32(i64(x.y) + biases.y)};
}

// `reference::stages::head_norm`. The whole warp must call it.
INLINE void normalise(Pairs& pairs, u32 half, const int* norm) {
    u32 magnitudes = 0;
    for_each_pair(pairs, half, [&](u32, int2 x) { magnitudes |= abs(x.x) | abs(x.y); });
    const int shift = max(team_max(bit_length(u64(magnitudes) << 8), WARP) - 24, 0);
    u64 squares = 0;
    for_each_pair(pairs, half, [&](u32, int2& x) {
        x = {int(round_shift(x.x * 256ll, shift)), int(round_shift(x.y * 256ll, shift))};
        squares += i64(x.x) * x.x + i64(x.y) * x.y;
    });
    const Reciprocal inverse = inverse_length(team_sum(squares, WARP), u64(u32(norm[2])) << 32 | u32(norm[1]), shift);
    const int to_q16 = 7 - norm[0];
    const auto q16 = [&](int x, int gain) {
        return saturate_i32(round_shift(unit_times_gain(x, inverse, gain), to_q16));
    };
    for_each_pair(pairs, half, [&](u32 channel, int2& x) {
        const int2 gain = load_pair(norm + NORM_HEADER, channel, half);
        x = {q16(x.x, gain.x), q16(x.y, gain.y)};
    });
}

// A warp turns and packs one query, key or value.
KERNEL(128, 8) rope(const Rope p) {
    const Cache& cache = p.cache;
    const u32 index = grid_thread() / WARP, lane = threadIdx.x % WARP, half = cache.head_dim / 2;
    const u32 row_heads = cache.heads + 2 * cache.kv_heads, row_index = index / row_heads, head = index % row_heads;
    if (row_index >= p.row_count) return;
    const Row row = p.rows[row_index];
    const bool is_query = head < cache.heads, is_value = head >= cache.heads + cache.kv_heads;

    Pairs pairs = {};
    u32 before_turning = 0;
    const int* biases = p.constants + head * cache.head_dim;
    for_each_pair(pairs, half, [&](u32 channel, int2& x) {
        x = load_pair(p.qkv + index * cache.head_dim, channel, half);
        before_turning |= abs(x.x) | abs(x.y);
        if (p.stage == BIASES) x = add_biases(x, load_pair(biases, channel, half));
    });
    if (p.stage == NORMS && !is_value) {
        normalise(pairs, half, p.constants + (is_query ? 0 : NORM_HEADER + cache.head_dim));
    }

    u32 magnitudes = 0;
    for_each_pair(pairs, half, [&](u32 channel, int2& x) {
        before_turning |= abs(x.x) | abs(x.y);
        const u32 phase = row.position * p.steps[row.long_rope * half + channel];
        const i64 sin = sine(p.tables, phase), cos = sine(p.tables, phase + (1u << 30));
        const auto q16 = [](i64 x) { return saturate_i32(round_shift(x, 22)); };
        if (!is_value) x = {q16(x.x * cos - x.y * sin), q16(x.y * cos + x.x * sin)};
        magnitudes |= abs(x.x) | abs(x.y);
    });
    if (before_turning >> Q16_LIMIT_BITS) atomicOr(p.flags + row_index, HEADS_FLAG);
    const int fine_bits = cache.has_wide_keys() && !is_value ? FINE_BITS : 0;
    const int bits = is_query ? p.query_bits : is_value ? VALUE_BITS : KEY_BITS;
    const int shift = max(team_max(bit_length(magnitudes), WARP) - bits - fine_bits, 0);

    const auto for_each_channel = [&](auto store) {
        const auto store_planes = [&](u32 channel, int x) {
            const int whole = round_shift(x, shift), coarse = round_shift(whole, fine_bits);
            store(channel, coarse);
            if (fine_bits) store(cache.head_dim + channel, whole - coarse * (1 << FINE_BITS));
        };
        for_each_pair(pairs, half, [&](u32 channel, int2 x) {
            store_planes(channel, x.x);
            store_planes(channel + half, x.y);
        });
    };
    if (is_query) {
        const u32 query = row_index * cache.heads + head;
        for_each_channel([&](u32 channel, int x) {
            i8* planes = p.query + 2 * query * cache.key_len + channel / 8 * 16 + channel % 8;
            planes[0] = low_plane(x), planes[8] = high_plane(x);
        });
        if (lane == 0) p.query_exponents[query] = shift + fine_bits;
    } else {
        const u32 part = 2 * ((head - cache.heads) % cache.kv_heads) + is_value;
        u8* record = row.pages[row.position / PAGE_POSITIONS] + cache.record(row.position);
        i16* channels = reinterpret_cast<i16*>(record + cache.channels(part));
        for_each_channel([&](u32 channel, int x) { channels[channel] = i16(x); });
        if (lane == 0) record[cache.exponent(part)] = u8(shift + fine_bits);
    }
}

struct Attention {
    const Row* rows;
    const int4* query;
    const int* query_exponents;
    const Tables* tables;
    int2* split_tops;  // One for each block of a split launch.
    i64* split_sums;   // Likewise head_dim + 2: the numerators, the denominator and the weight sum.
    i64* wide;
    Cache cache;
    u32 window;
    u32 splits;  // The blocks of one head. Block i takes visible page i and every `splits` after it.
};

// 2^score of one key, and the exponent of its value.
struct Term {
    int mantissa, whole, value_exponent;
};

// The largest whole exponent of the denominator's terms, and of the numerator's.
struct Tops {
    int top, value_top;

    INLINE Tops across(u32 team) const { return {team_max(top, team), team_max(value_top, team)}; }
};

// Thread c holds the numerator of channel c.
struct Sums {
    i64 numerator, denominator, weight_sum;
};

INLINE int weight(int mantissa, int gap) { return round_shift(i64(mantissa) << (WEIGHT_BITS - 23), gap); }

// Eight 16-bit channels times eight bytes.
INLINE int dot8(int4 channels, int front, int back, int sum) {
    sum = __dp2a_hi(channels.y, front, __dp2a_lo(channels.x, front, sum));
    return __dp2a_hi(channels.w, back, __dp2a_lo(channels.z, back, sum));
}

// One block's share of one query head. The weights depend on the tops of the whole row, so the keys
// are scored twice; storing the scores would take memory in proportion to the context.
struct Head {
    const Attention& p;
    u32 index, first_position, stride, start, length, key_part;
    u8* const* pages;
    int query_exponent;

    INLINE Head(const Attention& p) : p(p), index(blockIdx.x / p.splits), stride(p.splits * PAGE_POSITIONS) {
        const Row row = p.rows[index / p.cache.heads];
        length = row.position + 1, start = length - min(length, p.window), pages = row.pages;
        first_position = (start / PAGE_POSITIONS + blockIdx.x % p.splits) * PAGE_POSITIONS;
        key_part = index % p.cache.heads / (p.cache.heads / p.cache.kv_heads) * 2;
        query_exponent = p.query_exponents[index];
    }

    // One plane of the query times one plane of a key, which four lanes share.
    INLINE int dot(u32 query_plane, const int4* key, u32 key_plane) const {
        const u32 chunks = p.cache.head_dim / 8;
        const int4* query = p.query + index * (p.cache.key_len / 8) + query_plane * chunks;
        int low = 0, high = 0;
#pragma unroll 4
        for (u32 chunk = threadIdx.x % KEY_LANES; chunk < chunks; chunk += KEY_LANES) {
            const int4 channels = __ldg(key + key_plane * chunks + chunk), planes = __ldg(query + chunk);
            low = dot8(channels, planes.x, planes.y, low), high = dot8(channels, planes.z, planes.w, high);
        }
        return team_reduce(join_planes(low, high), KEY_LANES, 0, [](int a, int b) { return a + b; });
    }

    // Scores each key of the page at `first`. Those that the row does not see repeat the nearest that it does.
    INLINE Term term(u32 first) const {
        const u32 position = max(start, min(first + threadIdx.x / KEY_LANES, length - 1));
        const u8* record = pages[first / PAGE_POSITIONS] + p.cache.record(position);
        const int4* key = reinterpret_cast<const int4*>(record + p.cache.channels(key_part));
        const uchar2 exponents = __ldg(reinterpret_cast<const uchar2*>(record + p.cache.exponent(key_part)));
        i64 whole = dot(0, key, 0);
        if (p.cache.has_wide_keys()) {
            int fine = 0;
#pragma unroll 1
            for (u32 plane = 0; plane < 2; plane++) fine += dot(plane, key, 1 - plane);
            whole = clamp_magnitude(whole + round_shift(fine, FINE_BITS), 1 << 30);
        }
        const int shift = 24 + 32 - SCORE_FRACTION_BITS - query_exponent - exponents.x;
        const int score = clamp_magnitude(round_shift(whole * (1 << 24), shift), 1 << 30);
        return {exp2_mantissa(p.tables, score), score >> SCORE_FRACTION_BITS, exponents.y};
    }

    INLINE Tops tops() const {
        Tops tops = {LOWEST_INT, LOWEST_INT};
#pragma unroll 1
        for (u32 first = first_position; first < length; first += stride) {
            const Term t = term(first);
            tops = {max(tops.top, t.whole), max(tops.value_top, t.whole + t.value_exponent)};
        }
        return tops.across(THREADS);
    }

    INLINE Sums sums(Tops tops) const {
        __shared__ int weights[PAGE_POSITIONS];
        __shared__ i64 numerators[8][THREADS + 1];
        // A thread adds up eight channels, of every value whose place in the page is `group` modulo `groups`.
        const u32 chunks = p.cache.head_dim / 8, groups = THREADS / chunks, group = threadIdx.x / chunks;
        const u32 value_offset = p.cache.channels(key_part + 1) + threadIdx.x % chunks * sizeof(int4);
        i64 numerator[8] = {};
        u64 denominator = 0, weight_sum = 0;
#pragma unroll 1
        for (u32 first = first_position; first < length; first += stride) {
            const Term t = term(first);
            const u32 key = threadIdx.x / KEY_LANES, count = min(length - first, PAGE_POSITIONS);
            __syncthreads();  // The previous page's weights have been used.
            if (threadIdx.x % KEY_LANES == 0 && key < count) {
                const int mantissa = first + key < start ? 0 : t.mantissa;
                weights[key] = weight(mantissa, tops.value_top - t.whole - t.value_exponent);
                weight_sum += weights[key];
                denominator += weight(mantissa, tops.top - t.whole);
            }
            __syncthreads();
            const u8* page = pages[first / PAGE_POSITIONS];
#pragma unroll 2
            for (u32 i = group < groups ? group : count; i < count; i += groups) {
                const int4 value = __ldg(reinterpret_cast<const int4*>(page + p.cache.record(i) + value_offset));
                const int words[4] = {value.x, value.y, value.z, value.w};
#pragma unroll
                for (u32 c = 0; c < 8; c++) numerator[c] += i64(weights[i]) * int(i16(words[c / 2] >> (c % 2 * 16)));
            }
        }

#pragma unroll
        for (u32 c = 0; c < 8; c++) numerators[c][threadIdx.x] = numerator[c];
        __syncthreads();
        i64 channel_sum = 0;
        if (threadIdx.x < p.cache.head_dim) {
            const u32 used_groups = min(groups, min(length, PAGE_POSITIONS));
            const i64* of_channel = &numerators[threadIdx.x % 8][threadIdx.x / 8];
            for (u32 g = 0; g < used_groups; g++) channel_sum += of_channel[g * chunks];
        }
        return {channel_sum, i64(team_sum(denominator, THREADS)), i64(team_sum(weight_sum, THREADS))};
    }
};

INLINE void store_mean(const Attention& p, u32 head, Tops tops, Sums sums) {
    const int dropped = bit_length(sums.weight_sum) - 20;
    const Reciprocal inverse = reciprocal(sums.denominator);
    const int shift = inverse.shift - dropped - (tops.value_top - tops.top) - 8;
    const i64 mean = round_shift(round_shift(sums.numerator, dropped) * inverse.value, shift);
    p.wide[head * p.cache.head_dim + threadIdx.x] = abs(tops.top) >> SCORE_LIMIT_BITS ? OUT_OF_RANGE : mean;
}

// A block for each head.
KERNEL(THREADS, 2) attend(const Attention p) {
    const Head head(p);
    const Tops tops = head.tops();
    const Sums sums = head.sums(tops);
    if (threadIdx.x < p.cache.head_dim) store_mean(p, head.index, tops, sums);
}

// A few heads over a long context would leave most of the device idle, so the next three kernels
// split each head between blocks: at most as many as a warp has lanes.
INLINE Tops tops_of_all_splits(const Attention& p, u32 head) {
    const int2 tops = p.split_tops[head * p.splits + min(threadIdx.x % WARP, p.splits - 1)];
    return Tops{tops.x, tops.y}.across(WARP);
}

KERNEL(THREADS) attend_split_tops(const Attention p) {
    const Tops tops = Head(p).tops();
    if (threadIdx.x == 0) p.split_tops[blockIdx.x] = {tops.top, tops.value_top};
}

KERNEL(THREADS, 2) attend_split_sums(const Attention p) {
    const Head head(p);
    const Sums sums = head.sums(tops_of_all_splits(p, head.index));
    i64* out = p.split_sums + blockIdx.x * (p.cache.head_dim + 2);
    if (threadIdx.x < p.cache.head_dim) out[threadIdx.x] = sums.numerator;
    if (threadIdx.x == 0) out[p.cache.head_dim] = sums.denominator, out[p.cache.head_dim + 1] = sums.weight_sum;
}

// A block for each head.
KERNEL(THREADS) attend_split_mean(const Attention p) {
    const u32 head_dim = p.cache.head_dim;
    const Tops tops = tops_of_all_splits(p, blockIdx.x);
    if (threadIdx.x >= head_dim) return;
    Sums sums = {};
#pragma unroll 4
    for (u32 split = 0; split < p.splits; split++) {
        const i64* part = p.split_sums + (blockIdx.x * p.splits + split) * (head_dim + 2);
        sums.numerator += part[threadIdx.x], sums.denominator += part[head_dim], sums.weight_sum += part[head_dim + 1];
    }
    store_mean(p, blockIdx.x, tops, sums);
}
