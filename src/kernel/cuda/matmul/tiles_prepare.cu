/* The kernel that comes before the tiles. Its first block groups the pairs by expert and cuts the
 * groups into tiles, while the others convert the input to F16. */
#include "kernel/cuda/block_scan.cuh"
#include "kernel/cuda/matmul/tiles.cuh"

namespace hx {
namespace {

constexpr int MOST_WARPS = 16;

/* ---- Grouping ------------------------------------------------------------------------------- */

/* Turns each expert's count into where its pairs start, and lists its tiles. */
HX_DEVICE void list_tiles(const Tiled &job, int *counters, int groups) {
    int tiles_before = 0;
#pragma unroll 1
    for (int start = 0; start < groups; start += (int)blockDim.x) {
        const int expert = start + threadIdx.x;
        const int count = expert < groups ? counters[expert] : 0;
        const int tile_count = (count + job.tile_pairs - 1) >> (__ffs(job.tile_pairs) - 1);
        const Scanned<int> tiles = scan_block(tile_count);
        const int first = tiles_before + tiles.before;
        const int place = hx_place_of(&job.args, expert);
        if (expert < groups) {
            counters[expert] = first * job.tile_pairs;
        }
#pragma unroll 1
        for (int i = 0; i < tile_count; i++) {
            job.tiles[first + i] = {place, min(job.tile_pairs, count - i * job.tile_pairs)};
        }
        tiles_before += tiles.total;
    }
#pragma unroll 1
    for (int i = tiles_before + threadIdx.x; i < job.most_tiles; i += (int)blockDim.x) {
        job.tiles[i] = {};
    }
}

/* A thread's next few pairs, whose ids it reads together. */
struct PairBatch {
    static constexpr int SIZE = 8;
    int first;
    int experts[SIZE];

    HX_DEVICE PairBatch(const Tiled &job, int first) : first(first) {
#pragma unroll
        for (int i = 0; i < SIZE; i++) {
            const int id = job.args.expert_ids[min(first + i * (int)blockDim.x, job.pairs - 1)];
            experts[i] = min((unsigned)id, (unsigned)job.args.experts);
        }
    }

    /* Calls visit(pair, expert). */
    template <typename Visit>
    HX_DEVICE void for_each(const Tiled &job, Visit visit) const {
#pragma unroll
        for (int i = 0; i < SIZE && first + i * (int)blockDim.x < job.pairs; i++) {
            visit(first + i * blockDim.x, experts[i]);
        }
    }
};

/* A counting sort. The order within an expert varies from run to run, but no result depends on
 * where in a tile its pair stands. */
HX_DEVICE void sort_pairs(const Tiled &job, int *counters) {
    const PairBatch held(job, threadIdx.x); /* all that a thread has, in most batches */
    const auto for_each_pair = [&](auto visit) {
        const int step = PairBatch::SIZE * blockDim.x;
        held.for_each(job, visit);
        for (int first = held.first + step; first < job.pairs; first += step) {
            PairBatch(job, first).for_each(job, visit);
        }
    };
    const int groups = (int)job.args.experts + 1; /* the last is for ids out of range */
#pragma unroll 1
    for (int expert = threadIdx.x; expert < groups; expert += (int)blockDim.x) {
        counters[expert] = 0;
    }
    __syncthreads();
    for_each_pair([&](int, int expert) { atomicAdd(&counters[expert], 1); });
    __syncthreads();
    list_tiles(job, counters, groups);
    __syncthreads();
    for_each_pair([&](int pair, int expert) { job.order[atomicAdd(&counters[expert], 1)] = pair; });
}

/* ---- The input ------------------------------------------------------------------------------ */

/* A power of two that brings `largest` to between 2^13 and 2^14, well inside F16. */
HX_DEVICE float fitting_scale(float largest) {
    const int exponent = (int)(__float_as_uint(largest) >> 23) - 127;
    return __uint_as_float((uint32_t)(127 + 13 - max(min(exponent, 127), -100)) << 23);
}

/* Sixteen columns of an input row, with the norm's weights in them. The order of a sum is free, so
 * the columns are permuted to suit the lanes that unpack the weights.
 *
 * In a small-M tile, lane q of four has 64 neighbouring columns of a slice, and reads them eight at
 * a time: column 64q + 8i + e goes to 32i + 8q + e. In the others, it has 32 of a step, where the
 * tensor cores expect 4 scattered ones of every 16: 32q + 4s + e goes to 16s + 8(e / 2) + 2q + e
 * % 2.
 */
template <bool SMALL_M>
struct Sixteen {
    static constexpr int QUAD_STEP = SMALL_M ? 4 : 32;
    Quad quads[4];
    float squares = 0;
    float largest = 0;

    static HX_DEVICE void read(Quad (&quads)[4], const void *row, hx_type type, int index,
                               int columns) {
        const int first = SMALL_M ? 16 * index : (index >> 3) * TILE_DEPTH + 4 * (index & 7);
        if (first + 3 * QUAD_STEP + 4 <= columns && holds_aligned_quads(row, type)) {
            return load_aligned_quads(quads, row, type, first, QUAD_STEP);
        }
#pragma unroll
        for (int q = 0; q < 4; q++) {
            quads[q] = load_quad(row, type, first + q * QUAD_STEP, columns);
        }
    }

    HX_DEVICE void load(const hx_matmul_args &args, const char *row, int index) {
        Quad weights[4];
        read(quads, row, args.input.type, index, (int)args.columns);
        if (args.input_norm.weight) {
            read(weights, args.input_norm.weight, HX_F32, index, (int)args.columns);
        }
#pragma unroll
        for (int q = 0; q < 4; q++) {
            if (args.input_norm.weight) {
                squares += dot(quads[q], quads[q]);
                quads[q] = quads[q] * weights[q];
            }
            largest = fmaxf(largest, largest_magnitude(quads[q]));
        }
    }

    HX_DEVICE void store(uint4 *row, int index, float scale) const {
        const auto two_halves = [&](int q, int e) {
            return pack_pair<false>(quads[q].at[e] * scale, quads[q].at[e + 1] * scale);
        };
#pragma unroll
        for (int i = 0; i < 2; i++) {
            if constexpr (SMALL_M) {
                row[(index >> 4) * 32 + (index & 3) * 8 + 4 * i + (index >> 2 & 3)] = {
                    two_halves(2 * i, 0), two_halves(2 * i, 2), two_halves(2 * i + 1, 0),
                    two_halves(2 * i + 1, 2)};
            } else {
                row[2 * index + i] = {two_halves(0, 2 * i), two_halves(1, 2 * i),
                                      two_halves(2, 2 * i), two_halves(3, 2 * i)};
            }
        }
    }
};

/* 2^this warps share a row. */
__host__ __device__ int row_warp_bits(const Tiled &job) {
    const int warps = ((int)job.args.columns + 16 * WARP - 1) / (16 * WARP);
    return (warps > 1) + (warps > 2) + (warps > 4) + (warps > 8);
}

/* Only rows too long for the block are read twice. */
template <bool SMALL_M>
HX_DEVICE void narrow_rows(const Tiled &job, int block) {
    __shared__ float2 warp_totals[MOST_WARPS];
    const hx_matmul_args &args = job.args;
    const int bits = row_warp_bits(job);
    const int row = (block * (int)(blockDim.x / WARP) + warp_id()) >> bits;
    const char *input = hx_matrix_row(&args.input, row);
    const int columns = max(job.padded_columns, ((int)args.columns + TILE_DEPTH - 1) & -TILE_DEPTH);
    const int end = row < input_rows(job) ? columns / 16 : 0;

    Sixteen<SMALL_M> own;
    int held = -1;
    for (int index = threadIdx.x & ((WARP << bits) - 1); index < end; index += WARP << bits) {
        own.load(args, input, held = index);
    }
    const float2 warp_total = {sum_lanes(own.squares), max_lanes(own.largest)};
    if (lane_id() == 0) {
        warp_totals[warp_id()] = warp_total;
    }
    __syncthreads();
    const float2 totals = warp_totals[warp_id() ^ (lane_id() & ((1 << bits) - 1))];
    const float factor =
        norm_factor(args.input_norm, sum_lanes(totals.x, 1 << bits), (int)args.columns);
    const float scale = fitting_scale(max_lanes(totals.y, 1 << bits));
    if (held >= 0 && (threadIdx.x & ((WARP << bits) - 1)) == 0) {
        job.float_factors[row] = factor;
        job.factors[row] = factor / scale;
    }
    uint4 *halves = reinterpret_cast<uint4 *>(job.halves + (int64_t)row * job.padded_columns);
    for (int index = held; index >= 0 && job.padded_columns > 0; index -= WARP << bits) {
        if (index != held) {
            own.load(args, input, index);
        }
        own.store(halves, index, scale);
    }
}

template <bool SMALL_M>
__global__ void __launch_bounds__(MOST_WARPS *WARP, 2)
    prepare_kernel(const __grid_constant__ Tiled job, uint64_t *clock) {
    __shared__ int counters[SHARED_COUNTERS];
    const int block = (int)blockIdx.x - (job.order != nullptr);
    pdl_wait(job, clock);
    if (block >= 0) {
        narrow_rows<SMALL_M>(job, block);
    } else if (job.args.experts < SHARED_COUNTERS) {
        sort_pairs(job, counters);
    } else {
        sort_pairs(job, job.counters);
    }
}

} // namespace

hx_status prepare_tiles(hx_queue *queue, const Tiled &job) {
    /* Smaller blocks finish sooner, until there is much to group. */
    const int warps =
        job.pairs > 2048 ? MOST_WARPS : (int)hx_max(1 << row_warp_bits(job), job.order ? 8 : 4);
    const int64_t blocks =
        hx_ceil_div(input_rows(job), warps >> row_warp_bits(job)) + (job.order != nullptr);
    return launch(queue,
                  job.tile_pairs <= SMALL_M_TILE ? prepare_kernel<true> : prepare_kernel<false>,
                  {blocks, warps * WARP}, job);
}

} // namespace hx
