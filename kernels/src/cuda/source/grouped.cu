// Linear maps whose weights are in a grouped format. Built twice: with tensor cores for sm_80, and with dp4a for sm_61.
//
// The sum of a block of 64 fits 32 bits. Times the activation's multiplier, it joins a total of 64 bits.
#include "product.cuh"

constexpr u32 THREADS = 128;
constexpr int4 ONES = {EACH_BYTE, EACH_BYTE, EACH_BYTE, EACH_BYTE};

INLINE const int4* weight_row(const Product& p, u32 col) { return p.b + u64(min(col, p.n - 1)) * p.b_stride; }

// A few rows, whose cost is reading the weights once. A warp splits K for two columns.
template <u32 ROWS>
INLINE void gemv(const Product& p) {
    const u32 col = grid_thread() / WARP * 2, lane = threadIdx.x % WARP, units = p.chunks / 2;
    const int4* rows[2] = {weight_row(p, col), weight_row(p, col + 1)};
    i64 totals[ROWS][2] = {};
#pragma unroll 1
    for (u32 index = lane; index < units; index += WARP) {
        const Unit weights[2] = {load_unit(p.format, rows[0], units, index), load_unit(p.format, rows[1], units, index)};
#pragma unroll
        for (u32 r = 0; r < ROWS; r++) {
            const int4* a = p.a + (min(r, p.m - 1) * p.chunks + 2 * index);
            const int4 front = __ldg(a), back = __ldg(a + 1);
            const int sum = dot16(front, ONES, dot16(back, ONES, 0)), multiplier = p.multiplier(r, 2 * index);
#pragma unroll
            for (u32 c = 0; c < 2; c++) {
                const Unit& w = weights[c];
                const int dot = dot16(front, w.front, 0) * w.scales.x + dot16(back, w.back, 0) * w.scales.y;
                totals[r][c] += i64(dot + w.offset * sum) * multiplier;
            }
        }
    }

    // Lane r finishes row r.
    i64 left = 0, right = 0;
#pragma unroll
    for (u32 r = 0; r < ROWS; r++) {
        const i64 row_left = team_sum(totals[r][0], WARP), row_right = team_sum(totals[r][1], WARP);
        if (lane == r) left = row_left, right = row_right;
    }
    if (lane < ROWS) finish_pair(p, lane, col, left, right);
}

KERNEL(THREADS) grouped_gemv_1_row(const Product p) { gemv<1>(p); }
KERNEL(THREADS) grouped_gemv_4_rows(const Product p) { gemv<4>(p); }

// A block takes 64 rows and 32 columns, and each warp 16 of those rows. In the layout of `mma`, with g = lane / 4 and
// t = lane % 4, a lane holds columns 2t and 2t + 1 of every eight, of rows g and g + 8.
constexpr u32 TILE_ROWS = 64, TILE_COLS = 32;
// Each thread unpacks one unit of each step along K.
constexpr u32 STEP_CHUNKS = 2 * THREADS / TILE_COLS;

// One step of one column. Its odd size in chunks avoids bank conflicts.
struct Column {
    int4 values[STEP_CHUNKS];
    int scales[STEP_CHUNKS];
    int offsets[STEP_CHUNKS / 2];
};

#if __CUDA_ARCH__ >= 800

// One chunk of a lane's two rows.
struct Rows {
    int upper, lower;

    INLINE Rows(const int4* upper_chunk, const int4* lower_chunk)
        : upper(__ldg(&upper_chunk->x + threadIdx.x % 4)), lower(__ldg(&lower_chunk->x + threadIdx.x % 4)) {}

    INLINE int4 mma(int b) const {
        int4 d;
        asm volatile("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%7, %7, %7, %7};"
                     : "=r"(d.x), "=r"(d.y), "=r"(d.z), "=r"(d.w)
                     : "r"(upper), "r"(lower), "r"(b), "r"(0));
        return d;
    }

    INLINE int4 times(const Column* eight, u32 chunk) const {
        return mma((&eight[threadIdx.x % WARP / 4].values[chunk].x)[threadIdx.x % 4]);
    }

    INLINE int2 sums() const {
        const int4 d = mma(EACH_BYTE);
        return {d.x, d.z};
    }
};

#else

struct Rows {
    int4 upper, lower;

    INLINE Rows(const int4* upper_chunk, const int4* lower_chunk) : upper(__ldg(upper_chunk)), lower(__ldg(lower_chunk)) {}

    INLINE int4 times(const Column* eight, u32 chunk) const {
        const int4 left = eight[threadIdx.x % 4 * 2].values[chunk], right = eight[threadIdx.x % 4 * 2 + 1].values[chunk];
        return {dot16(upper, left, 0), dot16(upper, right, 0), dot16(lower, left, 0), dot16(lower, right, 0)};
    }

    INLINE int2 sums() const { return {dot16(upper, ONES, 0), dot16(lower, ONES, 0)}; }
};

#endif

KERNEL(THREADS) grouped_tile(const Product p) {
    __shared__ Column columns[TILE_COLS];
    // Blocks that read the same weights run together.
    const u32 row_tiles = div_ceil(p.m, TILE_ROWS), first_col = blockIdx.x / row_tiles * TILE_COLS;
    const u32 warp_row = blockIdx.x % row_tiles * TILE_ROWS + threadIdx.x / WARP * 16;
    const u32 row = warp_row + threadIdx.x % WARP / 4, own_col = threadIdx.x % 4 * 2, units = p.chunks / 2;
    const int4 *upper = p.a + min(row, p.m - 1) * p.chunks, *lower = p.a + min(row + 8, p.m - 1) * p.chunks;
    const int4* loaded_row = weight_row(p, first_col + threadIdx.x / 4);

    i64 totals[TILE_COLS / 8][4] = {};
#pragma unroll 1
    for (u32 step = 0; step < p.chunks; step += STEP_CHUNKS) {
        const u32 place = threadIdx.x % 4;
        const Unit unit = load_unit(p.format, loaded_row, units, min(step / 2 + place, units - 1));
        __syncthreads();  // The previous step has been used.
        Column& loaded = columns[threadIdx.x / 4];
        loaded.values[2 * place] = unit.front, loaded.values[2 * place + 1] = unit.back;
        loaded.scales[2 * place] = unit.scales.x, loaded.scales[2 * place + 1] = unit.scales.y;
        loaded.offsets[place] = unit.offset;
        __syncthreads();
        if (warp_row >= p.m) continue;

#pragma unroll 1
        for (u32 block = 0; block < min(STEP_CHUNKS, p.chunks - step); block += BLOCK_CHUNKS) {
            int sums[TILE_COLS / 8][4] = {};
#pragma unroll 2
            for (u32 chunk = block; chunk < block + BLOCK_CHUNKS; chunk++) {
                const Rows rows(upper + step + chunk, lower + step + chunk);
                const int2 row_sums = rows.sums();
#pragma unroll
                for (u32 j = 0; j < TILE_COLS / 8; j++) {
                    const int4 dots = rows.times(columns + 8 * j, chunk);
                    const Column &left = columns[8 * j + own_col], &right = columns[8 * j + own_col + 1];
                    sums[j][0] += dots.x * left.scales[chunk] + row_sums.x * left.offsets[chunk / 2];
                    sums[j][1] += dots.y * right.scales[chunk] + row_sums.x * right.offsets[chunk / 2];
                    sums[j][2] += dots.z * left.scales[chunk] + row_sums.y * left.offsets[chunk / 2];
                    sums[j][3] += dots.w * right.scales[chunk] + row_sums.y * right.offsets[chunk / 2];
                }
            }
            const int multipliers[2] = {p.multiplier(row, step + block), p.multiplier(row + 8, step + block)};
#pragma unroll
            for (u32 i = 0; i < TILE_COLS / 2; i++) totals[i / 4][i % 4] += i64(sums[i / 4][i % 4]) * multipliers[i % 4 / 2];
        }
    }

    // The totals pass through shared memory, so that the epilogue is compiled once, and a warp writes whole lines.
    __shared__ longlong2 pairs[TILE_ROWS][TILE_COLS / 2 + 1];
    const u32 first_row = blockIdx.x % row_tiles * TILE_ROWS;
#pragma unroll
    for (u32 j = 0; j < TILE_COLS / 8; j++) {
        pairs[row - first_row][4 * j + own_col / 2] = {totals[j][0], totals[j][1]};
        pairs[row - first_row + 8][4 * j + own_col / 2] = {totals[j][2], totals[j][3]};
    }
    __syncthreads();
#pragma unroll 1
    for (u32 cell = threadIdx.x; cell < TILE_ROWS * TILE_COLS / 2; cell += THREADS) {
        const u32 r = cell / (TILE_COLS / 2), pair = cell % (TILE_COLS / 2);
        finish_pair(p, first_row + r, first_col + 2 * pair, pairs[r][pair].x, pairs[r][pair].y);
    }
}
