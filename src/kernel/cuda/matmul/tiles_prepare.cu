/* The kernel that comes before the tiles. Its first blocks group the pairs by expert and cut the
 * groups into tiles, while the others convert the input to F16. */
#include "kernel/cuda/block_scan.cuh"
#include "kernel/cuda/matmul/tiles.cuh"

namespace hx {
namespace {

constexpr int MOST_WARPS = 16;
constexpr int SORT_BATCH = 8;

/* ---- Grouping ------------------------------------------------------------------------------- */

/* Counts of each expert's pairs: those that earlier sorters place, and the rest. A lone sorter has
 * no use for the first. */
struct Counters {
    int *earlier;
    int *later;
};

/* Turns each expert's later count into where this sorter's pairs start. The first sorter also lists
 * the tiles. */
HX_DEVICE void list_tiles(const Tiled &job, const Counters &counters, int groups) {
    const bool lists = blockIdx.x == 0;
    int tiles_before = 0;
#pragma unroll 1
    for (int start = 0; start < groups; start += (int)blockDim.x) {
        const int expert = start + threadIdx.x;
        const int earlier = expert < groups && !lists ? counters.earlier[expert] : 0;
        const int count = expert < groups ? earlier + counters.later[expert] : 0;
        const int tile_count = job.places_per_tile.divide(count + job.tile_pairs - 1);
        const Scanned<int> tiles = scan_block(tile_count);
        const int first = tiles_before + tiles.before;
        const int place = hx_place_of(&job.args, expert);
        if (expert < groups) {
            counters.later[expert] = first * job.tile_pairs + earlier;
        }
#pragma unroll 1
        for (int i = 0; i < tile_count && lists; i++) {
            job.tiles[first + i] = {place, min(job.tile_pairs, count - i * job.tile_pairs)};
        }
        tiles_before += tiles.total;
    }
#pragma unroll 1
    for (int i = tiles_before + threadIdx.x; i < job.most_tiles && lists; i += (int)blockDim.x) {
        job.tiles[i] = {};
    }
}

/* Calls visit(pair, expert) for a range of pairs. A thread reads several ids at once. */
template <typename Visit>
HX_DEVICE void for_each_pair(const Tiled &job, int first, int end, Visit visit) {
    const int step = blockDim.x;
#pragma unroll 1
    for (first += threadIdx.x; first < end; first += SORT_BATCH * step) {
        unsigned ids[SORT_BATCH];
#pragma unroll
        for (int i = 0; i < SORT_BATCH; i++) {
            ids[i] = job.args.expert_ids[min(first + i * step, end - 1)];
        }
#pragma unroll
        for (int i = 0; i < SORT_BATCH && first + i * step < end; i++) {
            visit(first + i * step, min(ids[i], (unsigned)job.args.experts));
        }
    }
}

/* A counting sort. Every sorter counts all the pairs, which is quick, and places its own. The order
 * within an expert varies from run to run, but no result depends on where in a tile its pair
 * stands. */
HX_DEVICE void sort_pairs(const Tiled &job, const Counters &counters) {
    const int groups = (int)job.args.experts + 1; /* the last is for ids out of range */
    const int share = job.sorters > 1 ? (job.pairs + job.sorters - 1) / job.sorters : job.pairs;
    const int first = blockIdx.x * share;
#pragma unroll 1
    for (int expert = threadIdx.x; expert < groups; expert += (int)blockDim.x) {
        counters.later[expert] = 0;
        if (first > 0) {
            counters.earlier[expert] = 0;
        }
    }
    __syncthreads();
    for_each_pair(job, 0, job.pairs, [&](int pair, int expert) {
        atomicAdd((pair < first ? counters.earlier : counters.later) + expert, 1);
    });
    __syncthreads();
    list_tiles(job, counters, groups);
    __syncthreads();
    for_each_pair(job, first, min(first + share, job.pairs), [&](int pair, int expert) {
        const int place = job.places[pair] = atomicAdd(counters.later + expert, 1);
        job.order[place] = pair;
    });
}

/* ---- The input ------------------------------------------------------------------------------ */

/* A power of two that brings `largest` to between 2^13 and 2^14, well inside F16. */
HX_DEVICE float fitting_scale(float largest) {
    const int exponent = (int)(__float_as_uint(largest) >> 23) - 127;
    return __uint_as_float((uint32_t)(127 + 13 - max(min(exponent, 127), -100)) << 23);
}

/* Where the chunks of 16 bytes of a converted row go. */
class HalfRow {
    uint4 *start;
    int step_chunks = 16, panel_chunks = 8, swizzle = 0;

  public:
    HX_DEVICE HalfRow(const Tiled &job, int row) : start(reinterpret_cast<uint4 *>(job.halves)) {
        int64_t rows_before = row;
        if (job.staged_input) {
            int tile = job.places ? job.places[min(row, job.pairs - 1)] : row;
            const int index = job.places_per_tile.split_off(tile);
            rows_before = (int64_t)tile * job.tile_pairs;
            swizzle = index % 8;
            start += index / 8 * (OCTET_BYTES / 16) + swizzle * 8;
            panel_chunks = swizzled<8>(0, 8) / 16;
            step_chunks *= job.tile_pairs;
        }
        start += rows_before * (job.padded_columns / 8);
    }

    HX_DEVICE uint4 &operator[](unsigned chunk) const {
        return start[chunk / 16 * step_chunks + chunk / 8 % 2 * panel_chunks +
                     (chunk % 8 ^ swizzle)];
    }
};

/* Sixteen columns of an input row, with the norm's weights in them. The order of a sum is free, so
 * the columns are permuted to suit the lanes that unpack the weights.
 *
 * In a small-M tile, lane q of four has 64 neighbouring columns of a slice, and reads them eight at
 * a time: column 64q + 8i + e goes to 32i + 8q + e. In the others, it has 32 of a step, where the
 * tensor cores expect 4 scattered ones of every 16: 32q + 4s + e goes to 16s + 8(e / 2) + 2q + e
 * % 2. In the narrow ring its 32 of two steps are neighbours, so there 64q stands for 32q.
 */
template <TileKernel KERNEL>
struct Sixteen {
    static constexpr bool SMALL_M = KERNEL == TileKernel::SMALL_M;
    static constexpr bool TWO_STEPS = KERNEL == TileKernel::NARROW_RING;
    static constexpr int QUAD_STEP = SMALL_M ? 4 : TWO_STEPS ? 64 : 32;
    Quad quads[4];
    float squares = 0;
    float largest = 0;

    static HX_DEVICE void read(Quad (&quads)[4], const void *row, hx_type type, int index,
                               int columns) {
        const int first = SMALL_M     ? 16 * index
                          : TWO_STEPS ? (index >> 4) * SLICE + 4 * (index & 15)
                                      : (index >> 3) * TILE_DEPTH + 4 * (index & 7);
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

    HX_DEVICE void store(const HalfRow &row, int index, float scale) const {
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
template <TileKernel KERNEL>
HX_DEVICE void narrow_rows(const Tiled &job, int block) {
    __shared__ float2 warp_totals[MOST_WARPS];
    const hx_matmul_args &args = job.args;
    const int bits = row_warp_bits(job);
    const int row = (block * (int)(blockDim.x / WARP) + warp_id()) >> bits;
    const char *input = hx_matrix_row(&args.input, row);
    const int columns = max(job.padded_columns, ((int)args.columns + TILE_DEPTH - 1) & -TILE_DEPTH);
    const int end = row < input_rows(job) ? columns / 16 : 0;

    const HalfRow halves(job, row);
    Sixteen<KERNEL> own;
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
    for (int index = held; index >= 0 && job.padded_columns > 0; index -= WARP << bits) {
        if (index != held) {
            own.load(args, input, index);
        }
        own.store(halves, index, scale);
    }
}

template <TileKernel KERNEL>
__global__ void __launch_bounds__(MOST_WARPS *WARP, 2)
    prepare_kernel(const __grid_constant__ Tiled job, uint64_t *clock) {
    extern __shared__ int counters[];
    const int block = (int)blockIdx.x - job.sorters;
    pdl_wait(job, clock);
    if (block >= 0) {
        narrow_rows<KERNEL>(job, block);
    } else if (job.args.experts < SHARED_COUNTERS) {
        sort_pairs(job, {counters + job.args.experts + 1, counters});
    } else {
        sort_pairs(job, {job.counters, job.counters});
    }
}

} // namespace

/* Several need shared memory for their counters. */
int count_sorters(const Tiled &job) {
    return job.args.experts < SHARED_COUNTERS ? (int)hx_min(hx_ceil_div(job.pairs, 2048), 32) : 1;
}

hx_status prepare_tiles(hx_queue *queue, const Tiled &job) {
    /* Smaller blocks finish sooner, unless there is much to group. */
    const int least_warps = job.sorters == 0 ? 4 : job.pairs <= 2048 ? 8 : MOST_WARPS;
    const int warps = (int)hx_max(1 << row_warp_bits(job), least_warps);
    const int64_t blocks = hx_ceil_div(input_rows(job), warps >> row_warp_bits(job)) + job.sorters;
    const int64_t counters =
        job.sorters > 0 && job.args.experts < SHARED_COUNTERS ? 2 * (job.args.experts + 1) : 0;
    return launch(queue,
                  job.kernel == TileKernel::SMALL_M       ? prepare_kernel<TileKernel::SMALL_M>
                  : job.kernel == TileKernel::NARROW_RING ? prepare_kernel<TileKernel::NARROW_RING>
                                                          : prepare_kernel<TileKernel::WARPS>,
                  {blocks, warps * WARP, counters * sizeof(int)}, job);
}

} // namespace hx
