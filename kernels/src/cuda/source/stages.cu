// The stages of `reference::stages` that take a whole row. A block works on one row.
#include "step.cuh"

// A thread takes one eighth of a run of 64 values: a pair from every 16, so that eight adjacent
// threads read adjacent memory. This is the index of pair i of that eighth.
INLINE u32 pair_of(u32 eighth, u32 i) { return eighth / 8 * 32 + 8 * i + eighth % 8; }

// Calls `visit(eighth, inside)` with every thread of the block, so that it may shuffle.
template <class Visit>
INLINE void for_each_eighth(u32 width, Visit visit) {
#pragma unroll 1
    for (u32 first = 0; first < width / 8; first += blockDim.x) {
        visit(first + threadIdx.x, first + threadIdx.x < width / 8);
    }
}

INLINE void load_eighth(const i64* row, u32 eighth, i64 (&x)[8]) {
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
        const longlong2 pair = __ldg(reinterpret_cast<const longlong2*>(row) + pair_of(eighth, i));
        x[2 * i] = pair.x, x[2 * i + 1] = pair.y;
    }
}

// The butterflies commute, so three are done in registers and three across the eight threads.
INLINE void hadamard(int (&x)[8]) {
#pragma unroll
    for (u32 bit = 1; bit < 8; bit *= 2) {
#pragma unroll
        for (u32 i = 0; i < 8; i++) {
            if (i & bit) continue;
            const int a = x[i], b = x[i | bit];
            x[i] = a + b, x[i | bit] = a - b;
        }
#pragma unroll
        for (u32 i = 0; i < 8; i++) {
            const int other = __shfl_xor_sync(ALL_LANES, x[i], bit);
            x[i] = threadIdx.x & bit ? other - x[i] : other + x[i];
        }
    }
}

// The shift that packs the row which `load` gives to 24 bits.
template <class Load>
INLINE int shift_to_24_bits(u32 width, Load load) {
    u64 magnitudes = 0;
    for_each_eighth(width, [&](u32 eighth, bool inside) {
        if (!inside) return;
        i64 x[8];
        load(eighth, x);
#pragma unroll
        for (u32 i = 0; i < 8; i++) magnitudes |= magnitude(x[i]);
    });
    return max(team_max(bit_length(magnitudes), blockDim.x) - 24, 0);
}

struct Embed {
    const Row* rows;
    const char2* weights;
    const Scale* scales;
    longlong2* residual;
    u32 width;
};

KERNEL(1024) embed(const Embed p) {
    const u32 token = p.rows[blockIdx.x].token, pairs = p.width / 2;
    const Scale scale = p.scales[token];
    const auto scaled = [&](int x) { return clamp_residual(round_shift(i64(x) * scale.multiplier, scale.shift - 24)); };
    for_each_eighth(p.width, [&](u32 eighth, bool inside) {
        int x[8];
#pragma unroll
        for (u32 i = 0; i < 4; i++) {
            const char2 pair = inside ? p.weights[u64(token) * pairs + pair_of(eighth, i)] : char2{};
            x[2 * i] = pair.x, x[2 * i + 1] = pair.y;
        }
        hadamard(x);
        if (!inside) return;
#pragma unroll
        for (u32 i = 0; i < 4; i++) {
            p.residual[blockIdx.x * pairs + pair_of(eighth, i)] = {scaled(x[2 * i]), scaled(x[2 * i + 1])};
        }
    });
}

struct Rotate {
    const i64* input;
    int4* rotated;  // Scratch. A thread reads back only what it wrote.
    char2* planes;
    int* exponents;
    const int2* gain;    // Norm only.
    const u64* epsilon;  // Norm only.
    u32 width;
    int exponent;
};

// Rotates the row that `load` gives, and writes it as the two planes of an activation.
template <class Load>
INLINE void rotate_row(const Rotate& p, Load load) {
    const int first_shift = shift_to_24_bits(p.width, load);
    int4* rotated = p.rotated + blockIdx.x * (p.width / 4);
    u64 l1_norm = 0;
    u32 magnitudes = 0;
    for_each_eighth(p.width, [&](u32 eighth, bool inside) {
        i64 wide[8] = {};
        if (inside) load(eighth, wide);
        int x[8];
#pragma unroll
        for (u32 i = 0; i < 8; i++) x[i] = int(round_shift(wide[i], first_shift));
        hadamard(x);
        if (!inside) return;
#pragma unroll
        for (u32 i = 0; i < 8; i++) l1_norm += u32(abs(x[i])), magnitudes |= abs(x[i]);
        rotated[eighth] = {x[0], x[1], x[2], x[3]};
        rotated[p.width / 8 + eighth] = {x[4], x[5], x[6], x[7]};
    });

    const int least_shift = max(bit_length(team_sum(l1_norm, blockDim.x)) - 24, 0);
    const int second_shift = max(team_max(bit_length(magnitudes), blockDim.x) - ACTIVATION_BITS, least_shift);
    char2 *low = p.planes + blockIdx.x * p.width, *high = low + p.width / 2;
    for_each_eighth(p.width, [&](u32 eighth, bool inside) {
        if (!inside) return;
        const int4 front = rotated[eighth], back = rotated[p.width / 8 + eighth];
        const int x[8] = {front.x, front.y, front.z, front.w, back.x, back.y, back.z, back.w};
#pragma unroll
        for (u32 i = 0; i < 4; i++) {
            const int left = round_shift(x[2 * i], second_shift), right = round_shift(x[2 * i + 1], second_shift);
            low[pair_of(eighth, i)] = {low_plane(left), low_plane(right)};
            high[pair_of(eighth, i)] = {high_plane(left), high_plane(right)};
        }
    });
    if (threadIdx.x == 0) p.exponents[blockIdx.x] = p.exponent + first_shift + second_shift;
}

KERNEL(1024) rotate(const Rotate p) {
    rotate_row(p, [&](u32 eighth, i64(&x)[8]) { load_eighth(p.input + blockIdx.x * p.width, eighth, x); });
}

KERNEL(1024) rms_norm(const Rotate p) {
    const auto load = [&](u32 eighth, i64(&x)[8]) { load_eighth(p.input + blockIdx.x * p.width, eighth, x); };
    const u64 epsilon = *p.epsilon;
    const int shift = shift_to_24_bits(p.width, load);
    u64 squares = 0;
    for_each_eighth(p.width, [&](u32 eighth, bool inside) {
        if (!inside) return;
        i64 x[8];
        load(eighth, x);
#pragma unroll
        for (u32 i = 0; i < 8; i++) {
            const int packed = round_shift(x[i], shift);
            squares += i64(packed) * packed;
        }
    });
    const Reciprocal inverse = inverse_length(team_sum(squares, blockDim.x), epsilon, shift);

    const auto gained = [&](i64 x, int gain) {
        return round_shift(unit_times_gain(round_shift(x, shift), inverse, gain), 23);
    };
    rotate_row(p, [&](u32 eighth, i64(&x)[8]) {
        load(eighth, x);
#pragma unroll
        for (u32 i = 0; i < 4; i++) {
            const int2 gain = __ldg(p.gain + pair_of(eighth, i));
            x[2 * i] = gained(x[2 * i], gain.x), x[2 * i + 1] = gained(x[2 * i + 1], gain.y);
        }
    });
}

struct Select {
    const Row* rows;
    const longlong2* residual;
    longlong2* selected;
    u32 width;
};

KERNEL(1024) select_rows(const Select p) {
    const u32 pairs = p.width / 2;
    const longlong2* from = p.residual + p.rows[blockIdx.x].selected * pairs;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < pairs; i += blockDim.x) p.selected[blockIdx.x * pairs + i] = from[i];
}
