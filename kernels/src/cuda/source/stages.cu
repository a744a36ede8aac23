// The stages of `reference::stages` that take a whole row. A block works on one row.
#include "step.cuh"
#include "weights.cuh"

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
    const int4* weights;
    const Scale* scales;
    longlong2* residual;
    u32* flags;
    u32 width;
    u32 weights_stride;  // In 16 bytes.
    Format format;       // Of the grouped kernel.
};

// The first kernel of a step clears its flags. Returns the row's token.
INLINE u32 begin_step(const Embed& p) {
    if (threadIdx.x == 0) p.flags[blockIdx.x] = 0;
    return p.rows[blockIdx.x].token;
}

INLINE longlong2 embedded(int left, int right, Scale scale) {
    return {clamp_residual(rescale(left, scale, 24)), clamp_residual(rescale(right, scale, 24))};
}

KERNEL(1024) embed(const Embed p) {
    const u32 token = begin_step(p);
    const char2* weights = reinterpret_cast<const char2*>(p.weights + u64(token) * p.weights_stride);
    const Scale scale = p.scales[token];
    for_each_eighth(p.width, [&](u32 eighth, bool inside) {
        int x[8];
#pragma unroll
        for (u32 i = 0; i < 4; i++) {
            const char2 pair = inside ? weights[pair_of(eighth, i)] : char2{};
            x[2 * i] = pair.x, x[2 * i + 1] = pair.y;
        }
        hadamard(x);
        if (!inside) return;
#pragma unroll
        for (u32 i = 0; i < 4; i++) {
            p.residual[blockIdx.x * (p.width / 2) + pair_of(eighth, i)] = embedded(x[2 * i], x[2 * i + 1], scale);
        }
    });
}

KERNEL(1024) embed_grouped(const Embed p) {
    const u32 token = begin_step(p);
#pragma unroll 1
    for (u32 pair = threadIdx.x; pair < p.width / 2; pair += blockDim.x) {
        const Unit unit = load_unit(p.format, p.weights + u64(token) * p.weights_stride, p.width / 32, pair / 16);
        const int4 values = pair & 8 ? unit.back : unit.front;
        const int word = pair & 4 ? (pair & 2 ? values.w : values.z) : (pair & 2 ? values.y : values.x);
        const int scale = pair & 8 ? unit.scales.y : unit.scales.x, bytes = word >> (pair % 2 * 16);
        const auto weight = [&](i8 value) { return value * scale + unit.offset; };
        p.residual[blockIdx.x * (p.width / 2) + pair] = embedded(weight(bytes), weight(bytes >> 8), p.scales[token]);
    }
}

struct Stage {
    const i64* input;
    int4* packed;  // Scratch. A thread reads back only what it wrote.
    void* out;     // An activation's bytes, or the residual that `add_norm` adds to.
    int* exponents;
    int* multipliers;
    u32* flags;
    const int2* gain;    // Norms only.
    const u64* epsilon;  // Norms only.
    u32 width;
    int exponent;
    u32 rotates;
    u32 flag;  // What a row that is out of range gets.
};

// Flags the row if the shift that packs it to 24 bits shows that it is out of range.
INLINE void check_range(const Stage& p, int shift, int limit_bits) {
    if (threadIdx.x == 0 && shift + 24 > limit_bits) p.flags[blockIdx.x] |= p.flag;
}

// Writes the row that `load` gives as an activation. Returns the shift that packs that row to 24 bits.
template <class Load>
INLINE int quantize_row(const Stage& p, Load load) {
    const int first_shift = shift_to_24_bits(p.width, load);
    int4* packed = p.packed + blockIdx.x * (p.width / 4);
    u64 l1_norm = 0;
    u32 magnitudes = 0;
    for_each_eighth(p.width, [&](u32 eighth, bool inside) {
        i64 wide[8] = {};
        if (inside) load(eighth, wide);
        int x[8];
#pragma unroll
        for (u32 i = 0; i < 8; i++) x[i] = int(round_shift(wide[i], first_shift));
        if (p.rotates) hadamard(x);
        if (!inside) return;
#pragma unroll
        for (u32 i = 0; i < 8; i++) l1_norm += u32(abs(x[i])), magnitudes |= abs(x[i]);
        packed[eighth] = {x[0], x[1], x[2], x[3]};
        packed[p.width / 8 + eighth] = {x[4], x[5], x[6], x[7]};
    });

    const int l1_bits = bit_length(team_sum(l1_norm, blockDim.x)), bits = team_max(bit_length(magnitudes), blockDim.x);
    const int second_shift = max(p.rotates ? max(bits - ROTATED_BITS, l1_bits - ROTATED_L1_BITS) : bits - PLAIN_BITS, 0);
    char2* bytes = static_cast<char2*>(p.out) + blockIdx.x * (p.width / 2);
    for_each_eighth(p.width, [&](u32 eighth, bool inside) {
        const int4 front = inside ? packed[eighth] : int4{}, back = inside ? packed[p.width / 8 + eighth] : int4{};
        int x[8] = {front.x, front.y, front.z, front.w, back.x, back.y, back.z, back.w}, largest = 0;
#pragma unroll
        for (u32 i = 0; i < 8; i++) x[i] = round_shift(x[i], second_shift), largest = max(largest, abs(x[i]));
        // Eight adjacent threads hold one block.
        const u32 multiplier = max(div_ceil(team_max(largest, 8), 127), 1u);
        if (!inside) return;
        const int reciprocal_q24 = (1u << 24) / multiplier;
        const auto byte = [&](int value) { return i8((value * reciprocal_q24 + (1 << 23)) >> 24); };
#pragma unroll
        for (u32 i = 0; i < 4; i++) bytes[pair_of(eighth, i)] = {byte(x[2 * i]), byte(x[2 * i + 1])};
        if (eighth % 8 == 0) p.multipliers[blockIdx.x * (p.width / 64) + eighth / 8] = multiplier;
    });
    if (threadIdx.x == 0) p.exponents[blockIdx.x] = p.exponent + first_shift + second_shift;
    return first_shift;
}

KERNEL(1024) quantize(const Stage p) {
    const auto load = [&](u32 eighth, i64(&x)[8]) { load_eighth(p.input + blockIdx.x * p.width, eighth, x); };
    check_range(p, quantize_row(p, load), WIDE_LIMIT_BITS);
}

// The RMSNorm of a block's row. Every thread must make one.
struct Normed {
    const Stage& p;
    int shift;
    Reciprocal inverse;

    INLINE Normed(const Stage& p) : p(p) {
        const auto load = [&](u32 eighth, i64(&x)[8]) { load_eighth(p.input + blockIdx.x * p.width, eighth, x); };
        shift = shift_to_24_bits(p.width, load);
        check_range(p, shift, RESIDUAL_LIMIT_BITS);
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
        inverse = inverse_length(team_sum(squares, blockDim.x), *p.epsilon, shift);
    }

    // Each unit value times its gain, shifted right.
    INLINE void load(u32 eighth, int right_shift, i64 (&x)[8]) const {
        load_eighth(p.input + blockIdx.x * p.width, eighth, x);
        const auto gained = [&](i64 x, int gain) {
            return round_shift(unit_times_gain(round_shift(x, shift), inverse, gain), right_shift);
        };
#pragma unroll
        for (u32 i = 0; i < 4; i++) {
            const int2 gain = __ldg(p.gain + pair_of(eighth, i));
            x[2 * i] = gained(x[2 * i], gain.x), x[2 * i + 1] = gained(x[2 * i + 1], gain.y);
        }
    }
};

KERNEL(1024) rms_norm(const Stage p) {
    const Normed normed(p);
    quantize_row(p, [&](u32 eighth, i64(&x)[8]) { normed.load(eighth, 23, x); });
}

KERNEL(1024) add_norm(const Stage p) {
    const Normed normed(p);
    longlong2* residual = static_cast<longlong2*>(p.out) + blockIdx.x * (p.width / 2);
    for_each_eighth(p.width, [&](u32 eighth, bool inside) {
        if (!inside) return;
        i64 x[8];
        normed.load(eighth, 23 - 24 - p.exponent, x);
#pragma unroll
        for (u32 i = 0; i < 4; i++) {
            longlong2& pair = residual[pair_of(eighth, i)];
            pair = {clamp_residual(pair.x + x[2 * i]), clamp_residual(pair.y + x[2 * i + 1])};
        }
    });
}

struct Select {
    const Row* rows;
    const longlong2* residual;
    longlong2* selected;
    u32* flags;
    u32 width;
};

// It checks the range of the residual, because the last norm cannot know which of the step's rows it has.
KERNEL(1024) select_rows(const Select p) {
    const u32 pairs = p.width / 2, row = p.rows[blockIdx.x].selected;
    u64 magnitudes = 0;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < pairs; i += blockDim.x) {
        const longlong2 pair = p.residual[row * pairs + i];
        p.selected[blockIdx.x * pairs + i] = pair;
        magnitudes |= magnitude(pair.x) | magnitude(pair.y);
    }
    if (magnitudes >> RESIDUAL_LIMIT_BITS) atomicOr(p.flags + row, RESIDUAL_FLAG);
}
