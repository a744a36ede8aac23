// Reads rows of weights in the grouped formats of `decode/format.rs`.
#pragma once
#include "common.cuh"

constexpr u32 EACH_BYTE = 0x01010101;

// `WeightFormat::descriptor`.
struct Format {
    u32 descriptor;

    INLINE u32 code_bits() const { return descriptor & 15; }
    INLINE bool has_table() const { return descriptor & 16; }
    INLINE bool has_offsets() const { return descriptor & 32; }
};

// 32 weights of a row: their values as signed bytes, a scale for each half, and their offset.
struct Unit {
    int4 front, back;
    int2 scales;
    int offset;
};

// `VALUE_TABLE`, for the code in each byte.
INLINE u32 table_values(u32 codes) {
    const u32 selectors = __byte_perm(codes | codes >> 4, 0, 0x20) & 0x7777;
    const u32 low = __byte_perm(0xBFAD9881, 0xF6EADDCF, selectors), high = __byte_perm(0x26190D01, 0x71594535, selectors);
    const u32 is_high = (codes >> 3 & EACH_BYTE) * 255;
    return (low & ~is_high) | (high & is_high);
}

// 16 values, from two words of low bits and the word that starts with their high bits.
INLINE int4 unpack_values(Format format, u32 first, u32 second, u32 high) {
    const u32 high_bits = format.code_bits() - 4, high_mask = ((1 << high_bits) - 1) * EACH_BYTE;
    // No byte carries, and the XOR takes the 128 off again.
    const u32 to_signed = (128 - (8 << high_bits)) * EACH_BYTE;
    const auto values = [&](u32 low, u32 quad) {
        const u32 codes = (low & 15 * EACH_BYTE) | (high >> (quad * high_bits) & high_mask) << 4;
        return int(format.has_table() ? table_values(codes) : (codes + to_signed) ^ (128 * EACH_BYTE));
    };
    return {values(first, 0), values(first >> 4, 1), values(second, 2), values(second >> 4, 3)};
}

INLINE int4 signed_bytes(int4 codes) {
    const int flip = int(128 * EACH_BYTE);
    return {codes.x ^ flip, codes.y ^ flip, codes.z ^ flip, codes.w ^ flip};
}

// Unit `index` of a row that has `units` of them.
INLINE Unit load_unit(Format format, const int4* row, u32 units, u32 index) {
    const u32 bits = format.code_bits();
    const i16* scales = reinterpret_cast<const i16*>(row) + 2 * bits * units;
    Unit unit;
    if (bits == 6) {
        unit.scales = {__ldg(scales + 2 * index), __ldg(scales + 2 * index + 1)};
    } else {
        unit.scales.x = unit.scales.y = __ldg(scales + index);
    }
    unit.offset = format.has_offsets() ? __ldg(scales + units + index) : 0;
    if (bits == 8) {
        unit.front = signed_bytes(__ldg(row + 2 * index)), unit.back = signed_bytes(__ldg(row + 2 * index + 1));
        return unit;
    }

    const int4 low = __ldg(row + index);
    const u32* high_plane = reinterpret_cast<const u32*>(row + units);
    uint2 high = {};
    if (bits == 5) high.x = __ldg(high_plane + index), high.y = high.x >> 4;
    if (bits == 6) high = __ldg(reinterpret_cast<const uint2*>(high_plane) + index);
    unit.front = unpack_values(format, low.x, low.y, high.x), unit.back = unpack_values(format, low.z, low.w, high.y);
    return unit;
}
