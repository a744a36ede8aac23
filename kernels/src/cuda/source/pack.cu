// Brings an operand into the layout of the product kernels.
#include "common.cuh"

// Byte i of row r is at `from[r * row_stride + i * byte_stride]`, so this can transpose.
struct Pack {
    const u8* from;
    uint4* to;
    u32 rows, row_bytes, row_stride, byte_stride;
};

// Pads each row with zeros to a multiple of 16 bytes. A thread writes 16 bytes.
KERNEL(256) pack_rows(const Pack p) {
    const u32 chunks = div_ceil(p.row_bytes, 16), index = grid_thread();
    if (index >= p.rows * chunks) return;
    // Neighbouring threads read neighbouring memory.
    const bool transposing = p.byte_stride > 1;
    const u32 row = transposing ? index % p.rows : index / chunks;
    const u32 chunk = transposing ? index / p.rows : index % chunks;

    const u8* from = p.from + u64(row) * p.row_stride + u64(chunk) * 16 * p.byte_stride;
    const u32 bytes = p.row_bytes - 16 * chunk;
    u32 words[4] = {};
#pragma unroll
    for (u32 i = 0; i < 16; i++, from += p.byte_stride) {
        if (i < bytes) words[i / 4] |= u32(__ldg(from)) << (i % 4 * 8);
    }
    p.to[u64(row) * chunks + chunk] = {words[0], words[1], words[2], words[3]};
}
